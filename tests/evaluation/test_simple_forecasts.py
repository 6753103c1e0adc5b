import dataclasses

import numpy as np
import pandas as pd
import pytest

from glt_jax.config import DataConfig
from glt_jax.data.series import WindowSet
from glt_jax.evaluation.simple_forecasts import (
    SimpleForecast,
    SimpleForecaster,
    select_simple_forecasts,
)
from glt_jax.ingest.reading import read_series


def make_hourly_series(values):
    times = pd.date_range("2026-01-01", periods=len(values), freq="h")
    return read_series(pd.DataFrame({"time": times, "concentration": values}), DataConfig())


def select_rules(values, leads, loss_type="absolute", history=24):
    series = make_hourly_series(values)
    training_set = WindowSet(series, np.arange(24, 1000))
    validation_set = WindowSet(series, np.arange(1100, 1900))
    return select_simple_forecasts(training_set, validation_set, leads, history, loss_type)


@pytest.mark.parametrize(
    ("rule", "lead", "expected"),
    [
        (SimpleForecast("persistence"), 1, [9, 4, 20, 10, 60]),
        (SimpleForecast("training_mean", value=7), 1, [7] * 5),
        (SimpleForecast("mean", 3), 1, [4, 5, 20, 15, 30]),
        (SimpleForecast("median", 3), 1, [2, 4, 20, 15, 20]),
        (SimpleForecast("seasonal", 3), 1, [1, 2, 20, 10, 20]),
        (SimpleForecast("seasonal", 3), 3, [9, 4, 20, 10, 60]),
        (SimpleForecast("seasonal", 3), 5, [2, 9, 20, 20, 10]),
    ],
)
def test_a_rule_reads_only_earlier_rows_of_its_recording(rule, lead, expected):
    series = make_hourly_series([1.0, 2, 9, 4, 20, 10, 60, 1000])
    series = dataclasses.replace(series, start_indices=np.array([0, 4]))
    forecaster = SimpleForecaster(WindowSet(series, np.arange(2, 7)))
    assert forecaster.compute_forecast(rule, lead).tolist() == pytest.approx(expected)


def test_each_lead_gets_the_rule_with_the_least_validation_error():
    noise = np.random.default_rng(0).normal(0, 0.3, 2000)
    values = 10 + np.sin(2 * np.pi * np.arange(2000) / 24) * 3 + noise.cumsum()
    assert [rule.kind for rule in select_rules(values, [1, 12]).values()] == [
        "persistence",
        "seasonal",
    ]
    assert select_rules(values, [12], history=23)[12].kind != "seasonal"


@pytest.mark.parametrize(("loss_type", "name"), [("absolute", "median"), ("squared", "mean")])
def test_independent_values_get_the_training_constant_that_suits_the_loss(loss_type, name):
    values = np.random.default_rng(0).exponential(size=2000)
    values[1950:] = 1e6  # Later rows are not read.
    rule = select_rules(values, [5], loss_type)[5]
    assert rule.title == f"training {name}"
    assert rule.value == pytest.approx(getattr(np, name)(values[24:1000]))
