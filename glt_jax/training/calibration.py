"""Fits the alarm rule and the forecast interval to validation data."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from glt_jax.alarms.rule import AlarmInputs, AlarmRule
from glt_jax.data.classes import UNLABELLED
from glt_jax.data.series import WindowSet
from glt_jax.evaluation.events import (
    MICROSECONDS_PER_MONTH,
    compute_rate_upper_bound,
    count_false_alarms,
    find_true_intervals,
)
from glt_jax.evaluation.results import AlarmCalibration, CalibrationResults
from glt_jax.inference.model import Model
from glt_jax.inference.predictor import LeadForecasts, StepPredictions

# Returns a detector's leak probability for each of a window set's ``row_indices``.
type LeakScorer = Callable[[WindowSet], np.ndarray]


class _Onset(NamedTuple):
    """The alarm turns on after ``on_delay`` steps with ``p_leak`` above ``high``."""

    high: float
    on_delay: int


# In order of decreasing sensitivity. The first is never selected: it only tests the second.
_ONSET_CANDIDATES = (
    _Onset(0.4, 1),
    _Onset(0.5, 1),
    _Onset(0.7, 1),
    _Onset(0.8, 1),
    _Onset(0.9, 1),
    _Onset(0.9, 2),
    _Onset(0.9, 3),
    _Onset(0.9, 5),
    _Onset(0.9, 8),
    _Onset(0.95, 12),
    _Onset(0.95, 20),
    _Onset(0.98, 30),
    _Onset(0.99, 60),
)
_CONSERVATIVE_ONSET_CANDIDATES = _ONSET_CANDIDATES[_ONSET_CANDIDATES.index(_Onset(0.8, 1)) :]
# Data in which the budget allows fewer false alarms is too short to verify any rule.
_MIN_VERIFIABLE_FALSE_ALARMS = 3
_LOW = 0.5  # A lower value keeps the alarm on for longer after each leak.
_OFF_DELAY_CANDIDATES = (3, 5, 10, 20)
_ACTIVATION_COST = 5  # Each activation of the alarm costs as much as this many misclassified steps.


class CalibrationSet(NamedTuple):
    """Labelled alarm inputs on which candidate rules are evaluated.

    Attributes:
        alarm_inputs: The model's outputs, ``[steps]``.
        labels: 0 for normal, 1 for a leak and -1 for unknown, ``[steps]``.
        is_segment_start: Whether the step starts a contiguous segment, ``[steps]``.
    """

    alarm_inputs: AlarmInputs
    labels: np.ndarray
    is_segment_start: np.ndarray

    def apply_rule(self, rule: AlarmRule) -> np.ndarray:
        """Returns whether the alarm is on, ``[steps]``. Its state resets at each segment."""
        return rule.apply(self.alarm_inputs, self.is_segment_start)

    def replace_scores(self, scores: np.ndarray) -> "CalibrationSet":
        """Returns the set for another detector, whose ``p_leak`` is ``scores``."""
        return self._replace(alarm_inputs=self.alarm_inputs.replace_scores(scores))

    def count_false_alarms(self, rule: AlarmRule) -> int:
        """Returns the number of false alarms that ``rule`` raises."""
        return count_false_alarms(self.apply_rule(rule), self.labels, self.is_segment_start)

    def compute_cost(self, rule: AlarmRule) -> int:
        """Returns the number of misclassified steps, plus a penalty for each activation."""
        alarm = self.apply_rule(rule)
        is_misclassified = (alarm != (self.labels > 0)) & (self.labels >= 0)
        activation_count = len(find_true_intervals(alarm, self.is_segment_start))
        return int(is_misclassified.sum()) + _ACTIVATION_COST * activation_count


class AlarmCalibrator:
    """Fits alarm rules on validation data, in the same way for the network and for any baseline.

    Args:
        model: The trained model. Every detector shares its screening and its level rule.
        real: The validation windows without injected leaks, on which false alarms count.
        injected: The same with injected leaks, on which detections then count, or None.
        real_predictions: The result of ``model.predict_steps(real)``.
    """

    def __init__(
        self,
        model: Model,
        real: WindowSet,
        injected: WindowSet | None,
        real_predictions: StepPredictions,
    ) -> None:
        self._real, self._injected = real, injected
        self._level_rule = model.level_rule
        self._false_alarm_set = _build_calibration_set(model, real, real_predictions)
        self._detection_set = self._false_alarm_set
        if injected is not None:
            predictions = model.predict_steps(injected)
            self._detection_set = _build_calibration_set(model, injected, predictions)
        is_normal = real_predictions.has_prediction & (self._false_alarm_set.labels == 0)
        self._normal_months = int(is_normal.sum()) * model.step / MICROSECONDS_PER_MONTH
        self._budget_per_month = model.config.calibration.false_alarms_per_month

    def fit_rule(self, compute_scores: LeakScorer | None = None) -> AlarmRule:
        """Fits the network's rule, or that of the baseline ``compute_scores``."""
        false_alarm_set, detection_set = self._false_alarm_set, self._detection_set
        if compute_scores is not None:
            false_alarm_set = false_alarm_set.replace_scores(compute_scores(self._real))
            if self._injected is None:
                detection_set = false_alarm_set
            else:
                detection_set = detection_set.replace_scores(compute_scores(self._injected))
        limit = _compute_false_alarm_limit(self._budget_per_month * self._normal_months)
        return fit_alarm_rule(false_alarm_set, detection_set, limit)

    def score_rule(self, rule: AlarmRule) -> AlarmCalibration:
        """Returns the results of the network's ``rule`` on the validation data."""
        false_alarm_count = self._false_alarm_set.count_false_alarms(rule)
        upper_bound = compute_rate_upper_bound(false_alarm_count, self._normal_months)
        detection_set = self._detection_set
        alarm = detection_set.apply_rule(rule)
        leaks = find_true_intervals(detection_set.labels > 0, detection_set.is_segment_start)
        level_rule = self._level_rule
        return {
            "rule": {
                "high": rule.high,
                "on_delay": rule.on_delay,
                "low": rule.low,
                "off_delay": rule.off_delay,
                "margin": rule.margin,
            },
            "level_rule": {
                "durations": level_rule.durations.tolist(),
                "thresholds": level_rule.thresholds.tolist(),
            },
            "leaks": len(leaks),
            "detected": sum(1 for leak in leaks if alarm[leak].any()),
            "leaks_injected": self._injected is not None,
            "budget_per_month": self._budget_per_month,
            "normal_months": self._normal_months,
            "false_alarms": false_alarm_count,
            "budget_met": upper_bound is not None and upper_bound <= self._budget_per_month,
            "false_alarms_per_month_at_most": upper_bound,
        }


