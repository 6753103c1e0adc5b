"""Joins the parsed rows of contiguous or overlapping files into recordings."""

import logging
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from glt_jax.config import DataConfig
from glt_jax.data.grid import get_jitter_tolerance

log = logging.getLogger(__name__)


class Signal(NamedTuple):
    """One channel's readings, or the labels. Each array is ``[rows]``, in the source's order.

    Attributes:
        times: Microseconds since 1970.
        values: The readings or the class indices, with NaN where missing.
        is_over_range: Whether a gas sensor reported being over its range.
    """

    times: np.ndarray
    values: np.ndarray
    is_over_range: np.ndarray


class ParsedRows(NamedTuple):
    """The rows of a table, a file or a recording.

    Attributes:
        name: The path of the first file, or an empty string for a data frame.
        times: The timestamp of each row that is used, in microseconds.
        channels: One signal for each of ``roles.channels``.
        labels: The class indices. It has no rows if the source has no label column.
    """

    name: str
    times: np.ndarray
    channels: list[Signal]
    labels: Signal


def concatenate_rows(parts: Sequence[ParsedRows]) -> ParsedRows:
    """Concatenates rows in the given order, which decides what ``data.repeats=last`` keeps."""
    if len(parts) == 1:
        return parts[0]
    channels = zip(*(part.channels for part in parts), strict=True)
    return ParsedRows(
        name=parts[0].name,
        times=np.concatenate([part.times for part in parts]),
        channels=[_concatenate_signals(signals) for signals in channels],
        labels=_concatenate_signals([part.labels for part in parts]),
    )


def join_files(files: Iterable[ParsedRows], step: int, config: DataConfig) -> list[ParsedRows]:
    """Joins the files that continue or repeat each other.

    Args:
        files: The rows of each file.
        step: The time step in microseconds.
        config: Supplies ``data.recordings``, ``data.hold`` and ``data.repeats``.

    Returns:
        The recordings. Files that have different readings in the same period stay separate.
    """
    if config.recordings == "separate":
        return list(files)
    max_gap = (config.hold + 1) * step + get_jitter_tolerance(step)
    groups: list[list[_File]] = []
    spans = [_File(rows, int(rows.times.min()), int(rows.times.max())) for rows in files]
    for file in sorted(spans, key=lambda file: file.start_time):
        for group in groups:
            if file.start_time > max(member.end_time for member in group) + max_gap:
                continue
            conflicts = [member for member in group if _has_conflict(member, file, config)]
            if not conflicts:
                group.append(file)
                break
            log.warning(
                "%s and %s have different readings in the same period, so they are separate "
                "recordings. If one corrects the other, set --config.data.repeats=last.",
                conflicts[0].rows.name,
                file.rows.name,
            )
        else:
            groups.append([file])
    return [
        concatenate_rows(sorted((file.rows for file in group), key=lambda rows: rows.name))
        for group in groups
    ]


class _File(NamedTuple):
    rows: ParsedRows
    start_time: int
    end_time: int


def _concatenate_signals(signals: Sequence[Signal]) -> Signal:
    return Signal(
        times=np.concatenate([signal.times for signal in signals]),
        values=np.concatenate([signal.values for signal in signals]),
        is_over_range=np.concatenate([signal.is_over_range for signal in signals]),
    )


def _has_conflict(earlier: _File, later: _File, config: DataConfig) -> bool:
    """Whether two files overlap in time without being exports of the same rows."""
    if later.start_time > earlier.end_time or config.repeats == "last":
        return False
    end_time = min(earlier.end_time, later.end_time)
    earlier_times = earlier.rows.times
    has_rows_in_overlap = ((earlier_times >= later.start_time) & (earlier_times <= end_time)).any()
    if has_rows_in_overlap and not np.isin(earlier_times, later.rows.times).any():
        return True
    first_signals = [*earlier.rows.channels, earlier.rows.labels]
    second_signals = [*later.rows.channels, later.rows.labels]
    for first, second in zip(first_signals, second_signals, strict=True):
        _, first_indices, second_indices = np.intersect1d(
            first.times, second.times, return_indices=True
        )
        if (np.abs(first.values[first_indices] - second.values[second_indices]) > 0).any():
            return True
    return False
