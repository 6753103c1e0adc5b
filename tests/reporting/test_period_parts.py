"""The numbers and layouts of a period's report, against cases worked by hand."""

import itertools
import json

import numpy as np
import pandas as pd
import pytest

from glt_jax.config import DataConfig
from glt_jax.data.geometry import Geometry
from glt_jax.features.screening import Fault
from glt_jax.ingest.reading import read_series
from glt_jax.reporting import emissions
from glt_jax.reporting.period_figures import plot_wind_rose
from glt_jax.reporting.quantities import format_duration, format_quantity, format_share
from glt_jax.reporting.site_map import build_site_map
from glt_jax.reporting.timeline_bins import build_timeline_bins
from glt_jax.reporting.uptime import compute_uptimes

HOUR = pd.Timedelta(hours=1)
HOURS = pd.date_range("2024-01-01", periods=12, freq="h")


@pytest.fixture
def events():
    """Event 1 has two sources, and event 2 has no rate."""
    return pd.DataFrame(
        {
            "event_id": [1, 1, 2],
            "start": HOURS[[2, 3, 8]],
            "end": HOURS[[4, 4, 11]],
            "duration_minutes": [120.0, 60.0, 180.0],
            "source": ["well", "tank", None],
            "rate_kg_h": [2, 6, np.nan],
            "rate_low": [1, 2, np.nan],
            "rate_high": [4, 18, np.nan],
            "mass_kg": [4, 6, np.nan],
        }
    )


def make_geometry(sources, sensors):
    def stack_positions(points):
        return np.array([[*position, 2] for position in points.values()], float)

    return Geometry(
        sensor_names=tuple(sensors),
        sensor_positions=stack_positions(sensors),
        sensor_channels=np.arange(len(sensors)),
        source_names=tuple(sources),
        source_positions=stack_positions(sources),
    )


@pytest.mark.parametrize(
    ("function", "value", "expected"),
    [
        (format_quantity, 0.5676, "0.57"),
        (format_quantity, 9.97, "10"),
        (format_quantity, 12345.6, "12,346"),
        (format_quantity, np.nan, "-"),
        (format_duration, 0.5, "30 s"),
        (format_duration, 125, "2 h 5 min"),
        (format_duration, 1441, "1 day"),
        (format_duration, 3000, "2 days 2 h"),
        (format_share, 0.99999, "99.9%"),
        (format_share, 1.0, "100%"),
        (format_share, 1e-5, "under 0.1%"),
    ],
)
def test_number_formats(function, value, expected):
    assert function(value) == expected


def test_totals_count_each_event_once_and_add_no_mass_without_a_rate(events):
    totals = emissions.sum_emissions(events)
    assert (totals.event_count, totals.unrated_count, totals.unrated_minutes) == (2, 1, 180)
    assert (totals.mass_low_kg, totals.mass_kg, totals.mass_high_kg) == (4, 10, 26)
    totals_by_source = emissions.sum_emissions_by_source(events)
    assert list(totals_by_source) == ["tank", "well", ""]
    assert np.isnan(totals_by_source[""].mass_kg)


def test_an_event_with_one_of_two_rates_is_not_counted_as_having_none(events):
    events.loc[1, ["rate_kg_h", "rate_low", "rate_high", "mass_kg"]] = np.nan
    totals = emissions.sum_emissions(events)
    assert (totals.unrated_count, totals.partly_rated_count, totals.mass_kg) == (1, 1, 4)


def test_rolling_rate_adds_simultaneous_leaks_and_leaves_out_unmonitored_steps(events):
    is_monitored = pd.Series(~np.isin(np.arange(12), [4, 5, 6]), HOURS)
    rate = emissions.compute_rolling_rate(events, is_monitored, step=HOUR, window=4 * HOUR)
    # The hourly rates are 0, 0, 2, 8, three unknown ones, and then 0.
    expected = [np.nan, 0, 2 / 3, 10 / 4, 10 / 3, 10 / 2, np.nan, np.nan, 0, 0, 0, 0]
    np.testing.assert_allclose(rate, expected, atol=1e-12)


