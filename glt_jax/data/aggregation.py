"""Reduces the readings in each time step to one value. Files and streams share it."""

from typing import Literal

import numpy as np

from glt_jax.data.roles import Roles

type Aggregation = Literal["last", "mean", "circular_mean", "max"]


def choose_aggregation(roles: Roles, channel: str, setting: str) -> Aggregation:
    """Returns how to aggregate one channel.

    Args:
        roles: The input columns.
        channel: One of ``roles.channels``.
        setting: ``data.aggregate``. A valve's state always takes its last value.
    """
    if setting == "last" or channel in roles.valve:
        return "last"
    return "circular_mean" if channel in roles.direction else "mean"


def aggregate_bins(
    values: np.ndarray, start_indices: np.ndarray, method: Aggregation
) -> np.ndarray:
    """Aggregates consecutive runs of readings.

    Args:
        values: Readings in time order, with no NaN, ``[readings]``.
        start_indices: The index of each bin's first reading, increasing from 0, ``[bins]``.
        method: "circular_mean" takes degrees.

    Returns:
        A value for each bin, ``[bins]``. A bin of equal readings gets exactly that reading.
    """
    if len(values) == len(start_indices):
        return values
    if method == "max":
        return np.maximum.reduceat(values, start_indices)
    counts = np.diff(start_indices, append=len(values))
    last_values = values[start_indices + counts - 1]
    if method == "last":
        return last_values
    offsets = values - np.repeat(last_values, counts)
    if method == "mean":
        return np.asarray(last_values + np.add.reduceat(offsets, start_indices) / counts)
    resultants = np.add.reduceat(np.exp(1j * np.deg2rad(offsets)), start_indices)
    turns = np.angle(resultants, deg=True)
    return np.where(turns == 0, last_values, (last_values + turns) % 360)
