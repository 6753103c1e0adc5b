"""Keeps the readings of the recent steps on the grid that a file of the same rows would get.

Every timestamp and duration in this module is an integer number of microseconds.
"""

import dataclasses
import math
from collections import defaultdict

import numpy as np

from glt_jax.config import DataConfig
from glt_jax.data.aggregation import aggregate_bins, choose_aggregation
from glt_jax.data.grid import PHASE_STEPS, compute_bin_index, find_phase, get_jitter_tolerance
from glt_jax.data.roles import Roles
from glt_jax.inference.predictor import StepReadings
from glt_jax.streaming.row_parser import Row

_MAX_DELAY = 75 * 60 * 1_000_000  # An hour, with a margin for an upload that is itself late.
_MAX_DELAY_STEPS = 4096
_FIRST_INDEX = np.zeros(1, int)


@dataclasses.dataclass
class Bin:
    """The readings of one step.

    Attributes:
        readings: The values by timestamp and channel. NaN is a value that was written as missing.
        extra_maxima: For each sensor, a value that only the level rule reads.
        encoded: The state file's text for this bin, or None after a change.
    """

    readings: dict[int, dict[int, float]] = dataclasses.field(default_factory=dict)
    extra_maxima: dict[int, float] = dataclasses.field(default_factory=dict)
    encoded: str | None = None


@dataclasses.dataclass
class GridState:
    """The position of a grid. A step is identified by its grid time.

    Attributes:
        first_time: The oldest step that can still change.
        newest_time: The newest step that has been reached.
        closed_time: The newest step that expects no more rows.
        newest_timestamp: The latest timestamp of a row.
        interval: The distance between the two latest distinct timestamps.
        has_final_steps: Whether any step can no longer change, so that the grid cannot move.
        bins: The steps that have readings.
    """

    first_time: int
    newest_time: int
    closed_time: int
    newest_timestamp: int
    interval: int
    has_final_steps: bool = False
    bins: dict[int, Bin] = dataclasses.field(default_factory=dict)


