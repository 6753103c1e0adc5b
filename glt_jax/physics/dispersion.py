"""The plume of `glt_jax.physics.plume` between any source and sensor, as a JAX function."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from glt_jax.physics.plume import compute_gaussian_plume

type Scalar = float | jax.Array

_MIN_DISTANCE = 1.0  # m. A sensor may be mounted on a source.
_REFERENCE_SPEED = 2.0  # m/s


class Dispersion(NamedTuple):
    """How a plume spreads. The defaults were fitted to METEC's week of 1-minute readings.

    With the wind speed ``u``, the distance ``r`` and the convection ``w``, the plume's standard
    deviations in radians are the root sums of squares of

    - lateral: ``lateral_spread``, ``(meander_speed + w convective_meander_speed) / u`` and
      ``source_width / r``;
    - vertical: ``vertical_spread (u / 2) ** mixing_exponent``, ``w convective_speed / u`` and
      ``source_depth / r``.

    Speeds are in m/s and lengths in metres. ``u`` is the root sum of squares of the measured speed
    and ``min_wind_speed``. ``gain`` multiplies the concentration.
    """

    lateral_spread: Scalar = 0.14
    meander_speed: Scalar = 0.43
    convective_meander_speed: Scalar = 0.0668
    source_width: Scalar = 3.26
    vertical_spread: Scalar = 0.0989
    convective_speed: Scalar = 0.58
    source_depth: Scalar = 0.87
    min_wind_speed: Scalar = 0.161
    gain: Scalar = 1.8
    mixing_exponent: Scalar = 0.364


def compute_plume_sensitivity(
    dispersion: Dispersion,
    ppm_flow: Scalar,
    source_positions: jax.Array,
    sensor_positions: jax.Array,
    wind_speed: jax.Array,
    wind_direction: jax.Array,
    convection: jax.Array,
) -> jax.Array:
    """Computes the mean excess in ppm that 1 kg/h from each source gives at each sensor.

    Args:
        dispersion: The plume's parameters.
        ppm_flow: The volume flow of 1 kg/h of the gas, in ppm m3/h.
        source_positions: East, north and height in metres, ``[sources, 3]``.
        sensor_positions: Likewise, ``[sensors, 3]``.
        wind_speed: In m/s, a scalar.
        wind_direction: In compass degrees, blowing from, a scalar.
        convection: From 0 at night to 1 with the sun at the zenith, a scalar.

    Returns:
        ``[sources, sensors]``.
    """
    sources, sensors = source_positions[:, None], sensor_positions[None]
    east, north = sensors[..., 0] - sources[..., 0], sensors[..., 1] - sources[..., 1]
    distance = jnp.sqrt(jnp.maximum(east**2 + north**2, _MIN_DISTANCE**2))
    angle = (jnp.arctan2(east, north) - jnp.radians(wind_direction)) % (2 * jnp.pi) - jnp.pi
    speed = jnp.sqrt(wind_speed**2 + dispersion.min_wind_speed**2)
    meander_speed = dispersion.meander_speed + convection * dispersion.convective_meander_speed
    lateral_variance = (
        dispersion.lateral_spread**2
        + (meander_speed / speed) ** 2
        + (dispersion.source_width / distance) ** 2
    )
    vertical_variance = (
        (dispersion.vertical_spread * (speed / _REFERENCE_SPEED) ** dispersion.mixing_exponent) ** 2
        + (convection * dispersion.convective_speed / speed) ** 2
        + (dispersion.source_depth / distance) ** 2
    )
    return compute_gaussian_plume(
        dispersion.gain * ppm_flow,
        speed,
        angle,
        distance,
        lateral_spread=jnp.sqrt(lateral_variance),
        vertical_spread=jnp.sqrt(vertical_variance),
        source_height=sources[..., 2],
        sensor_height=sensors[..., 2],
        xp=jnp,
    )
