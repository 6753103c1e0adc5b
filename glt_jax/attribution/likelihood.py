"""The likelihood of one step's readings for each source and rate, as pure JAX functions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glt_jax.physics.dispersion import Dispersion, Scalar, compute_plume_sensitivity

RATES = np.geomspace(0.1, 25.6, 17)  # kg/h
MIN_LEAK_RATE = 0.15  # kg/h. Lower rates explain sensor noise.
WIND_LAG_COUNT = 3
# Sensors' errors are correlated, so a minute's log likelihood counts by this factor.
MINUTE_WEIGHT = 0.4
# They also persist for about ten minutes, which matters to a sum over a long period.
_ERROR_MINUTES = 10
_DEGREES_OF_FREEDOM = 4
# Added to each observation before its logarithm, in multiples of the sensors' noise.
_EXCESS_OFFSET, _CHANGE_OFFSET = 4.5, 0.9
# Maps `RATES` to the excess of gas from outside the site: 0.1 to 25.6 ppm in a wind of 2 m/s.
_OFF_SITE_FLUX = 2.0  # ppm m/s
_OFF_SITE_SHARE = 0.5  # Of the steps in which the wind brings that gas to the site.


class Errors(NamedTuple):
    """How readings scatter about the plume. The defaults were fitted with `Dispersion`'s.

    Attributes:
        lag_weight: The weight of the previous minute's wind in this minute's plume.
        excess_floor: The typical excess in clean air, in multiples of the sensors' noise.
        excess_clean_scale: The scale of the excess's logarithm in clean air.
        excess_plume_scale: The same in a plume.
        change_floor: As ``excess_floor``, for the change. The next two are analogous.
        change_gain: The typical change as a fraction of the plume's concentration.
        miss_odds: The odds that the plume misses a sensor in one step.
        miss_gain: The fraction of the plume's concentration that then reaches the sensor.
    """

    lag_weight: Scalar = 0.392
    excess_floor: Scalar = 3.78
    excess_clean_scale: Scalar = 0.455
    excess_plume_scale: Scalar = 0.922
    change_floor: Scalar = 0.973
    change_clean_scale: Scalar = 0.401
    change_plume_scale: Scalar = 1.06
    change_gain: Scalar = 0.787
    miss_odds: Scalar = 0.765
    miss_gain: Scalar = 0.0156


class PlumeModel(NamedTuple):
    """The constants of one site, as a JAX tree.

    Attributes:
        source_positions: In metres, ``[sources, 3]``.
        channel_positions: As `Geometry.channel_positions`.
        ppm_flow: The volume flow of 1 kg/h of the gas, in ppm m3/h.
        noise: Each channel's median absolute step change in clean air, in ppm, ``[channels]``.
        step_minutes: The time step.
    """

    dispersion: Dispersion
    errors: Errors
    source_positions: jax.Array
    channel_positions: jax.Array
    ppm_flow: Scalar
    noise: jax.Array
    step_minutes: Scalar


class Observation[Array: (np.ndarray, jax.Array)](NamedTuple):
    """One step's readings, or those of many along a leading axis. NaN marks a missing one.

    Attributes:
        excess: The concentration minus its trailing minimum in ppm, ``[channels]``.
        change: Its absolute change since the previous step in ppm, ``[channels]``.
        wind_speed: In m/s, at this step and the two before it, ``[WIND_LAG_COUNT]``.
        wind_direction: In compass degrees, blowing from, likewise.
        convection: From 0 at night to 1 with the sun at the zenith, a scalar.
    """

    excess: Array
    change: Array
    wind_speed: Array
    wind_direction: Array
    convection: Array

    @property
    def has_wind(self) -> Array:
        """Whether the step has a wind speed and direction."""
        total = self.wind_speed[..., 0] + self.wind_direction[..., 0]
        return ~total.__array_namespace__().isnan(total)


def compute_period_weight(step_minutes: Scalar) -> Scalar:
    """Returns the factor of each step's log likelihood in a sum over many steps."""
    minimum = jnp.minimum if isinstance(step_minutes, jax.Array) else min
    return MINUTE_WEIGHT * minimum(step_minutes / _ERROR_MINUTES, 1.0)


def compute_channel_sensitivity(
    model: PlumeModel, wind_speed: jax.Array, wind_direction: jax.Array, convection: jax.Array
) -> jax.Array:
    """Computes ppm per kg/h, ``[sources, channels]``, from the scalar weather of one step."""
    sensitivity = compute_plume_sensitivity(
        model.dispersion,
        model.ppm_flow,
        model.source_positions,
        model.channel_positions.reshape(-1, 3),
        wind_speed,
        wind_direction,
        convection,
    )
    return sensitivity.reshape(-1, *model.channel_positions.shape[:2]).max(axis=-1)


