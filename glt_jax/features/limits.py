"""Statistics of the training rows, against which screening compares new readings."""

from typing import NamedTuple, Self

import numpy as np

from glt_jax.data.grid import count_steps_since
from glt_jax.data.series import Series
from glt_jax.features.scaling import Scaling

MIN_STUCK_STEPS = 32
_MIN_ROW_COUNT = 8


class TrainingRange(NamedTuple):
    """Statistics of each channel, ``[channels]``, which are NaN where there were too few readings.

    Attributes:
        low: The 1st percentile.
        high: The 99th percentile.
        step: The first quartile of the non-zero absolute step changes. NaN for a constant channel.
        minimum: The lowest reading.
        maximum: The highest reading.
        stuck_steps: The number of steps without a change from which the channel is stuck.
    """

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray
    stuck_steps: np.ndarray

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        """Summarises readings, ``[rows, channels]``."""
        fitted = cls(*np.full((len(cls._fields), values.shape[1]), np.nan))
        for channel, column in enumerate(values.T):
            readings = column[~np.isnan(column)]
            if len(readings) < _MIN_ROW_COUNT:
                continue
            fitted.low[channel], fitted.high[channel] = np.quantile(readings, [0.01, 0.99])
            fitted.minimum[channel], fitted.maximum[channel] = readings.min(), readings.max()
            changes = np.abs(np.diff(readings))
            if changes.any():
                fitted.step[channel] = np.quantile(changes[changes > 0], 0.25)
                fitted.stuck_steps[channel] = _fit_stuck_steps(readings)
        return fitted


class Limits(NamedTuple):
    """Limits of the concentration sensors, ``[channels]``. They are infinite for other channels.

    Attributes:
        floor: A lower reading is implausible.
        ceiling: A higher reading is over range.
        stuck_steps: The number of steps without a change from which the sensor is stuck.
    """

    floor: np.ndarray
    ceiling: np.ndarray
    stuck_steps: np.ndarray

    @classmethod
    def fit(cls, series: Series, row_indices: np.ndarray, scaling: Scaling) -> Self:
        """Sets limits far outside the training readings.

        Args:
            series: The readings.
            row_indices: The training rows.
            scaling: Gives the background, the concentration scale and the noise.
        """
        sensor_count, channel_count = len(series.roles.concentration), len(series.roles.channels)
        limits = cls(
            floor=np.full(channel_count, -np.inf),
            ceiling=np.full(channel_count, np.inf),
            stuck_steps=np.full(channel_count, np.inf),
        )
        background = scaling.offset[0]
        span = max(10 * (series.peak[row_indices].max() - background), 100 * scaling.level)
        limits.ceiling[:sensor_count] = background + span
        for sensor in range(sensor_count):
            readings = series.values[row_indices, sensor]
            readings = readings[~np.isnan(readings)]
            if len(readings):
                low, quartile = np.quantile(readings, [0.01, 0.25])
                margin = max(10 * (quartile - low), 10 * scaling.noise, 0.9 * abs(low))
                limits.floor[sensor] = low - margin
                limits.stuck_steps[sensor] = _fit_stuck_steps(readings)
        return limits


def _fit_stuck_steps(readings: np.ndarray) -> float:
    """Returns four times the 99th percentile of the steps since a reading last changed."""
    unchanged_steps = count_steps_since(np.diff(readings, prepend=np.nan) != 0, 0)
    return float(max(4 * np.quantile(unchanged_steps, 0.99), MIN_STUCK_STEPS))
