import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fluids.atmosphere import ATMOSPHERE_1976
from scipy import stats

from glt_jax.attribution.calibration import make_initial_calibration
from glt_jax.attribution.estimation import RateNote, estimate_leaks
from glt_jax.attribution.filtering import make_initial_state, run_filter
from glt_jax.attribution.likelihood import RATES, Errors, Observation, compute_log_likelihood
from glt_jax.attribution.observing import PlumeObserver
from glt_jax.attribution.separation import separate_leaks
from glt_jax.attribution.site import Site
from glt_jax.attribution.tracking import classify_rates
from glt_jax.data.geometry import Geometry
from glt_jax.physics.dispersion import Dispersion, compute_plume_sensitivity
from glt_jax.physics.sun import compute_elevation_sine
from tests.plumes import NOISE, SENSOR_NAMES, SENSOR_POSITIONS, SOURCES, simulate_readings

TANK, WELL, FLARE, OFF_SITE = range(4)
POSITIONS = np.array(list(SOURCES.values()), float)
GEOMETRY = Geometry(tuple(SENSOR_NAMES), SENSOR_POSITIONS, np.arange(8), tuple(SOURCES), POSITIONS)
SITE = Site(GEOMETRY, 1.0, 16.043, NOISE, 1.0, make_initial_calibration(8))
ALL_STEPS = slice(None)


def replace_geometry(**changes):
    return dataclasses.replace(SITE, geometry=dataclasses.replace(GEOMETRY, **changes))


def observe(table, site=SITE, state=None):
    observer = PlumeObserver(site)
    times = table.time.to_numpy("datetime64[us]").view(np.int64)
    readings = table.drop(columns="time").to_numpy()
    return observer.observe(times, True, readings, state or observer.make_initial_state())


def find_leaks(table, site=SITE):
    return separate_leaks(site.plume_model, observe(table, site)[0], 0.0)


def simulate_tank_leak(rate=2.0):
    return simulate_readings(240, [(POSITIONS[TANK], rate, ALL_STEPS)])


def test_the_plume_carries_all_of_the_released_gas():
    angles, heights = np.meshgrid(np.arange(-100, 100) / 100, np.arange(0.25, 80, 0.5))
    sensors = np.stack([80 * np.cos(angles), 80 * np.sin(angles), heights], -1).reshape(-1, 3)
    dispersion = Dispersion(gain=1.0, min_wind_speed=0.0)
    ppm = jax.jit(compute_plume_sensitivity)(
        dispersion, 1.5e6, np.array([[0.0, 0, 4]]), sensors, 3.0, 270.0, 0.5
    )
    cell_area = 0.8 * 0.5  # m2
    assert float(ppm.sum()) * cell_area * 3.0 * 3600 == pytest.approx(1.5e6, rel=1e-3)


def test_the_gas_density_follows_the_elevation_and_the_molar_mass():
    site = dataclasses.replace(replace_geometry(elevation=1550.0), molar_mass=44.1)
    density = ATMOSPHERE_1976(1550).P * 0.0441 / (8.314462 * 288.15)
    assert site.plume_model.ppm_flow == pytest.approx(1e6 / density, rel=1e-3)


@pytest.mark.parametrize(
    ("time", "latitude", "longitude", "elevation"),
    [
        ("2024-06-21T19:00", 40, -105, 90 - 40 + 23.44),
        ("2024-06-21T07:00", 40, -105, 40 + 23.44 - 90),
        ("2024-12-21T02:00", -34, 150, 90 - 34 + 23.44),
    ],
)
def test_the_solar_elevation_at_the_solstices(time, latitude, longitude, elevation):
    sine = compute_elevation_sine(
        np.array([time], "datetime64[us]").view("i8"), latitude, longitude
    )
    assert np.degrees(np.arcsin(sine.item())) == pytest.approx(elevation, abs=0.5)


