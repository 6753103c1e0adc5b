"""Votes on the class of the leak behind an alarm.

A leak's size is constant while turbulence changes each step's label, so the labels since the alarm
turned on are together more accurate than the newest alone.
"""

import numpy as np

_HALF_LIFE_STEPS = 64  # Votes decay, so that the class follows a leak that grows.
_DECAY = 0.5 ** (1 / _HALF_LIFE_STEPS)


def vote_alarm_classes(
    labels: np.ndarray, alarm: np.ndarray, votes: list[float]
) -> tuple[np.ndarray, list[float]]:
    """Finds the leak class with the most votes in each step's alarm.

    Args:
        labels: Class indices, ``[steps]``. Only leaks, those above 0, vote.
        alarm: Whether the alarm is on, ``[steps]``.
        votes: Each class's votes before the first step, or an empty list for none.

    Returns:
        The class of each step, or 0 for none, and the votes after the last step.
    """
    classes, previous_step = np.zeros(len(labels), int), -1
    for step in np.flatnonzero(alarm).tolist():
        if step != previous_step + 1:  # A new alarm.
            votes = []
        label = int(labels[step])
        if label > 0:
            votes = [vote * _DECAY for vote in votes]
            votes += [0.0] * (label + 1 - len(votes))
            votes[label] += 1
        if votes:
            classes[step] = votes.index(max(votes))
        previous_step = step
    is_on_at_end = previous_step == len(labels) - 1
    return classes, votes if is_on_at_end else []
