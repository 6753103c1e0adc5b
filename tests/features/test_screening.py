"""Screening against hand-written statistics: two gas sensors at 2 ppm, wind and pressure."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from glt_jax.data.roles import Roles
from glt_jax.features.limits import Limits, TrainingRange
from glt_jax.features.padding import compute_reflected_ages
from glt_jax.features.scaling import Scaling
from glt_jax.features.screening import Fault, Screener

NAN, INF = np.nan, np.inf
GAS, OTHER_GAS, PRESSURE, WIND = range(4)
ROLES = Roles(concentration=("a", "b"), controls=("pressure",), wind=("wind",))
MEANS, DEVIATIONS = np.array([2.0, 2.0, 1000.0, 3.0]), np.array([0.01, 0.01, 1.0, 0.3])
SCREENER = Screener(
    ROLES,
    Scaling(MEANS, 1 / DEVIATIONS, 0.5 / DEVIATIONS, 0.125, 0.01, 1.0, np.zeros((0, 1))),
    TrainingRange(
        low=np.array([1.9, 1.9, 990, 1]),
        high=np.array([9, 9, 1010, 5]),
        step=DEVIATIONS / 2,
        minimum=np.array([1.8, 1.8, 980, 0.5]),
        maximum=np.array([50, 50, 1020, 6]),
        stuck_steps=np.full(4, 32),
    ),
    Limits(
        np.array([-1, -1, -INF, -INF]), np.array([500, 500, INF, INF]), np.array([32, 32, INF, INF])
    ),
    step=60_000_000,
    hold_steps=2,
    is_gas=True,
)
ONSET = 50


def make_readings():
    return np.random.default_rng(0).normal(MEANS, DEVIATIONS, (150, 4))


def screen(readings):
    """Screens all rows at once, and checks that chunks of any size give the same."""
    arrays = (readings, readings[:, :2], np.zeros(readings.shape, bool))
    state = SCREENER.make_initial_state()
    screened, _ = SCREENER.screen(*arrays, state)
    for rows in np.split(np.arange(len(readings)), [1, 2, 40, 41, 60, 61, 100]):
        chunk, state = SCREENER.screen(*(array[rows] for array in arrays), state)
        for actual, expected in zip(chunk, screened, strict=True):
            assert_array_equal(actual, expected[rows])
    return screened


def add_noise(values, deviation):
    return values + np.random.default_rng(1).normal(0, deviation, len(values))


def test_healthy_readings_pass_unchanged():
    screened = screen(make_readings())
    assert_array_equal(screened.values, make_readings())
    assert not screened.faults.any() and not screened.is_sparse.any()


@pytest.mark.parametrize(
    ("channel", "corrupt", "fault"),
    [
        (GAS, lambda x: NAN, Fault.MISSING),
        (GAS, lambda x: 0.0, Fault.IMPLAUSIBLE),
        (GAS, lambda x: 2.0, Fault.STUCK),
        (GAS, lambda x: add_noise(x, 0.3), Fault.NOISY),
        (GAS, lambda x: x / 50, Fault.SUSPECT_UNIT),
        (GAS, lambda x: x * 1000, Fault.SUSPECT_UNIT),
        (PRESSURE, lambda x: 1e29, Fault.IMPLAUSIBLE),
        (PRESSURE, lambda x: x / 10, Fault.SUSPECT_UNIT),
        (PRESSURE, lambda x: add_noise(x, 60), Fault.NOISY),
        (WIND, lambda x: 0.0, Fault.STUCK),
        (WIND, lambda x: -7999.0, Fault.IMPLAUSIBLE),
        (WIND, lambda x: x * 3.6, Fault.SUSPECT_UNIT),
    ],
)
def test_a_faulty_channel_is_named_and_kept_from_the_network(channel, corrupt, fault):
    readings = make_readings()
    readings[ONSET:, channel] = corrupt(readings[ONSET:, channel])
    screened = screen(readings)
    assert not screened.faults[:ONSET].any()
    assert not np.delete(screened.faults, channel, axis=1).any()
    assert (screened.faults[ONSET + 70 :, channel] == fault).all()
    assert np.isnan(screened.values[ONSET + 70 :, channel]).all()


@pytest.mark.parametrize(
    "excess",
    [
        np.random.default_rng(2).exponential(1.0, 100),
        np.random.default_rng(2).normal(20, 2, 100),
        np.random.default_rng(2).normal(2000, 1, 100),
    ],
    ids=["a gusty plume", "a steady leak", "1,000 times the background"],
)
def test_a_leak_is_not_noise_or_another_unit(excess):
    readings = make_readings()
    readings[ONSET:, GAS] += excess
    screened = screen(readings)
    assert set(np.unique(screened.faults)) <= {Fault.NONE, Fault.OVER_RANGE}
    assert_array_equal(screened.values, readings)


def test_a_value_is_held_for_hold_steps():
    readings = make_readings()
    readings[ONSET : ONSET + 4, PRESSURE] = NAN
    last = readings[ONSET - 1, PRESSURE]
    assert_array_equal(screen(readings).values[ONSET : ONSET + 4, PRESSURE], [last, last, NAN, NAN])


def test_wind_in_another_unit_stays_suspect_through_a_calm_period():
    readings = make_readings()
    readings[:ONSET, WIND] *= 3.6
    assert screen(readings).faults[-1, WIND] == Fault.SUSPECT_UNIT


@pytest.mark.parametrize("failed_reading", [NAN, 0.0, 2.0])
def test_a_sensor_that_fails_while_it_reads_gas_is_a_lost_source(failed_reading):
    readings = make_readings()
    readings[ONSET - 5 : ONSET, GAS] += 10
    assert np.isinf(screen(readings).lost_source_ages).all()
    readings[ONSET:, GAS] = failed_reading
    assert_array_equal(screen(readings).lost_source_ages[ONSET + 1 :], np.arange(2, 101))


def test_a_feed_at_a_third_of_the_rate_is_sparse():
    readings = make_readings()
    readings[np.arange(150) % 3 > 0] = NAN
    assert screen(readings).is_sparse[32:].all()


def test_a_short_history_is_mirrored():
    assert compute_reflected_ages(np.array([1, 3, 6]), 6).tolist() == [
        [0, 0, 0, 0, 0, 0],
        [1, 0, 1, 2, 1, 0],
        [5, 4, 3, 2, 1, 0],
    ]