def test_the_likelihood_is_a_mixture_of_student_t_densities():
    errors, predicted = Errors(), np.array([[0.0, 0.4, 9.0], [0.0, 0.3, 5.0]])

    def compute_density(observed, mean, offset, floor, clean_scale, plume_scale):
        mean = mean / NOISE
        scale = (clean_scale * floor + plume_scale * mean) / (floor + mean)
        centre = np.log(mean + floor + offset)
        return stats.t.pdf(np.log(observed / NOISE + offset), 4, centre, scale) / stats.t.pdf(0, 4)

    hit, miss = (
        compute_density(0.7, gain * predicted[0], 4.5, *errors[1:4])
        * compute_density(0.2, gain * predicted[1], 0.9, *errors[4:7])
        for gain in (1, errors.miss_gain)
    )
    others = np.full(7, np.nan)  # Missing readings contribute nothing.
    observation = Observation(np.r_[0.7, others], np.r_[0.2, others], np.ones(3), np.ones(3), 0.0)
    response = np.repeat(predicted[:, None], 8, axis=1)
    actual = jax.jit(compute_log_likelihood)(SITE.plume_model, observation, response)
    expected = np.log(np.average([hit, miss], axis=0, weights=[1, errors.miss_odds]))
    np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_the_filter_equals_the_forward_algorithm_with_a_dense_matrix():
    _, outputs, _ = observe(simulate_readings(200, [(POSITIONS[WELL], 0.3, slice(50, 120))]))
    steps = 0.01 * (np.eye(17, k=1) + np.eye(17, k=-1))
    transition = np.full((69, 69), 1 / 240)
    transition[0] = [239 / 240, *[1 / 240 / 68] * 68]
    transition[1:, 1:] = 239 / 240 * np.kron(np.eye(4), steps + np.diag(1 - steps.sum(1)))
    belief, expected = np.eye(69)[0], []
    for log_ratios in outputs.log_ratios.astype(float):
        belief = belief @ transition * np.exp(0.4 * np.r_[0, log_ratios.ravel()])
        belief /= belief.sum()
        expected.append(belief[1:].reshape(4, 17)[:, RATES >= 0.15].sum())
    np.testing.assert_allclose(outputs.p_leak, expected, atol=1e-4)
    assert outputs.p_leak[[40, 100, 190]].round().tolist() == [0, 1, 0]


def test_outputs_depend_on_neither_later_steps_nor_the_split_into_calls():
    table = simulate_tank_leak()
    _, expected, _ = observe(table)
    _, first, state = observe(table[:70])
    _, second, _ = observe(table[70:], state=state)
    jax.tree.map(
        lambda a, b, c: np.testing.assert_array_equal(np.r_[a, b], c), first, second, expected
    )


@pytest.mark.parametrize("source", [TANK, WELL, FLARE])
def test_one_leak_gets_its_source_and_an_interval_that_holds_its_rate(source):
    ((steps, estimates),) = find_leaks(simulate_readings(240, [(POSITIONS[source], 2, ALL_STEPS)]))
    assert (steps, estimates.source.item()) == (slice(0, 240), source)
    assert abs(np.log(estimates.rate / 2)) < np.log(estimates.interval_factor) < np.log(3)


def test_three_times_the_gas_gives_about_three_times_the_rate():
    rates = [find_leaks(simulate_tank_leak(rate))[0].estimates.rate.item() for rate in (1, 3, 9)]
    np.testing.assert_allclose(np.divide(rates[1:], rates[:-1]), 3, rtol=0.25)


def test_rotating_and_moving_the_site_with_its_wind_changes_nothing():
    angle, table = np.radians(117), simulate_tank_leak()
    clockwise = [[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]]
    shift = [500_000, 4_400_000, 0]  # As in UTM coordinates.
    site = replace_geometry(
        sensor_positions=SENSOR_POSITIONS @ clockwise + shift,
        source_positions=POSITIONS @ clockwise + shift,
    )
    rotated = table.assign(wind_direction=(table.wind_direction + 117) % 360)
    (expected,), (actual,) = find_leaks(table), find_leaks(rotated, site)
    np.testing.assert_allclose(actual.estimates, expected.estimates, rtol=1e-3)
    features = observe(rotated, site)[1].features[:, :6]
    np.testing.assert_allclose(features, observe(table)[1].features[:, :6], atol=1e-2)


def test_two_simultaneous_leaks_get_their_own_sources_and_periods():
    leaks = [(POSITIONS[TANK], 1, ALL_STEPS), (POSITIONS[WELL], 4, slice(200, None))]
    tank, well = find_leaks(simulate_readings(480, leaks))
    assert (tank.estimates.source.item(), well.estimates.source.item()) == (TANK, WELL)
    assert tank.steps == slice(0, 480) and well.steps.start == pytest.approx(200, abs=20)
    assert 2 < well.estimates.rate / tank.estimates.rate < 8