class Timeline:
    """Bins rows in any order, and determines when a step is complete.

    Args:
        roles: The model's input columns.
        step: The model's time step.
        config: The data settings.
        grid: The grid to continue, from `start_grid` or a state file.
    """

    def __init__(self, roles: Roles, step: int, config: DataConfig, grid: GridState) -> None:
        self.step, self.grid = step, grid
        self.max_delay = compute_max_delay(step)
        self._roles = roles
        self._sensor_count = len(roles.concentration)
        self._aggregations = [
            choose_aggregation(roles, name, config.aggregate) for name in roles.channels
        ]

    def find_step(self, timestamp: int) -> int:
        """Returns the grid time of the step that contains ``timestamp``."""
        origin = self.grid.first_time
        return origin + self.step * compute_bin_index(timestamp, origin, self.step)

    def is_too_old(self, row: Row) -> bool:
        """Returns whether the step of ``row`` can no longer change."""
        time = self.find_step(row.timestamp)
        if self.grid.has_final_steps:
            return time < self.grid.first_time
        return time < self.grid.newest_time - self.max_delay

    def has_conflict(self, row: Row) -> bool:
        """Returns whether a channel already has another value at the timestamp of ``row``."""
        stored = self._get_readings(row.timestamp)
        return any(
            abs(value - stored.get(channel, value)) > 0 for channel, value in row.readings.items()
        )

    def is_repeated(self, row: Row) -> bool:
        """Returns whether ``row`` adds nothing to the stored readings."""
        stored = self._get_readings(row.timestamp)
        time = self.find_step(row.timestamp)
        return all(
            channel in stored and (math.isnan(value) or value == stored[channel])
            for channel, value in row.readings.items()
        ) and all(self.get_maximum(time, sensor) == math.inf for sensor in row.over_range_channels)

    def store(self, row: Row) -> int:
        """Stores ``row`` without advancing the grid, and returns its step's time."""
        time = self.find_step(row.timestamp)
        step_bin = self.grid.bins.setdefault(time, Bin())
        stored = step_bin.readings.setdefault(row.timestamp, {})
        for channel, value in row.readings.items():
            if channel not in stored or not math.isnan(value):
                stored[channel] = value
        step_bin.encoded = None
        for sensor in row.over_range_channels:
            self.raise_maximum(time, sensor, math.inf)
        return time

    def add(self, row: Row) -> int:
        """Stores ``row``, and closes the steps that it completes.

        Returns:
            The oldest step that changed. It is ``grid.first_time`` if the grid moved.
        """
        grid, time = self.grid, self.store(row)
        if row.timestamp > grid.newest_timestamp:
            grid.interval = row.timestamp - grid.newest_timestamp
            grid.newest_timestamp = row.timestamp
        if not grid.has_final_steps and time <= grid.first_time + PHASE_STEPS * self.step:
            time = self._align_grid(time)
        grid.newest_time = max(grid.newest_time, self.find_step(row.timestamp))
        is_complete = self._is_complete(grid.newest_time)
        closed_time = grid.newest_time if is_complete else grid.newest_time - self.step
        grid.closed_time = max(grid.closed_time, closed_time)
        return time

    def close_all(self) -> None:
        """Closes every step that has a reading."""
        grid = self.grid
        grid.newest_time = grid.closed_time = max([grid.newest_time, *grid.bins])

    def raise_maximum(self, time: int, sensor: int, value: float) -> None:
        """Makes the level rule read at least ``value`` from ``sensor`` at the step ``time``."""
        step_bin = self.grid.bins.setdefault(time, Bin())
        step_bin.extra_maxima[sensor] = max(value, step_bin.extra_maxima.get(sensor, -math.inf))
        step_bin.encoded = None

    def get_maximum(self, time: int, sensor: int) -> float:
        """Returns the highest reading of ``sensor`` at the step ``time``, or minus infinity."""
        step_bin = self.grid.bins.get(time) or Bin()
        values = [readings.get(sensor, math.nan) for readings in step_bin.readings.values()]
        # `max` keeps its first argument when a later one is NaN.
        return max([step_bin.extra_maxima.get(sensor, -math.inf), *values])

    def read_steps(self, start_time: int, stop_time: int) -> StepReadings:
        """Aggregates the steps from ``start_time`` to just before ``stop_time``."""
        steps = StepReadings.make_empty(np.arange(start_time, stop_time, self.step), self._roles)
        readings, maxima = steps.readings, steps.maxima
        for index, time in enumerate(steps.times.tolist()):
            step_bin = self.grid.bins.get(time)
            if step_bin is None:
                continue
            values_by_channel = defaultdict(list)
            for timestamp in sorted(step_bin.readings):
                for channel, value in step_bin.readings[timestamp].items():
                    if not math.isnan(value):
                        values_by_channel[channel].append(value)
            for channel, values in values_by_channel.items():
                method = self._aggregations[channel]
                readings[index, channel] = aggregate_bins(np.array(values), _FIRST_INDEX, method)[0]
                if channel < self._sensor_count:
                    maxima[index, channel] = max(values)
            for sensor, value in step_bin.extra_maxima.items():
                maxima[index, sensor] = np.fmax(maxima[index, sensor], value)
        return steps

    def discard_before(self, time: int) -> None:
        """Makes the steps before ``time`` final."""
        grid = self.grid
        for old_time in range(grid.first_time, time, self.step):
            grid.bins.pop(old_time, None)
            grid.first_time, grid.has_final_steps = old_time + self.step, True

    def _get_readings(self, timestamp: int) -> dict[int, float]:
        step_bin = self.grid.bins.get(self.find_step(timestamp))
        return step_bin.readings.get(timestamp, {}) if step_bin else {}

    def _align_grid(self, changed_time: int) -> int:
        """Gives the grid the phase and the start that its first rows imply."""
        grid, step = self.grid, self.step
        timestamps = [timestamp for old_bin in grid.bins.values() for timestamp in old_bin.readings]
        phase = find_phase(np.array(timestamps), step)
        first_time = phase + step * compute_bin_index(min(timestamps), phase, step)
        if (first_time - grid.first_time) % step == 0:
            grid.first_time = first_time
            return changed_time
        old_bins, grid.bins, grid.first_time = grid.bins, {}, first_time
        for old_time, old_bin in old_bins.items():
            for timestamp, readings in old_bin.readings.items():
                self.store(Row(timestamp, readings))
            for sensor, value in old_bin.extra_maxima.items():
                time = self.find_step(max(old_bin.readings, default=old_time))
                self.raise_maximum(time, sensor, value)
        grid.newest_time = self.find_step(grid.newest_timestamp)
        grid.closed_time = grid.newest_time - step
        return first_time

    def _is_complete(self, time: int) -> bool:
        """Returns whether every channel was written on time, and the next row is due later."""
        tolerance, grid = get_jitter_tolerance(self.step), self.grid
        if grid.newest_timestamp + grid.interval <= time + tolerance or time not in grid.bins:
            return False
        channels: set[int] = set()
        for timestamp, readings in grid.bins[time].readings.items():
            if timestamp >= time - tolerance:
                channels.update(readings)
        return len(channels) == len(self._aggregations)


def start_grid(timestamp: int, step: int) -> GridState:
    """Returns an empty grid for a first row at ``timestamp``."""
    phase = find_phase(np.array([timestamp]), step)
    time = phase + step * compute_bin_index(timestamp, phase, step)
    return GridState(
        first_time=time,
        newest_time=time,
        closed_time=time - step,
        newest_timestamp=timestamp,
        interval=step,
    )


def compute_max_delay(step: int) -> int:
    """Returns how far behind the newest step a row may be, as a multiple of ``step``."""
    return step * min(max(math.ceil(_MAX_DELAY / step), PHASE_STEPS + 1), _MAX_DELAY_STEPS)


def format_timestamp(timestamp: int) -> str:
    """Returns an ISO time, with a fraction of a second only if it has one."""
    return str(np.datetime64(timestamp, "us")).removesuffix(".000000")
