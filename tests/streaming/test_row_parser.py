"""The row parser against literal values. The Unix times are from GNU `date -u -d TIME +%s`."""

import datetime
import io
import json

import numpy as np
import pytest
from numpy.testing import assert_equal

from glt_jax import InputError
from glt_jax.config import DataConfig
from glt_jax.data.roles import Roles
from glt_jax.streaming.row_parser import Row, RowParser

SECOND = 1_000_000  # Microseconds
TIME_TEXT = "2024-03-13T14:05:00"
TIMESTAMP = 1_710_338_700 * SECOND


def make_parser(model_unit="", **settings):
    """Channel 0 is "concentration", channel 1 is "pressure", and the step is 30 minutes."""
    roles = Roles(concentration=("concentration",), controls=("pressure",))
    return RowParser(DataConfig(**settings), roles, 1800 * SECOND, unit=model_unit)


def make_cells(time=TIME_TEXT, concentration="2.5"):
    return {"time": time, "concentration": concentration, "pressure": "7"}


def parse_times(times, **settings):
    """Returns each row's Unix time in seconds, or None if the row is skipped."""
    parser = make_parser(**settings)
    rows = [parser.parse_row(make_cells(time=time)) for time in times]
    return [None if row is None else row.timestamp / SECOND for row in rows]


def parse_concentrations(cells, **settings):
    parser = make_parser(**settings)
    return [parser.parse_row(make_cells(concentration=cell)).readings[0] for cell in cells]


def parse_stream(content, **settings):
    parser = make_parser(**settings)
    return [parser.parse_row(cells) for cells in parser.read_cells(io.BytesIO(content))]


@pytest.mark.parametrize(
    ("cell", "settings"),
    [
        ("2024-03-13 14:05", {}),
        ("2024-03-13T14:05:00Z", {}),
        ("2024-03-13T16:05:00+02:00", {}),
        ("13/03/2024 14:05", {}),
        ("03/13/2024 02:05:00 PM", {}),
        ("13-Mar-2024 14:05:00", {}),
        ("Wed Mar 13 2024 16:05:00 GMT+0200 (Eastern European Time)", {}),
        ("2024-03-13 16:05 UTC+2", {}),
        ("2024-03-13 09:05 CDT", {"timezone": "America/Chicago"}),
        ("1710338700", {}),
        (1_710_338_700_000, {}),
        (datetime.datetime(2024, 3, 13, 14, 5), {}),
        ("45364.58680556", {"time_format": "excel"}),
        ("202403131405", {"time_format": "%Y%m%d%H%M"}),
        ("2024-03-13 15:05", {"timezone": "Europe/Oslo"}),
        ("2024-03-13 08:05", {"timezone": "America/Denver"}),
    ],
    ids=str,
)
def test_time_format_parses_to_the_unix_time(cell, settings):
    # The second row uses the format that was inferred from the first.
    assert parse_times([cell, cell], **settings) == [1_710_338_700, 1_710_338_700]


def test_timestamp_keeps_its_microseconds():
    row = make_parser().parse_row(make_cells(time="2024-03-13T14:05:00.000250Z"))
    assert row.timestamp == 1_710_338_700_000_250


def test_date_and_time_columns_are_joined():
    cells = make_cells(time="14:05") | {"date": "2024-03-13"}
    assert make_parser(time="date,time").parse_row(cells) == Row(TIMESTAMP, {0: 2.5, 1: 7.0})


@pytest.mark.parametrize(
    ("first_date", "expected"),
    [("31/01/2024 00:00", 1_706_745_600), ("01/31/2024 00:00", 1_704_153_600)],
    ids=["1 February", "2 January"],
)
def test_earlier_row_determines_the_date_order(first_date, expected):
    assert parse_times([first_date, "01/02/2024 00:00"]) == [1_706_659_200, expected]


def test_ambiguous_first_date_requires_the_date_order_setting():
    with pytest.raises(InputError, match=r"data\.date_order"):
        parse_times(["01/02/2024 00:00"])
    assert parse_times([TIME_TEXT, "01/02/2024 00:00"]) == [1_710_338_700, None]
    assert parse_times(["01/02/2024 00:00"], date_order="day") == [1_706_745_600]


