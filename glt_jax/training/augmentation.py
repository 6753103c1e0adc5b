"""Gives some training windows the short and interrupted histories that a live feed has."""

import functools

import jax
import numpy as np

from glt_jax.features.padding import append_buffers, compute_reflected_ages
from glt_jax.inference.model import Model
from glt_jax.training.step import Windows

_MAX_WINDOW_COUNT = 8192  # Each needs its own copy of a buffer.
_RNG_STREAM = 2**20  # Differs from every epoch number, which seeds the sampler.


def interrupt_histories(model: Model, windows: Windows[np.ndarray]) -> Windows[np.ndarray]:
    """Shortens or interrupts the histories of a fraction ``train.gap_rate`` of the windows.

    Each is built as prediction builds it, and reads only rows of the original window.
    """
    config, pipeline = model.config, model.pipeline
    window_count = min(round(config.train.gap_rate * len(windows.labels)), _MAX_WINDOW_COUNT)
    if window_count == 0:
        return windows
    rng = np.random.default_rng([config.seed, _RNG_STREAM])
    selected = rng.choice(len(windows.labels), window_count, replace=False)
    ages = np.stack([_draw_ages(rng, config.model.history, config.data.hold) for _ in selected])
    buffers = windows.values[windows.end_indices[selected, None] - ages]
    values, new_end_indices = append_buffers(windows.values, buffers)

    fitted = jax.device_put(model.fitted)
    new_components, new_volatility = (
        pipeline.map_windows(functools.partial(function, fitted), values, new_end_indices)
        for function in (pipeline.compute_components, pipeline.compute_volatility)
    )
    volatility_ratio = new_volatility / windows.volatility[selected]
    forecast_weight = windows.forecast_weight[selected]
    if config.train.forecast_loss == "absolute":
        # The loss is in multiples of the volatility, so this keeps the window's share of it.
        forecast_weight = forecast_weight * volatility_ratio

    def replace_rows(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
        array = array.copy()
        array[selected] = rows
        return array

    return windows._replace(
        values=values,
        end_indices=replace_rows(windows.end_indices, new_end_indices),
        components=replace_rows(windows.components, new_components),
        volatility=replace_rows(windows.volatility, new_volatility),
        change=replace_rows(windows.change, windows.change[selected] / volatility_ratio),
        forecast_weight=replace_rows(windows.forecast_weight, forecast_weight),
    )


def _draw_ages(rng: np.random.Generator, history: int, hold_steps: int) -> np.ndarray:
    """Returns the age of the reading at each position of one buffer, newest last, ``[history]``."""
    recent_count = int(history ** rng.random())  # The steps since the start, or since a gap.
    ages = np.arange(recent_count)
    if rng.random() < 0.5:
        gap_steps = int(history ** rng.random())
        last_age = recent_count + gap_steps  # The last reading before the gap is forward-filled.
        if last_age < history:
            held_ages = np.full(min(gap_steps, hold_steps), last_age)
            ages = np.concatenate([ages, held_ages, np.arange(last_age, history)])
    return np.asarray(ages[compute_reflected_ages(np.array([len(ages)]), history)[0]])
