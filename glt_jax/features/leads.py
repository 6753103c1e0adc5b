"""The units of forecasts beyond one step. A lead is a number of steps ahead, counted from 1."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from glt_jax.features.scaling import Scaling

if TYPE_CHECKING:
    import jax

    from glt_jax.data.series import WindowSet

_HALF_EXPONENT_STEPS = 16  # The recent volatility's exponent is 1/2 this many steps after lead 1.


def compute_lead_changes(window_set: "WindowSet", scaling: Scaling, lead_count: int) -> np.ndarray:
    """Returns the compressed peak's change at each lead, ``[windows, lead_count]``.

    It is NaN where there is no target.
    """
    series, end_indices = window_set
    targets = series.compute_lead_targets(lead_count, end_indices)
    return scaling.compress(targets) - scaling.compress(series.peak[end_indices, None])


def fit_lead_scales(training_set: "WindowSet", scaling: Scaling, lead_count: int) -> np.ndarray:
    """Returns the compressed peak's mean absolute change at each lead, float32 ``[lead_count]``.

    No scale is below a tenth of the first. A periodic signal would otherwise have zeros.
    """
    series, end_indices = training_set
    peak = scaling.compress(series.peak[end_indices])
    scales = np.empty(lead_count, np.float32)
    # One lead at a time: `compute_lead_changes` would allocate ``[windows, lead_count]``.
    for index in range(lead_count):
        changes = np.abs(scaling.compress(series.compute_target(index + 1)[end_indices]) - peak)
        scales[index] = np.nansum(changes) / max(np.isfinite(changes).sum(), 1)
    scales[0] = scales[0] or 1.0
    return np.asarray(np.maximum(scales, scales[0] / 10))


def compute_lead_units[Array: (np.ndarray, "jax.Array")](
    volatility: Array, lead_scales: np.ndarray, leads: Sequence[int]
) -> Array:
    """Computes the unit in which the change at each lead, and its interval, are forecast.

    At lead 1 it is the volatility. The recent volatility says little about a distant step, so the
    unit tends to the lead's mean change in training.

    Args:
        volatility: The recent mean absolute change of the compressed peak, ``[batch]``.
        lead_scales: From `fit_lead_scales`, ``[max_lead]``.
        leads: Numbers of steps ahead, from 1 to ``max_lead``.

    Returns:
        ``[batch, leads]``, on the compressed scale.
    """
    indices = np.array(leads, np.int32) - 1
    exponents = _HALF_EXPONENT_STEPS / (_HALF_EXPONENT_STEPS + indices.astype(np.float32))
    return (volatility[:, None] / lead_scales[0]) ** exponents[None] * lead_scales[None, indices]
