"""A simulated substitute for the paper's private test rig. docs/data.md describes it.

All the processes draw from one generator, so reordering two draws changes a seed's data.
"""

import numpy as np
import pandas as pd

from glt_jax.errors import InputError
from glt_jax.physics import gas, pipe
from glt_jax.physics.lag import apply_lag
from glt_jax.physics.plume import sample_plume_excess
from glt_jax.physics.room import compute_room_excess

SITES = ("enclosed", "outdoor")
MAX_SAMPLES = 10_000_000
_STEP_MINUTES = 5
_STEPS_PER_DAY = 24 * 60 // _STEP_MINUTES
_HOLE_DIAMETERS = np.array([0.0, 0.5, 1.0])  # mm, indexed by label
_OUTDOOR_SENSOR_COUNT = 8
_SENSOR_LAG_MINUTES = 1.5
_MEAN_AMBIENT = 11  # C


def simulate(site: str = "enclosed", samples: int = 120_000, seed: int = 0) -> pd.DataFrame:
    """Simulates a methane pipe that leaks about once a week.

    Args:
        site: "enclosed" for one sensor in a room, or "outdoor" for a ring of eight sensors.
        samples: The number of rows, five minutes apart.
        seed: Seeds every random process.

    Returns:
        The readings. ``label`` is 0 (no leak), 1 (a 0.5 mm hole) or 2 (a 1.0 mm hole).

    Raises:
        InputError: An argument is out of range.
    """
    if site not in SITES:
        raise InputError(f"site must be one of {', '.join(SITES)}, got {site!r}.")
    if not 1 <= samples <= MAX_SAMPLES:
        raise InputError(f"samples must be between 1 and {MAX_SAMPLES:,}, got {samples}.")
    if seed < 0:
        raise InputError(f"seed must be non-negative, got {seed}.")
    rig = _Rig(samples, np.random.default_rng(seed))
    labels = rig.draw_leak_labels()
    leak_rate = pipe.compute_leak_rate(_HOLE_DIAMETERS[labels])
    valve_state, vent_rate = rig.simulate_valve()
    ambient = _MEAN_AMBIENT - 10 * rig.annual_cycle - 5 * rig.daily_cycle
    ambient += 3 * rig.draw_drift(2 * _STEPS_PER_DAY)
    load = 0.95 + 0.1 * valve_state - 0.03 * rig.daily_cycle
    load += 0.02 * rig.draw_piecewise_constant(_STEPS_PER_DAY / 2)
    demand = pipe.NOMINAL_FLOW * load
    pressure = pipe.GAUGE_PRESSURE - pipe.compute_pressure_drop(demand, leak_rate)
    pressure += 150 * rig.draw_drift(36)
    temperature = gas.GAS_TEMPERATURE + 0.03 * (ambient - _MEAN_AMBIENT) + 0.1 * rig.draw_drift(12)
    simulate_site = rig.simulate_enclosed_site if site == "enclosed" else rig.simulate_outdoor_site
    return pd.DataFrame(
        {
            "time": pd.date_range("2024-01-01", periods=samples, freq="5min", tz="UTC", unit="s"),
            **simulate_site(leak_rate + vent_rate, ambient),
            "temperature": rig.add_noise(temperature, 0.03).round(2),
            "pressure": rig.add_noise(pressure, 40).round(-1),
            "ambient_temperature": rig.add_noise(ambient, 0.1).round(1),
            "flow": rig.add_noise(demand, 0.2).round(1),
            "valve": valve_state,
            "label": labels,
        }
    )


