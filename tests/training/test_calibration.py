import json

import numpy as np
import pytest
from scipy import stats

from glt_jax import load
from glt_jax.alarms.rule import AlarmInputs
from glt_jax.config import DataConfig
from glt_jax.data.splits import split_chronologically
from glt_jax.datasets.simulator import simulate
from glt_jax.ingest.reading import read_series
from glt_jax.reporting.summary import format_summary
from glt_jax.training.calibration import CalibrationSet, compute_conformal_bounds, fit_alarm_rule
from glt_jax.training.injection import select_normal_windows
from glt_jax.workflows.train import train
from tests.support import make_tiny_config


def test_conformal_bounds_are_the_order_statistics():
    errors = np.random.default_rng(0).permutation(np.append(np.arange(1.0, 100), np.nan))
    assert compute_conformal_bounds(errors, 0.9).tolist() == [5, 95]


def test_intervals_cover_new_data(model):
    data = simulate(samples=3000, seed=3)
    scored_rows = slice(model.config.model.history - 1, -1)
    predictions = model.predict(data)[scored_rows]
    target = data.concentration.shift(-1)[scored_rows]
    coverage = target.between(predictions.forecast_low, predictions.forecast_high).mean()
    assert coverage == pytest.approx(0.9, abs=0.05)
    assert model.evaluate(data)["model"]["interval_coverage"] == pytest.approx(coverage)


def test_a_lower_false_alarm_limit_selects_an_on_delay_longer_than_the_spikes():
    step_count = 3000
    spike_length = 4
    p_leak = np.zeros(step_count)
    labels = np.zeros(step_count, int)
    for start in range(100, 2000, 100):  # 19 spikes.
        p_leak[start : start + spike_length] = 0.99
    p_leak[2500:2700] = 1
    labels[2500:2700] = 1
    alarm_inputs = AlarmInputs(
        p_leak=p_leak,
        recent_low=np.zeros(step_count),
        background=np.zeros(step_count),
        over_range=np.zeros(step_count, bool),
    )
    data = CalibrationSet(alarm_inputs, labels, is_segment_start=np.arange(step_count) == 0)

    sensitive_rule = fit_alarm_rule(data, data, max_false_alarms=19)
    assert sensitive_rule.on_delay == 1
    assert data.count_false_alarms(sensitive_rule) == 19

    strict_rule = fit_alarm_rule(data, data, max_false_alarms=18)
    assert strict_rule.on_delay > spike_length
    assert data.count_false_alarms(strict_rule) == 0
    assert data.apply_rule(strict_rule)[2520:2700].all()


def test_the_run_reports_a_poisson_upper_bound_on_the_false_alarm_rate(run):
    metrics = json.loads((run / "metrics.json").read_text())
    alarm = metrics["calibration"]["alarm"]
    mean_count = alarm["false_alarms_per_month_at_most"] * alarm["normal_months"]
    assert stats.poisson.cdf(alarm["false_alarms"], mean_count) == pytest.approx(0.05)
    assert "A bound of 1 requires 90 days" in format_summary(metrics)


def test_the_run_reports_the_number_of_detected_validation_leaks(run, model, frame):
    end_indices = split_chronologically(read_series(frame, DataConfig()), model.config).validation
    is_leak = frame.label[end_indices] > 0
    leak_ids = (~is_leak).cumsum()
    is_detected = model.predict(frame).alarm[end_indices][is_leak].groupby(leak_ids).max()
    metrics = json.loads((run / "metrics.json").read_text())
    assert f"detected {is_detected.sum()} of {len(is_detected)} leak(s).\n" in format_summary(
        metrics
    )
    metrics["calibration"]["alarm"]["detected"] = 0
    assert "Do not rely on it" in format_summary(metrics)


def test_the_horizon_shifts_the_target(csv, frame, tmp_path):
    config = make_tiny_config(data={"path": str(csv)}, model={"horizon": 6, "name": "bpnn"})
    model = load(train(config, tmp_path)[0])
    scores = model.evaluate(frame)
    target = frame.concentration.shift(-6)
    for method, forecast in (
        ("model", model.predict(frame).forecast),
        ("persistence", frame.concentration),
    ):
        errors = (target - forecast)[config.model.history - 1 :]
        assert scores[method]["mae"] == pytest.approx(errors.abs().mean())


def test_only_wholly_normal_buffers_get_injected_leaks(frame):
    config = make_tiny_config()
    history = config.model.history
    series = read_series(frame, DataConfig())
    end_indices = select_normal_windows(series, np.arange(history - 1, len(frame)), config)
    assert end_indices.tolist() == np.flatnonzero(frame.label.rolling(history).max() == 0).tolist()


@pytest.mark.slow
def test_a_model_trained_on_injected_leaks_detects_real_leaks(frame, tmp_path):
    normal = frame[frame.label.rolling(20).max() == 0].reset_index(drop=True)
    normal.assign(time=frame.time).drop(columns="label").to_csv(tmp_path / "normal.csv")
    config = make_tiny_config(data={"path": str(tmp_path / "normal.csv"), "inject_leaks": True})
    run_directory, metrics = train(config, tmp_path / "run")
    assert "f1" not in metrics["test"]["model"]
    assert metrics["synthetic_test"]["model"]["leak_f1"] > 0.7
    assert "synthetic" in format_summary(metrics)
    assert "with synthetic leaks" in (run_directory / "report.html").read_text()
    events = load(run_directory).evaluate(simulate(samples=3000, seed=4))["model"]["events"]
    assert events["detected"] >= 0.9 * events["leaks"] > 20
    assert set(events["by_size"]) == {"1", "2"}
