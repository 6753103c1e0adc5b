"""The totals of a table of events, and the site's emission rate over time."""

from typing import NamedTuple

import numpy as np
import pandas as pd

_HOUR = pd.Timedelta(hours=1)
_ROLLING_WINDOWS = (7 * 24 * _HOUR, 24 * _HOUR, _HOUR)
_MIN_WINDOWS_PER_PERIOD = 4


class EmissionTotals(NamedTuple):
    """Sums over events. An event with no rate adds no mass.

    Attributes:
        event_count: All events. One with two sources has two rows, and counts once.
        unrated_count: The events with no rate.
        partly_rated_count: The events in which only one of two sources has a rate.
        minutes: The duration of all events.
        unrated_minutes: The duration of those with no rate.
        mass_kg: NaN if no event has a rate.
        mass_low_kg: The mass if every rate is at the lower end of its interval.
        mass_high_kg: Likewise for the upper end.
    """

    event_count: int
    unrated_count: int
    partly_rated_count: int
    minutes: float
    unrated_minutes: float
    mass_kg: float
    mass_low_kg: float
    mass_high_kg: float


def sum_emissions(events: pd.DataFrame) -> EmissionTotals:
    """Sums ``events``, which has the columns of `Model.events`."""
    has_rate = events.mass_kg.notna()
    is_unrated = ~events.event_id.isin(events.event_id[has_rate])
    rated_hours = events.mass_kg / events.rate_kg_h
    return EmissionTotals(
        event_count=events.event_id.nunique(),
        unrated_count=events.event_id[is_unrated].nunique(),
        partly_rated_count=events.event_id[~has_rate & ~is_unrated].nunique(),
        minutes=events.duration_minutes.sum(),
        unrated_minutes=events.duration_minutes[is_unrated].sum(),
        mass_kg=events.mass_kg.sum(min_count=1),
        mass_low_kg=(events.rate_low * rated_hours).sum(min_count=1),
        mass_high_kg=(events.rate_high * rated_hours).sum(min_count=1),
    )


def sum_emissions_by_source(events: pd.DataFrame) -> dict[str, EmissionTotals]:
    """Sums the events of each source, the largest mass first. The key "" is no source."""
    groups = sorted(events.groupby(events.source.fillna("")), key=lambda x: -x[1].mass_kg.sum())
    return {name: sum_emissions(source_events) for name, source_events in groups}


def find_event_rows(events: pd.DataFrame, times: pd.DatetimeIndex) -> list[slice]:
    """Returns the rows of the ascending ``times`` that each event covers."""
    starts, stops = times.searchsorted(events.start), times.searchsorted(events.end)
    return [slice(start, stop) for start, stop in zip(starts, stops, strict=True)]


def choose_rolling_window(period_duration: pd.Timedelta) -> pd.Timedelta:
    """Returns the longest of 7 days, 24 hours and 1 hour that fits the period four times."""
    max_window = period_duration / _MIN_WINDOWS_PER_PERIOD
    return next((window for window in _ROLLING_WINDOWS if window <= max_window), _HOUR)


def compute_rolling_rate(
    events: pd.DataFrame, is_monitored: pd.Series, step: pd.Timedelta, window: pd.Timedelta
) -> pd.Series:
    """Returns the site's mean rate in kg/h over the monitored part of each trailing window.

    Args:
        events: The columns of `Model.events`. An event with no rate counts as 0 kg/h.
        is_monitored: Whether a leak could be detected, indexed by ascending time.
        step: The time step.
        window: The duration of the mean.

    Returns:
        A value for each of ``is_monitored``. It is NaN if under half of the window is monitored.
    """
    rates = np.zeros(len(is_monitored))
    is_known = is_monitored.to_numpy(copy=True)
    event_rows = find_event_rows(events, is_monitored.index)
    for rows, rate in zip(event_rows, events.rate_kg_h.fillna(0), strict=True):
        rates[rows] += rate
        is_known[rows] = True
    known_rates = pd.Series(rates, is_monitored.index).where(is_known)
    return known_rates.rolling(window, min_periods=max(window // step // 2, 1)).mean()
