"""Forecasts that need no training, and the choice of the best of them for each lead."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from glt_jax.data.series import WindowSet

_MICROSECONDS_PER_DAY = 86_400_000_000
_SHORT_WINDOW_STEPS = (4, 16, 64)  # The whole history is also a candidate.
_CONSTANT_KINDS = ("training_median", "training_mean")


class SimpleForecast(NamedTuple):
    """A rule that forecasts the peak concentration. The values of ``kind`` are stored in files.

    Attributes:
        kind: "persistence", "training_median", "training_mean", "median", "mean" or "seasonal".
        steps: The rolling window of "median" and "mean", or the period of "seasonal".
        value: The training median or mean, in the data's unit.
    """

    kind: str
    steps: int = 0
    value: float = 0.0

    @property
    def title(self) -> str:
        """The name in scores and reports."""
        if self.kind == "seasonal":
            return "same time of the last day"
        if self.steps:
            return f"{self.kind} of {self.steps} steps"
        return self.kind.replace("_", " ")


class SimpleForecaster:
    """Applies rules at the increasing ``end_indices`` of a window set.

    A forecast reads only rows up to its own, in its own recording.
    """

    def __init__(self, window_set: WindowSet) -> None:
        self._series, self._end_indices = window_set
        start_indices = self._series.start_indices
        recordings = np.searchsorted(start_indices, self._end_indices, side="right") - 1
        self._recording_starts = start_indices[recordings]
        self._compute_rolling = functools.cache(self._compute_rolling_statistic)

    def compute_forecast(self, rule: SimpleForecast, lead: int) -> np.ndarray:
        """Returns the forecast for ``lead`` steps ahead in the data's unit, ``[windows]``."""
        peak, end_indices = self._series.peak, self._end_indices
        if rule.kind == "persistence":
            return np.asarray(peak[end_indices])
        if rule.kind in _CONSTANT_KINDS:
            return np.full(len(end_indices), rule.value)
        if rule.kind == "seasonal":
            source_indices = end_indices + lead - rule.steps * math.ceil(lead / rule.steps)
            values = peak[source_indices.clip(0)]
            is_available = (source_indices >= self._recording_starts) & ~np.isnan(values)
            return np.where(is_available, values, peak[end_indices])
        return self._compute_rolling(rule.kind, rule.steps)

    def _compute_rolling_statistic(self, kind: str, steps: int) -> np.ndarray:
        start = max(self._end_indices[0] + 1 - steps, 0)
        rows = np.arange(start, self._end_indices[-1] + 1)
        recordings = np.searchsorted(self._series.start_indices, rows, side="right")
        rolling = pd.Series(self._series.peak[rows]).groupby(recordings).rolling(steps, 1)
        return np.asarray(rolling.agg(kind).to_numpy()[self._end_indices - start])


def select_simple_forecasts(
    training_set: WindowSet,
    validation_set: WindowSet,
    leads: Sequence[int],
    history: int,
    loss_type: str,
) -> dict[int, SimpleForecast]:
    """Selects the rule with the least validation error at each lead.

    Args:
        training_set: Determines the constant forecasts.
        validation_set: The windows on which the rules are compared.
        leads: Numbers of steps ahead.
        history: The network's history in steps. No rule reads more.
        loss_type: "absolute" compares the MAE, and "squared" the MSE.

    Returns:
        The rule for each lead. It is persistence in a tie, or if the lead has no target.
    """
    candidates = _list_candidates(training_set, history)
    forecaster = SimpleForecaster(validation_set)
    series, end_indices = validation_set
    exponent = 1 if loss_type == "absolute" else 2
    selected = {}
    for lead in leads:
        target = series.compute_target(lead)[end_indices]
        losses = [
            np.nansum(np.abs(forecaster.compute_forecast(rule, lead) - target) ** exponent)
            for rule in candidates
        ]
        selected[lead] = candidates[np.argmin(losses)]
    return selected


def _list_candidates(training_set: WindowSet, history: int) -> list[SimpleForecast]:
    series, end_indices = training_set
    peak = series.peak[end_indices]
    candidates = [
        SimpleForecast("persistence"),
        SimpleForecast("training_median", value=float(np.median(peak))),
        SimpleForecast("training_mean", value=float(np.mean(peak))),
    ]
    for steps in [*(steps for steps in _SHORT_WINDOW_STEPS if steps < history), history]:
        candidates += [SimpleForecast("median", steps), SimpleForecast("mean", steps)]
    steps_per_day, remainder = divmod(_MICROSECONDS_PER_DAY, series.step)
    if remainder == 0 and 1 < steps_per_day <= history:
        candidates.append(SimpleForecast("seasonal", int(steps_per_day)))
    return candidates
