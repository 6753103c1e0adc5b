"""Converts a table's local times to UTC, and detects clock changes that have no time zone."""

import logging

import numpy as np
import pandas as pd

from glt_jax.errors import InputError
from glt_jax.ingest.dates import HOUR, SECOND, convert_local_time, parse_timezone
from glt_jax.ingest.timestamps import NO_TIME, Timestamps

log = logging.getLogger(__name__)

# Most time zones change their clocks at the same local times as one of these.
_REPRESENTATIVE_TIMEZONES = (
    "America/New_York",
    "Europe/London",
    "Europe/Berlin",
    "Europe/Helsinki",
    "Australia/Sydney",
    "Pacific/Auckland",
)
_TOLERANCE = 5 * SECOND


def resolve_local_times(
    timestamps: Timestamps, tag_indices: np.ndarray | None = None, *, allows_gap: bool = False
) -> tuple[np.ndarray, bool]:
    """Applies the dialect's time zone to the timestamps that state none.

    Args:
        timestamps: The parsed time column, in the order of the rows.
        tag_indices: In a long layout, the index of each row's tag, ``[rows]``. Clock changes are
            resolved separately for each tag.
        allows_gap: Whether a skipped hour with no time zone is read as a gap, and not refused.

    Returns:
        The timestamps in microseconds or `NO_TIME`, ``[rows]``, and whether they are in UTC.
    """
    timezone_name = timestamps.dialect.timezone
    has_time = timestamps.times != NO_TIME
    is_local = has_time & ~timestamps.is_utc
    if not is_local.any():
        return timestamps.times, True
    is_utc = has_time & timestamps.is_utc
    if is_utc.any() and not timezone_name:
        raise InputError(
            f"The timestamp {_format_time(timestamps.times[is_utc][0])}Z has a time zone, but "
            f"{_format_time(timestamps.times[is_local][0])} has none. Export them all in one "
            "format, or set --config.data.timezone."
        )

    times = timestamps.times.copy()
    index_groups = [np.flatnonzero(is_local)]
    if tag_indices is not None:
        index_groups = [
            np.flatnonzero(is_local & (tag_indices == t)) for t in np.unique(tag_indices)
        ]
    for indices in filter(len, index_groups):
        if _is_newest_first(times[indices]):
            indices = indices[::-1]
        if timezone_name:
            times[indices] = _convert_to_utc(times[indices], timezone_name)
        else:
            _check_no_clock_change(times[indices], allows_gap)
    return times, bool(timezone_name)


def _format_time(microseconds: int) -> str:
    return str(np.datetime64(int(microseconds), "us").astype("M8[s]"))


def _is_newest_first(times: np.ndarray) -> bool:
    return bool(np.count_nonzero(times[1:] < times[:-1]) > np.count_nonzero(times[1:] > times[:-1]))


def _convert_to_utc(local_times: np.ndarray, timezone_name: str) -> np.ndarray:
    """Converts local times in recording order, which disambiguates a repeated hour."""
    timezone = parse_timezone(timezone_name)
    index = pd.DatetimeIndex(local_times.view("M8[us]"))
    aware_times = index.tz_localize(timezone, ambiguous="NaT", nonexistent="NaT")
    times = aware_times.tz_convert(None).to_numpy(copy=True).view("i8")
    unresolved_indices = np.flatnonzero(times == NO_TIME)
    if not len(unresolved_indices):
        return times

    message = f"The timestamps do not match data.timezone={timezone_name} at a clock change:"
    remedy = "Check the time zone, or export in UTC."
    run_starts = np.flatnonzero(np.diff(unresolved_indices) > 1) + 1
    for indices in np.split(unresolved_indices, run_starts):
        run = local_times[indices]
        before, after = np.transpose([convert_local_time(int(time), timezone) for time in run])
        if (before > after).any():
            raise InputError(f"{message} {_format_time(run[0])} does not exist. {remedy}")
        # Hourly rows repeat one time. Faster rows jump backwards.
        is_jump = np.diff(run) <= 0 if run.min() == run.max() else np.diff(run) < 0
        jump_indices = np.flatnonzero(is_jump) + 1
        if len(jump_indices) > 1:
            raise InputError(
                f"{message} the rows at {_format_time(run[0])} are unordered. {remedy}"
            )
        if len(jump_indices):
            change_index = int(jump_indices[0])
        elif indices[0] == 0 and len(indices) < len(local_times):
            change_index = 0  # The rows start in the second of the two hours.
        else:
            change_index = len(indices)
            if indices[0] == 0 or indices[-1] < len(local_times) - 1:
                log.warning("%s occurs twice. It is read as the first.", _format_time(run[0]))
        times[indices] = np.concatenate([before[:change_index], after[change_index:]])
    return times


def _check_no_clock_change(local_times: np.ndarray, allows_gap: bool) -> None:
    """Rejects times that skip or repeat an hour exactly at a common daylight-saving transition."""
    if len(local_times) < 3:
        return
    intervals = np.diff(local_times)
    if (intervals == intervals[0]).all():
        return
    step = int(np.median(intervals))
    # For each jump, a time just inside the hour that it skips or repeats.
    skipped_times = local_times[:-1][abs(intervals - step - HOUR) <= _TOLERANCE] + step + _TOLERANCE
    repeated_times = local_times[1:][abs(intervals - step + HOUR) <= _TOLERANCE] + _TOLERANCE
    skipped_index = pd.DatetimeIndex(skipped_times.view("M8[us]"))
    repeated_index = pd.DatetimeIndex(repeated_times.view("M8[us]"))
    for timezone in _REPRESENTATIVE_TIMEZONES:
        is_nonexistent = skipped_index.tz_localize(
            timezone, ambiguous=np.ones(len(skipped_times), bool), nonexistent="NaT"
        ).isna()
        is_ambiguous = repeated_index.tz_localize(
            timezone, ambiguous="NaT", nonexistent="shift_forward"
        ).isna()
        change_times = [*repeated_times[is_ambiguous], *skipped_times[is_nonexistent]]
        if not change_times:
            continue
        message = (
            f"The timestamps jump by an hour at {_format_time(change_times[0])[:-3]}, as at a "
            "daylight-saving transition, and have no time zone. Name it, as in "
            "--config.data.timezone=Europe/Oslo, or UTC if the clock never changes."
        )
        if is_ambiguous.any() or not allows_gap:
            raise InputError(message)
        log.warning("%s The hour is read as a gap.", message)
        return