def predict_unit_response(
    model: PlumeModel, observation: Observation, vane_offset: Scalar
) -> jax.Array:
    """Predicts the excess and the change for a rate of 1 kg/h.

    Args:
        model: The site's constants.
        observation: One step, of which only the weather is read.
        vane_offset: The degrees to add to the wind direction.

    Returns:
        The excess and the change in ppm, ``[sources + 1, 2, channels]``. The last source is gas
        from outside the site, which reaches all sensors alike.
    """
    speed = jnp.nan_to_num(observation.wind_speed, nan=1.0)
    direction = jnp.nan_to_num(observation.wind_direction) + vane_offset
    on_site = jax.vmap(compute_channel_sensitivity, (None, 0, 0, None))(
        model, speed, direction, observation.convection
    )
    off_site = _OFF_SITE_FLUX / jnp.sqrt(speed**2 + model.dispersion.meander_speed**2)
    off_site = jnp.broadcast_to(off_site[:, None, None], on_site[:, :1].shape)
    plumes = jnp.concatenate([on_site, off_site], axis=1)
    lag_weight = model.errors.lag_weight / jnp.maximum(model.step_minutes, 1)
    current, previous = (1 - lag_weight) * plumes[:-1] + lag_weight * plumes[1:]
    return jnp.stack([current, model.errors.change_gain * (current + previous) / 2], axis=1)


def compute_log_likelihood(
    model: PlumeModel, observation: Observation, response: jax.Array
) -> jax.Array:
    """Computes the log likelihood of one step, up to a constant.

    The logarithm of each observation has a Student's t distribution about that of its prediction.
    The plume may miss any sensor. A missing reading contributes 0, as does a step without wind.

    Args:
        model: The site's constants.
        observation: One step.
        response: The predicted excess and change in ppm, ``[2, channels, hypotheses]``.

    Returns:
        ``[hypotheses]``.
    """
    errors = model.errors

    def compute_density(
        observed: jax.Array, predicted: jax.Array, offset: float, *parameters: Scalar
    ) -> jax.Array:
        floor, clean_scale, plume_scale = parameters
        noise = model.noise[:, None]
        predicted = predicted / noise
        scale = clean_scale + (plume_scale - clean_scale) * predicted / (predicted + floor)
        ratio = (jnp.nan_to_num(observed) / noise + offset) / (predicted + floor + offset)
        kernel = 1 + (jnp.log(ratio) / scale) ** 2 / _DEGREES_OF_FREEDOM
        density = jax.lax.rsqrt(kernel) ** (_DEGREES_OF_FREEDOM + 1) / scale
        return jnp.where(observation.has_wind & ~jnp.isnan(observed), density, 1)

    def compute_joint_density(gain: Scalar) -> jax.Array:
        return compute_density(
            observation.excess[:, None],
            gain * response[0],
            _EXCESS_OFFSET,
            errors.excess_floor,
            errors.excess_clean_scale,
            errors.excess_plume_scale,
        ) * compute_density(
            observation.change[:, None],
            gain * response[1],
            _CHANGE_OFFSET,
            errors.change_floor,
            errors.change_clean_scale,
            errors.change_plume_scale,
        )

    mixture = compute_joint_density(1.0) + errors.miss_odds * compute_joint_density(
        errors.miss_gain
    )
    return jnp.log(mixture / (1 + errors.miss_odds)).sum(axis=0)


def compute_log_ratios(
    model: PlumeModel, observation: Observation, unit_response: jax.Array, other_response: jax.Array
) -> jax.Array:
    """Computes the log likelihood ratio of each source and rate against no such leak.

    Args:
        model: The site's constants.
        observation: One step.
        unit_response: From `predict_unit_response`.
        other_response: The response to other leaks, in both hypotheses, ``[2, channels]``.

    Returns:
        ``[sources + 1, rates]``.
    """
    responses = jnp.moveaxis(unit_response, 0, -1)[..., None] * RATES[None, None, None]
    other_response = other_response[..., None]
    leak = compute_log_likelihood(
        model, observation, jax.lax.collapse(responses, 2) + other_response
    )
    ratios = leak - compute_log_likelihood(model, observation, other_response)
    ratios = ratios.reshape(-1, len(RATES))
    off_site = jnp.logaddexp(np.log(_OFF_SITE_SHARE) + ratios[-1], np.log(1 - _OFF_SITE_SHARE))
    return ratios.at[-1].set(off_site)