def test_repeated_hour_is_resolved_by_row_order():
    times = [f"2024-10-27 {time}" for time in ("01:30", "02:00", "02:30", "02:00", "02:30")]
    expected = [1_729_985_400, 1_729_987_200, 1_729_989_000, 1_729_990_800, 1_729_992_600]
    assert parse_times(times, timezone="Europe/Oslo") == expected


def test_nonexistent_local_time_keeps_the_earlier_offset(caplog):
    times = ["2024-03-31 01:30", "2024-03-31 02:30", "2024-03-31 03:00"]
    expected = [1_711_845_000, 1_711_848_600, 1_711_846_800]
    assert parse_times(times, timezone="Europe/Oslo") == expected
    assert "Europe/Oslo" in caplog.text


@pytest.mark.parametrize("cell", [None, "", "soon", "2024-13-45 00:00", f"{TIME_TEXT}Z"])
def test_invalid_or_inconsistent_time_skips_only_that_row(cell, caplog):
    times = parse_times(["2024-03-13T14:04:00", TIME_TEXT, cell, TIME_TEXT])
    assert times == [1_710_338_640, 1_710_338_700, None, 1_710_338_700]
    assert "Skipped a malformed row" in caplog.text


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (" 2.5 ", 2.5),
        ("2,5", 2.5),
        ("-1.5e3", -1500.0),
        ("\u22124", -4.0),
        ("1,234.5", 1234.5),
        ("1.234,5", 1234.5),
        ("1 234", 1234.0),
        (">5000", 5000.0),
        ("2.5 ppm", 2.5),
        ("- 0.5", -0.5),
        (3, 3.0),
        (np.float32(0.25), 0.25),
        (True, 1.0),
    ],
)
def test_reading_parses_to_its_value(cell, expected):
    assert parse_concentrations([cell]) == [expected]


@pytest.mark.parametrize(
    "cell", [None, "", "Bad Input", "#VALUE!", "Off", "-7999", "-9999", -9999, "inf", "3.4e38"]
)
def test_invalid_reading_is_nan(cell):
    assert_equal(parse_concentrations([cell]), [np.nan])


def test_earlier_row_determines_the_decimal_mark():
    assert_equal(parse_concentrations(["1,234", "2,5", "1,234"]), [np.nan, 2.5, 1.234])
    assert parse_concentrations(["2.5", "1,234"]) == [2.5, 1234.0]
    assert parse_concentrations(["1,234"], decimal=",") == [1.234]


def test_consecutive_invalid_readings_are_logged_once(caplog):
    parse_concentrations(["Error", "Timeout", "2.5", "", "Offline"])
    assert [message.split(" counts")[0] for message in caplog.messages] == [
        "concentration: 'Error'",
        "concentration: 'Offline'",
    ]


def test_long_layout_gives_one_channel_per_row():
    content = (
        b"time,tag,value,quality\n"
        b"1710338700,Pressure,7,Good\n"
        b"1710338700,humidity,55,Good\n"
        b"1710338700,concentration,2.5,Bad\n"
        b"1710338760,concentration,3.5,\n"
    )
    expected = [
        Row(TIMESTAMP, {1: 7.0}),
        None,
        Row(TIMESTAMP, {0: np.nan}),
        Row(1_710_338_760 * SECOND, {0: 3.5}),
    ]
    assert_equal(parse_stream(content), expected)


def test_stream_skips_titles_and_malformed_lines_and_pads_short_rows():
    content = (
        b"\xef\xbb\xbfSite 4\r\n"
        b"Pressure;Time;Concentration\r\n"
        b"7,25;1710338700;2,5\r\n"
        b"\r\n"
        b"1;1710338730;2;3\r\n"
        b"8;1710338760\r\n"
    )
    expected = [Row(TIMESTAMP, {0: 2.5, 1: 7.25}), Row(1_710_338_760 * SECOND, {0: np.nan, 1: 8.0})]
    assert_equal(parse_stream(content), expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"time,concentration\n", "needs the columns 'pressure'"),
        (b"date,concentration,pressure\n", "no column 'time'"),
        ("time,concentration,pressure\n".encode("utf-16"), r"data\.encoding"),
    ],
)
def test_invalid_header_raises_an_error_with_the_cause(content, message):
    with pytest.raises(InputError, match=message):
        parse_stream(content)


