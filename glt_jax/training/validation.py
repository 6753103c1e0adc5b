"""Computes the validation scores, which select the best epoch."""

import functools
from typing import TypedDict

import jax
import numpy as np

from glt_jax.data.series import WindowSet
from glt_jax.evaluation.metrics import compute_confusion_matrix, compute_macro_f1
from glt_jax.evaluation.results import ValidationScores
from glt_jax.inference.model import Model
from glt_jax.inference.pipeline import Prediction, choose_block_size
from glt_jax.ops.backend import get_backend
from glt_jax.training.step import (
    Windows,
    compute_forecast_loss,
    compute_lead_losses,
    compute_newest_peak,
    divide_rounding_up,
)
from glt_jax.training.windows import DecompositionCache, build_windows, make_placeholder_windows

_STANDARD_ERROR_BLOCK_COUNT = 8
_MIN_PROBABILITY = 1e-7  # Keeps the cross-entropy finite.


class _ClassScores(TypedDict, total=False):
    """The entries of `ValidationScores` that need labelled windows."""

    accuracy: float
    f1: float


def subsample_evenly(end_indices: np.ndarray, max_count: int) -> np.ndarray:
    """Returns at most ``max_count`` evenly spaced entries, or all if ``max_count`` is 0."""
    if max_count == 0:
        return end_indices
    stride = divide_rounding_up(len(end_indices), max_count)
    return end_indices[::stride]


def prepare_validation(
    model: Model, validation_set: WindowSet, cache: DecompositionCache | None
) -> Windows[np.ndarray]:
    """Decomposes the windows that `compute_validation_scores` scores.

    Args:
        model: Provides the settings and the fitted constants.
        validation_set: The windows, of which at most ``train.validation_windows`` are used.
        cache: Decompositions to reuse, or None.

    Returns:
        The windows. On a GPU, the arrays that the network reads are on the device.
    """
    end_indices = _select_end_indices(model, validation_set)
    windows = build_windows(model, validation_set.series, end_indices, cache)
    if not get_backend().is_gpu:
        return windows
    return windows._replace(
        values=jax.device_put(windows.values),
        end_indices=jax.device_put(windows.end_indices),
        components=jax.device_put(windows.components),
    )


def compile_validation(model: Model, validation_set: WindowSet) -> None:
    """Compiles the network for the validation blocks, before their windows are decomposed."""
    block_size = choose_block_size(len(_select_end_indices(model, validation_set)))
    windows = make_placeholder_windows(model, block_size)
    params, fitted = jax.device_put((model.params, model.fitted))
    buffers = np.repeat(windows.values[None], block_size, axis=0)
    model.pipeline.predict_from_components(params, fitted, buffers, windows.components)


def compute_validation_scores(model: Model, windows: Windows[np.ndarray]) -> ValidationScores:
    """Scores ``model`` on the result of `prepare_validation`.

    ``loss`` is the forecast loss plus the cross-entropy. ``score`` is the macro-F1 minus ``loss``,
    or the accuracy if ``train.select`` is "accuracy". With no labels, it is minus ``loss``.
    """
    prediction = _predict_windows(model, windows)
    window_losses = _compute_forecast_losses(model, windows, prediction)
    forecast_loss = float(window_losses.mean())

    class_scores: _ClassScores = {}
    has_label = (windows.labels >= 0) & (windows.labels < len(model.classes))
    if has_label.any():
        labels = windows.labels[has_label]
        probabilities = np.asarray(prediction.probabilities)[has_label]
        label_probabilities = probabilities[np.arange(len(labels)), labels]
        cross_entropy = -np.log(label_probabilities.clip(_MIN_PROBABILITY))
        window_losses[has_label] += cross_entropy / has_label.mean()
        confusion = compute_confusion_matrix(labels, probabilities.argmax(1), len(model.classes))
        class_scores["accuracy"] = float(confusion.trace() / confusion.sum())
        class_scores["f1"] = float(compute_macro_f1(confusion))
    loss = float(window_losses.mean())

    if class_scores and model.config.train.select == "accuracy":
        score = class_scores["accuracy"]
        standard_error = 0.0
    else:
        score = class_scores.get("f1", 0.0) - loss
        standard_error = _estimate_standard_error(window_losses)
    return {
        "forecast_loss": forecast_loss,
        "score": score,
        **class_scores,
        "loss": loss,
        "standard_error": standard_error,
    }


def _select_end_indices(model: Model, validation_set: WindowSet) -> np.ndarray:
    return subsample_evenly(validation_set.end_indices, model.config.train.validation_windows)


def _predict_windows(model: Model, windows: Windows[np.ndarray]) -> Prediction:
    pipeline = model.pipeline
    params, fitted = jax.device_put((model.params, model.fitted))
    prediction: Prediction = pipeline.map_windows(
        functools.partial(pipeline.predict_from_components, params, fitted),
        windows.values,
        windows.end_indices,
        windows.components,
    )
    return prediction


def _compute_forecast_losses(
    model: Model, windows: Windows[np.ndarray], prediction: Prediction
) -> np.ndarray:
    """Returns ``[windows]`` losses whose mean is the weighted loss of the windows with a target."""
    peak = compute_newest_peak(np.asarray(windows.components))
    predicted_peak = np.arcsinh(prediction.forecast / model.fitted.scaling.level)
    unweighted_losses = compute_forecast_loss(
        model.config.train.forecast_loss,
        predicted=(predicted_peak - peak) / prediction.volatility,
        target=windows.change,
        peak=peak,
        volatility=prediction.volatility,
    )
    target_fraction = (windows.forecast_weight > 0).mean()
    losses = np.asarray(unweighted_losses) * windows.forecast_weight / (target_fraction or 1)
    if prediction.lead_forecasts is None:
        return np.asarray(losses)
    assert windows.lead_changes is not None and windows.lead_weights is not None
    predicted_peaks = np.arcsinh(prediction.lead_forecasts / model.fitted.scaling.level)
    lead_losses = compute_lead_losses(
        model.config.train.forecast_loss,
        predicted=predicted_peaks - peak[:, None],
        target=windows.lead_changes,
        peak=peak,
    )
    lead_weights = windows.lead_weights / ((windows.lead_weights > 0).mean() or 1)
    return np.asarray(losses + (np.asarray(lead_losses) * lead_weights).mean(1))


def _estimate_standard_error(window_losses: np.ndarray) -> float:
    """Uses the means of contiguous blocks, because adjacent windows are correlated."""
    block_count = min(_STANDARD_ERROR_BLOCK_COUNT, len(window_losses))
    block_means = [block.mean() for block in np.array_split(window_losses, block_count)]
    return float(np.std(block_means) / np.sqrt(block_count))
