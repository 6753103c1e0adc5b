"""The share of a period in which each input worked."""

from typing import NamedTuple

import numpy as np

from glt_jax.data.grid import count_steps_since
from glt_jax.data.series import Series
from glt_jax.evaluation.events import MICROSECONDS_PER_MINUTE
from glt_jax.features.screening import Fault

# A sensor that is over its range is detecting gas, so it counts as working.
_WORKING_FAULTS = (Fault.NONE, Fault.OVER_RANGE)


class Uptime(NamedTuple):
    """The availability of one channel.

    Attributes:
        name: The channel's column.
        share: The fraction of the period's steps in which it worked.
        longest_outage_minutes: The longest run of other steps.
        minutes_by_cause: The duration of each fault that occurred, the longest first.
    """

    name: str
    share: float
    longest_outage_minutes: float
    minutes_by_cause: dict[str, float]


def compute_uptimes(series: Series, faults: np.ndarray) -> list[Uptime]:
    """Returns each channel's uptime. The time between two recordings counts as missing.

    Args:
        series: The readings.
        faults: The `Fault` of each row and channel, ``[rows, channels]``.
    """
    step_minutes = series.step / MICROSECONDS_PER_MINUTE
    # A gap between recordings becomes one row, whose weight is the gap's number of steps.
    gap_indices = series.start_indices[1:]
    faults = np.insert(faults, gap_indices, Fault.MISSING, axis=0)
    minutes = step_minutes * np.insert(np.ones(len(series)), gap_indices, count_gap_steps(series))
    elapsed_minutes = np.append(0, minutes.cumsum())
    stops = np.arange(1, len(elapsed_minutes))

    uptimes = []
    for name, channel_faults in zip(series.roles.channels, faults.T, strict=True):
        is_working = np.isin(channel_faults, _WORKING_FAULTS)
        starts = stops - count_steps_since(is_working, initial_count=0)
        fault_minutes = np.bincount(channel_faults, minutes, len(Fault))
        minutes_by_cause = {
            fault.name.lower().replace("_", " "): float(fault_minutes[fault])
            for fault in sorted(Fault, key=lambda fault: -fault_minutes[fault])
            if fault_minutes[fault] and fault not in _WORKING_FAULTS
        }
        uptime = Uptime(
            name,
            share=float(np.average(is_working, weights=minutes)),
            longest_outage_minutes=float((elapsed_minutes[stops] - elapsed_minutes[starts]).max()),
            minutes_by_cause=minutes_by_cause,
        )
        uptimes.append(uptime)
    return uptimes


def count_gap_steps(series: Series) -> np.ndarray:
    """Counts the steps that no recording covers before each later one, ``[recordings - 1]``."""
    times = series.times.view(np.int64)
    start_indices = series.start_indices[1:]
    covered_until = np.maximum.accumulate(times)[start_indices - 1]
    return np.asarray(np.maximum((times[start_indices] - covered_until) // series.step - 1, 0))
