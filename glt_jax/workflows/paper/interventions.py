"""Measures what a trained network relies on, by disabling one part at a time without retraining."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import path_aware_map

from glt_jax.data.series import WindowSet
from glt_jax.evaluation.metrics import compute_class_scores, compute_forecast_scores
from glt_jax.evaluation.results import MethodScores
from glt_jax.inference.inspection import inspect_windows
from glt_jax.inference.model import Model
from glt_jax.inference.pipeline import Params, Pipeline, choose_block_size
from glt_jax.models.interface import Inputs, Outputs
from glt_jax.ops.blocks import map_blocks

_SATURATING_LOGIT = 30.0


class Intervention(NamedTuple):
    """The weights and the inputs after one change."""

    title: str
    params: Params
    inputs: Inputs


def score_interventions(model: Model, window_set: WindowSet) -> dict[str, MethodScores]:
    """Returns the scores on ``window_set`` under each of `list_interventions`, by title."""
    series, end_indices = window_set
    pipeline, scaling = model.pipeline, model.fitted.scaling
    inputs = inspect_windows(model, window_set, _select_inputs)
    peak = scaling.compress(series.peak[end_indices])
    volatility = pipeline.map_windows(
        functools.partial(pipeline.compute_volatility, model.fitted),
        model.build_buffer_rows(window_set),
        end_indices,
    )
    target = series.compute_target(model.config.model.horizon)[end_indices]
    labels, classes = model.get_labels(series)

    scores_by_title = {}
    for intervention in list_interventions(model.params, inputs, model.config.model.pyramid):
        change, logits = _run_network(pipeline, intervention)
        forecast = scaling.decompress(peak + change * volatility)
        scores: MethodScores = {**compute_forecast_scores(target, forecast)}
        if model.classes:
            predicted_labels = (logits + model.fitted.logit_shift[None]).argmax(1)
            scores |= compute_class_scores(labels[end_indices], predicted_labels, classes)
        scores_by_title[intervention.title] = scores
    return scores_by_title


def list_interventions(params: Params, inputs: Inputs, has_pyramid: bool) -> Iterator[Intervention]:
    """Yields no change, and then each change to a GL-TransLSTM that has all three modules.

    Args:
        params: The trained weights.
        inputs: The windows, as NumPy arrays. A shuffle takes values from another of them.
        has_pyramid: Whether the network reads ``inputs.pyramid``.
    """
    yield Intervention("none", params, inputs)
    yield Intervention("constant gate", _zero_params(params, "/gate_kernel"), inputs)
    if "prior_strength" in params["encoder_0"]:
        yield Intervention("no prior", _zero_params(params, "/prior_strength"), inputs)
    score_suffixes = ("/key_kernel", "/gate_kernel", "/prior_strength")
    yield Intervention("no attention scores", _zero_params(params, *score_suffixes), inputs)
    yield Intervention("constant controller", _zero_params(params, "/choice/kernel"), inputs)
    yield Intervention("shortest window", *_force_window(params, inputs, -_SATURATING_LOGIT))
    yield Intervention("longest window", *_force_window(params, inputs, _SATURATING_LOGIT))

    order = np.random.default_rng(0).permutation(len(inputs.components))
    shuffled: Inputs = jax.tree.map(lambda array: array[order], inputs)
    imfs = shuffled.components[:, :-1]
    residue = inputs.components.sum(1, keepdims=True) - imfs.sum(1, keepdims=True)
    components = jnp.concatenate([imfs, residue], axis=1)
    yield Intervention(
        "shuffled IMFs, with the same sum", params, inputs._replace(components=components)
    )
    yield Intervention("shuffled earlier steps", params, _keep_newest_step(shuffled, inputs))
    if has_pyramid:
        yield Intervention("shuffled shortcut", params, inputs._replace(pyramid=shuffled.pyramid))


def _select_inputs(inputs: Inputs, _: Outputs) -> Inputs:
    return inputs


@jax.jit(static_argnums=0)
def _predict_block(
    pipeline: Pipeline, params: Params, inputs: Inputs
) -> tuple[jax.Array, jax.Array]:
    outputs = pipeline.apply_network(params, inputs)
    return outputs.change, outputs.logits


def _run_network(pipeline: Pipeline, intervention: Intervention) -> Any:
    """Returns the forecast change and the logits of each window."""
    params, inputs = jax.device_put(intervention.params), jax.device_get(intervention.inputs)
    window_count = len(inputs.components)

    def run_block(indices: np.ndarray) -> Any:
        return _predict_block(pipeline, params, jax.tree.map(lambda x: x[indices], inputs))

    return map_blocks(run_block, window_count, choose_block_size(window_count))


def _zero_params(params: Params, *suffixes: str) -> Params:
    """Returns a copy with zeros in each parameter whose path ends with one of ``suffixes``."""

    def zero_if_selected(path: tuple[Any, ...], value: np.ndarray) -> np.ndarray:
        return np.zeros_like(value) if "/".join(path).endswith(suffixes) else value

    return path_aware_map(zero_if_selected, params)


def _force_window(params: Params, inputs: Inputs, length_logit: float) -> tuple[Params, Inputs]:
    """Sets the bias of the controller's length, and removes the inputs of the two rules."""
    params = jax.tree.map(np.array, params)
    params["controller"]["choice"]["bias"][0] = length_logit
    return params, inputs._replace(rise=None, ambient=None)


def _keep_newest_step(shuffled: Inputs, original: Inputs) -> Inputs:
    """Returns ``original`` with the earlier steps of ``shuffled``'s components and covariates."""
    assert shuffled.covariates is not None and original.covariates is not None
    return original._replace(
        components=jnp.concatenate(
            [shuffled.components[..., :-1], original.components[..., -1:]], 2
        ),
        covariates=jnp.concatenate([shuffled.covariates[:, :-1], original.covariates[:, -1:]], 1),
    )
