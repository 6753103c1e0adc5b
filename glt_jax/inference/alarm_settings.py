"""Parses ``alarm.setpoints`` and ``alarm.mute``."""

import datetime
import math
from typing import NamedTuple

import numpy as np

from glt_jax.data.names import format_names, split_list
from glt_jax.data.roles import Roles
from glt_jax.errors import InputError
from glt_jax.ingest.columns import match_columns
from glt_jax.ingest.dates import parse_timezone


class _MutedPeriod(NamedTuple):
    """Channel indices, and the first and last muted time in microseconds."""

    channels: list[int]
    start: float
    end: float


class MuteSchedule:
    """The channels and periods that ``alarm.mute`` lists.

    Args:
        setting: Items of the form ``NAME``, ``NAME@START/END`` or ``@START/END``, with ISO times.
            With no name, every concentration sensor is muted.
        roles: The model's input columns.
        timezone: ``data.timezone``, for times that have no offset. Empty takes them as written.
    """

    def __init__(self, setting: str, roles: Roles, timezone: str) -> None:
        self._channel_count = len(roles.channels)
        self._periods = [_parse_muted_period(item, roles, timezone) for item in split_list(setting)]

    def compute_mask(self, times: np.ndarray) -> np.ndarray:
        """Marks the muted channels at ``times`` in microseconds, ``[steps, channels]``."""
        is_muted = np.zeros((len(times), self._channel_count), bool)
        for period in self._periods:
            is_inside = (times >= period.start) & (times <= period.end)
            is_muted[:, period.channels] |= is_inside[:, None]
        return is_muted


def parse_setpoints(setting: str, roles: Roles) -> np.ndarray:
    """Parses items of the form ``VALUE`` or ``NAME=VALUE`` into each sensor's lowest, or NaN."""
    setpoints = np.full(len(roles.concentration), np.nan)
    for item in split_list(setting):
        pattern, _, text = item.rpartition("=")
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        # Splitting "1,000" at its comma would give setpoints of 1 and 0.
        if not 0 < value < math.inf or (not pattern and item != split_list(setting)[0]):
            raise InputError(
                "alarm.setpoints must be a positive number for all sensors, then any NAME=NUMBER, "
                f"as in '500,ch4_n=100', got {setting!r}."
            )
        sensors = _find_channels("alarm.setpoints", pattern or "*", roles.concentration)
        setpoints[sensors] = np.fmin(setpoints[sensors], value)
    return setpoints


def _find_channels(setting_name: str, pattern: str, channels: tuple[str, ...]) -> list[int]:
    names = match_columns(pattern, channels)
    if not names:
        raise InputError(f"{setting_name} names {pattern!r}, but takes {format_names(channels)}.")
    return [channels.index(name) for name in names]


def _parse_muted_period(item: str, roles: Roles, timezone: str) -> _MutedPeriod:
    pattern, has_period, period = item.partition("@")
    if pattern.strip():
        channels = _find_channels("alarm.mute", pattern, roles.channels)
    else:
        channels = list(range(len(roles.concentration)))
    if not has_period:
        return _MutedPeriod(channels, -math.inf, math.inf)
    message = (
        "A period in alarm.mute must be START/END in increasing ISO times, as in "
        f"'@2024-03-14T09:00/2024-03-14T11:00', got {item!r}."
    )
    default_timezone = parse_timezone(timezone) if timezone else datetime.UTC
    try:
        times = [datetime.datetime.fromisoformat(text.strip()) for text in period.split("/")]
        start, end = (time.replace(tzinfo=time.tzinfo or default_timezone) for time in times)
    except ValueError:
        raise InputError(message) from None
    if start > end:
        raise InputError(message)
    return _MutedPeriod(channels, round(start.timestamp() * 1e6), round(end.timestamp() * 1e6))
