import dataclasses
import functools
import io
import json

import jax
import numpy as np
import pandas as pd
import pytest

from glt_jax import InputError, Monitor, load
from glt_jax.alarms.level import NO_LEVEL_RULE
from glt_jax.alarms.rule import AlarmRule
from glt_jax.data.series import WindowSet
from glt_jax.data.splits import Split
from glt_jax.data.writing import write_csv
from glt_jax.export.stablehlo import export_model
from glt_jax.inference import model_file
from glt_jax.ingest.reading import read_series
from glt_jax.training.preparation import prepare_training
from tests.plumes import SENSOR_NAMES, SOURCES, make_site_json, simulate_readings
from tests.support import make_tiny_config

# Each leak's source, rate in kg/h, steps and class.
LEAKS = [("tank", 0.7, slice(100, 300), "small"), ("=well", 6, slice(560, 760), "large")]
SETPOINT = 2.15  # ppm
SPLIT = Split(np.arange(23, 900), np.arange(950, 1000), np.arange(1050, 1100))


@pytest.fixture(scope="module")
def table():
    table = simulate_readings(1100, [(SOURCES[name], *leak) for name, *leak, _ in LEAKS])
    labels = np.full(len(table), "none", object)
    for _, _, steps, label in LEAKS:
        labels[steps] = label
    return table.assign(label=labels)


@pytest.fixture(scope="module")
def write_geometry(tmp_path_factory):
    def write_site(**options):
        path = tmp_path_factory.mktemp("geometry") / "site.json"
        path.write_text(json.dumps(make_site_json(**options)))
        return path

    return write_site


def prepare_model(table, geometry, model=None, **data):
    """Returns an untrained model whose alarm is a setpoint's alone."""
    data = {"concentration": "ch4*", "controls": "", "geometry": str(geometry)} | data
    model = {"name": "bpnn", "plume_features": True, "plume_prior": True} | (model or {})
    config = make_tiny_config(data=data, model=model).changed(
        {"alarm": {"setpoints": f"{SETPOINT}"}}
    )
    prepared, _ = prepare_training(read_series(table, config.data), SPLIT, config)
    return dataclasses.replace(
        prepared,
        level_rule=NO_LEVEL_RULE,
        alarm=AlarmRule(high=2, low=2, off_delay=1),
        interval=np.array([-1.0, 1.0]),
    )


@pytest.fixture(scope="module")
def site_model(table, write_geometry, tmp_path_factory):
    """It is loaded from its file, after its geometry file has been deleted."""
    geometry, path = write_geometry(), tmp_path_factory.mktemp("model") / "model.npz"
    model_file.save(prepare_model(table, geometry), path)
    geometry.unlink()
    return load(path)


@pytest.fixture(scope="module")
def events(site_model, table):
    return site_model.events(table)


@pytest.fixture(scope="module")
def predicted(site_model, table):
    return site_model.predict(table)


def test_each_leak_is_one_event_with_its_source_rate_and_mass(events, predicted, table):
    assert (predicted.alarm.diff() == 1).sum() > 10  # The plume moves between the sensors.
    assert events.event_id.tolist() == [1, 2] and events.rate_note.isna().all()
    for event, (source, rate, steps, _) in zip(events.itertuples(), LEAKS, strict=True):
        gas = table[steps].set_index("time")[SENSOR_NAMES]
        alarm_times = gas.index[gas.max(axis=1) > SETPOINT]
        assert (event.start, event.end) == (alarm_times[0], alarm_times[-1] + pd.Timedelta("1min"))
        assert event.duration_minutes == (event.end - event.start).total_seconds() / 60
        assert (event.peak, event.peak_sensor) == (gas.max().max(), gas.max().idxmax())
        assert event.source == source and event.source_probability > 0.9
        assert event.rate_low < rate < event.rate_high
        assert event.mass_kg == pytest.approx(event.rate_kg_h * event.duration_minutes / 60)


def test_predict_gives_the_event_its_source_and_the_class_of_its_rate(predicted):
    assert predicted.event_id.notna().tolist() == (predicted.alarm == 1).tolist()
    assert predicted[predicted.alarm == 0][["source", "rate_kg_h"]].isna().all(axis=None)
    last_rows = predicted.groupby("event_id").tail(1)
    assert last_rows.source.tolist() == ["tank", "=well"]
    assert last_rows.alarm_class.tolist() == ["small", "large"]
    assert np.abs(np.log(last_rows.rate_kg_h / [0.7, 6])).max() < np.log(2)


def test_later_rows_change_no_prediction(site_model, table, predicted):
    pd.testing.assert_frame_equal(site_model.predict(table[:700]), predicted[:700], rtol=1e-4)


def test_the_monitor_gives_what_predict_gives_across_a_restart(site_model, table, tmp_path):
    rows, records = table[60:200].drop(index=[150, 151]), []
    for part in (rows[:110], rows[110:]):
        write_csv(part, text := io.BytesIO())
        with Monitor(site_model, tmp_path / "state", records.append) as monitor:
            monitor.follow(io.BytesIO(text.getvalue()))
    expected = site_model.predict(rows).drop(columns="time")
    actual = pd.DataFrame(records)[expected.columns].astype(expected.dtypes)
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, atol=1e-4)
    assert expected.rate_kg_h[110:].count() > 10


