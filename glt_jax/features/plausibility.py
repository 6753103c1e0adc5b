"""Derives the range of plausible readings of each channel from its training statistics."""

from typing import NamedTuple

import numpy as np

from glt_jax.data.roles import Roles
from glt_jax.features.limits import Limits, TrainingRange

_SPAN_MARGIN = 3.0  # In multiples of a channel's training range.
_AMBIENT_MARGIN = 150.0  # Wider than any change of season, and narrower than Celsius to kelvin.
_WIND_FACTOR = 2.0  # Times the 99th percentile. Readings in km/h are 3.6 times those in m/s.


class Bounds(NamedTuple):
    """The lowest and highest plausible reading of each channel, ``[channels]``."""

    lower: np.ndarray
    upper: np.ndarray


def compute_bounds(
    roles: Roles, training_range: TrainingRange, limits: Limits, is_gas: bool
) -> Bounds:
    """Computes each channel's plausible range. No concentration is too high to be plausible.

    Args:
        roles: The input columns.
        training_range: The statistics of every channel.
        limits: The limits of the concentration sensors.
        is_gas: Whether the sensors measure a gas. A forecast-only model may read any quantity.
    """
    low, high = training_range.low, training_range.high
    margin = _SPAN_MARGIN * np.maximum(high - low, np.abs(high) / 10)
    margin[np.isin(roles.channels, roles.ambient)] = _AMBIENT_MARGIN
    lower, upper = low - margin, high + margin
    is_wind = np.isin(roles.channels, roles.wind)
    lower[is_wind], upper[is_wind] = 0, _WIND_FACTOR * high[is_wind]
    is_direction = np.isin(roles.channels, roles.direction)
    lower[is_direction], upper[is_direction] = -360, 720
    lower, upper = np.fmin(lower, training_range.minimum), np.fmax(upper, training_range.maximum)
    # The network ignores the level of a channel that was constant in training.
    is_unbounded = np.isnan(training_range.step) | np.isin(roles.channels, roles.valve)
    lower[is_unbounded], upper[is_unbounded] = -np.inf, np.inf

    sensors = slice(len(roles.concentration))
    lower[sensors], upper[sensors] = limits.floor[sensors], np.inf
    if is_gas:
        has_background = find_positive_backgrounds(training_range)[sensors]
        lower[sensors] = np.where(has_background, low[sensors] / 10, lower[sensors])
    return Bounds(lower, upper)


def find_positive_backgrounds(training_range: TrainingRange) -> np.ndarray:
    """Marks the channels that stayed clearly above zero in training, ``[channels]``.

    Such a sensor has failed if it reads zero. One whose background is subtracted has not.
    """
    low = training_range.low
    return np.asarray((low > 3 * training_range.step) & (training_range.minimum > low / 4))
