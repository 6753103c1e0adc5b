"""Adapts the forecast interval online, so that it keeps its coverage when the data shifts.

Each bound tracks a quantile of the forecast errors: it widens after a miss on its side, and
narrows slightly otherwise. Its long-run miss rate is therefore the target, whatever the data.
"""

import math
from typing import Any, NamedTuple

import numpy as np

_LEARNING_RATE = 0.05  # The change of a bound's logarithm for each miss, at a horizon of 1.
_MIN_WIDTH, _MAX_WIDTH = 0.01, 100.0  # In multiples of the volatility.


class IntervalState(NamedTuple):
    """The state after one step.

    Attributes:
        widths: The distance of each bound from the forecast in multiples of the volatility, lower
            first, ``[2]``. NaN for an uncalibrated model.
        pending: The compressed forecast and the volatility of each step whose target has not yet
            been observed, oldest first, ``[horizon, 2]``.
    """

    widths: np.ndarray
    pending: np.ndarray


def make_initial_interval(bounds: np.ndarray, horizon: int) -> IntervalState:
    """Returns the state before the first step, from the calibrated signed ``bounds``, ``[2]``."""
    widths = np.clip(bounds * [-1, 1], _MIN_WIDTH, _MAX_WIDTH)
    return IntervalState(widths, np.full((horizon, 2), np.nan))


def adapt_interval(
    observed: np.ndarray,
    forecast: np.ndarray,
    volatility: np.ndarray,
    coverage: float,
    state: IntervalState,
) -> tuple[np.ndarray, IntervalState]:
    """Computes each step's bounds from the errors observed up to that step.

    Args:
        observed: The compressed peak, or NaN where none was read, ``[steps]``.
        forecast: The compressed forecast made at each step, or NaN, ``[steps]``.
        volatility: ``[steps]``.
        coverage: The target fraction of targets inside the interval.
        state: The state after the previous step.

    Returns:
        The signed lower and upper bounds in multiples of the volatility, ``[2, steps]``, and the
        state after the last step.
    """
    queue = np.concatenate([state.pending, np.column_stack([forecast, volatility])])
    due_forecast, due_volatility = queue[: len(observed)].T
    miss_rate = (1 - coverage) / 2
    # Consecutive forecasts share most of their error, so one surprise causes a run of misses.
    learning_rate = _LEARNING_RATE / math.sqrt(len(state.pending))
    growth = math.exp(learning_rate * (1 - miss_rate))
    decay = math.exp(-learning_rate * miss_rate)
    lower_width, upper_width = state.widths.tolist()
    bounds = []
    for error in ((observed - due_forecast) / due_volatility).tolist():
        if not math.isnan(error):
            lower_width *= growth if -error > lower_width else decay
            upper_width *= growth if error > upper_width else decay
            lower_width = min(max(lower_width, _MIN_WIDTH), _MAX_WIDTH)
            upper_width = min(max(upper_width, _MIN_WIDTH), _MAX_WIDTH)
        bounds.append((-lower_width, upper_width))
    widths = np.array([lower_width, upper_width])
    return np.array(bounds).T, IntervalState(widths, queue[len(observed) :].copy())


def limit_interval_width(
    forecast: Any, low: Any, high: Any, minimum: float, maximum: float
) -> tuple[Any, Any]:
    """Narrows each interval that is wider than a range, by moving its further bound first.

    The range is extended to contain the forecast, and the bounds may lie outside it, so a series
    that drifts or exceeds its training data keeps a usable interval.

    Args:
        forecast: A NumPy or JAX array of any shape.
        low: Its lower bounds.
        high: Its upper bounds.
        minimum: The range's lower end, in the same unit.
        maximum: The range's upper end.

    Returns:
        The new ``low`` and ``high``.
    """
    xp = forecast.__array_namespace__()
    max_width = xp.maximum(forecast, maximum) - xp.minimum(forecast, minimum)
    return (
        xp.maximum(low, xp.minimum(forecast - max_width / 2, high - max_width)),
        xp.minimum(high, xp.maximum(forecast + max_width / 2, low + max_width)),
    )
