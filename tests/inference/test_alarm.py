"""The alarm through `Model.predict`, in the conditions in which a network alone is silent."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

from glt_jax import InputError, load
from glt_jax.alarms.rule import AlarmRule
from glt_jax.inference.interval import adapt_interval, make_initial_interval
from tests.support import FORMAT_1_DIRECTORY, add_gas

ONSET = 100


@pytest.fixture(scope="module", params=["current", "format 1"])
def level_only_model(request, model):
    """The network never raises or holds the alarm."""
    source = model if request.param == "current" else load(FORMAT_1_DIRECTORY / "run")
    return dataclasses.replace(source, alarm=AlarmRule(high=1.0, low=1.1, off_delay=3))


def replace_gas(table, reading):
    return table.assign(concentration=table.concentration.mask(table.index >= ONSET, reading))


def get_last_row(table):
    return table.astype(object).where(table.notna(), None).iloc[-1]


@pytest.mark.parametrize(
    "make_leak",
    [
        lambda clean: add_gas(clean, np.linspace(0, 20_000, len(clean))),
        lambda clean: add_gas(clean, 10_000),
        lambda clean: clean.assign(concentration=10_000.0),
        lambda clean: add_gas(clean, 10_000)[clean.index % 20 < 8],
        lambda clean: add_gas(clean, 10_000).assign(pressure=1e29, temperature=np.nan),
        lambda clean: replace_gas(clean.astype({"concentration": str}), "OVER"),
    ],
    ids=["ramp", "starts inside", "saturated", "gaps", "other channels fail", "over-range text"],
)
def test_the_level_rule_alarms_without_the_network(level_only_model, clean_frame, make_leak):
    assert not level_only_model.predict(clean_frame).alarm.any()
    table = level_only_model.predict(make_leak(clean_frame))[-50:]
    assert table.alarm.fillna(0).eq(1).all()
    assert set(table.alarm_rule) <= {"level", "over_range"}


def test_a_peak_between_two_steps_reaches_the_level_rule(level_only_model, clean_frame):
    peak = clean_frame.loc[[ONSET]].assign(concentration=1e5)
    peak["time"] -= pd.Timedelta("2min")
    table = level_only_model.predict(pd.concat([clean_frame, peak]).sort_values("time"))
    assert table.alarm_rule[ONSET - 1 : ONSET + 1].fillna("").tolist() == ["", "over_range"]


@pytest.mark.parametrize(
    ("reading", "status", "alarm", "fault"),
    [
        (np.nan, "missing_data", None, "missing"),
        (0.0, "implausible_sensor", None, "implausible"),
        (5.0, "stuck_sensor", None, "stuck"),
        (1e6, "over_range", 1, "over_range"),
    ],
)
def test_a_failed_sensor_never_reads_as_normal(
    level_only_model, clean_frame, reading, status, alarm, fault
):
    table = level_only_model.predict(replace_gas(clean_frame, reading))
    assert (table.status[ONSET - 1], table.alarm[ONSET - 1]) == ("ok", 0)
    last = get_last_row(table)
    assert (last.status, last.alarm, last.faults) == (status, alarm, f"concentration: {fault}")


@pytest.mark.parametrize("reading", [np.nan, 0.0, 3.0])
def test_a_failed_sensor_never_clears_an_alarm(model, clean_frame, reading):
    leak = add_gas(clean_frame, 1000 * (clean_frame.index >= ONSET - 20))
    assert model.predict(replace_gas(leak, clean_frame.concentration)).alarm.iloc[-1] == 0
    assert model.predict(replace_gas(leak, reading)).alarm[ONSET - 1 :].fillna(0).eq(1).all()


def test_scores_count_the_windows_that_a_failed_sensor_kept_out(model, clean_frame):
    scores = model.evaluate(replace_gas(clean_frame, -500))
    assert (scores["windows"], scores["windows_without_prediction"]) == (ONSET, 100)


@pytest.mark.parametrize(
    ("column", "convert"),
    [
        ("concentration", lambda x: x / 50),
        ("pressure", lambda x: x / 1000),
        ("temperature", lambda x: x + 273.15),
        ("ambient_temperature", lambda x: x + 273.15),
        ("temperature", lambda x: x * 1.8 + 32),
    ],
)
def test_another_unit_is_named(model, clean_frame, caplog, column, convert):
    table = model.predict(clean_frame.assign(**{column: convert(clean_frame[column])}))[32:]
    assert set(zip(table.status, table.faults, strict=True)) == {
        ("suspect_unit", f"{column}: suspect_unit")
    }
    assert f"Column {column!r} is far outside its training range" in caplog.text


def test_a_lost_input_degrades_the_status(model, clean_frame):
    last = get_last_row(model.predict(clean_frame.assign(pressure=np.nan)))
    assert (last.status, last.alarm, last.faults) == ("degraded", 0, "pressure: missing")


def test_a_setpoint_alarms_on_one_reading(level_only_model, clean_frame):
    spiked = add_gas(clean_frame, 30 * (clean_frame.index == ONSET))
    table = level_only_model.predict(spiked, setpoints="500,concentration=25")
    assert table.alarm_rule.dropna().to_dict() == dict.fromkeys(range(ONSET, ONSET + 3), "setpoint")


def test_a_muted_period_raises_no_alarm_and_says_so(model, clean_frame):
    test_gas = add_gas(clean_frame, 1e5 * clean_frame.index.isin(range(12, 25)))
    table = model.predict(test_gas, mute="@2024-01-01T02:00+01:00/2024-01-01T02:00")
    assert np.flatnonzero(table.status == "muted").tolist() == list(range(12, 25))
    assert table.alarm[12:25].isna().all() and not table.alarm.any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"setpoints": "1,000"}, "alarm.setpoints must be"),
        ({"setpoints": "high"}, "alarm.setpoints must be"),
        ({"setpoints": "pressure=5"}, "alarm.setpoints names 'pressure'"),
        ({"mute": "methane"}, "alarm.mute names 'methane'"),
        ({"mute": "@2024-01-02/2024-01-01"}, "increasing ISO times"),
    ],
)
def test_an_invalid_alarm_setting_is_rejected(model, clean_frame, settings, message):
    with pytest.raises(InputError, match=message):
        model.predict(clean_frame, **settings)


def test_the_network_detects_a_leak_a_few_steps_after_a_start_or_a_gap(model, clean_frame):
    leak = add_gas(clean_frame, 1000 * (clean_frame.index >= ONSET))
    for data in (leak[ONSET - 3 :], leak.drop(index=range(ONSET - 40, ONSET - 3))):
        table = model.predict(data).set_index("time").loc[leak.time[ONSET - 3 :]]
        assert table.label[:3].eq(0).all() and table.label[5:20].gt(0).all()


def test_the_interval_has_no_negative_concentration(model, frame):
    assert model.predict(frame).forecast_low.min() == 0


def test_a_negative_forecast_is_raised_to_the_lowest_that_the_sensor_reads(model):
    offset = model.fitted.scaling.offset[0]
    lowest_readings = np.array([2.0, -0.5])
    columns = model.compute_forecast_columns(
        np.full(2, -30.0 - offset), np.ones(2), lowest_readings - offset, np.array([-2.0, 2.0])
    )
    for name in ("forecast", "forecast_low"):
        assert columns[name] == pytest.approx([0, -0.5], abs=0.01)


def test_the_interval_regains_its_coverage_after_the_errors_grow():
    errors = 5 * np.random.default_rng(0).standard_normal(4000)
    state = make_initial_interval(np.array([-1.645, 1.645]), horizon=1)
    (lower, upper), _ = adapt_interval(errors, np.zeros(4000), np.ones(4000), 0.9, state)
    is_covered = (lower[:-1] <= errors[1:]) & (errors[1:] <= upper[:-1])
    assert is_covered[500:].mean() == pytest.approx(0.9, abs=0.01)
    assert upper[500:].mean() == pytest.approx(5 * 1.645, rel=0.1)
