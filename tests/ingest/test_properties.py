"""Seeded property tests of the reader, the grid and the splits."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from glt_jax import InputError
from glt_jax.config import DataConfig
from glt_jax.data.splits import split_chronologically
from glt_jax.ingest.reading import read_series, read_source
from glt_jax.streaming.row_parser import RowParser
from tests.support import make_split_config

deterministic = settings(derandomize=True, deadline=None, database=None, max_examples=60)
START_TIME = pd.Timestamp("2024-01-20")
READINGS = st.floats(-900, 1e6, allow_subnormal=False) | st.just(np.nan)


def make_frame(seconds, values):
    return pd.DataFrame(
        {"time": START_TIME + pd.to_timedelta(seconds, "s"), "concentration": values}
    )


@deterministic
@given(
    values=st.lists(READINGS, min_size=3, max_size=30),
    step=st.sampled_from([10, 60, 300, 3600]),
    punctuation=st.sampled_from([(",", "."), (";", ","), ("\t", "."), ("\t", ","), ("|", ".")]),
    time_format=st.sampled_from(
        ["%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M:%S", "%m/%d/%Y %I:%M:%S %p"]
    ),
    seed=st.integers(0, 99),
)
def test_any_dialect_and_row_order_reads_back_exactly(
    tmp_path_factory, values, step, punctuation, time_format, seed
):
    values = [2.5, *values]
    delimiter, decimal_mark = punctuation
    expected = make_frame(step * np.arange(len(values)), values)
    with_duplicates = pd.concat([expected, expected.sample(2, random_state=seed)])
    shuffled = with_duplicates.sample(frac=1, random_state=seed)
    path = tmp_path_factory.getbasetemp() / "property.csv"
    shuffled.to_csv(path, sep=delimiter, decimal=decimal_mark, date_format=time_format, index=False)
    series = read_series(path, DataConfig(hold=0))
    assert_array_equal(series.times, expected.time)
    assert_array_equal(series.values[:, 0], values)


@deterministic
@given(rows=st.dictionaries(st.integers(600, 6000), READINGS, min_size=1), hold=st.integers(0, 5))
def test_each_step_has_the_newest_reading_within_the_hold_limit(rows, hold):
    rows = dict.fromkeys(range(0, 600, 60), 1.0) | rows
    series = read_series(
        make_frame(list(rows), list(rows.values())),
        DataConfig(step="1min", hold=hold, aggregate="last"),
    )
    valid_times = [time for time, reading in rows.items() if not np.isnan(reading)]
    for index, value in enumerate(series.values[:, 0]):
        bin_end = 60 * index + 2  # The jitter tolerance is two seconds.
        recent_times = [time for time in valid_times if bin_end - 60 * (hold + 1) < time <= bin_end]
        assert_array_equal(value, rows[max(recent_times)] if recent_times else np.nan)


@deterministic
@given(step=st.sampled_from([10, 60, 300, 900]), phase=st.integers(0, 899), seed=st.integers(0, 99))
def test_jitter_of_a_second_moves_no_reading(step, phase, seed):
    jitter = np.random.default_rng(seed).integers(-1, 2, 200)
    series = read_series(
        make_frame(phase + step * np.arange(200) + jitter, np.arange(200)), DataConfig()
    )
    assert series.step == step * 10**6
    assert_array_equal(series.values[:, 0], np.arange(200))


@deterministic
@given(
    row_count=st.integers(20, 3000),
    history=st.integers(8, 128),
    hold=st.integers(0, 20),
    gaps=st.lists(st.tuples(st.floats(0.1, 0.9), st.integers(1, 200)), max_size=3),
)
def test_no_window_reads_an_earlier_set_or_spans_a_long_gap(row_count, history, hold, gaps):
    minutes = np.arange(row_count)
    for position, length in gaps:
        minutes[int(position * row_count) :] += length
    series = read_series(make_frame(60 * minutes, minutes), DataConfig(step="1min", hold=hold))
    try:
        split = split_chronologically(series, make_split_config(history, hold))
    except InputError as error:
        assert "too few rows" in str(error)
        assert row_count < 5 * (history + hold) + 81 or gaps
        return
    source_indices = series.values[:, 0]  # Each reading is the grid index of its source row.
    for earlier, later in itertools.pairwise(split):
        assert earlier.max() + 1 < source_indices[later.min() - history + 1]
    for end_indices in split:
        assert not np.isnan(source_indices[end_indices[:, None] - np.arange(history)]).any()


OTHER_LINES = [
    *("", "  ", ",,", "# Restarted at 10:00", "Total,17.5,", "Version: 2", "TS,ppm,Pa"),
    *("2024-01-2", '"2024-01-20 00:', "12 rows", "\0\0", "a,b,c,d,e,f,g"),
]
NOTES = ["", "ok", '"open', 'a 6" pipe', '"a,b"', '"a;b" c', "see time log"]


@deterministic
@given(
    rows=st.lists(
        st.tuples(
            st.sampled_from(NOTES),
            st.lists(st.sampled_from(OTHER_LINES), max_size=2),
            st.none() | st.permutations(["time", "concentration"]),
        ),
        min_size=2,
        max_size=12,
    ),
    delimiter=st.sampled_from(",;\t"),
    terminator=st.sampled_from(["\n", "\r\n"]),
    truncated_length=st.integers(0, 15),
)
def test_every_line_is_used_or_counted_and_a_stream_agrees(
    tmp_path_factory, rows, delimiter, terminator, truncated_length
):
    names = ["time", "concentration"]
    lines = ["Site 4", "time,concentration,note"]
    for index, (note, other_lines, new_names) in enumerate(rows):
        if new_names:
            names = new_names
            lines.append(",".join([*names, "note"]))
        cells = {"time": f"2024-01-20 00:{index:02}:00", "concentration": f"{index}.5"}
        row = ",".join(cells[name] for name in names) + (f",{note}" if note else "")
        lines += [row, *other_lines]
    last_line = "2024-01-20 00:59:00"[:truncated_length]
    text = terminator.join([*lines, last_line]).replace(",", delimiter)
    path = tmp_path_factory.getbasetemp() / "lines.csv"
    path.write_bytes(text.encode())

    series, (report,) = read_source(path, DataConfig(hold=0))
    expected_values = np.arange(len(rows)) + 0.5
    assert_array_equal(series.values[:, 0], expected_values)
    assert report.row_count == len(rows)
    assert report.row_count + report.skipped.counts.total() == len(text.splitlines())

    parser = RowParser(DataConfig(), series.roles, series.step)
    parsed_rows = map(parser.parse_row, parser.read_cells(io.BytesIO(text.encode())))
    actual = [(row.timestamp, row.readings[0]) for row in parsed_rows if row]
    assert actual == list(zip(series.times.view("i8"), expected_values, strict=True))


def test_the_split_is_70_10_10():
    series = read_series(make_frame(60 * np.arange(10_000), np.ones(10_000)), DataConfig())
    split = split_chronologically(series, make_split_config(history=128))
    # The exclusive end of a set follows its last window's end and that window's target.
    bounds = [(end_indices[0], end_indices[-1] + 2) for end_indices in split]
    assert bounds == [(127, 7000), (7500, 8500), (9000, 10_000)]


def test_no_window_or_target_spans_two_recordings(tmp_path):
    make_frame(60 * np.arange(5, 10), np.full(5, 2.0)).to_csv(tmp_path / "a.csv")
    make_frame(60 * np.arange(5), np.full(5, 1.0)).to_csv(tmp_path / "b.csv")
    series = read_series(tmp_path / "*.csv", DataConfig(recordings="separate"))
    assert series.contiguous_row_count.tolist() == [1, 2, 3, 4, 5] * 2
    assert_array_equal(series.compute_target(1), [1, 1, 1, 1, np.nan, 2, 2, 2, 2, np.nan])


def test_rows_sparser_than_the_step_require_the_step_setting():
    sparse = make_frame(600 * np.arange(20), np.arange(20))
    with pytest.raises(InputError, match="10min apart, but the time step is 5min"):
        read_series(sparse, DataConfig(), step=300 * 10**6)
    assert len(read_series(sparse, DataConfig(step="5min"), step=300 * 10**6)) == 39