def calibrate_model(
    model: Model, real: WindowSet, injected: WindowSet | None
) -> tuple[Model, CalibrationResults]:
    """Fits the forecast intervals and, if the model has classes, the alarm rule.

    Args:
        model: The trained model.
        real: The validation windows, without injected leaks.
        injected: The validation windows with injected leaks, or None if the run injects none.

    Returns:
        The calibrated model, and its results on the validation data.
    """
    coverage = model.config.calibration.coverage
    predictions = model.predict_steps(real)
    unit = model.compute_interval_unit(predictions.volatility)
    errors = _compute_forecast_errors(
        model, real, model.config.model.horizon, predictions.forecast, unit
    )
    model = dataclasses.replace(model, interval=compute_conformal_bounds(errors, coverage))
    if predictions.leads is not None:
        lead_intervals = _fit_lead_intervals(model, real, predictions.leads)
        model = dataclasses.replace(model, lead_intervals=lead_intervals)
    results: CalibrationResults = {
        "interval": {"coverage": coverage, "errors": int(np.isfinite(errors).sum())}
    }
    if not model.classes:
        return model, results

    calibrator = AlarmCalibrator(model, real, injected, predictions)
    rule = calibrator.fit_rule()
    results["alarm"] = calibrator.score_rule(rule)
    threshold = model.threshold
    assert threshold is not None
    threshold_rule = calibrator.fit_rule(
        lambda window_set: threshold(window_set.series, window_set.row_indices) > 0
    )
    return dataclasses.replace(model, alarm=rule, threshold_alarm=threshold_rule), results


def compute_conformal_bounds(errors: np.ndarray, coverage: float) -> np.ndarray:
    """Computes split-conformal bounds with equal miss rates on both sides.

    Args:
        errors: Signed forecast errors, ``[windows]``. NaNs are ignored.
        coverage: The fraction of new errors that the bounds should contain.

    Returns:
        The lower and upper bound in the unit of ``errors``, ``[2]``. Zeros if there are no errors.
    """
    errors = np.sort(errors[~np.isnan(errors)])
    if len(errors) == 0:
        return np.zeros(2)
    rank = max(math.floor((len(errors) + 1) * (1 - coverage) / 2 + 1e-9), 1)
    return errors[[rank - 1, -rank]]


