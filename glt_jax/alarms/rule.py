"""The alarm's state machine: delays, hysteresis, and a latch for long steady leaks."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from glt_jax.alarms.level import Trigger

_LATCH_FRACTION = 0.1  # The latch releases once the excess falls to this fraction of its mean.
_MEAN_EXCESS_STEPS = 128


class AlarmInputs(NamedTuple):
    """What the rule reads, ``[steps]``. The first three are NaN where there is no prediction.

    Attributes:
        p_leak: The probability of a leak.
        recent_low: The minimum of the newest few peaks, centred.
        background: The minimum peak in the history, centred.
        level_triggers: The `Trigger` of the level rule, a ceiling or a setpoint.
        lost_source_ages: The steps since a sensor that has now failed was measuring a leak, or
            infinity. An alarm that was on then cannot turn off.
        is_muted: Whether every sensor is muted.
    """

    p_leak: np.ndarray
    recent_low: np.ndarray
    background: np.ndarray
    level_triggers: np.ndarray
    lost_source_ages: np.ndarray
    is_muted: np.ndarray

    def replace_scores(self, scores: np.ndarray) -> "AlarmInputs":
        """Returns the inputs of another detector, whose ``p_leak`` is ``scores``."""
        return self._replace(p_leak=np.where(np.isnan(self.p_leak), np.nan, scores))


class AlarmState(NamedTuple):
    """The state after one step.

    Attributes:
        trigger: The highest `Trigger` since the alarm turned on, or 0 while it is off.
        pending_steps: The consecutive steps that have met the condition for a change.
        duration: The steps since the alarm turned on.
        background: The centred background when it turned on.
        mean_excess: An exponential moving average of the excess over that background.
    """

    trigger: int = 0
    pending_steps: int = 0
    duration: int = 0
    background: float = 0.0
    mean_excess: float = 0.0


class AlarmRule(NamedTuple):
    """Turns on after ``on_delay`` steps with ``p_leak`` over ``high``, or on a level trigger.

    It turns off after ``off_delay`` steps with ``p_leak`` under ``low``, no level trigger, and the
    gas back within ``margin`` of the background at the onset. A step with no prediction restarts
    either delay. The defaults are those of an uncalibrated model.
    """

    high: float = 0.5
    on_delay: int = 3
    low: float = 0.5
    off_delay: int = 10
    margin: float = math.inf

    def apply(self, inputs: AlarmInputs, is_segment_start: np.ndarray) -> np.ndarray:
        """Returns whether the alarm is on, ``[steps]``. Its state resets at each segment start."""
        boundaries = [*np.flatnonzero(is_segment_start), len(is_segment_start)]
        triggers = [
            self(AlarmInputs._make(column[start:stop] for column in inputs))[0]
            for start, stop in itertools.pairwise(boundaries)
        ]
        return np.concatenate(triggers) > 0

    def __call__(
        self, inputs: AlarmInputs, state: AlarmState | None = None
    ) -> tuple[np.ndarray, AlarmState]:
        """Returns each step's `Trigger`, which is 0 while the alarm is off, and the last state."""
        state = state or AlarmState()
        trigger, pending_steps, duration = state.trigger, state.pending_steps, state.duration
        onset_background, mean_excess = state.background, state.mean_excess
        network_trigger, triggers = int(Trigger.NETWORK), []
        for p_leak, recent_low, background, level_trigger, lost_source_age, is_muted in zip(
            inputs.p_leak.tolist(),
            inputs.recent_low.tolist(),
            inputs.background.tolist(),
            inputs.level_triggers.tolist(),
            inputs.lost_source_ages.tolist(),
            inputs.is_muted.tolist(),
            strict=True,
        ):
            if is_muted:
                trigger = pending_steps = 0
            elif trigger:
                trigger, duration = max(trigger, level_trigger), duration + 1
                excess = recent_low - onset_background
                if not math.isnan(excess):
                    mean_excess += (excess - mean_excess) / _MEAN_EXCESS_STEPS
                is_latched = excess > self.margin and excess > _LATCH_FRACTION * mean_excess
                if level_trigger or is_latched or not p_leak < self.low:
                    pending_steps = 0
                elif lost_source_age > duration:
                    pending_steps += 1
                if pending_steps >= self.off_delay:
                    trigger = pending_steps = 0
            else:
                pending_steps = pending_steps + 1 if p_leak > self.high else 0
                if level_trigger or pending_steps >= self.on_delay:
                    trigger = level_trigger or network_trigger
                    # Levels are centred, so 0 is the training data's background.
                    onset_background = 0.0 if math.isnan(background) else background
                    pending_steps, duration, mean_excess = 0, 0, 0.0
            triggers.append(trigger)
        final_state = AlarmState(trigger, pending_steps, duration, onset_background, mean_excess)
        return np.array(triggers, np.uint8), final_state