def test_uptime_counts_faults_and_the_gap_between_recordings(tmp_path):
    for name, start in {"a": "2024-01-01 00:00", "b": "2024-01-01 00:30"}.items():
        times = pd.date_range(start, periods=10, freq="min")
        table = pd.DataFrame({"time": times, "concentration": np.arange(10.0)})
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    series = read_series(str(tmp_path / "*.csv"), DataConfig(recordings="separate"))
    faults = np.zeros((20, 1), np.uint8)
    faults[[2, 3], 0] = Fault.OVER_RANGE
    faults[[8, 9, 15], 0] = Fault.STUCK
    (uptime,) = compute_uptimes(series, faults)
    assert uptime.share == pytest.approx(17 / 40)
    assert uptime.longest_outage_minutes == 22
    assert list(uptime.minutes_by_cause.items()) == [("missing", 20), ("stuck", 3)]


def test_timeline_of_a_year_is_small_and_keeps_single_steps():
    times = pd.date_range("2024-01-01", periods=525_600, freq="min")
    peak = np.random.default_rng(0).uniform(2, 3, len(times))
    peak[[100_001, 300_003, 400_007]] = 900, 0.5, np.nan
    is_event = np.isin(np.arange(len(times)), [200_005, 200_006])
    columns = {"peak": peak, "rate": np.nan, "is_event": is_event, "is_monitored": peak > 0}
    bins = build_timeline_bins(pd.DataFrame(columns, times), step=60_000_000)
    assert len(json.dumps(bins, allow_nan=False)) < 500_000
    table = pd.DataFrame(bins)
    table.index = pd.IntervalIndex.from_arrays(table.start, table.start + table.length, "left")
    assert table.length.sum() == len(times)
    assert (table.high[100_001], table.low[300_003], table.outage[400_007]) == (900, 0.5, 1)
    assert table.outage.sum() == 1
    assert table.start[table.event == 1].tolist() == [200_005, 200_006]


def test_map_has_north_up_and_one_scale():
    geometry = make_geometry({"tank": (500, 500)}, {"north": (500, 540), "east": (520, 500)})
    site_map = build_site_map(geometry, masses={})
    tank, north, east = site_map.markers
    units_per_metre = site_map.scale_length / site_map.scale_metres
    offsets = np.array([[marker.x - tank.x, marker.y - tank.y] for marker in (north, east)])
    np.testing.assert_allclose(offsets / units_per_metre, [[0, -40], [20, 0]], atol=0.05)


def test_map_scales_area_with_mass_and_omits_labels_that_would_overlap():
    sources = {f"source {index}": (0, 0) for index in range(9)}
    geometry = make_geometry(sources, {"sensor": (0, 50)})
    markers = build_site_map(geometry, masses={"source 7": 8, "source 3": 2}).markers
    assert (markers[0].label, markers[1].name) == ("source 7", "source 3")
    assert markers[0].radius == 2 * markers[1].radius
    labelled_markers = [marker for marker in markers if marker.label]
    assert len(labelled_markers) < len(markers)
    for first, second in itertools.combinations(labelled_markers, 2):
        assert abs(first.label_x - second.label_x) > 50 or abs(first.label_y - second.label_y) > 12


def test_wind_rose_points_to_where_the_wind_comes_from():
    figure = plot_wind_rose(np.array([359.0, 90, 88, 450]), speed=np.zeros(4))
    figure.draw_without_rendering()
    (axes,) = figure.axes
    centre = axes.transData.transform([0, 0])
    tips = {
        bar.get_height(): axes.transData.transform([bar.get_center()[0], bar.get_height()]) - centre
        for bar in axes.patches
        if bar.get_height()
    }
    directions = {share: (tip / np.hypot(*tip)).round(6).tolist() for share, tip in tips.items()}
    assert directions == {0.25: [0, 1], 0.75: [1, 0]}
