"""Estimates the wind vane's offset and each sensor's noise from unlabelled steps, one at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glt_jax.attribution.likelihood import (
    MIN_LEAK_RATE,
    RATES,
    Observation,
    PlumeModel,
    compute_log_likelihood,
    compute_period_weight,
    predict_unit_response,
)

_VANE_OFFSETS = np.linspace(-40, 40, 21, dtype=np.float32)  # degrees
_VANE_PRIOR_STD = 10.0  # degrees
_VANE_MEMORY_WEIGHT = 200.0  # About 80 hours of leaks. Older evidence decays: a vane can be moved.
_NOISE_STEP = 0.005  # The change of the noise's logarithm in a minute of clean air.
_LOG_NOISE_RANGE = np.log([1 / 4, 8])
# The plume model's own errors are of this size, however precise or smoothed the readings are.
MIN_NOISE = 0.008  # ppm


class Calibration[Array: (np.ndarray, jax.Array)](NamedTuple):
    """What is known of the instruments.

    Attributes:
        vane_evidence: The accumulated log likelihood of each candidate offset, ``[offsets]``.
        log_noise_ratios: Of each channel's noise to that of all sensors in training,
            ``[channels]``.
    """

    vane_evidence: Array
    log_noise_ratios: Array


def make_initial_calibration(channel_count: int) -> Calibration:
    """Returns the calibration before any step."""
    return Calibration(
        np.zeros(len(_VANE_OFFSETS), np.float32), np.zeros(channel_count, np.float32)
    )


def estimate_vane_offset(calibration: Calibration) -> jax.Array:
    """Returns the posterior mean of the degrees to add to the wind direction."""
    log_prior = -0.5 * (_VANE_OFFSETS / _VANE_PRIOR_STD) ** 2
    return (jax.nn.softmax(calibration.vane_evidence + log_prior) * _VANE_OFFSETS).sum()


def update_vane_evidence(
    calibration: Calibration, model: PlumeModel, observation: Observation, leak: jax.Array
) -> Calibration:
    """Adds the likelihood of each offset at the likeliest source and its rate, as online EM does.

    Args:
        calibration: From the earlier steps.
        model: The site's constants.
        observation: One step.
        leak: `FilterState.leak` after that step.
    """
    on_site = jnp.where((RATES >= MIN_LEAK_RATE)[None], leak[:-1], 0)
    source = on_site.sum(axis=1).argmax()
    probability = on_site[source].sum()
    rate = jnp.exp((on_site[source] * np.log(RATES)).sum() / (probability + 1e-12))
    source_model = model._replace(
        source_positions=jnp.asarray(model.source_positions)[source][None]
    )
    responses = jax.vmap(predict_unit_response, (None, None, 0), out_axes=-1)(
        source_model, observation, jnp.asarray(_VANE_OFFSETS, observation.excess.dtype)
    )
    weight = probability * compute_period_weight(model.step_minutes)
    evidence = (1 - weight / _VANE_MEMORY_WEIGHT) * calibration.vane_evidence
    evidence += weight * compute_log_likelihood(model, observation, rate * responses[0])
    return calibration._replace(vane_evidence=evidence - evidence.max())


def update_noise(
    calibration: Calibration, model: PlumeModel, observation: Observation, p_clean: jax.Array
) -> Calibration:
    """Moves each channel's noise towards the median of its absolute changes in clean air.

    Args:
        calibration: From the earlier steps.
        model: The site's constants, with the current noise.
        observation: One step. Without wind it is ignored, since a leak would pass for clean air.
        p_clean: The probability of no leak in that step.
    """
    direction = jnp.nan_to_num(jnp.sign(observation.change - model.noise))
    step = jnp.where(observation.has_wind, _NOISE_STEP * jnp.minimum(model.step_minutes, 5), 0)
    ratios = calibration.log_noise_ratios + step * p_clean * direction
    return calibration._replace(log_noise_ratios=jnp.clip(ratios, *_LOG_NOISE_RANGE.tolist()))
