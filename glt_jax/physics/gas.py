"""Methane as an ideal gas."""

import numpy as np

type Quantity = np.ndarray | float

ATMOSPHERIC_PRESSURE = 101_325.0  # Pa
GAS_TEMPERATURE = 24.5  # C, in the pipe and after release
BACKGROUND_CONCENTRATION = 2.0  # ppm
HEAT_CAPACITY_RATIO = 1.31
MOLAR_MASS = 16.043  # g/mol

_ZERO_CELSIUS = 273.15  # K
_SPECIFIC_GAS_CONSTANT = 8.314462 / 0.016043  # J/(kg K)


def compute_density(pressure: float, temperature: float) -> float:
    """Returns the density in kg/m3 at an absolute ``pressure`` in Pa and a ``temperature`` in C."""
    return pressure / (_SPECIFIC_GAS_CONSTANT * (temperature + _ZERO_CELSIUS))


def compute_air_pressure(elevation: float) -> float:
    """Returns the standard atmosphere's pressure in Pa, ``elevation`` metres above sea level."""
    return ATMOSPHERIC_PRESSURE * (1 - 2.25577e-5 * elevation) ** 5.25588


def convert_to_ppm_flow(mass_flow: Quantity) -> Quantity:
    """Converts kg/h to ppm m3/h at atmospheric pressure."""
    return 1e6 * mass_flow / compute_density(ATMOSPHERIC_PRESSURE, GAS_TEMPERATURE)
