"""The Gaussian plume, and its simulated case: a release at ground level, measured 20 m away."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from glt_jax.physics.gas import Quantity, convert_to_ppm_flow

_SENSOR_DISTANCE = 20.0  # m
# The plume's standard deviations, in metres for each metre downwind.
_LATERAL_SPREAD = 0.11
_VERTICAL_SPREAD = 0.07
# Turbulence is a log-normal factor. A log-mean of -std**2 / 2 gives it a mean of 1.
_TURBULENCE_LOG_STD = 0.6
_TURBULENCE_LOG_MEAN = -0.18


def compute_gaussian_plume(
    ppm_flow: Any,
    wind_speed: Any,
    angle: Any,
    distance: Any,
    *,
    lateral_spread: Any,
    vertical_spread: Any,
    source_height: Any = 0.0,
    sensor_height: Any = 0.0,
    xp: ModuleType = np,
) -> Any:
    """Computes the mean excess in ppm of a plume that the ground reflects. The arrays broadcast.

    Args:
        ppm_flow: The release, in ppm m3/h.
        wind_speed: In m/s.
        angle: Between the sensor and the plume's axis, in radians from -pi to pi.
        distance: From the source to the sensor, in metres.
        lateral_spread: The plume's standard deviation, in metres for each metre of ``distance``.
        vertical_spread: Likewise.
        source_height: In metres.
        sensor_height: In metres.
        xp: ``numpy`` or ``jax.numpy``.
    """
    cross_section = math.pi * lateral_spread * vertical_spread * distance**2  # m2
    axis_excess = ppm_flow / (3600 * wind_speed * cross_section)
    depth = vertical_spread * distance
    direct = xp.exp(-(((sensor_height - source_height) / depth) ** 2) / 2)
    reflected = xp.exp(-(((sensor_height + source_height) / depth) ** 2) / 2)
    return axis_excess * xp.exp(-((angle / lateral_spread) ** 2) / 2) * ((direct + reflected) / 2)


def compute_plume_excess(
    release_rate: Quantity, wind_speed: Quantity, angle: Quantity, meander: Quantity = 0.0
) -> Quantity:
    """Computes the mean concentration at a sensor. The arguments broadcast together.

    Args:
        release_rate: In kg/h.
        wind_speed: In m/s.
        angle: Between the sensor and the plume's axis, in radians from -pi to pi.
        meander: The standard deviation of the wind direction within one reading, in radians.

    Returns:
        The concentration above background, in ppm.
    """
    return compute_gaussian_plume(
        convert_to_ppm_flow(release_rate),
        wind_speed,
        angle,
        _SENSOR_DISTANCE,
        lateral_spread=np.hypot(_LATERAL_SPREAD, meander),
        vertical_spread=_VERTICAL_SPREAD,
    )


def sample_plume_excess(
    release_rate: np.ndarray,
    wind_speed: np.ndarray,
    angle: np.ndarray,
    meander: Quantity,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draws turbulent concentrations whose mean is `compute_plume_excess`.

    Args:
        release_rate: In kg/h, ``[steps]``.
        wind_speed: In m/s, ``[steps]``.
        angle: Between the sensor and the plume's axis, in radians of any size, ``[steps]``.
        meander: As in `compute_plume_excess`, a scalar or ``[steps]``.
        rng: The source of the turbulence.

    Returns:
        The concentration above background, in ppm, ``[steps]``.
    """
    wrapped_angle = (angle + np.pi) % (2 * np.pi) - np.pi
    mean_excess = compute_plume_excess(release_rate, wind_speed, wrapped_angle, meander)
    noise = rng.standard_normal(len(release_rate))
    return np.asarray(mean_excess * np.exp(_TURBULENCE_LOG_MEAN + _TURBULENCE_LOG_STD * noise))
