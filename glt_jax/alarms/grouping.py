"""Groups alarms into events, so that a plume that moves between sensors is one leak."""

from typing import NamedTuple

import numpy as np

_CLEAR_MINUTES = 60  # An event ends after this long with no alarm and no leak suspected,
_MAX_GAP_MINUTES = 180  # or after this long with no alarm.


class EventState(NamedTuple):
    """The state after one step.

    Attributes:
        event_count: The events so far, which is the id of the newest.
        is_open: Whether the next alarm would continue the newest event.
        gap_steps: The steps since its last alarm.
        clear_steps: Those of them in which no leak was suspected.
    """

    event_count: int = 0
    is_open: bool = False
    gap_steps: int = 0
    clear_steps: int = 0


def group_alarms(
    alarm: np.ndarray, is_suspected: np.ndarray, step_minutes: float, state: EventState
) -> tuple[np.ndarray, EventState]:
    """Assigns steps to events, from earlier steps alone.

    Args:
        alarm: Whether the alarm is on, ``[steps]``.
        is_suspected: Whether a leak is likely to continue unobserved, ``[steps]``.
        step_minutes: The time step.
        state: The state after the previous step.

    Returns:
        The id of the event that is open at each step or 0, and the state after the last step.
    """
    if not (state.is_open or alarm.any()):
        return np.zeros(len(alarm), int), state
    event_count, is_open, gap_steps, clear_steps = state
    max_clear_steps, max_gap_steps = _CLEAR_MINUTES / step_minutes, _MAX_GAP_MINUTES / step_minutes
    event_ids = []
    for is_on, is_leak_suspected in zip(alarm.tolist(), is_suspected.tolist(), strict=True):
        if is_on:
            if not is_open:
                event_count += 1
            is_open, gap_steps, clear_steps = True, 0, 0
        elif is_open:
            gap_steps += 1
            if not is_leak_suspected:
                clear_steps += 1
            is_open = clear_steps < max_clear_steps and gap_steps < max_gap_steps
        event_ids.append(event_count if is_open else 0)
    return np.array(event_ids), EventState(event_count, is_open, gap_steps, clear_steps)
