"""The regular time grid. Bins close on the right, and no value is filled from the future.

Every timestamp and duration in this module is an integer number of microseconds.
"""

import dataclasses
import functools

import numpy as np
import pandas as pd

from glt_jax.data.aggregation import Aggregation, aggregate_bins
from glt_jax.errors import InputError

MAX_STEPS = 10_000_000
MAX_CELLS = 200_000_000
# The phase is estimated from the timestamps of this many initial steps.
PHASE_STEPS = 8
_MAX_PHASE_CANDIDATES = 64
# A grid of over _MAX_SPARSE_STEPS steps must average one row per _MAX_STEPS_PER_ROW steps.
_MAX_SPARSE_STEPS = 1_000_000
_MAX_STEPS_PER_ROW = 100

_MILLISECOND = 1000
_SECOND = 1000 * _MILLISECOND
_MINUTE = 60 * _SECOND
_DAY = 24 * 60 * _MINUTE
_DURATION_UNITS = {"h": 60 * _MINUTE, "min": _MINUTE, "s": _SECOND, "ms": _MILLISECOND, "us": 1}


def parse_step(text: str) -> int:
    """Converts ``data.step``, such as ``5min``, to microseconds."""
    message = f"data.step must be a positive duration such as 30s, 5min or 1h, got {text!r}."
    if text.strip().isdigit():  # pandas would read a number without a unit as nanoseconds.
        raise InputError(message)
    try:
        step = pd.Timedelta(text) // pd.Timedelta(1, "us")
    except ValueError:
        raise InputError(message) from None
    if not step > 0:  # Also true for NaN, which an empty duration gives.
        raise InputError(message)
    return int(step)


def format_step(step: int) -> str:
    """Formats microseconds in the largest unit that divides them. Inverts `parse_step`."""
    unit = next(unit for unit, duration in _DURATION_UNITS.items() if step % duration == 0)
    return f"{step // _DURATION_UNITS[unit]}{unit}"


def infer_step(times: np.ndarray) -> int | None:
    """Estimates the sampling interval as the shortest common interval between timestamps.

    The estimate is robust to jitter, gaps and rows that are written only on change.

    Args:
        times: Timestamps in microseconds, in any order, ``[rows]``.

    Returns:
        The interval in microseconds, or None with fewer than two distinct timestamps.
    """
    intervals = np.diff(np.sort(times, kind="stable"))
    intervals = intervals[intervals > 0]
    if not len(intervals):
        return None
    first_decile = np.quantile(intervals, 0.1, method="lower")
    step = float(np.median(intervals[intervals <= 1.5 * first_decile]))
    for resolution in (_MINUTE, 5 * _SECOND, _SECOND, _MILLISECOND):
        rounded_step = round(step / resolution) * resolution
        if abs(rounded_step - step) <= min(step / 25, 2 * _SECOND):
            return rounded_step
    return round(step)


def check_sampling_interval(sampling_interval: int | None, step: int) -> None:
    """Rejects rows over 1.5 steps apart, for which much of the grid would be forward-filled."""
    if sampling_interval and sampling_interval > 1.5 * step:
        raise InputError(
            f"The rows are {format_step(sampling_interval)} apart, but the time step is "
            f"{format_step(step)}. Export at that step. If rows are written only on "
            f"change, confirm it with --config.data.step={format_step(step)}."
        )


def check_not_monthly(times: np.ndarray, sampling_interval: int) -> None:
    """Rejects rows that are calendar months apart, since a grid would move them to other dates."""
    if sampling_interval < 28 * _DAY:
        return
    intervals = np.diff(np.unique(times))
    if (intervals % sampling_interval).any():
        raise InputError(
            "The rows are calendar months or years apart, and those have no fixed length. Export "
            "the data at a fixed interval, or set one, as in --config.data.step=1D."
        )