class _Rig:
    """The random processes of one simulation. Arrays are ``[samples]``, and times are in steps."""

    def __init__(self, sample_count: int, rng: np.random.Generator) -> None:
        self.sample_count = sample_count
        self.rng = rng
        days = np.arange(sample_count) / _STEPS_PER_DAY
        self.daily_cycle = np.cos(2 * np.pi * (days - 0.125))  # 1 at 03:00
        self.annual_cycle = np.cos(2 * np.pi * (days - 15) / 365.25)  # 1 in mid-January

    def add_noise(self, signal: gas.Quantity, std: gas.Quantity) -> np.ndarray:
        """Adds white Gaussian noise with the standard deviation ``std``."""
        return signal + std * self.rng.standard_normal(self.sample_count)

    def draw_events(self, mean_interval: float) -> np.ndarray:
        """Draws a Bernoulli process that is True once in ``mean_interval`` steps on average."""
        return self.rng.random(self.sample_count) < 1 / mean_interval

    def draw_drift(self, time_constant: float) -> np.ndarray:
        """Draws a stationary AR(1) process with unit variance."""
        autocorrelation = np.exp(-1 / time_constant)
        innovations = self.rng.standard_normal(self.sample_count)
        innovations[1:] *= np.sqrt((1 + autocorrelation) / (1 - autocorrelation))
        return apply_lag(innovations, time_constant)

    def draw_piecewise_constant(self, mean_interval: float) -> np.ndarray:
        """Draws a level in (-1, 1) that changes at random times."""
        segment_index = np.cumsum(self.draw_events(mean_interval))
        return self.rng.uniform(-1, 1, segment_index[-1] + 1)[segment_index]

    def draw_leak_labels(self) -> np.ndarray:
        """Draws a leak of one to three days each week, with both sizes in each fortnight.

        A short simulation shortens the week, so that each tenth still contains both sizes.
        """
        week_steps = min(7 * _STEPS_PER_DAY, max(self.sample_count // 30, 14))
        labels = np.zeros(self.sample_count + 2 * week_steps, np.int64)
        for fortnight_start in range(0, self.sample_count, 2 * week_steps):
            for week, label in enumerate(self.rng.permutation([1, 2])):
                start = fortnight_start + int(week_steps * (week + self.rng.uniform(1, 3.5) / 7))
                duration = int(week_steps * self.rng.uniform(1, 3) / 7)
                labels[start : start + duration] = label
        return labels[: self.sample_count]

    def simulate_valve(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the operating valve's state, 0 or 1, and its vent rate in kg/h.

        Half of the valve's moves vent gas for one step.
        """
        is_moving = self.draw_events(_STEPS_PER_DAY / 2)
        is_venting = is_moving & self.draw_events(2)
        vent_rate = np.where(is_venting, 0.6 * np.exp(self.add_noise(0, 0.7)), 0.0)
        return np.cumsum(is_moving) % 2, vent_rate

    def simulate_sensor(
        self, excess: np.ndarray, ambient: np.ndarray, noise_floor: float, bump_test_ppm: float
    ) -> np.ndarray:
        """Applies a sensor's lag, drift, temperature response, noise and weekly bump tests.

        Args:
            excess: The true concentration above background, in ppm.
            ambient: The ambient temperature, in C.
            noise_floor: The noise's standard deviation at zero concentration, in ppm.
            bump_test_ppm: The concentration of the gas applied in a bump test.

        Returns:
            The readings, in ppm.
        """
        is_bump_test = self.draw_events(7 * _STEPS_PER_DAY)
        is_bump_test[1:] |= is_bump_test[:-1] & self.draw_events(2)[1:]  # Half last two steps.
        background = gas.BACKGROUND_CONCENTRATION + 0.08 * self.daily_cycle
        concentration = np.where(is_bump_test, bump_test_ppm, background + excess)
        ambient_anomaly = ambient - _MEAN_AMBIENT
        gain = 1 + 0.02 * self.draw_drift(30 * _STEPS_PER_DAY) + 0.002 * ambient_anomaly
        offset = noise_floor * (2 * self.draw_drift(10 * _STEPS_PER_DAY) + 0.1 * ambient_anomaly)
        reading = gain * apply_lag(concentration, _SENSOR_LAG_MINUTES / _STEP_MINUTES) + offset
        return self.add_noise(reading, np.hypot(noise_floor, 0.005 * reading)).round(2)

    def simulate_enclosed_site(
        self, release_rate: np.ndarray, ambient: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Returns the column of one sensor in a ventilated room with slight fugitive emissions."""
        air_change_rate = 6 * np.exp(
            -0.1 * self.daily_cycle
            + 0.15 * self.draw_piecewise_constant(_STEPS_PER_DAY)
            + 0.05 * self.draw_drift(6)
        )
        fugitive_rate = 0.001 * np.exp(0.4 * self.draw_drift(3 * _STEPS_PER_DAY))
        total_rate = release_rate + fugitive_rate
        excess = compute_room_excess(total_rate, air_change_rate, _STEP_MINUTES / 60)
        readings = self.simulate_sensor(excess, ambient, noise_floor=0.2, bump_test_ppm=1000)
        return {"concentration": readings}

    def simulate_outdoor_site(
        self, release_rate: np.ndarray, ambient: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Returns the columns of a ring of sensors with a 20 m radius, the first due north.

        ``concentration`` is the maximum over the sensors.
        """
        wind_speed = 2.5 * np.exp(
            0.5 * self.draw_drift(_STEPS_PER_DAY / 4)
            - 0.25 * self.daily_cycle
            + 0.15 * self.draw_drift(2)
        )
        downwind_bearing = np.cumsum(self.add_noise(0, 0.06)) + 0.3 * self.draw_drift(3)  # radians
        meander = 0.2 / np.sqrt(wind_speed) * (1 - 0.3 * self.daily_cycle)
        readings = {}
        for index in range(_OUTDOOR_SENSOR_COUNT):
            angle = downwind_bearing - 2 * np.pi * index / _OUTDOOR_SENSOR_COUNT
            excess = sample_plume_excess(release_rate, wind_speed, angle, meander, self.rng)
            readings[f"sensor_{index + 1}"] = self.simulate_sensor(
                excess, ambient, noise_floor=0.05, bump_test_ppm=25
            )
        return {
            "concentration": np.max(list(readings.values()), axis=0),
            **readings,
            "wind_speed": np.abs(self.add_noise(wind_speed, 0.1)).round(2),
            "wind_direction": self.add_noise(np.degrees(downwind_bearing) + 180, 3).round(1) % 360,
        }
