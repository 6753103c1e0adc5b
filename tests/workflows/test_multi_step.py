"""`model.forecast_steps`, from the split to each of its outputs."""

import dataclasses
import itertools
import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from glt_jax import InputError, Monitor, load, train
from glt_jax.data.splits import make_blocked_folds, make_holdout_split, split_chronologically
from glt_jax.data.writing import write_csv
from glt_jax.export.stablehlo import export_model
from glt_jax.features.leads import compute_lead_units
from glt_jax.inference.interval import adapt_interval, limit_interval_width, make_initial_interval
from glt_jax.ingest.reading import read_series
from glt_jax.reporting import page
from glt_jax.reporting.summary import format_summary
from glt_jax.training.windows import build_windows
from glt_jax.workflows.overwriting import check_prediction_path
from tests.support import make_tiny_config

LEADS = range(1, 7)
CONFIG = make_tiny_config(
    model={"name": "bpnn", "horizon": 3, "forecast_steps": len(LEADS), "dropout": 0.0},
    train={"epochs": 1, "windows_per_epoch": 8192, "input_noise": 0.0, "validation_windows": 64},
)
NOISE_DEVIATION = 0.1


@pytest.fixture(scope="module")
def wave():
    """A noisy sine with a period of 10 steps, whose troughs are clipped at 0."""
    noise = np.random.default_rng(0).normal(0, NOISE_DEVIATION, 2400)
    values = (2 + 2 * np.sin(2 * np.pi * np.arange(2400) / 10) + noise).clip(0)
    times = pd.date_range("2026-01-01", periods=2400, freq="min", tz="UTC")
    return pd.DataFrame({"time": times, "concentration": values})


