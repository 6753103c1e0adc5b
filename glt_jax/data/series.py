"""Sensor readings on a regular time grid."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glt_jax.data.classes import UNLABELLED
from glt_jax.data.grid import count_steps_since
from glt_jax.data.names import normalize_name
from glt_jax.data.roles import Roles


@dataclasses.dataclass(frozen=True, eq=False)
class Series:
    """One or more concatenated recordings, with one row for each step of their grids.

    Attributes:
        roles: The input columns.
        times: ``datetime64[us]``, ``[rows]``.
        has_timezone: Whether ``times`` are in UTC. Otherwise they are as the source gave them.
        values: The readings, forward-filled through short gaps and NaN in longer ones,
            ``[rows, channels]``.
        is_observed: Which of ``values`` are readings of that step, and not forward-filled or NaN,
            ``[rows, channels]``.
        maxima: The highest reading of each concentration sensor in the step, ``[rows, sensors]``.
            It is infinite if the sensor reported being over its range, and NaN with no reading.
        labels: Indices into ``classes``, or `UNLABELLED`, ``[rows]``.
        classes: The class names, in order of first appearance.
        is_recorded: Whether the source had a row in this step or in the ``hold_steps`` before it,
            ``[rows]``.
        start_indices: The index of each recording's first row, ``[recordings]``.
        step: The time step in microseconds.
        hold_steps: The maximum number of steps for which a value was forward-filled.
        missing_counts: For each channel, the number of missing values by cause.
        unit: The unit of the concentrations, such as "ppm", or an empty string if it is unknown.
    """

    roles: Roles
    times: np.ndarray
    has_timezone: bool
    values: np.ndarray
    is_observed: np.ndarray
    maxima: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    is_recorded: np.ndarray
    start_indices: np.ndarray
    step: int
    hold_steps: int
    missing_counts: dict[str, Counter[str]]
    unit: str = ""

    def __len__(self) -> int:
        return len(self.times)

    @functools.cached_property
    def peak(self) -> np.ndarray:
        """The maximum over the concentration sensors, or NaN if all are missing, ``[rows]``."""
        return functools.reduce(np.fmax, self.values.T[: len(self.roles.concentration)])

    def compute_target(self, horizon: int) -> np.ndarray:
        """Returns the peak ``horizon`` rows later, ``[rows]``.

        Forward-filled values are excluded. The target is NaN if that row has no observed
        concentration, or is past the end of the recording.
        """
        target = np.full(len(self), np.nan)
        target[:-horizon] = self._observed_peak[horizon:]
        for start_index in self.start_indices[1:]:
            target[max(start_index - horizon, 0) : start_index] = np.nan
        return target

    def compute_lead_targets(self, lead_count: int, row_indices: np.ndarray) -> np.ndarray:
        """Returns `compute_target` for 1 to ``lead_count`` steps, ``[row_indices, lead_count]``."""
        targets = np.empty((len(row_indices), lead_count))
        for index in range(lead_count):
            targets[:, index] = self.compute_target(index + 1)[row_indices]
        return targets

    @functools.cached_property
    def _observed_peak(self) -> np.ndarray:
        observed_concentrations = (
            np.where(self.is_observed[:, index], self.values[:, index], np.nan)
            for index in range(len(self.roles.concentration))
        )
        return functools.reduce(np.fmax, observed_concentrations)

    @functools.cached_property
    def contiguous_row_count(self) -> np.ndarray:
        """The number of consecutive rows with a peak that end at each row, in its recording."""
        missing_masks = np.split(np.isnan(self.peak), self.start_indices[1:])
        return np.concatenate([count_steps_since(mask, initial_count=0) for mask in missing_masks])

    def map_labels(self, classes: Sequence[str]) -> tuple[np.ndarray, list[str]]:
        """Re-encodes the labels for another list of classes, such as a model's.

        Returns:
            The labels as indices into an extended list, ``[rows]``, and that list: ``classes``
            followed by the classes of this series that it lacks.
        """
        names_by_key = {normalize_name(name): name for name in classes}
        for name in self.classes:
            names_by_key.setdefault(normalize_name(name), name)
        keys = list(names_by_key)
        new_indices = [keys.index(normalize_name(name)) for name in self.classes]
        lookup_table = np.array([*new_indices, UNLABELLED], np.int32)  # UNLABELLED is index -1.
        return lookup_table[self.labels], list(names_by_key.values())


class WindowSet(NamedTuple):
    """The windows of ``series`` that end at the ascending row indices ``end_indices``."""

    series: Series
    end_indices: np.ndarray

    @property
    def row_indices(self) -> np.ndarray:
        """Every row index from the first of ``end_indices`` to the last, inclusive."""
        return np.arange(self.end_indices[0], self.end_indices[-1] + 1)

    @property
    def is_segment_start(self) -> np.ndarray:
        """Marks the first of ``row_indices``, and each that starts a recording."""
        return np.isin(self.row_indices, [self.end_indices[0], *self.series.start_indices])

    def find_row_segments(self, history: int) -> list[slice]:
        """Returns the contiguous rows of one recording that windows of ``history`` rows read."""
        ends, start_indices = self.end_indices, self.series.start_indices
        recording_starts = start_indices[np.searchsorted(start_indices, ends, side="right") - 1]
        starts = np.maximum(ends + 1 - history, recording_starts)
        is_break = (starts[1:] > ends[:-1] + 1) | (np.diff(recording_starts) > 0)
        first_rows, last_rows = starts[np.append(True, is_break)], ends[np.append(is_break, True)]
        return list(map(slice, first_rows.tolist(), (last_rows + 1).tolist()))
