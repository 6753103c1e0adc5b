"""A methane pipe: the flow through a hole in it, and the pressure drop along it."""

import math

from glt_jax.physics.gas import (
    ATMOSPHERIC_PRESSURE,
    GAS_TEMPERATURE,
    HEAT_CAPACITY_RATIO,
    Quantity,
    compute_density,
)

GAUGE_PRESSURE = 300_000.0  # Pa
NOMINAL_FLOW = 60.0  # standard m3/h

_ABSOLUTE_PRESSURE = GAUGE_PRESSURE + ATMOSPHERIC_PRESSURE  # Pa
_DENSITY = compute_density(_ABSOLUTE_PRESSURE, GAS_TEMPERATURE)  # kg/m3
_STANDARD_DENSITY = compute_density(ATMOSPHERIC_PRESSURE, 15.0)  # kg/m3
_DISCHARGE_COEFFICIENT = 0.8
_DIAMETER = 0.025  # m
_LENGTH = 100.0  # m
_DARCY_FRICTION_FACTOR = 0.025


def compute_leak_rate(hole_diameter: Quantity) -> Quantity:
    """Returns the choked flow in kg/h through a hole of ``hole_diameter`` mm."""
    gamma = HEAT_CAPACITY_RATIO
    choking_factor = (2 / (gamma + 1)) ** ((gamma + 1) / (gamma - 1))
    mass_flux = math.sqrt(gamma * _ABSOLUTE_PRESSURE * _DENSITY * choking_factor)  # kg/(m2 s)
    hole_radius = hole_diameter / 2000  # m
    return 3600 * _DISCHARGE_COEFFICIENT * math.pi * hole_radius**2 * mass_flux


def compute_pressure_drop(demand: Quantity, leak_rate: Quantity) -> Quantity:
    """Computes the Darcy-Weisbach pressure drop along the pipe.

    Args:
        demand: The flow delivered at the outlet, in standard m3/h.
        leak_rate: The flow through a hole at the midpoint, in kg/h.

    Returns:
        The pressure drop in Pa.
    """
    delivered = demand * _STANDARD_DENSITY  # kg/h
    mean_square_flow = (delivered**2 + (delivered + leak_rate) ** 2) / 2 / 3600**2  # (kg/s)^2
    area = math.pi * (_DIAMETER / 2) ** 2
    loss_coefficient = _DARCY_FRICTION_FACTOR * _LENGTH / _DIAMETER
    return loss_coefficient * mean_square_flow / (2 * _DENSITY * area**2)
