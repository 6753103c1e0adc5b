"""Reads ICARTT files (format index 1001), whose header defines the date, scales and fill values."""

import datetime
import re

import pandas as pd
import pyarrow as pa

from glt_jax.errors import InputError
from glt_jax.ingest.columns import find_columns
from glt_jax.ingest.dates import convert_datetime
from glt_jax.ingest.headers import MAX_COLUMNS, Section
from glt_jax.ingest.numbers import OVER_RANGE
from glt_jax.ingest.rows import HeaderLine
from glt_jax.ingest.tables import SkippedLines, Table
from glt_jax.ingest.text import split_section

_FIRST_LINE = re.compile(r"\s*(?P<header_line_count>\d+)\s*,\s*1001\s*(?:,.*)?")
_DATE_LINE_INDEX = 6
_SCALE_LINE_INDEX = 10
_FILL_VALUE_LINE_INDEX = 11
_FIRST_VARIABLE_LINE_INDEX = 12
# The flags for readings above and below the limits of detection, such as -7777 and -8888.
_UPPER_LIMIT_FLAG = r"\s*-7{4,}(?:\.\d*)?\s*"
_LOWER_LIMIT_FLAG = r"\s*-8{4,}(?:\.\d*)?\s*"


def is_icartt(first_line: str) -> bool:
    """Whether a file's first line has a header line count and the format index 1001."""
    return _FIRST_LINE.fullmatch(first_line.strip()) is not None


def read_icartt_table(lines: pa.Array, time_columns: str, skipped: SkippedLines) -> Table:
    """Reads the rows, and applies the header's scale factors, fill values and units.

    Args:
        lines: The result of `text.split_lines`.
        time_columns: ``data.time``. If no column matches it, it names the first.
        skipped: Gains the header's lines.
    """
    header_line_count = int(lines[0].as_py().split(",")[0])
    fields = [
        [field.strip() for field in line.split(",")]
        for line in lines[:header_line_count].to_pylist()
    ]
    try:
        names = fields[header_line_count - 1]
        year, month, day = map(int, fields[_DATE_LINE_INDEX][:3])
        midnight = datetime.datetime(year, month, day)
        indices = range(len(names) - 1)
        scales = [float(fields[_SCALE_LINE_INDEX][index]) for index in indices]
        fill_values = [float(fields[_FILL_VALUE_LINE_INDEX][index]) for index in indices]
        units = [fields[_FIRST_VARIABLE_LINE_INDEX + index][1] for index in indices]
    except (ValueError, IndexError) as error:
        raise InputError(f"The ICARTT header is malformed: {error}") from None
    if len(names) > MAX_COLUMNS:
        raise InputError(f"{len(names)} columns are over the limit of {MAX_COLUMNS}.")
    if not find_columns(time_columns, names):
        names[0] = time_columns

    skipped.add("preamble", range(1, header_line_count))
    skipped.add("header", [header_line_count])
    header = HeaderLine(",", tuple(names), time_indices=(0,))
    table = split_section(lines, Section(header, header_line_count, len(lines)), skipped)
    table.time_format = "s"
    table.time_origin = convert_datetime(midnight).microseconds
    for index, name in enumerate(table.cells.columns[1:]):
        table.cells[name] = _decode_column(table.cells[name], scales[index], fill_values[index])
        table.units[name] = units[index]
    return table


def _decode_column(cells: pd.Series, scale: float, fill_value: float) -> pd.Series:
    numbers = pd.to_numeric(cells, errors="coerce")
    decoded = cells if scale == 1 else cells.mask(numbers.notna(), (numbers * scale).astype("str"))
    decoded = decoded.mask(cells.str.fullmatch(_UPPER_LIMIT_FLAG), OVER_RANGE)
    decoded = decoded.mask(cells.str.fullmatch(_LOWER_LIMIT_FLAG), "below the detection limit")
    return decoded.mask(numbers == fill_value, "fill value")
