"""Simulated leaks added to the normal readings of a site that has no leaks to learn from."""

import dataclasses
import math

import numpy as np

from glt_jax.config import Config
from glt_jax.data.classes import UNLABELLED, find_normal_class
from glt_jax.data.roles import Roles
from glt_jax.data.series import Series, WindowSet
from glt_jax.features.scaling import Scaling
from glt_jax.physics.lag import apply_lag
from glt_jax.physics.plume import compute_plume_excess, sample_plume_excess

INJECTED_CLASSES = ("0", "1")  # The classes of a model trained on injected leaks: normal and leak.
_SIZE_FACTORS = np.array([1, 10, 100])  # Multiples of data.inject_size.
_MIN_RING_POSITIONS = 8  # The minimum number of sensor positions assumed around a source.
_MEANDER = 0.15  # radians
_MIN_RELATIVE_WIND = 0.2  # A fraction of the median wind speed.


def select_normal_windows(series: Series, end_indices: np.ndarray, config: Config) -> np.ndarray:
    """Selects the windows whose whole history is labelled normal.

    Args:
        series: The readings and their labels.
        end_indices: The last row of each candidate window, ``[windows]``.
        config: Gives the history length and the name of the normal class.

    Returns:
        A subset of ``end_indices``: all of them if ``series`` has no labels.
    """
    if not series.classes:
        return end_indices
    normal_label = series.classes.index(find_normal_class(list(series.classes), config.data))
    abnormal_count_before = np.cumsum(np.append(0, series.labels != normal_label))
    stops = end_indices + 1
    starts = stops - config.model.history
    return end_indices[abnormal_count_before[stops] == abnormal_count_before[starts]]


def inject_leaks(
    normal: WindowSet,
    scaling: Scaling,
    config: Config,
    min_row_count: int,
    rng: np.random.Generator,
) -> WindowSet:
    """Repeats the rows of normal windows, and adds leaks of random size and duration to them.

    Args:
        normal: Windows that contain no leak.
        scaling: Gives the site's concentration scale and median wind speed.
        config: Gives the history length and the smallest leak size.
        min_row_count: The rows are repeated until there are at least this many.
        rng: The source of every random draw.

    Returns:
        Every complete window of a new series. Its classes are "0" and the three leak sizes, in
        multiples of ``scaling.level``.
    """
    history = config.model.history
    series = normal.series
    segments = _find_row_segments(normal.end_indices, history)
    repeat_count = math.ceil(min_row_count / sum(len(segment) for segment in segments))
    segments *= repeat_count
    source_rows = np.concatenate(segments)
    values = series.values[source_rows]
    labels = np.zeros(len(source_rows), np.int32)

    sizes = config.data.inject_size * _SIZE_FACTORS
    start = _draw_duration(rng, history)
    while start < len(source_rows):
        stop = start + _draw_duration(rng, history)
        size_index = rng.integers(len(sizes))
        next_start = stop + _draw_duration(rng, 2 * history)
        affected = values[start:next_start]  # A view. The gas decays after the leak stops.
        release = np.zeros(len(affected))
        release[: stop - start] = sizes[size_index] * scaling.level * 10 ** rng.uniform(-0.5, 0.5)
        if series.roles.wind and series.roles.direction:
            excess = _simulate_plume(release, affected, series.roles, scaling, rng)
        else:
            excess = _simulate_room(release, len(series.roles.concentration), rng)
        affected[:, : excess.shape[1]] += excess
        labels[start:stop] = 1 + size_index
        start = next_start

    sensors = slice(len(series.roles.concentration))
    observed_concentrations = np.where(series.is_observed[source_rows], values, np.nan)[:, sensors]
    injected = dataclasses.replace(
        series,
        times=series.times[source_rows],
        values=values,
        is_observed=series.is_observed[source_rows],
        maxima=np.fmax(series.maxima[source_rows], observed_concentrations),
        labels=labels,
        classes=("0", *(f"{size:g}x" for size in sizes)),
        is_recorded=series.is_recorded[source_rows],
        start_indices=np.cumsum([0, *(len(segment) for segment in segments[:-1])]),
    )
    has_full_history = injected.contiguous_row_count >= history
    injected.labels[~has_full_history] = UNLABELLED
    return WindowSet(injected, np.flatnonzero(has_full_history))


def _find_row_segments(end_indices: np.ndarray, history: int) -> list[np.ndarray]:
    """Returns the rows that each run of consecutive windows reads."""
    runs = np.split(end_indices, np.flatnonzero(np.diff(end_indices) > 1) + 1)
    return [np.arange(run[0] + 1 - history, run[-1] + 1) for run in runs]


def _draw_duration(rng: np.random.Generator, median_steps: int) -> int:
    """Draws a log-uniform step count, from a quarter of ``median_steps`` to four times it."""
    return int(median_steps * 4 ** rng.uniform(-1, 1))


def _simulate_room(release: np.ndarray, sensor_count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns the added concentration, ``[steps, sensors]``, for a random mixing time."""
    mixed = apply_lag(np.append(0, release), 2 ** rng.uniform(-1, 3))[1:]
    log_drift = apply_lag(np.append(0, rng.normal(0, 0.4, len(release))), 32)[1:]
    sensor_gains = rng.uniform(0.5, 1, sensor_count)
    return np.outer(mixed * np.exp(log_drift), sensor_gains)


def _simulate_plume(
    release: np.ndarray,
    values: np.ndarray,
    roles: Roles,
    scaling: Scaling,
    rng: np.random.Generator,
) -> np.ndarray:
    """Returns the added concentration, ``[steps, sensors]``, in the wind that ``values`` records.

    ``release`` is the mean concentration on the plume's axis at a relative wind speed of 1.
    """
    wind_channel = roles.channels.index(roles.wind[0])
    direction_channel = roles.channels.index(roles.direction[0])
    median_wind = scaling.offset[wind_channel] or 1
    relative_wind = np.nan_to_num(values[:, wind_channel] / median_wind, nan=1)
    relative_wind = np.hypot(relative_wind, _MIN_RELATIVE_WIND)
    bearing = np.deg2rad(np.nan_to_num(values[:, direction_channel])) + rng.uniform(0, 2 * np.pi)

    sensor_count = len(roles.concentration)
    position_count = max(sensor_count, _MIN_RING_POSITIONS)
    excess = np.zeros((len(release), sensor_count))
    # A column may be the peak of several sensors, so it takes the maximum over its positions.
    for position, sensor in enumerate(rng.permutation(position_count) % sensor_count):
        angle = bearing - 2 * np.pi * position / position_count
        position_excess = sample_plume_excess(release, relative_wind, angle, _MEANDER, rng)
        excess[:, sensor] = np.maximum(excess[:, sensor], position_excess)
    return np.asarray(excess / compute_plume_excess(1.0, 1.0, 0.0, _MEANDER))
