"""Extends a short history to the length that the network reads."""

import numpy as np


def compute_reflected_ages(lengths: np.ndarray, history: int) -> np.ndarray:
    """Maps each position of a buffer to one of the readings that a short history has.

    The readings are mirrored repeatedly at both ends, which keeps their range and roughness.

    Args:
        lengths: The number of readings of each history, from 1, ``[windows]``.
        history: The buffer's length.

    Returns:
        The age in steps of the reading to use at each position, newest last,
        ``[windows, history]``.
    """
    periods = np.maximum(2 * (lengths[:, None] - 1), 1)
    phases = np.arange(history - 1, -1, -1)[None] % periods
    return np.asarray(np.minimum(phases, periods - phases))


def append_buffers(values: np.ndarray, buffers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Appends ``[windows, history, channels]`` to ``[rows, channels]``.

    Returns:
        The extended rows, and the row at which each appended window ends.
    """
    window_count, history, channel_count = buffers.shape
    end_indices = len(values) - 1 + history * np.arange(1, window_count + 1)
    return np.concatenate([values, buffers.reshape(-1, channel_count)]), end_indices
