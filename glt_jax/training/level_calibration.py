"""Fits the level rule's thresholds to the normal rows of a site."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from glt_jax.alarms.level import LevelRule
from glt_jax.data.series import WindowSet
from glt_jax.evaluation.events import MICROSECONDS_PER_MONTH, find_true_intervals
from glt_jax.inference.model import Model

_DURATIONS = (1, 3, 10, 30)  # In consecutive readings.
_BUDGET_FRACTION = 1 / 8  # Each tier's fraction of the false alarm budget.
_SAFETY_FACTOR = 2  # A tier must meet its budget at its excess divided by this.
_MIN_EXCESS_LEVELS = 10  # The lowest threshold's excess, in multiples of ``Scaling.level``.
_CANDIDATE_RATIO = 2**0.25


def fit_level_rule(model: Model, window_sets: Sequence[WindowSet]) -> LevelRule:
    """Selects, for each duration, the lowest threshold that is within the false alarm budget.

    The network's rule is calibrated afterwards, on the false alarms of both rules together.

    Args:
        model: Gives the background, the labels and the budget.
        window_sets: The training and validation windows of one series, with no injected leaks.
    """
    series = window_sets[0].series
    row_indices = np.unique(np.concatenate([window_set.end_indices for window_set in window_sets]))
    labels = model.get_labels(series)[0][row_indices]
    # Leak injection assumes that unlabelled data is normal.
    is_normal = labels == 0 if series.classes else np.ones(len(labels), bool)
    is_segment_start = np.diff(row_indices, prepend=-2) > 1
    months = is_normal.sum() * series.step / MICROSECONDS_PER_MONTH
    budget = model.config.calibration.false_alarms_per_month
    max_false_alarms = math.floor(_BUDGET_FRACTION * budget * months)

    def count_false_alarms(is_triggered: np.ndarray, duration: int) -> int:
        count = 0
        for interval in find_true_intervals(is_triggered, is_segment_start):
            rows = slice(max(interval.start + 1 - duration, 0), interval.stop)
            # High readings at the start of a segment may be the tail of an earlier leak.
            if is_normal[rows].all() and not is_segment_start[rows].any():
                count += 1
        return count

    background = model.fitted.scaling.offset[0]
    min_excess = _MIN_EXCESS_LEVELS * float(model.fitted.scaling.level)
    max_excess = max(model.limits.ceiling[0] - background, min_excess)
    candidate_count = math.ceil(math.log(max_excess / min_excess, _CANDIDATE_RATIO))
    candidates = np.geomspace(max_excess, min_excess, candidate_count + 1)
    excess = pd.DataFrame(series.maxima[row_indices] - background).clip(upper=max_excess).ffill()
    thresholds = []
    for duration in _DURATIONS:
        sustained_excess = excess.rolling(duration).min().max(axis=1).to_numpy()
        selected = max_excess
        for candidate in candidates:
            is_triggered = sustained_excess > candidate / _SAFETY_FACTOR
            if count_false_alarms(is_triggered, duration) > max_false_alarms:
                break
            selected = candidate
        thresholds.append(background + selected)
    return LevelRule(durations=np.array(_DURATIONS), thresholds=np.array(thresholds))
