"""A hidden Markov filter over no leak and each source and rate, as pure JAX functions.

When no sensor is downwind of a source, its likelihood is flat and its state persists.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glt_jax.attribution.calibration import (
    MIN_NOISE,
    Calibration,
    estimate_vane_offset,
    update_noise,
    update_vane_evidence,
)
from glt_jax.attribution.likelihood import (
    MIN_LEAK_RATE,
    MINUTE_WEIGHT,
    RATES,
    Observation,
    PlumeModel,
    compute_log_ratios,
    predict_unit_response,
)

_MEAN_STATE_MINUTES = 240.0  # Between the start and the end of a leak, or between two leaks.
_RATE_STEP_PROBABILITY = 0.01  # For a minute, and for each direction.
_FEATURE_RATES = np.array([0, 0.25, 1])  # kg/h
_MIN_OFF_SITE_CHANNELS = 3  # With fewer, gas at all sensors is no evidence of its origin.


class FilterState[Array: (np.ndarray, jax.Array)](NamedTuple):
    """The belief after one step.

    Attributes:
        no_leak: The probability of no leak, a scalar.
        leak: The probability of each source and rate, ``[sources + 1, rates]``.
        calibration: What is known of the vane and the sensors.
    """

    no_leak: Array
    leak: Array
    calibration: Calibration


class FilterOutput[Array: (np.ndarray, jax.Array)](NamedTuple):
    """The results of one step, or of many along a leading axis.

    Attributes:
        log_ratios: From `compute_log_ratios`, ``[sources + 1, rates]``.
        p_leak: The probability of a leak of at least 0.15 kg/h, or of off-site gas.
        vane_offset: The degrees that were added to the wind direction.
        noise: The noise that was assumed, as `PlumeModel.noise`.
        features: The network's inputs, ``[8]``: see `_compute_features`.
    """

    log_ratios: Array
    p_leak: Array
    vane_offset: Array
    noise: Array
    features: Array


def make_initial_state(source_count: int, calibration: Calibration) -> FilterState:
    """Returns the state with no leak."""
    leak = np.zeros((source_count + 1, len(RATES)), np.float32)
    return FilterState(np.ones((), np.float32), leak, calibration)


def compute_source_prior(model: PlumeModel) -> np.ndarray:
    """Returns the probability that new gas is from each source, ``[sources + 1]``."""
    weights = np.ones(len(model.source_positions) + 1, np.float32)
    if len(model.channel_positions) < _MIN_OFF_SITE_CHANNELS:
        weights[-1] = 0
    return weights / weights.sum()


def update_filter(
    model: PlumeModel, known_offset: jax.Array | None, state: FilterState, observation: Observation
) -> tuple[FilterState, FilterOutput]:
    """Advances the filter by one step.

    Args:
        model: The site's constants.
        known_offset: The vane's offset in degrees, or None to estimate it from earlier steps.
        state: The belief after the previous step.
        observation: This step's readings.
    """
    calibration = state.calibration
    noise = model.noise * jnp.exp(calibration.log_noise_ratios)
    model = model._replace(noise=jnp.maximum(noise, MIN_NOISE))
    offset = estimate_vane_offset(calibration) if known_offset is None else known_offset
    response = predict_unit_response(model, observation, offset)
    log_ratios = compute_log_ratios(model, observation, response, jnp.zeros_like(response[0]))
    no_leak, leak = _predict_belief(model, state)
    exponents = MINUTE_WEIGHT * jnp.minimum(model.step_minutes, 1) * log_ratios
    # The lower limit keeps the total positive where the likeliest state has no prior probability.
    largest = jnp.maximum(exponents.max(), 0)
    no_leak *= jnp.exp(jnp.maximum(-largest, -60))
    leak *= jnp.exp(jnp.maximum(exponents - largest, -60))
    total = no_leak + leak.sum()
    state = state._replace(no_leak=no_leak / total, leak=leak / total)
    p_leak = state.leak[:, RATES >= MIN_LEAK_RATE].sum()
    if known_offset is None:
        calibration = update_vane_evidence(calibration, model, observation, state.leak)
    calibration = update_noise(calibration, model, observation, 1 - p_leak)
    features = _compute_features(model, state, response)
    output = FilterOutput(log_ratios, p_leak, offset, model.noise, features)
    return state._replace(calibration=calibration), output


@jax.jit
def run_filter(
    model: PlumeModel,
    known_offset: jax.Array | None,
    state: FilterState,
    observations: Observation,
    step_count: jax.Array | int,
) -> tuple[FilterState, FilterOutput]:
    """Applies `update_filter` to the first ``step_count`` of ``observations``.

    The rest are padding, which lets recordings of any length share one compiled function.
    """

    def scan_step(
        state: FilterState, item: tuple[jax.Array, Observation]
    ) -> tuple[FilterState, FilterOutput]:
        index, observation = item
        new_state, output = update_filter(model, known_offset, state, observation)

        def select_value(new: jax.Array, old: jax.Array) -> jax.Array:
            return jnp.where(index < step_count, new.astype(old.dtype), old)

        return jax.tree.map(select_value, new_state, state), output

    return jax.lax.scan(scan_step, state, (jnp.arange(len(observations.excess)), observations))


def _predict_belief(model: PlumeModel, state: FilterState) -> tuple[jax.Array, jax.Array]:
    """Applies one step's transitions: a leak starts, stops, or moves to a neighbouring rate."""
    minutes = jnp.minimum(model.step_minutes, 30)
    switch_probability = minutes / _MEAN_STATE_MINUTES
    padded = jnp.pad(state.leak, ((0, 0), (1, 1)), mode="edge")
    diffusion = padded[:, :-2] - 2 * state.leak + padded[:, 2:]
    leak = (1 - switch_probability) * (state.leak + minutes * _RATE_STEP_PROBABILITY * diffusion)
    leak += switch_probability * state.no_leak * compute_source_prior(model)[:, None] / len(RATES)
    no_leak = (1 - switch_probability) * state.no_leak + switch_probability * state.leak.sum()
    return no_leak, leak


def _compute_features(model: PlumeModel, state: FilterState, response: jax.Array) -> jax.Array:
    """Summarises the belief in on-site leaks, with values of about unit size.

    Returns:
        The logits of a rate of at least each of `_FEATURE_RATES`, the expected log rate, the top
        source's probability and the expected peak sensitivity. The last two values are the
        expected position of the source in metres, or 0 with no leak.
    """
    on_site = state.leak[:-1]
    by_rate, by_source = on_site.sum(axis=0), on_site.sum(axis=1)
    is_above = _FEATURE_RATES[:, None] <= RATES[None]
    above = jnp.where(is_above, by_rate[None], 0).sum(axis=1)
    below = jnp.where(is_above, 0, by_rate[None]).sum(axis=1) + state.no_leak + state.leak[-1].sum()
    source_weights = by_source / (by_source.sum() + 1e-20)
    summaries = [
        2 * (by_rate * np.log(RATES)).sum(),
        source_weights.max(),
        jnp.log1p((source_weights * response[:-1, 0].max(axis=1)).sum()),
    ]
    position = (by_source[:, None] * model.source_positions[:, :2]).sum(axis=0)
    return jnp.concatenate(
        [jnp.log((above + 1e-6) / (below + 1e-6)) / 4, jnp.stack(summaries), position]
    )