def fit_alarm_rule(
    false_alarm_set: CalibrationSet, detection_set: CalibrationSet, max_false_alarms: float
) -> AlarmRule:
    """Selects the most sensitive rule within a false-alarm limit.

    Args:
        false_alarm_set: Determines the latch margin and the onset (``high`` and ``on_delay``).
        detection_set: Determines ``off_delay``, which minimises its cost.
        max_false_alarms: The number of false alarms allowed on ``false_alarm_set``.

    Returns:
        The selected rule. It has the least sensitive onset if no candidate meets the limit.
    """
    margin = _fit_latch_margin(false_alarm_set)
    onset = _select_onset(false_alarm_set, margin, max_false_alarms)
    candidates = [_build_rule(onset, off_delay, margin) for off_delay in _OFF_DELAY_CANDIDATES]
    return min(candidates, key=detection_set.compute_cost)


def _build_rule(onset: _Onset, off_delay: int, margin: float) -> AlarmRule:
    return AlarmRule(
        high=onset.high, on_delay=onset.on_delay, low=_LOW, off_delay=off_delay, margin=margin
    )


def _fit_latch_margin(calibration_set: CalibrationSet) -> float:
    """Returns twice the 90th percentile of the normal steps' excess over the background."""
    alarm_inputs = calibration_set.alarm_inputs
    excess = (alarm_inputs.recent_low - alarm_inputs.background)[calibration_set.labels == 0]
    excess = excess[~np.isnan(excess)]
    return 2 * float(np.quantile(excess, 0.9)) if len(excess) else 0.0


def _select_onset(
    calibration_set: CalibrationSet, margin: float, max_false_alarms: float
) -> _Onset:
    """Returns the successor of the first candidate that meets ``max_false_alarms``.

    A candidate that only just meets the limit would exceed it on about half of all new data.
    """
    is_verifiable = max_false_alarms >= _MIN_VERIFIABLE_FALSE_ALARMS
    candidates = _ONSET_CANDIDATES if is_verifiable else _CONSERVATIVE_ONSET_CANDIDATES
    for onset, next_onset in itertools.pairwise(candidates):
        # The worst case: the earliest turn-off splits a false alarm into the most activations.
        rule = _build_rule(onset, min(_OFF_DELAY_CANDIDATES), margin)
        if calibration_set.count_false_alarms(rule) <= max_false_alarms:
            return next_onset
    return candidates[-1]


def _compute_false_alarm_limit(budgeted_count: float) -> float:
    """Returns ``budgeted_count``, or 1 if the data is far too short to test the budget.

    One outlier would otherwise select an insensitive rule, and the budget would remain unverified.
    """
    return 1 if 0 < budgeted_count < 0.1 else budgeted_count


def _compute_forecast_errors(
    model: Model, window_set: WindowSet, lead: int, forecast: np.ndarray, unit: np.ndarray
) -> np.ndarray:
    """Returns each window's signed error on the compressed scale, in multiples of ``unit``.

    ``forecast`` is for ``lead`` steps after each of ``window_set.row_indices``.
    """
    scaling = model.fitted.scaling
    rows = window_set.row_indices
    target = window_set.series.compute_target(lead)[rows]
    errors: np.ndarray = (scaling.compress(target) - scaling.compress(forecast)) / unit
    return errors[np.isin(rows, window_set.end_indices)]


def _fit_lead_intervals(model: Model, window_set: WindowSet, leads: LeadForecasts) -> np.ndarray:
    """Returns the conformal bounds of each lead, ``[leads, 2]``."""
    bounds = []
    for lead, (forecast, unit) in enumerate(zip(leads.forecast.T, leads.unit.T, strict=True), 1):
        errors = _compute_forecast_errors(model, window_set, lead, forecast, unit)
        bounds.append(compute_conformal_bounds(errors, model.config.calibration.coverage))
    return np.array(bounds)


def _build_calibration_set(
    model: Model, window_set: WindowSet, predictions: StepPredictions
) -> CalibrationSet:
    """Labels the predictions, and masks rows at which no window ends."""
    series = window_set.series
    rows = window_set.row_indices
    class_labels, _ = model.get_labels(series)
    labels = np.minimum(class_labels[rows], 1)
    if not series.classes:
        labels[:] = 0  # Leak injection assumes that unlabelled data is normal.
    has_window = np.isin(rows, window_set.end_indices)
    alarm_inputs = predictions.alarm_inputs._replace(
        p_leak=np.where(has_window, predictions.alarm_inputs.p_leak, np.nan),
        level_triggers=np.where(has_window, predictions.alarm_inputs.level_triggers, 0),
    )
    is_after_gap = has_window & ~np.append(False, has_window[:-1])
    return CalibrationSet(
        alarm_inputs=alarm_inputs,
        labels=np.where(has_window, labels, UNLABELLED),
        is_segment_start=np.isin(rows, series.start_indices) | is_after_gap,
    )