@pytest.mark.parametrize(
    "first_row",
    [
        {"time": "TS", "concentration": "ppm", "pressure": "Pa"},
        {"time": "2024-03-13T14:00:00Z", "concentration": "2.5", "pressure": "7"},
        {"time": "2024-03-13T14:00:00", "pressure": "7"},
        {"time": "0", "concentration": "2.5", "pressure": "7"},
        {"time": "2024-03-13T14:00:00", "concentration": "2,5", "pressure": "7"},
        {"status": "connected"},
    ],
    ids=["units", "zone", "no gas", "number", "decimal comma", "no time"],
)
def test_odd_first_row_does_not_block_later_rows(first_row):
    parser = make_parser()
    parser.parse_row(first_row)
    assert parser.parse_row(make_cells()) == Row(TIMESTAMP, {0: 2.5, 1: 7.0})
    assert not parser.has_timezone


@pytest.mark.parametrize(
    ("cells", "setting"),
    [
        (make_cells(time="45364.5"), "time_format"),
        (make_cells(time="14:05"), "time_format"),
        (make_cells(time="2024-03-13 08:05 CST"), "timezone"),
        (make_cells(concentration="1,234"), "decimal"),
        (make_cells(concentration="5 %LEL"), "lel"),
        ({"stamp": TIME_TEXT, "concentration": "2.5"}, "time"),
    ],
)
def test_feed_that_needs_a_setting_raises_an_error_that_names_it(cells, setting):
    parser = make_parser(model_unit="ppm")
    with pytest.raises(InputError, match=rf"data\.{setting}\b"):
        for _ in range(100):
            parser.parse_row(cells)


def test_ambiguous_number_does_not_stop_a_working_feed():
    assert parse_concentrations(["980", *["1,234"] * 4]) == [980, *[1234] * 4]


@pytest.mark.parametrize(
    ("cell", "quality", "expected"),
    [("OVER", "", np.nan), (np.inf, None, np.nan), (">1000", "", 1000), ("1000", 86, 1000)],
)
def test_over_range_reading_names_its_channel(cell, quality, expected):
    row = make_parser().parse_row(make_cells(concentration=cell) | {"quality": quality})
    assert row.over_range_channels == {0}
    assert_equal(row.readings[0], expected)


def test_quality_column_of_one_channel_flags_only_that_channel():
    cells = make_cells() | {"pressure_q": "Bad", "concentration_q": "Good"}
    assert_equal(make_parser(quality="*_q").parse_row(cells).readings, {0: 2.5, 1: np.nan})


@pytest.mark.parametrize(
    "content",
    [
        b"time,concentration (ppb),pressure\n1710338700,2500,7\n",
        b"time,concentration,pressure\nTS,ppb,Pa\n1710338700,2500,7\n",
        b"time,concentration,pressure\n1710338700,2500 ppb,7\n",
        b"time,tag,value,unit\n1710338700,concentration,2500,ppb\n",
    ],
)
def test_stated_unit_is_converted_to_the_models(content):
    assert parse_stream(content, model_unit="ppm")[-1].readings[0] == 2.5


def test_json_lines_may_be_wide_or_long():
    content = (
        b'tion": 1}\n'
        b'{"time": 1710338700, "concentration": 2.5, "pressure": null}\n'
        b"[1]\n"
        b'{"time": "2024-03-13T14:05:00Z", "tag": "pressure", "value": "7"}\n'
    )
    expected = [Row(TIMESTAMP, {0: 2.5, 1: np.nan}), Row(TIMESTAMP, {1: 7.0})]
    assert_equal(parse_stream(content), expected)


def test_state_restores_the_dialect():
    parser = make_parser()
    parser.parse_row(make_cells("31/01/2024 00:00Z", "2,5") | {"quality": 192})
    state = json.loads(json.dumps(parser.get_state(), allow_nan=False))
    restored = make_parser()
    restored.set_state(state)
    assert restored.has_timezone
    row = restored.parse_row(make_cells("01/02/2024 00:00Z", "1,234"))
    assert row == Row(1_706_745_600 * SECOND, {0: 1.234, 1: 7.0})
    assert np.isnan(restored.parse_row(make_cells(f"{TIME_TEXT}Z") | {"quality": 0}).readings[0])


def test_clock_reset_to_1970_does_not_stop_a_working_feed():
    times = parse_times([1_710_338_700_000, 0, 60_000, 120_000, 180_000])
    assert times == [1_710_338_700, None, None, 120, 180]
