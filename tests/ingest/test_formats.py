"""Compressed text, ICARTT, Parquet and workbooks, and the limits that precede their expansion."""

import datetime
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_array_equal

from glt_jax import InputError, read
from glt_jax.ingest import sources

TIMES = pd.date_range("2024-03-12 23:50", periods=4, freq="5min")
FRAME = pd.DataFrame({"time": TIMES, "concentration": [2.5, 3.0, 4.5, 2.0]})


def make_workbook(times=TIMES):
    workbook = openpyxl.Workbook()
    for row in [FRAME.columns, *zip(times, FRAME.concentration, strict=True)]:
        workbook.active.append(list(row))
    return workbook


def assert_matches_frame(actual):
    assert_array_equal(actual.time, TIMES)
    assert_array_equal(actual.concentration, FRAME.concentration)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_text_is_read_within_the_size_limit(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"a.csv.{suffix}"
    FRAME.assign(note="x" * 1000).to_csv(path)
    assert_matches_frame(read(path))
    with monkeypatch.context() as patch, pytest.raises(InputError, match="over the limit"):
        patch.setattr(sources, "MAX_BYTES", 1000)
        read(path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="cannot be read"):
        read(path)


def test_icartt_header_defines_the_date_scale_unit_and_flags(tmp_path):
    header = ["16, 1001", "Name", "Institute", "Analyser", "Mission", "1, 1"]
    header += ["2024, 03, 12, 2024, 04, 01", "1", "Start_UTC, s", "1", "0.5", "-1", "CH4, ppbv"]
    header += ["0", "1", "Start_UTC, CH4"]
    rows = ["86398, 4000", "86399, -1", "86400, -7777", "86401, -8888"]
    (tmp_path / "a.ict").write_text("\n".join(header + rows))
    frame = read(tmp_path / "a.ict", concentration="CH4")
    assert frame.time.iloc[-1] == pd.Timestamp("2024-03-13T00:00:01Z")
    assert_array_equal(frame.CH4, [2000, np.nan, np.inf, np.nan])
    assert frame.attrs["unit"] == "ppb"


def test_parquet_int96_times_are_utc_and_float32_fill_values_are_missing(tmp_path):
    table = pa.table(FRAME.assign(concentration=np.float32([2.5, -123.4, -999.9, 2.0])))
    pq.write_table(table, tmp_path / "a.parquet", use_deprecated_int96_timestamps=True)
    frame = read(tmp_path / "a.parquet", timezone="Europe/Oslo", missing="-123.4,-999.9")
    assert_array_equal(frame.time, TIMES.tz_localize("UTC"))
    assert_array_equal(frame.concentration, [2.5, np.nan, np.nan, 2.0])


def test_serial_dates_follow_the_workbooks_epoch(tmp_path):
    workbook = make_workbook((TIMES - pd.Timestamp("1904-01-01")) / pd.Timedelta("1D"))
    workbook.epoch = datetime.datetime(1904, 1, 1)
    workbook.save(tmp_path / "a.xlsx")
    assert_matches_frame(read(tmp_path / "a.xlsx", time_format="excel"))


@pytest.mark.parametrize("time_format", ["excel", "%d/%m/%Y %H:%M"])
def test_date_cells_need_no_format_and_hidden_sheets_are_ignored(tmp_path, time_format):
    workbook = make_workbook()
    workbook.copy_worksheet(workbook.active).sheet_state = "hidden"
    workbook.create_sheet("empty")
    workbook.save(tmp_path / "a.xlsx")
    assert_matches_frame(read(tmp_path / "a.xlsx", time_format=time_format))


def test_formulas_without_stored_values_are_refused(tmp_path):
    FRAME.assign(concentration="=1+1").to_excel(tmp_path / "a.xlsx", index=False)
    with pytest.raises(InputError, match="formulas with no stored values"):
        read(tmp_path / "a.xlsx")


def test_damaged_sheet_raises_an_input_error(tmp_path):
    make_workbook().save(tmp_path / "a.xlsx")
    with (
        zipfile.ZipFile(tmp_path / "a.xlsx") as source,
        zipfile.ZipFile(tmp_path / "b.xlsx", "w") as target,
    ):
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, content[:-150] if "sheet1" in name else content)
    with pytest.raises(InputError, match="cannot be read"):
        read(tmp_path / "b.xlsx")


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA")
def test_small_files_that_expand_are_refused_under_a_memory_cap(tmp_path):
    workbook = make_workbook()
    workbook.active["XFD1000000"] = "stray"
    workbook.save(tmp_path / "a.xlsx")
    table = pa.table({str(index): pa.nulls(10**6, pa.float64()) for index in range(21)})
    with pq.ParquetWriter(tmp_path / "b.parquet", table.schema) as writer:
        for _ in range(10):
            writer.write_table(table)
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (3 << 29, 3 << 29))
import glt_jax
for path in sys.argv[1:]:
    try:
        glt_jax.read(path)
    except glt_jax.InputError as error:
        print(error)
"""
    command = [sys.executable, "-c", script, tmp_path / "a.xlsx", tmp_path / "b.parquet"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "column XFD and row 1,000,000" in output
    assert "210,000,000 cells, over the limit" in output