def test_gas_from_outside_the_site_gets_no_rate():
    table = simulate_readings(240, [((0, 400, 2), 60, ALL_STEPS)], turn_degrees=0)
    ((_, estimates),) = find_leaks(table)
    assert (estimates.source.item(), estimates.note.item()) == (OFF_SITE, RateNote.OFF_SITE)
    assert np.isnan(estimates.rate)


@pytest.mark.parametrize(("rate", "note"), [(500, RateNote.TOO_HIGH), (0, RateNote.UNEXPLAINED)])
def test_a_rate_outside_the_grid_is_withheld(rate, note):
    estimates = find_leaks(simulate_tank_leak(rate))[0].estimates
    assert estimates.note.item() == note and np.isnan(estimates.rate)


def test_gaussian_evidence_gives_its_mode_and_a_flat_one_gives_no_rate():
    evidence = np.full((2, 3, 17), -50.0)
    evidence[:, 1] = 9 - 0.5 * (np.log(RATES / 1.3) / [[0.4], [5]]) ** 2
    estimates = estimate_leaks(evidence, np.full(3, 1 / 3))
    assert estimates.rate[0] == pytest.approx(1.3)
    assert estimates.interval_factor[0] == pytest.approx(np.exp(1.645 * np.hypot(0.4, 0.43)), 1e-3)
    assert estimates.note.tolist() == [RateNote.NONE, RateNote.UNCERTAIN]


@pytest.mark.parametrize("offset", [-20, 0, 12])
def test_the_vane_offset_is_found_without_labels(offset):
    table = simulate_readings(720, [(POSITIONS[FLARE], 2, ALL_STEPS)], turn_degrees=0.5)
    _, outputs, _ = observe(table.assign(wind_direction=table.wind_direction - offset))
    assert outputs.vane_offset[-1] == pytest.approx(offset, abs=4)


def test_each_sensor_gets_its_own_noise():
    table = simulate_readings(1500, [])
    _, outputs, _ = observe(table.assign(ch4_3=2 * table.ch4_3))
    np.testing.assert_allclose(outputs.noise[-1] / NOISE, [1, 1, 2, 1, 1, 1, 1, 1], rtol=0.2)


def test_the_noise_of_precise_sensors_has_a_lower_limit():
    table = simulate_readings(300, [])
    table[SENSOR_NAMES] /= 20
    _, outputs, _ = observe(table, dataclasses.replace(SITE, noise=NOISE / 20))
    np.testing.assert_allclose(outputs.noise, 0.008)


def test_steps_without_wind_are_no_evidence():
    _, outputs, _ = observe(simulate_tank_leak().assign(wind_direction=np.nan))
    np.testing.assert_allclose(outputs.log_ratios, 0, atol=1e-5)


def test_rates_map_to_classes_in_any_order():
    assert classify_rates(np.array([0.2, 1, 7]), (5, 0, 1)).tolist() == [2, 3, 1]


@pytest.mark.slow
def test_the_gradient_through_the_filter_matches_finite_differences(float64):
    table = simulate_tank_leak(0.3)[:30]
    table.loc[5, "ch4_5"] = table.loc[9, "wind_speed"] = np.nan
    state = make_initial_state(3, SITE.calibration)
    inputs = (SITE.plume_model, state, observe(table)[0])
    model, state, observations = jax.tree.map(lambda x: jnp.asarray(x, float), inputs)

    def sum_features(model):
        return run_filter(model, None, state, observations, 30)[1].features[:, :6].sum()

    def move_model(distance):
        return jax.tree.map(lambda x, step: x + distance * step, model, direction)

    rng = np.random.default_rng(0)
    direction = jax.tree.map(lambda x: x * rng.normal(size=x.shape), model)
    direction = direction._replace(step_minutes=jnp.zeros(()))
    products = jax.tree.map(jnp.vdot, jax.grad(sum_features)(model), direction)
    expected = (sum_features(move_model(1e-6)) - sum_features(move_model(-1e-6))) / 2e-6
    assert sum(jax.tree.leaves(products)) == pytest.approx(float(expected), rel=1e-4)
