"""Extracts the network's inputs and intermediates for chosen windows."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from glt_jax.data.series import WindowSet
from glt_jax.inference.model import Model
from glt_jax.inference.pipeline import FittedConstants, Params, Pipeline
from glt_jax.models.interface import Inputs, Outputs

Selector = Callable[[Inputs, Outputs], Any]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply_selector(
    pipeline: Pipeline,
    select: Selector,
    params: Params,
    fitted: FittedConstants,
    buffers: Any,
    components: Any,
) -> Any:
    inputs = pipeline.build_inputs(fitted, buffers, components)
    return select(inputs, pipeline.apply_network(params, inputs))


def inspect_windows(model: Model, window_set: WindowSet, select: Selector) -> Any:
    """Runs the network on each window, and returns the selected arrays.

    Args:
        model: The trained model.
        window_set: The windows.
        select: Returns a tree of arrays with a row for each window. It is static under ``jit``.
    """
    pipeline, series, end_indices = model.pipeline, window_set.series, window_set.end_indices
    values = model.build_buffer_rows(WindowSet(series, np.arange(np.max(end_indices) + 1)))

    def run_block(buffers: Any) -> Any:
        components = pipeline.compute_components(model.fitted, buffers)
        return _apply_selector(pipeline, select, model.params, model.fitted, buffers, components)

    return pipeline.map_windows(run_block, values, end_indices)