@pytest.fixture(scope="module")
def run(wave, tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(page, "write_report", lambda *_: None)
        return train(CONFIG, tmp_path_factory.mktemp("run"), data=wave)[0]


@pytest.fixture(scope="module")
def model(run):
    return load(run)


@pytest.fixture(scope="module")
def table(model, wave):
    return model.predict(wave)


def test_no_target_is_in_another_set(wave):
    config = CONFIG.changed({"model": {"forecast_steps": 150}})
    series = read_series(wave, config.data)
    chronological = split_chronologically(series, config)
    # The sets end at these rows: 2,400 rows less two gaps of 120 are divided 7:1:1.
    assert [indices[-1] + 150 for indices in chronological] == [1679, 2039, 2399]
    offsets = np.arange(1 - config.model.history, 151)
    for split in [
        chronological,
        make_holdout_split(series, config, 0.3),
        *make_blocked_folds(series, config, 5),
    ]:
        row_sets = [set((indices[:, None] + offsets).ravel()) for indices in split]
        assert all(a.isdisjoint(b) for a, b in itertools.combinations(row_sets, 2))
    with pytest.raises(InputError, match=r"model\.forecast_steps=233 is too long.* at most 232"):
        split_chronologically(series, config.changed({"model": {"forecast_steps": 233}}))


def test_filled_values_and_other_recordings_are_not_targets(model, wave):
    series = read_series(wave[:200].drop(index=102), CONFIG.data)
    series = dataclasses.replace(series, start_indices=np.array([0, 105]))
    windows = build_windows(model, series, np.array([100]))
    has_target = np.array([True, False, True, True, False, False])
    compressed = model.fitted.scaling.compress(wave.concentration.to_numpy())
    expected = np.where(has_target, compressed[101:107] - compressed[100], 0)
    assert_allclose(windows.lead_changes[0], expected, atol=1e-6)
    assert (windows.lead_weights[0] > 0).tolist() == has_target.tolist()


def test_the_unit_moves_from_the_volatility_to_the_training_scale():
    scales = np.append(2.0, np.full(4000, 10.0))
    units = compute_lead_units(np.array([0.5, 2.0]), scales, [1, 17, 4001])
    assert_allclose(units, [[0.5, 5, 10], [2, 10, 10]], rtol=0.01)


@pytest.mark.parametrize("lead", LEADS)
def test_each_lead_is_learnt_covered_and_scored(model, wave, table, lead):
    target, name = wave.concentration.shift(-lead).dropna(), f"forecast_{lead}"
    forecast, low, high = (table[name + suffix][:-lead] for suffix in ("", "_low", "_high"))
    mae, coverage = (forecast - target).abs().mean(), target.between(low, high).mean()
    assert mae < 3 * NOISE_DEVIATION  # A forecast for an adjacent lead has an error of 0.8.
    assert coverage == pytest.approx(0.9, abs=0.04)
    assert (low <= forecast).all() and (forecast <= high).all() and low.min() == 0

    scores = model.evaluate(wave)
    step_scores = scores["model"]["by_step"][lead - 1]
    assert (step_scores["mae"], step_scores["interval_coverage"]) == pytest.approx((mae, coverage))
    persistence_mae = (wave.concentration - target).abs().mean()
    assert scores["persistence"]["by_step"][lead - 1]["mae"] == pytest.approx(persistence_mae)


def test_the_horizons_interval_is_like_that_of_its_lead(table, wave):
    is_covered = wave.concentration.shift(-3).between(table.forecast_low, table.forecast_high)
    assert is_covered.mean() == pytest.approx(0.9, abs=0.04)
    width, lead_width = (
        (table[f"{name}_high"] - table[f"{name}_low"]).median()
        for name in ("forecast", "forecast_3")
    )
    assert width == pytest.approx(lead_width, rel=0.5)


def test_the_summary_has_the_simple_baseline_beside_each_forecast(run, model, wave):
    metrics = json.loads((run / "metrics.json").read_text())
    baseline = metrics["test"]["baseline"]
    # Persistence is best at lead 1 of this period, and far worse than a constant at lead 3.
    assert baseline["by_step"][0]["name"] == "persistence" != baseline["name"]
    assert baseline["mae"] == baseline["by_step"][2]["mae"] < metrics["test"]["persistence"]["mae"]
    lines = format_summary(metrics).splitlines()
    assert any(line.startswith(baseline["name"]) for line in lines)
    for lead, scores in enumerate(baseline["by_step"], 1):
        (line,) = (line for line in lines if line.startswith(f"{lead} "))
        assert line.endswith(scores["name"]) and f"{scores['mae']:.3f}" in line


def test_a_restarted_monitor_gives_what_predict_gives(model, wave, tmp_path):
    # The restart is late enough for the state file to hold adapted intervals.
    rows, records = wave[:130].drop(index=range(60, 75)), []
    for part in (rows[:100], rows[100:]):
        with Monitor(model, tmp_path / "state") as monitor:
            records += [record for row in part.to_dict("records") for record in monitor.push(row)]
    expected = model.predict(rows).filter(like="forecast")
    assert expected.shape == (130, 3 + 3 * len(LEADS)) and expected.loc[74].isna().all()
    assert_allclose(pd.DataFrame(records)[expected.columns].astype(float), expected, atol=1e-4)


def test_an_export_has_the_calibrated_intervals_of_a_first_prediction(model, wave):
    """No target has been observed at the first row, so its intervals have not adapted."""
    buffers = np.full((1, CONFIG.model.history, 1), wave.concentration[1], np.float32)
    outputs = jax.device_get(export_model(model).call(buffers))
    expected = model.predict(wave[1:50]).filter(like="forecast").iloc[0]
    assert set(outputs) == set(expected.index)
    assert_allclose([outputs[name][0] for name in expected.index], expected, atol=1e-3)


def test_predictions_can_be_overwritten_unless_a_column_was_added(table, tmp_path):
    path = tmp_path / "out.csv"
    with path.open("wb") as file:
        write_csv(table[:3], file)
    check_prediction_path(path, "site.csv")
    table[:3].assign(forecast_9=1).to_csv(path, index=False)
    with pytest.raises(InputError, match="not an output of glt predict"):
        check_prediction_path(path, "site.csv")


def test_no_interval_after_lead_1_is_wider_than_the_training_range(model, wave):
    wide_bounds = np.array([-50.0, 50.0])
    model = dataclasses.replace(
        model, interval=wide_bounds, lead_intervals=np.tile(wide_bounds, (len(LEADS), 1))
    )
    table = model.predict(wave[:100])
    for name in ("forecast", "forecast_2", "forecast_6"):
        expected = table[name].clip(lower=wave.concentration[23:1674].max()) - table[name].clip(
            upper=0
        )
        assert_allclose((table[f"{name}_high"] - table[f"{name}_low"])[24:], expected[24:])


def test_the_width_limit_moves_the_further_bound_first():
    forecast = np.array([5.0, 1, 9, 5, 20])
    low, high = np.array([4.0, 0, -50, -50, 0]), np.array([7.0, 90, 11, 90, 90])
    low, high = limit_interval_width(forecast, low, high, minimum=0, maximum=10)
    assert (low.tolist(), high.tolist()) == ([4, 0, 1, 0, 10], [7, 10, 11, 10, 30])


def test_one_surprise_does_not_inflate_a_long_horizons_interval():
    """A level shift makes each of 100 pending forecasts miss. Each miss adds about 0.5%."""
    observed = np.append(np.zeros(100), np.full(100, 1000.0))
    state = make_initial_interval(np.array([-1.0, 1.0]), horizon=100)
    (_, upper), _ = adapt_interval(observed, np.zeros(200), np.ones(200), 0.9, state)
    assert upper[-1] == pytest.approx(np.exp(100 * 0.005 * 0.95))
