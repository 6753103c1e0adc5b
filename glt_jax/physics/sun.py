"""The sun's elevation, which drives convective mixing."""

import numpy as np

_AXIAL_TILT = np.radians(23.44)
_DAYS_PER_YEAR = 365.2422
_DAYS_AFTER_SOLSTICE = 10  # At the Unix epoch.
_DAY_MICROSECONDS = 86_400_000_000


def compute_elevation_sine(times: np.ndarray, latitude: float, longitude: float) -> np.ndarray:
    """Computes the sine of the solar elevation, to within about 4 degrees.

    Args:
        times: UTC, in microseconds since the Unix epoch, ``[steps]``.
        latitude: In degrees north.
        longitude: In degrees east.
    """
    days = times / _DAY_MICROSECONDS
    declination = -_AXIAL_TILT * np.cos(2 * np.pi * (days + _DAYS_AFTER_SOLSTICE) / _DAYS_PER_YEAR)
    hour_angle = 2 * np.pi * (days % 1 - 0.5) + np.radians(longitude)
    sine = np.sin(np.radians(latitude)) * np.sin(declination)
    return sine + np.cos(np.radians(latitude)) * np.cos(declination) * np.cos(hour_angle)
