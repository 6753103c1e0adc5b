"""The level rule: thresholds on each sensor's raw concentration, independent of the network."""

import enum
from typing import NamedTuple

import numpy as np


class Trigger(enum.IntEnum):
    """The rule that raised an alarm, in increasing priority. ``alarm_rule`` gives its name."""

    NONE = 0
    NETWORK = 1
    LEVEL = 2
    OVER_RANGE = 3
    SETPOINT = 4


class LevelRule(NamedTuple):
    """A sensor triggers when ``durations[i]`` consecutive readings exceed ``thresholds[i]``.

    Attributes:
        durations: Increasing numbers of readings, ``[tiers]``.
        thresholds: Concentrations in the data's unit, ``[tiers]``.
    """

    durations: np.ndarray
    thresholds: np.ndarray


NO_LEVEL_RULE = LevelRule(durations=np.zeros(0, int), thresholds=np.zeros(0))


class LevelDetector:
    """Applies a level rule, the sensors' ceilings and the user's setpoints together.

    Args:
        rule: The calibrated tiers.
        ceilings: The top of each sensor's range, ``[sensors]``.
        setpoints: Each sensor's setpoint, or NaN for none, ``[sensors]``.
    """

    def __init__(self, rule: LevelRule, ceilings: np.ndarray, setpoints: np.ndarray) -> None:
        calibrated = np.repeat(rule.thresholds[:, None], len(ceilings), axis=1)
        self._thresholds = np.vstack([setpoints, ceilings, calibrated])  # [tiers, sensors]
        self._durations = np.concatenate([[1, 1], rule.durations])[:, None]
        triggers = [Trigger.SETPOINT, Trigger.OVER_RANGE, *[Trigger.LEVEL] * len(rule.durations)]
        self._triggers = np.array(triggers, np.uint8)[:, None]

    def make_initial_counts(self) -> np.ndarray:
        """Returns the ``counts`` of `detect` before the first step."""
        return np.zeros(self._thresholds.shape, np.int64)

    def detect(
        self, maxima: np.ndarray, is_muted: np.ndarray, counts: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Finds the steps at which a sensor triggers.

        A step with no reading neither counts nor resets a count, so a sensor that fails while it
        is triggering keeps triggering until it reads lower or is muted.

        Args:
            maxima: Each step's highest reading, or NaN, ``[steps, sensors]``.
            is_muted: ``[steps, sensors]``.
            counts: The consecutive readings over each threshold so far, ``[tiers, sensors]``.

        Returns:
            The highest `Trigger` of each step, ``[steps]``, and the new counts.
        """
        is_above = maxima[:, None] > self._thresholds
        is_reset = ~is_above & (~np.isnan(maxima) | is_muted)[:, None]
        totals = counts + is_above.cumsum(axis=0)
        run_lengths = totals - np.maximum.accumulate(np.where(is_reset, totals, 0))
        triggers = np.where(run_lengths >= self._durations, self._triggers, np.uint8(0))
        return triggers.max(axis=(1, 2)), run_lengths[-1]

    def count_exceeded_thresholds(self, sensor: int, value: float) -> int:
        """Returns how many of a sensor's thresholds ``value`` exceeds."""
        return int(np.count_nonzero(value > self._thresholds[:, sensor]))

    def triggers_alone(self, sensor: int, value: float) -> bool:
        """Returns whether one reading of ``value`` raises the alarm."""
        return bool(np.any(value > self._thresholds[self._durations[:, 0] == 1, sensor]))