def get_jitter_tolerance(step: int) -> int:
    """Returns how many microseconds a timestamp may follow a grid time and still be in its bin."""
    return min(step // 5, 2 * _SECOND)


def compute_bin_index[Times: (int, np.ndarray)](times: Times, origin: int, step: int) -> Times:
    """Finds the first grid time at or after each timestamp, within the jitter tolerance.

    Args:
        times: One timestamp or an array of them, in microseconds.
        origin: The grid time of index 0, in microseconds.
        step: The grid spacing in microseconds.

    Returns:
        Grid indices with the shape of ``times``. They are negative for bins before ``origin``.
    """
    return -((origin + get_jitter_tolerance(step) - times) // step)


def find_phase(times: np.ndarray, step: int) -> int:
    """Estimates the offset of the grid from the multiples of ``step``.

    Args:
        times: Timestamps in microseconds, ``[rows]``. Only the first `PHASE_STEPS` steps count.
        step: The grid spacing in microseconds.

    Returns:
        The offset in microseconds that fits most of those timestamps, or 0 if none fits over half.
    """
    initial_times = np.unique(times[times < times.min() + PHASE_STEPS * step])
    phases = np.append(0, initial_times[:_MAX_PHASE_CANDIDATES] % step)
    offsets = initial_times[None, :] - phases[:, None]
    circular_distances = np.abs((offsets + step // 2) % step - step // 2)
    match_fractions = (circular_distances <= get_jitter_tolerance(step) / 2).mean(axis=1)
    if match_fractions.max() > 0.5:
        return int(phases[match_fractions.argmax()])
    return 0


@dataclasses.dataclass(frozen=True)
class Grid:
    """``size`` timestamps, ``step`` microseconds apart, starting at ``origin``."""

    origin: int
    step: int
    size: int

    @classmethod
    def from_timestamps(cls, times: np.ndarray, step: int, channel_count: int) -> "Grid":
        """Builds the shortest grid that has a bin for every timestamp.

        Args:
            times: Timestamps in microseconds, in any order, ``[rows]``.
            step: The grid spacing in microseconds.
            channel_count: The number of columns to resample, which limits the grid's size.

        Returns:
            The grid, with the phase that `find_phase` estimates.
        """
        time_range = np.array([int(times.min()), int(times.max())])
        phase = find_phase(times, step)
        first_index, last_index = compute_bin_index(time_range, phase, step).tolist()
        size = last_index - first_index + 1
        max_size = min(
            MAX_STEPS,
            MAX_CELLS // channel_count,
            max(_MAX_SPARSE_STEPS, _MAX_STEPS_PER_ROW * len(times)),
        )
        if size > max_size:
            first_time, last_time = time_range.astype("M8[us]").astype("M8[s]")
            raise InputError(
                f"The timestamps range from {first_time} to {last_time}: {size:,} steps of "
                f"{format_step(step)}, over the limit of {max_size:,} for this file. Check for an "
                "incorrect date, or set a longer data.step."
            )
        return cls(origin=phase + first_index * step, step=step, size=size)

    @functools.cached_property
    def times(self) -> np.ndarray:
        """The grid times in microseconds, ``[size]``."""
        return self.origin + self.step * np.arange(self.size)

    def compute_bin_indices(self, times: np.ndarray) -> np.ndarray:
        """Returns the grid index of each timestamp."""
        return compute_bin_index(times, self.origin, self.step)

    def find_occupied_bins(self, times: np.ndarray) -> np.ndarray:
        """Returns a mask, ``[size]``, of the bins that contain at least one timestamp."""
        is_occupied = np.zeros(self.size, bool)
        is_occupied[self.compute_bin_indices(times)] = True
        return is_occupied

    def resample_column(
        self,
        name: str,
        times: np.ndarray,
        values: np.ndarray,
        repeats: str,
        method: Aggregation = "last",
    ) -> np.ndarray:
        """Aggregates the values in each bin.

        Args:
            name: The column's name, for error messages.
            times: Timestamps in microseconds, in any order, ``[rows]``.
            values: The readings, with NaN where missing, ``[rows]``.
            repeats: ``data.repeats``. If two different values have the same timestamp, "refuse"
                raises an `InputError` and "last" selects the later row.
            method: How to aggregate a bin's values. A repeated row counts once.

        Returns:
            One value per bin, with NaN where the bin has none, ``[size]``.
        """
        if np.array_equal(times, self.times):
            return values
        is_valid = ~np.isnan(values)
        times = times[is_valid]
        values = values[is_valid]
        if (times[1:] <= times[:-1]).any():
            order = np.argsort(times, kind="stable")
            times = times[order]
            values = values[order]
            is_conflict = (times[1:] == times[:-1]) & (values[1:] != values[:-1])
            if is_conflict.any() and repeats == "refuse":
                conflict_time = times[is_conflict.argmax()].astype("M8[us]").astype("M8[s]")
                raise InputError(
                    f"Column {name!r} has two different values at {conflict_time}. If the clocks "
                    "changed, set --config.data.timezone. If a later row corrects an earlier one, "
                    "set --config.data.repeats=last."
                )
            is_distinct = np.append(times[1:] != times[:-1], True)
            times = times[is_distinct]
            values = values[is_distinct]
        bin_indices = self.compute_bin_indices(times)
        start_indices = np.flatnonzero(np.diff(bin_indices, prepend=-1))
        resampled = np.full(self.size, np.nan)
        resampled[bin_indices[start_indices]] = aggregate_bins(values, start_indices, method)
        return resampled


def count_steps_since(mask: np.ndarray, initial_count: np.ndarray | int) -> np.ndarray:
    """Counts the steps since ``mask`` was last true, along the first axis.

    Args:
        mask: Booleans, ``[steps, ...]``.
        initial_count: The count at the step before the first, a scalar or ``[...]``.

    Returns:
        Counts with the shape of ``mask``, which are 0 where it is true.
    """
    if len(mask) == 1:  # The monitor's case, in which the general form takes five times as long.
        return np.where(mask, 0, np.add(initial_count, 1))
    trailing_axes = tuple(range(1, mask.ndim))
    indices = np.expand_dims(np.arange(len(mask)), trailing_axes)
    last_true_indices = np.maximum.accumulate(np.where(mask, indices, -1 - initial_count))
    return np.asarray(indices - last_true_indices)


def forward_fill(values: np.ndarray, is_valid: np.ndarray, max_steps: int) -> np.ndarray:
    """Replaces each invalid value with the most recent valid one.

    Args:
        values: ``[steps]``.
        is_valid: Which values to keep and propagate, ``[steps]``.
        max_steps: The maximum number of steps to propagate a value.

    Returns:
        The filled values, with NaN where no valid value is recent enough, ``[steps]``.
    """
    if is_valid.all():
        return values
    ages = count_steps_since(is_valid, initial_count=max_steps)
    source_indices = np.maximum(np.arange(len(values)) - ages, 0)
    return np.where(ages <= max_steps, values[source_indices], np.nan)
