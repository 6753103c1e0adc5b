"""Simulated plumes, in a steady wind from the north."""

import numpy as np
import pytest

from glt_jax.inference.predictor import StepReadings
from glt_jax.reporting.detection import (
    DetectionCurve,
    find_alarm_free_intervals,
    sample_unit_excess,
    simulate_detection,
)
from tests.support import add_gas


@pytest.fixture(scope="module")
def normal_frame(frame):
    """400 steps of clean air."""
    return frame[:400].assign(concentration=np.random.default_rng(0).normal(3, 0.2, 400).round(3))


def test_only_a_source_upwind_of_the_sensor_is_detected(
    normal_frame, analyse_in_north_wind, write_geometry
):
    geometry = write_geometry({"upwind": (0, 20), "downwind": (0, -20)})
    period = analyse_in_north_wind(normal_frame[:230], geometry=geometry)
    assert not period.predictions.trigger.any()
    values_before = period.series.values.copy()
    curve = simulate_detection(period)
    # After 24 steps of history, 60 steps of 5 minutes fit three times.
    assert (curve.interval_count, curve.trial_count, curve.trial_minutes) == (3, 6, 300)
    assert curve.scores_by_rate[0.05]["detected"] < curve.scores_by_rate[20]["detected"] == 3
    # The Clopper-Pearson interval for 3 of 6, from published tables.
    assert curve.scores_by_rate[20]["detected_share_95"] == pytest.approx([0.118, 0.882], abs=1e-3)
    assert curve.reliable_rate is None
    np.testing.assert_array_equal(period.series.values, values_before)


def test_setpoints_and_mutes_apply_to_simulated_leaks(
    normal_frame, analyse_in_north_wind, write_geometry
):
    geometry = write_geometry({"upwind": (0, 20)})
    readings = normal_frame[:230]
    setpoint = str(readings.concentration.max() + 0.01)
    curve = simulate_detection(
        analyse_in_north_wind(readings, geometry=geometry, setpoints=setpoint)
    )
    assert curve.reliable_rate == 0.05
    muted = analyse_in_north_wind(readings, geometry=geometry, mute="concentration")
    assert simulate_detection(muted) is None


def test_intervals_and_their_histories_avoid_a_real_alarm(normal_frame, analyse_in_north_wind):
    is_leak = (normal_frame.index >= 100) & (normal_frame.index < 105)
    period = analyse_in_north_wind(add_gas(normal_frame, 5000 * is_leak))
    alarm_rows = np.flatnonzero(period.predictions.trigger)
    assert alarm_rows[0] == 100
    first, second, *_ = find_alarm_free_intervals(period, step_count=60)
    assert first == slice(24, 84)
    assert second.start == alarm_rows[-1] + 1 + 24


def test_sampled_excess_has_the_mean_of_the_plume_formula(model, write_geometry):
    site = model.resolve_site(geometry=write_geometry({"upwind": (0, 50)}))
    steps = StepReadings.make_empty(np.zeros(50_000, np.int64), model.roles)
    wind = np.tile([2.0, 0.0], (50_000, 1))
    excess = sample_unit_excess(site, steps, wind, 0, np.random.default_rng(0))
    plume = site.compute_sensitivity(np.zeros(1, "M8[us]"), wind[:1, 0], wind[:1, 1]).item()
    errors = site.errors
    hit_factor = (1 + errors.miss_odds * errors.miss_gain) / (1 + errors.miss_odds)
    log_normal_mean = np.exp(errors.excess_plume_scale**2 / 2)
    assert excess.mean() == pytest.approx(plume * hit_factor * log_normal_mean, rel=0.03)


def test_reliable_rate_ignores_a_success_below_a_failure():
    counts = {0.1: 10, 1: 8, 2: 9, 5: 10}
    scores = {rate: {"detected": count, "leaks": 10} for rate, count in counts.items()}
    assert DetectionCurve(scores, 10, 10, 60).reliable_rate == 2
