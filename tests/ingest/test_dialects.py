"""Each common file dialect parses to the reference values, or raises an error with the cause."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from glt_jax import InputError
from glt_jax.config import DataConfig
from glt_jax.ingest.reading import read_series

TIMES = pd.date_range("2024-03-12 23:40", periods=8, freq="5min")
CONCENTRATION = [2.5, 2.25, 1234.5, 980.0, 3.125, 2.0, 2.75, 2.5]
PRESSURE = [300010.0, 300020.0, 299990.0, 300000.0, 300000.0, 300000.0, 300030.0, 300010.0]
LABELS = [0, 0, 1, 1, 0, 0, 0, 0]
REFERENCE = pd.DataFrame(
    {"time": TIMES, "concentration": CONCENTRATION, "pressure": PRESSURE, "label": LABELS}
)
TEXT = REFERENCE.to_csv(index=False, lineterminator="\n")
HEADER, *ROWS = TEXT.splitlines()
EPOCH_SECONDS = TIMES.as_unit("s").astype("int64")
LONG_REFERENCE = REFERENCE.melt("time", var_name="Tag", value_name="Value").assign(Quality="Good")


def format_csv_with_times(times):
    return REFERENCE.assign(time=times).to_csv(index=False)


def join_lines(*rows):
    return "\n".join(rows) + "\n"


@pytest.fixture
def read_content(tmp_path):
    """A function that writes text or bytes to a file, and reads it with the given settings."""

    def read(content, **settings):
        path = tmp_path / "export.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_series(path, DataConfig(**settings))

    return read


def assert_matches_reference(series):
    assert_array_equal(series.times, TIMES)
    assert_array_equal(series.values, np.column_stack([CONCENTRATION, PRESSURE]))
    assert [int(series.classes[index]) for index in series.labels] == LABELS


EQUIVALENT_TEXTS = {
    "reference": TEXT,
    "semicolons and decimal commas": REFERENCE.to_csv(index=False, sep=";", decimal=","),
    "semicolons and decimal points": REFERENCE.to_csv(index=False, sep=";"),
    "quoted decimal commas": REFERENCE.to_csv(index=False, decimal=","),
    "thousands": TEXT.replace("1234.5", '"1,234.5"'),
    "European thousands": REFERENCE.to_csv(index=False, sep=";", decimal=",").replace(
        "1234,5", "1.234,5"
    ),
    "tabs": REFERENCE.to_csv(index=False, sep="\t"),
    "CRLF and a byte-order mark": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "spaces after commas": TEXT.replace(",", ", "),
    "titles": join_lines("Site 4; methane, hourly", "", "time,of export", HEADER, *ROWS),
    "TOA5": join_lines(
        '"TOA5","Site","CR1000","1234","CR1000.Std.32","CPU:gas.CR1","99","Five"',
        '"time","concentration","pressure","label"',
        '"TS","ppm","Pa",""',
        '"","Avg","Avg","Smp"',
        *('"' + row.replace(",", '",', 1) for row in ROWS),
    ),
    "empty rows": join_lines(HEADER, "", *ROWS[:3], ",,,", "  ", *ROWS[3:], ""),
    "two exports joined": join_lines(HEADER, *ROWS[:5], HEADER, *ROWS[3:]),
    "a total": join_lines(HEADER, *ROWS, "Total,2229.6,,"),
    "trailing delimiters": join_lines(HEADER, *(row + "," for row in ROWS)),
    "header case and spaces": join_lines(" Time , CONCENTRATION,Pressure ,Label", *ROWS),
    "column order": REFERENCE.iloc[:, ::-1].to_csv(),
    "newest first": join_lines(HEADER, *ROWS[::-1]),
    "shuffled": REFERENCE.sample(frac=1, random_state=0).to_csv(index=False),
    "jitter": format_csv_with_times(TIMES + pd.to_timedelta([1, -1, 0, 1, 1, -1, 0, 1], "s")),
    "offsets": format_csv_with_times(
        (TIMES + pd.Timedelta("2h")).strftime("%Y-%m-%dT%H:%M:%S+02:00")
    ),
    "day first": format_csv_with_times(TIMES.strftime("%d/%m/%Y %H:%M")),
    "month first": format_csv_with_times(TIMES.strftime("%m/%d/%Y %I:%M:%S %p")),
    "dotted": format_csv_with_times(TIMES.strftime("%d.%m.%y %H:%M")),
    "month names": format_csv_with_times(TIMES.strftime("%d-%b-%Y %H:%M:%S")),
    "no time at midnight": format_csv_with_times(
        TIMES.strftime("%d/%m/%Y %H:%M").str.removesuffix(" 00:00")
    ),
    "epoch seconds": format_csv_with_times(EPOCH_SECONDS),
    "epoch milliseconds": format_csv_with_times(EPOCH_SECONDS * 1000),
    "long": LONG_REFERENCE.to_csv(index=False),
    "long, with a header for each tag": LONG_REFERENCE[:8].to_csv(index=False)
    + LONG_REFERENCE[8:].iloc[:, ::-1].assign(site="a").to_csv(index=False),
    "long, on change": LONG_REFERENCE[
        LONG_REFERENCE.Value != LONG_REFERENCE.groupby("Tag").Value.shift()
    ].to_csv(index=False),
    "aligned": REFERENCE.assign(time=TIMES.strftime("%Y-%m-%dT%H:%M")).to_string(index=False),
    "aligned, with a space in the time": REFERENCE.to_string(index=False),
    "commented header": join_lines(
        "# The concentration at each time",
        *["# key: 1, 2"] * 300,
        "# fields: " + HEADER.replace(",", " "),
        *(row.replace(",", " ") for row in ROWS),
    ),
    "footer": join_lines(HEADER, *ROWS, "", "8 rows", "Version: 2", "Exported 2024-03-14,by me"),
    "unnamed time": REFERENCE.set_index("time").rename_axis(None).to_csv(),
    "unnamed extra cells": join_lines(HEADER, *(row + ", 7, 0.5" for row in ROWS)),
    "a remark after a row": TEXT.replace(ROWS[2], ROWS[2] + ",checked"),
    "units in cells": REFERENCE.assign(
        concentration=[f"+ {value} ppm" for value in CONCENTRATION]
    ).to_csv(index=False),
    "unclosed quotes": REFERENCE.assign(note=["", "Q", "", "", "Q", "", "", ""])
    .to_csv(index=False)
    .replace("Q", '"check'),
    "a line break in a cell": REFERENCE.assign(note="a\nb").iloc[:, ::-1].to_csv(index=False),
    "a reordered header": REFERENCE[:4].to_csv(index=False) + REFERENCE.iloc[4:, ::-1].to_csv(),
    "a truncated date": TEXT + "2024-03-1",
    "a truncated number": TEXT + "2024-03-13 00:20:00,2",
    "a truncated line among the rows": join_lines(HEADER, *ROWS[:3], "2024-03-1", *ROWS[3:]),
    "NUL padding": TEXT.replace(ROWS[3], "\0\0\0" + ROWS[3]),
    "24:00": TEXT.replace("2024-03-13 00:00:00", "2024-03-12 24:00:00"),
    "day first, with 24:00": format_csv_with_times(TIMES.strftime("%d/%m/%Y %H:%M")).replace(
        "13/03/2024 00:00", "12/03/2024 24:00"
    ),
    **{
        zone: format_csv_with_times(
            (TIMES + pd.Timedelta(hours=hours)).strftime(f"%a %b %d %Y %H:%M:%S {zone}")
        )
        for zone, hours in {"GMT+0200 (Eastern European)": 2, "UTC-5": -5, "CET": 1}.items()
    },
    "true and false": REFERENCE.astype({"label": bool}).to_csv(index=False),
}


@pytest.mark.parametrize("name", EQUIVALENT_TEXTS)
def test_dialect_parses_to_the_reference_values(read_content, name):
    assert_matches_reference(read_content(EQUIVALENT_TEXTS[name]))


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (TEXT.encode("utf-16"), {"encoding": "utf-16"}),
        (("Température\n" + TEXT).encode("cp1252"), {"encoding": "cp1252"}),
        (format_csv_with_times(EPOCH_SECONDS / 86_400 + 25_569), {"time_format": "excel"}),
        (format_csv_with_times(TIMES.strftime("%Y%m%d%H%M")), {"time_format": "%Y%m%d%H%M"}),
        (TEXT.replace("time", "Stamp"), {"time": "stamp"}),
        (TEXT.replace("time", "date,clock").replace(" ", ","), {"time": "date,clock"}),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_error_names_the_setting_that_resolves_it(read_content, content, settings):
    with pytest.raises(InputError, match=f"data.{next(iter(settings))}"):
        read_content(content)
    assert_matches_reference(read_content(content, **settings))


def test_parquet_xlsx_and_data_frames_parse_to_the_reference_values(tmp_path):
    REFERENCE.set_index("time").to_parquet(tmp_path / "a.parquet")
    REFERENCE.to_excel(tmp_path / "a.xlsx", index=False, startrow=2)
    frames = [
        REFERENCE,
        REFERENCE.set_index("time"),
        REFERENCE.set_index("time").rename_axis(None),
        REFERENCE.astype(str),
    ]
    for source in (tmp_path / "a.parquet", tmp_path / "a.xlsx", *frames):
        assert_matches_reference(read_series(source, DataConfig()))


def test_two_data_sheets_require_the_sheet_setting(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        REFERENCE[:3].to_excel(workbook, sheet_name="one")
        REFERENCE.to_excel(workbook, sheet_name="two")
    with pytest.raises(InputError, match=r"data\.sheet"):
        read_series(tmp_path / "a.xlsx", DataConfig())
    assert_matches_reference(read_series(tmp_path / "a.xlsx", DataConfig(sheet="two")))


@pytest.mark.parametrize(
    "cell",
    ["Bad Input", "I/O Timeout", "No Data", "NAN", "#VALUE!", "-9999", "-inf", "-7999", "Off", ""],
)
def test_text_and_sentinels_are_missing_and_counted(read_content, cell):
    series = read_content(TEXT.replace("980.0", cell))
    assert series.values[3, 0] == 1234.5  # Forward-filled from the previous row.
    assert np.isnan(series.compute_target(1)[2])
    assert series.missing_counts["concentration"] == {"empty" if cell in ("", "NAN") else cell: 1}


def test_bad_quality_is_missing(read_content):
    quality = np.where(LONG_REFERENCE.Value == 980, "Bad", "Good")
    series = read_content(LONG_REFERENCE.assign(Quality=quality).to_csv(index=False))
    assert series.values[3, 0] == 1234.5
    assert series.missing_counts["concentration"] == {"bad quality": 1}


def test_over_range_reading_parses_as_its_limit(read_content):
    assert read_content(TEXT.replace("1234.5", ">1000")).values[2, 0] == 1000


def test_valve_state_names_parse_as_numbers(read_content):
    series = read_content(REFERENCE.assign(valve=["Open", "CLOSED"] * 4).to_csv(index=False))
    assert series.values[:, -1].tolist() == [1, 0] * 4


def test_ambiguous_dates_require_the_date_order_setting(read_content):
    text = format_csv_with_times((TIMES - pd.Timedelta("5D")).strftime("%m/%d/%Y %H:%M"))
    with pytest.raises(InputError, match=r"03/07/2024.*data\.date_order"):
        read_content(text)
    assert read_content(text, date_order="month").times[0] == np.datetime64("2024-03-07T23:40")
    with pytest.raises(InputError, match="not month-first"):
        read_content(EQUIVALENT_TEXTS["day first"], date_order="month")


def test_ambiguous_numbers_require_the_decimal_setting(read_content):
    text = join_lines("time;concentration", "2024-01-01 00:00;980", "2024-01-01 00:05;1,234")
    with pytest.raises(InputError, match=r"'1,234'.*data\.decimal"):
        read_content(text)
    assert [read_content(text, decimal=mark).values[1, 0] for mark in ".,"] == [1234, 1.234]


@pytest.mark.parametrize("timezone", ["Europe/Oslo", "America/Denver"])
@pytest.mark.parametrize("month", ["03", "10"])
def test_clock_change_requires_a_timezone(read_content, timezone, month):
    utc = pd.date_range(f"2024-{month}-08", periods=4000, freq="10min", tz="UTC")
    local = utc.tz_convert(timezone)
    data = pd.DataFrame({"time": local.tz_localize(None), "concentration": np.arange(4000.0)})
    with pytest.raises(InputError, match=r"data\.timezone"):
        read_content(data.to_csv(index=False))
    for series in (
        read_content(data.to_csv(index=False), timezone=timezone),
        read_content(data[::-1].to_csv(index=False), timezone=timezone),
        read_content(data.assign(time=local).to_csv(index=False)),
    ):
        assert_array_equal(series.times, utc.tz_localize(None))
        assert_array_equal(series.values[:, 0], np.arange(4000))


def test_conflicting_rows_require_the_repeats_setting(read_content):
    text = join_lines(HEADER, ROWS[0].replace("2.5", "7.5"), *ROWS)
    with pytest.raises(
        InputError, match=r"two different values at 2024-03-12T23:40.*data\.repeats"
    ):
        read_content(text)
    assert_matches_reference(read_content(text, repeats="last"))


def test_label_names_are_normalised_and_may_be_missing(read_content):
    names = ["None", "none ", "Big Leak", "big leak", "", "None", "None", "No Data"]
    series = read_content(REFERENCE.assign(label=names).to_csv(index=False))
    assert series.classes == ("None", "Big Leak")
    assert series.labels.tolist() == [0, 0, 1, 1, -1, 0, 0, -1]


def test_labels_are_read_from_an_events_file(read_content, tmp_path):
    (tmp_path / "events.csv").write_text("Start,End\n2024-03-12 23:47,2024-03-12 23:55\n")
    assert_matches_reference(
        read_content(REFERENCE.drop(columns="label").to_csv(), events=str(tmp_path / "events.csv"))
    )


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (HEADER, "no rows"),
        (TEXT.replace("concentration", "ch4"), "no column 'concentration'.*'ch4'"),
        (TEXT.replace("pressure", "Concentration"), "same name"),
        (TEXT.replace("2.25", "2,25"), "has 5 cells, but the header has 4"),
        (TEXT.replace("2.25", '"2,25"'), "different decimal marks"),
        (REFERENCE.assign(concentration="2.5 K").to_csv(), "'2.5 K'.*Export plain numbers"),
        (TEXT.replace("2024-03-13 00:05", "2024-13-45 00:05"), "'2024-13-45 00:05:00'.*not a date"),
        (TEXT.replace("00:05:00", "00:05:00Z"), "has a time zone, but"),
        (format_csv_with_times(TIMES.strftime("%H:%M")), "not a date"),
        (TEXT.replace("2024-03-13 00:15", "9999-03-13 00:15"), "9999-03-13.*incorrect date"),
        (TEXT.replace("2024-03-13 00:15", "1970-01-01 00:00"), "1970-01-01.*incorrect date"),
        (join_lines(HEADER + ",x" * 5000, *ROWS), "limit of 4096"),
    ],
    ids=lambda value: value[:30],
)
def test_malformed_file_raises_an_error_with_the_cause(read_content, content, cause):
    with pytest.raises(InputError, match=f"export.csv: .*{cause}"):
        read_content(content)


def test_a_default_column_may_be_absent_but_a_chosen_one_may_not(read_content):
    assert read_content(TEXT).roles.controls == ("pressure",)
    with pytest.raises(InputError, match=r"no column 'temperature' for data\.controls"):
        read_content(TEXT, controls="temperature,pressure")


def test_the_label_is_never_an_input(read_content):
    assert read_content(TEXT, covariates="*").roles.channels == ("concentration", "pressure")
    with pytest.raises(InputError, match="names the label"):
        read_content(TEXT, covariates="label")


@pytest.mark.parametrize("dialect", [{}, {"sep": ";", "decimal": ","}])
def test_invalid_last_cell_of_a_large_file_is_missing(read_content, dialect):
    concentration = np.arange(100_000) / 8
    times = pd.date_range("2024-01-01", periods=len(concentration), freq="min")
    data = pd.DataFrame(
        {"time": times, "concentration": concentration, "pressure": concentration + 0.01}
    )
    last_cell = f"12499{dialect.get('decimal', '.')}875"
    series = read_content(data.to_csv(**dialect).replace(last_cell, "Bad Input"), hold=0)
    assert_array_equal(series.values.T, [[*concentration[:-1], np.nan], concentration + 0.01])


def test_tags_written_only_on_change_require_the_hold_setting(read_content, frame):
    wide = frame[["time", "concentration", "temperature", "valve", "label"]]
    wide = wide.assign(temperature=wide.index // 50)
    long = wide.melt("time", var_name="tag")
    has_changed = long.value != long.groupby("tag").value.shift()
    changes = long[has_changed | (long.tag == "concentration")]
    with pytest.raises(InputError, match=r"'temperature' often has no value.*data\.hold=49"):
        read_content(changes.to_csv())
    for settings in ({"hold": 49}, {"controls": ""}):
        series = read_content(changes.to_csv(), **settings)
        expected = read_content(wide.to_csv(), **settings)
        assert_array_equal(series.values, expected.values)
        assert_array_equal(series.labels, expected.labels)
