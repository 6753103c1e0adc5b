"""Writes data frames as CSV, with ISO 8601 timestamps and with spreadsheet formulas escaped."""

from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

# Text that a spreadsheet would evaluate. A signed number, such as -1, does not match.
_FORMULA_PATTERN = r"^([=@\t\r]|[+-].*[^\d.])"


def write_csv(frame: pd.DataFrame, file: BinaryIO) -> None:
    """Writes UTF-8. A missing value is an empty cell, and timezone-aware timestamps are in UTC."""
    table = pa.table({name: _convert_column(frame[name]) for name in frame.columns})
    quoting = "needed" if _is_quoting_required(table) else "none"
    options = pyarrow.csv.WriteOptions(quoting_style=quoting, quoting_header=quoting)
    pyarrow.csv.write_csv(table, file, options)


def _is_quoting_required(table: pa.Table) -> bool:
    text_columns = [column for column in table.columns if column.type == pa.string()]
    return any(
        pc.any(pc.match_substring_regex(texts, r'[",\r\n]')).as_py()
        for texts in (pa.array(table.column_names), *text_columns)
    )


def _convert_column(column: pd.Series) -> pa.Array:
    if pd.api.types.is_numeric_dtype(column):
        return pa.array(column)
    if pd.api.types.is_datetime64_any_dtype(column):
        return _format_timestamps(column)
    texts = pa.array(column.astype("str")).cast(pa.string())
    return pc.replace_substring_regex(texts, _FORMULA_PATTERN, r"'\1")


def _format_timestamps(column: pd.Series) -> pa.Array:
    unit = "us" if column.dt.microsecond.any() else "s"
    texts = pa.array(column).cast(pa.timestamp(unit)).cast(pa.string())
    suffix = "Z" if column.dt.tz else ""
    return pc.binary_join_element_wise(pc.replace_substring(texts, " ", "T"), suffix, "")
