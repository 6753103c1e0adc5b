"""Two simultaneous leaks, and gas from outside the site. All the plumes are simulated.

Each trial takes four hours of the METEC week's wind, adds plumes to white noise at METEC's
sensors, and attributes the whole period as one event. The plumes have the simulator's spreads and
turbulence, not the filter's, so the rates are biased and only the sources are scored.
"""

import harness
import numpy as np
import pandas as pd

from glt_jax.attribution.calibration import make_initial_calibration
from glt_jax.attribution.observing import PlumeObserver
from glt_jax.attribution.separation import separate_leaks
from glt_jax.attribution.site import Site
from glt_jax.datasets import metec
from glt_jax.ingest.geometry import read_geometry
from glt_jax.physics import gas
from glt_jax.physics.plume import compute_gaussian_plume

_TRIAL_STEPS = 240
_NOISE = 0.014  # ppm
_OFF_SITE_DISTANCE = 300.0  # m
_OFF_SITE_RATE = 30.0  # kg/h


def simulate_excess(
    site: Site, weather: pd.DataFrame, position: np.ndarray, rate: float, rng: np.random.Generator
) -> np.ndarray:
    """Returns the ppm that ``rate`` kg/h at ``position`` gives, ``[steps, sensors]``."""
    sensors = site.geometry.sensor_positions
    east, north = (sensors - position)[:, :2].T
    speed = np.hypot(weather.wind_speed.to_numpy()[:, None], 0.3)
    direction = np.radians(weather.wind_direction + rng.normal(0, 10, len(weather))).to_numpy()
    mean = compute_gaussian_plume(
        gas.convert_to_ppm_flow(rate),
        speed,
        (np.arctan2(east, north) - direction[:, None]) % (2 * np.pi) - np.pi,
        np.hypot(east, north),
        lateral_spread=np.hypot(0.11, 0.2 / np.sqrt(speed)),
        vertical_spread=0.07,
        source_height=position[2],
        sensor_height=sensors[:, 2],
    )
    return np.asarray(mean * np.exp(rng.normal(-0.18, 0.6, mean.shape)))


def find_sources(
    site: Site, weather: pd.DataFrame, excess: np.ndarray, rng: np.random.Generator
) -> set[int]:
    """Returns the indices of the sources that are reported for ``excess``."""
    observer = PlumeObserver(site)
    readings = np.column_stack(
        [excess + rng.normal(2, _NOISE, excess.shape), weather.wind_speed, weather.wind_direction]
    )
    times = weather.time.to_numpy("datetime64[us]").view(np.int64)
    observations, _, _ = observer.observe(times, True, readings, observer.make_initial_state())
    leaks = separate_leaks(site.plume_model, observations, 0.0)
    return {leak.estimates.source.item() for leak in leaks}


def run_trials(trial_count: int, seed: int) -> list[harness.Row]:
    """Counts, for each case, the trials with exactly the true sources, and with a false one."""
    week = pd.read_csv(metec.fetch_dataset("week"), parse_dates=["time"])
    geometry = read_geometry(metec.SITE_NAME, list(week.filter(like="ch4")))
    site = Site(
        geometry,
        1.0,
        gas.MOLAR_MASS,
        _NOISE,
        1.0,
        make_initial_calibration(len(geometry.sensor_names)),
    )
    off_site_index, rng = len(geometry.source_names), np.random.default_rng(seed)
    rows: list[harness.Row] = []
    for case, source_count in {"one leak": 1, "two leaks": 2, "off-site gas": 0}.items():
        exact_count = false_count = 0
        for start in rng.integers(len(week) - _TRIAL_STEPS, size=trial_count):
            weather = week[start : start + _TRIAL_STEPS]
            expected = set(rng.choice(off_site_index, source_count, replace=False).tolist())
            leaks = [(geometry.source_positions[i], rng.uniform(0.5, 5)) for i in expected]
            if not expected:  # The source is upwind at the middle of the period.
                bearing = np.radians(weather.wind_direction.iloc[_TRIAL_STEPS // 2])
                east, north = _OFF_SITE_DISTANCE * np.array([np.sin(bearing), np.cos(bearing)])
                expected, leaks = {off_site_index}, [(np.array([east, north, 2]), _OFF_SITE_RATE)]
            excess = np.sum([simulate_excess(site, weather, *leak, rng) for leak in leaks], axis=0)
            found = find_sources(site, weather, excess, rng)
            exact_count += found == expected
            false_count += bool(found - expected - {-1})
        counts = {"trials": trial_count, "right": exact_count, "a false source": false_count}
        rows.append({"simulated case": case, **counts})
    return rows


def main() -> None:
    """Runs the benchmark."""
    parser = harness.make_parser(__doc__, default_rounds=100)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    harness.print_results(run_trials(args.rounds, args.seed), {}, args.json)


if __name__ == "__main__":
    main()
