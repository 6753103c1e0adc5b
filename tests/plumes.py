"""A simulated site whose plumes come from a Cartesian formula that the package does not use."""

import numpy as np
import pandas as pd

SENSOR_NAMES = [f"ch4_{number}" for number in range(1, 9)]
_BEARINGS = np.arange(8) * np.pi / 4
SENSOR_POSITIONS = np.column_stack([50 * np.sin(_BEARINGS), 50 * np.cos(_BEARINGS), np.full(8, 2)])
SOURCES = {"tank": (-20, 10, 2), "=well": (20, 15, 2), "flare": (5, -22, 2)}
NOISE = 0.01  # The median absolute step change, in ppm.
_METHANE_DENSITY = 0.678  # kg/m3, at sea level and 15 C


def make_site_json(**options):
    """Returns the site in the format of `data.geometry`."""

    def list_points(positions_by_name):
        return [
            {"name": name, "east": float(east), "north": float(north), "height": float(height)}
            for name, (east, north, height) in positions_by_name
        ]

    sensors = list_points(zip(SENSOR_NAMES, SENSOR_POSITIONS, strict=True))
    return {"sensors": sensors, "sources": list_points(SOURCES.items())} | options


def simulate_readings(step_count, leaks, turn_degrees=1.5):
    """Returns 1-minute rows in a gusty wind that starts from the north and turns steadily.

    Each leak is a position, a rate in kg/h and a slice of steps.
    """
    rng = np.random.default_rng(0)
    speed = rng.uniform(2, 4, step_count)
    direction = turn_degrees * np.arange(step_count) + rng.normal(0, 15, step_count)
    sine, cosine = np.sin(np.radians(direction))[:, None], np.cos(np.radians(direction))[:, None]
    gas = rng.normal(2, NOISE / 0.954, (step_count, 8))
    for position, rate, steps in leaks:
        east, north, _ = (SENSOR_POSITIONS - position).T
        downwind = np.maximum(-east * sine - north * cosine, 0.01)
        crosswind = east * cosine - north * sine
        sigma_y, sigma_z = 0.2 * downwind, 0.11 * downwind
        kg_per_m3 = rate / 3600 / (2 * np.pi * speed[:, None] * sigma_y * sigma_z)
        kg_per_m3 *= np.exp(-0.5 * (crosswind / sigma_y) ** 2)
        kg_per_m3 *= 1 + np.exp(-0.5 * (4 / sigma_z) ** 2)  # Both heights are 2 m.
        turbulence = rng.lognormal(-0.18, 0.6, gas.shape)
        gas[steps] += (1e6 * kg_per_m3 / _METHANE_DENSITY * turbulence)[steps]
    return pd.DataFrame(
        {
            "time": pd.date_range("2024-06-01", periods=step_count, freq="min", tz="UTC"),
            **dict(zip(SENSOR_NAMES, gas.T, strict=True)),
            "wind_speed": speed,
            "wind_direction": direction % 360,
        }
    )
