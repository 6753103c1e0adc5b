"""Joining files, gaps, clock changes and calendar ambiguities."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from glt_jax import InputError, read
from glt_jax.config import DataConfig
from glt_jax.data.roles import Roles
from glt_jax.data.splits import split_chronologically
from glt_jax.ingest.reading import read_series
from tests.support import make_split_config


def make_frame(row_count, start="2024-03-12"):
    times = pd.date_range(start, periods=row_count, freq="5min")
    return pd.DataFrame({"time": times, "concentration": np.arange(row_count) + 0.5})


def read_for_model(frame, **settings):
    return read_series(frame, DataConfig(**settings), Roles(("concentration",)), 300 * 10**6)


@pytest.mark.parametrize(
    ("second_start", "expected_starts"), [(20, [0]), (5, [0]), (30, [0]), (31, [0, 20])]
)
def test_files_join_unless_a_gap_exceeds_the_hold(tmp_path, second_start, expected_starts):
    frame = make_frame(50)
    frame[:20].to_csv(tmp_path / "b.csv")
    frame[second_start:].to_csv(tmp_path / "a.csv")
    frame[:0].to_csv(tmp_path / "c.csv")
    series = read_series(tmp_path / "*.csv", DataConfig())
    assert series.start_indices.tolist() == expected_starts
    expected = frame.concentration[(frame.index < 20) | (frame.index >= second_start)]
    assert_array_equal(series.values[series.is_observed], expected)


def test_simultaneous_recordings_stay_separate_and_share_no_time_between_sets(tmp_path):
    frame = make_frame(1000)
    frame.to_csv(tmp_path / "a.csv")
    frame.assign(concentration=7.5).to_csv(tmp_path / "b.csv")
    series = read_series(tmp_path / "*.csv", DataConfig())
    assert series.start_indices.tolist() == [0, 1000]
    split = split_chronologically(series, make_split_config(history=16))
    train, validation, test = (
        set(series.times[ends[:, None] - np.arange(16)].flat) for ends in split
    )
    assert not train & validation and not train & test and not validation & test
    assert set(read(tmp_path / "*.csv", repeats="last").concentration) == {7.5}


def test_one_file_determines_the_date_order_of_the_others(tmp_path):
    frame = make_frame(576)
    for name, rows in {"a.csv": frame[:288], "b.csv": frame[288:]}.items():
        rows.to_csv(tmp_path / name, date_format="%d/%m/%Y %H:%M")
    assert_array_equal(read(tmp_path / "*.csv").time, frame.time)


def test_two_digit_year_that_comes_first_requires_the_format():
    frame = make_frame(600)
    written = frame.assign(time=frame.time.dt.strftime("%y/%m/%d %H:%M"))
    with pytest.raises(InputError, match=r"data\.time_format"):
        read(written)
    assert_array_equal(read(written, time_format="%y/%m/%d %H:%M").time, frame.time)


def test_monthly_rows_are_refused():
    with pytest.raises(InputError, match="calendar months"):
        read(make_frame(12).assign(time=pd.date_range("2024-01-01", periods=12, freq="MS")))


@pytest.mark.parametrize(("period", "kept_count"), [(120, 109), (15, 3), (1000, 1)])
def test_model_reads_recurring_gaps_and_a_single_row(period, kept_count):
    frame = make_frame(600)
    frame = frame[frame.index % period < kept_count]
    series = read_for_model(frame)
    assert_array_equal(series.values[series.is_observed], frame.concentration)


@pytest.mark.parametrize("rows", [slice(None), slice(18), slice(15, 30), slice(26, None)], ids=str)
def test_rows_that_start_or_end_in_a_repeated_hour_keep_their_times(rows):
    frame = make_frame(48, "2024-10-26 23:00Z")[rows]
    local = frame.assign(time=frame.time.dt.tz_convert("Europe/Oslo").dt.tz_localize(None))
    series = read_for_model(local, timezone="Europe/Oslo")
    assert_array_equal(series.times, frame.time.dt.tz_localize(None))
    assert_array_equal(series.values[:, 0], frame.concentration)


def test_model_reads_a_skipped_hour_as_a_gap_without_a_timezone():
    frame = make_frame(48, "2024-03-30 23:00Z")
    local = frame.assign(time=frame.time.dt.tz_convert("Europe/Oslo").dt.tz_localize(None))
    series = read_for_model(local)
    assert_array_equal(series.values[series.is_observed], frame.concentration)


def test_short_rows_keep_their_order(tmp_path):
    rows = ["2024-01-01 00:00,1", "2024-01-01 00:00,2,corrected", "2024-01-01 00:01,3,"]
    (tmp_path / "a.csv").write_text("\n".join(["time,concentration,note", *rows]))
    assert read(tmp_path / "a.csv", repeats="last").concentration.tolist() == [2, 3]


def test_empty_cell_of_aligned_columns_shifts_no_other(tmp_path):
    frame = make_frame(3).assign(concentration=[2.5, np.nan, 3.5], pressure=1000.5)
    frame["time"] = frame.time.dt.strftime("%Y-%m-%dT%H:%M")
    (tmp_path / "a.dat").write_text(frame.to_string(index=False, na_rep=""))
    assert_array_equal(read(tmp_path / "a.dat").iloc[:, 1:], frame.iloc[:, 1:])


def test_truncated_last_line_keeps_its_complete_cells(tmp_path):
    rows = ["2024-01-01 00:00,2.5,1013.5,ok", "2024-01-01 00:01,950.5,10"]
    (tmp_path / "a.csv").write_text("\n".join(["time,concentration,pressure,note", *rows]))
    assert_array_equal(read(tmp_path / "a.csv").iloc[:, 1:], [[2.5, 1013.5], [950.5, np.nan]])