def test_times_with_no_zone_are_local_solar_time(site_model, table, write_geometry):
    geometry, rows = write_geometry(latitude=30, longitude=150), table[100:160]
    local_rows = rows.assign(time=rows.time.dt.tz_localize(None) + pd.Timedelta(hours=10))
    with Monitor(site_model, geometry=geometry) as monitor:
        records = [record for row in local_rows.to_dict("records") for record in monitor.push(row)]
    expected = site_model.predict(rows, geometry=geometry).rate_kg_h
    for actual in (pd.DataFrame(records), site_model.predict(local_rows, geometry=geometry)):
        np.testing.assert_allclose(actual.rate_kg_h, expected, rtol=0.01)
    night_rows = rows.assign(time=rows.time + pd.Timedelta(hours=12))
    assert (
        site_model.predict(night_rows, geometry=geometry).rate_kg_h.mean() < expected.mean() / 1.5
    )


def test_a_restart_with_other_sources_keeps_the_event(site_model, table, write_geometry, tmp_path):
    tank, well, flare = make_site_json()["sources"]
    sources = [well, flare, tank | {"name": "pit"}]
    for rows, settings in [
        (table[100:130], {}),
        (table[130:200], {"geometry": write_geometry(sources=sources)}),
    ]:
        with Monitor(site_model, tmp_path / "state", **settings) as monitor:
            records = [record for row in rows.to_dict("records") for record in monitor.push(row)]
    last_alarm = [record for record in records if record["alarm"]][-1]
    assert (last_alarm["event_id"], last_alarm["source"]) == (1, "pit")


def test_training_gives_the_network_the_inputs_that_prediction_does(site_model, table, predicted):
    series = read_series(table, site_model.config.data)
    rows = site_model.build_buffer_rows(WindowSet(series, SPLIT.train))
    buffers = np.stack([rows[end - 23 : end + 1] for end in (50, 200, 700)])
    network = functools.partial(site_model.pipeline, site_model.params, site_model.fitted)
    result = site_model.pipeline.map_windows(network, rows, SPLIT.train)
    expected = predicted.filter(like="p_class").loc[SPLIT.train]
    np.testing.assert_allclose(result.probabilities, expected, atol=1e-5)
    inputs = jax.jit(site_model.pipeline.build_inputs)(
        site_model.fitted, buffers, buffers[:, None, :8, 0]
    )
    positions = [(0, 0), SOURCES["tank"][:2], SOURCES["=well"][:2]]
    np.testing.assert_allclose(inputs.positions[:, -1], positions, atol=1)
    assert np.sign(inputs.covariates[:, -1, -5]).tolist() == [-1, -1, 1]  # A rate of over 1 kg/h.


def test_training_features_ignore_the_rows_that_no_window_reads(site_model, table):
    end_indices = np.r_[23:90, 400:700]
    changed = table.assign(ch4_4=table.ch4_4.mask((table.index >= 90) & (table.index < 377), 9.0))
    first, second = (
        site_model.build_buffer_rows(
            WindowSet(read_series(rows, site_model.config.data), end_indices)
        )
        for rows in (table, changed)
    )
    np.testing.assert_array_equal(first[377:], second[377:])


def test_thinner_air_gives_a_lower_rate(site_model, table, events, write_geometry):
    high_events = site_model.events(table, geometry=write_geometry(elevation=3000))
    np.testing.assert_allclose(high_events.rate_kg_h / events.rate_kg_h, 701.1 / 1013.25, rtol=0.03)


def test_stated_class_rates_replace_the_fitted_ones(site_model, table, write_geometry):
    geometry = write_geometry(class_rates={"small": 0, "large": 20})
    predicted = site_model.predict(table, geometry=geometry)
    assert predicted.groupby("event_id").alarm_class.last().tolist() == ["small", "small"]
    with pytest.raises(InputError, match="must name the leak classes 'large', 'small', got 'big'"):
        site_model.predict(table, geometry=write_geometry(class_rates={"big": 1}))


def test_without_wind_an_event_has_no_source(site_model, table):
    rows = table.assign(wind_speed=np.nan)[:400]
    assert site_model.predict(rows)[["source", "rate_kg_h"]].isna().all(axis=None)
    events = site_model.events(rows)
    assert events.rate_note.tolist() == ["no wind readings"]
    assert events.loc[:, "source":"mass_kg"].isna().all(axis=None)


def test_a_sensor_over_its_range_withholds_the_rate(site_model, table):
    rows = table[:400].astype({"ch4_1": object})
    rows.loc[200, "ch4_1"] = "over range"
    (event,) = site_model.events(rows).itertuples()
    assert (event.source, event.rate_note) == ("tank", "a sensor was over its range")
    assert np.isnan(event.rate_kg_h) and np.isfinite(event.peak)


def test_clean_air_gives_an_empty_table_with_every_column(site_model, table, events):
    pd.testing.assert_frame_equal(site_model.events(table[:90]), events[:0])


def test_without_a_geometry_an_event_has_times_and_a_peak(model, clean_frame):
    rows = clean_frame.assign(
        concentration=clean_frame.concentration.mask(clean_frame.index == 150, 900)
    )
    event = model.events(rows, setpoints="500").iloc[-1]
    assert (event.start, event.peak, event.rate_note) == (rows.time[150], 900, "no geometry")
    assert event["source":"mass_kg"].isna().all()


def test_a_model_with_no_alarm_has_no_events(site_model, table):
    with pytest.raises(InputError, match="forecast-only model has no alarm"):
        dataclasses.replace(site_model, classes=()).events(table, setpoints="")


@pytest.mark.parametrize(
    ("data", "message"),
    [({"wind": ""}, "need data.geometry, data.wind"), ({"inject_leaks": True}, "must be false")],
)
def test_plume_features_need_real_plumes_and_wind(table, write_geometry, data, message):
    with pytest.raises(InputError, match=message):
        prepare_model(table, write_geometry(), **data)


def test_a_network_that_reads_the_filter_cannot_be_exported(site_model):
    with pytest.raises(InputError, match="plume filter's state"):
        export_model(site_model)
