"""Event-level scores of an alarm: detected leaks, detection delays and false alarms."""

__lazy_modules__ = ["scipy.special"]  # Prediction does not need it.

from collections.abc import Sequence

import chex
import numpy as np
from scipy.special import betaincinv, gammaincinv

from glt_jax.evaluation.results import EventScores, LeakScores

MICROSECONDS_PER_MINUTE = 60_000_000
MICROSECONDS_PER_MONTH = 30 * 24 * 60 * MICROSECONDS_PER_MINUTE


def find_true_intervals(mask: np.ndarray, is_segment_start: np.ndarray) -> list[slice]:
    """Returns the maximal intervals in which ``mask`` is True, split at each segment start."""
    continues = mask[1:] & mask[:-1] & ~is_segment_start[1:]
    starts = np.flatnonzero(mask & ~np.append(False, continues))
    stops = np.flatnonzero(mask & ~np.append(continues, False)) + 1
    return [slice(start, stop) for start, stop in zip(starts.tolist(), stops.tolist(), strict=True)]


def count_false_alarms(alarm: np.ndarray, labels: np.ndarray, is_segment_start: np.ndarray) -> int:
    """Counts the alarm intervals that overlap no leak and no unlabelled row.

    Args:
        alarm: Whether the alarm is on, ``[rows]``.
        labels: Class indices, ``[rows]``. 0 is normal, and a negative index is unlabelled.
        is_segment_start: Whether a row is not contiguous with the previous one, ``[rows]``.

    Returns:
        The number of false alarms.
    """
    intervals = find_true_intervals(alarm, is_segment_start)
    return sum(not labels[interval].any() for interval in intervals)


def compute_rate_upper_bound(count: int, months: float) -> float | None:
    """Returns the 95% upper confidence bound on a Poisson rate a month, or None for 0 months."""
    return float(gammaincinv(count + 1, 0.95) / months) if months else None


def compute_event_scores(
    alarm: np.ndarray,
    labels: np.ndarray,
    is_segment_start: np.ndarray,
    has_prediction: np.ndarray,
    class_names: Sequence[str],
    step: int,
) -> EventScores:
    """Scores an alarm by event.

    A leak is an interval of leak rows, and its size is its most frequent class. It is detected if
    the alarm is on in any of its rows.

    Args:
        alarm: Whether the alarm is on, ``[rows]``.
        labels: Indices into ``class_names``, ``[rows]``. 0 is normal, and a negative index is
            unlabelled.
        is_segment_start: Whether a row is not contiguous with the previous one, ``[rows]``.
        has_prediction: ``[rows]``. A normal row counts as normal time only if it has a prediction
            or the alarm is on.
        class_names: The normal class, then the leak sizes.
        step: The time step in microseconds.

    Returns:
        The detection scores, in total and by leak size, and the false alarm scores.
    """
    chex.assert_equal_shape([alarm, labels, is_segment_start, has_prediction])
    delays_by_size: dict[str, list[float | None]] = {}
    for leak in find_true_intervals(labels > 0, is_segment_start):
        size = class_names[int(np.bincount(labels[leak]).argmax())]
        delay = None
        if alarm[leak].any():
            delay = int(alarm[leak].argmax()) * step / MICROSECONDS_PER_MINUTE
        delays_by_size.setdefault(size, []).append(delay)
    all_delays = [delay for delays in delays_by_size.values() for delay in delays]

    is_normal_time = (labels == 0) & (has_prediction | alarm)
    months = int(is_normal_time.sum()) * step / MICROSECONDS_PER_MONTH
    false_alarm_count = count_false_alarms(alarm, labels, is_segment_start)
    return {
        **_compute_leak_scores(all_delays),
        "false_alarms": false_alarm_count,
        "normal_months": months,
        "false_alarms_per_month": false_alarm_count / months if months else None,
        "false_alarms_per_month_at_most": compute_rate_upper_bound(false_alarm_count, months),
        "normal_time_in_alarm": float(alarm[is_normal_time].mean()) if months else None,
        "by_size": {
            name: _compute_leak_scores(delays_by_size[name])
            for name in class_names
            if name in delays_by_size
        },
    }


def _compute_leak_scores(delays: Sequence[float | None]) -> LeakScores:
    """``delays`` has each leak's detection delay in minutes, or None if it was missed."""
    detected_delays = [delay for delay in delays if delay is not None]
    detected_count = len(detected_delays)
    missed_count = len(delays) - detected_count
    # The Clopper-Pearson interval.
    lower = betaincinv(detected_count, missed_count + 1, 0.025) if detected_count else 0.0
    upper = betaincinv(detected_count + 1, missed_count, 0.975) if missed_count else 1.0
    return {
        "leaks": len(delays),
        "detected": detected_count,
        "detected_share_95": [float(lower), float(upper)],
        "mean_delay_minutes": float(np.mean(detected_delays)) if detected_delays else None,
        "longest_delay_minutes": max(detected_delays, default=None),
    }
