"""Splits delimited or whitespace-aligned text into tables, and accounts for every line.

pyarrow splits the regular lines. The others go through the functions in `rows`, as in a stream.
"""

import logging
import re
import statistics
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from glt_jax.errors import InputError
from glt_jax.ingest import rows
from glt_jax.ingest.columns import make_names_unique
from glt_jax.ingest.headers import HeaderQuery, Section, find_sections
from glt_jax.ingest.rows import WHITESPACE, HeaderLine
from glt_jax.ingest.tables import SkippedLines, Table

log = logging.getLogger(__name__)

EXTRA_CELLS = "more cells than the header"
TRUNCATED = "truncated"
_SAMPLE_SIZE = 100
_MAX_LINES_PER_CELL = 100
_MIN_BLOCK_SIZE = 2**20


def split_lines(text: bytes) -> pa.Array:
    """Splits UTF-8 text at LF. The last element is empty if the last line is terminated."""
    offsets = pa.py_buffer(np.array([0, len(text)], np.int64))
    whole = pa.LargeStringArray.from_buffers(1, offsets, pa.py_buffer(text))
    return pc.split_pattern(whole, "\n").flatten()


def read_text_tables(lines: pa.Array, query: HeaderQuery, skipped: SkippedLines) -> list[Table]:
    """Finds the headers among the result of `split_lines`, and splits the rows below each.

    Args:
        lines: The file's lines.
        query: What identifies a header.
        skipped: Gains the lines that are in no table.
    """
    sections = find_sections(lines, query, skipped)
    return [split_section(lines, section, skipped) for section in sections]


def split_section(lines: pa.Array, section: Section, skipped: SkippedLines) -> Table:
    """Splits one section of the result of `split_lines`. A short row is padded with nulls."""
    header = section.header
    body = lines[section.start : section.stop]
    if section.stop == len(lines) and len(body):
        last_line = body[-1].as_py()
        trimmed_line = rows.trim_last_line(last_line, body[-_SAMPLE_SIZE:-1].to_pylist(), header)
        if not trimmed_line:
            skipped.add(TRUNCATED, [section.stop] if last_line else [])
            body = body[:-1]
        elif trimmed_line != last_line:
            log.warning("Line %d seems truncated, so its last cell is missing.", section.stop)
            body = pa.concat_arrays([body[:-1], pa.array([trimmed_line], body.type)])

    splitter = _BodySplitter(body, header, section.start + 1, skipped)
    cells = splitter.split_rows()
    return Table(cells.set_axis(make_names_unique(header.names), axis=1), header.delimiter)


class _BodySplitter:
    """Splits the lines below one header."""

    def __init__(
        self, lines: pa.Array, header: HeaderLine, first_line_number: int, skipped: SkippedLines
    ) -> None:
        self._lines = lines
        self._header = header
        self._first_line_number = first_line_number
        self._skipped = skipped
        self._column_count = len(header.names)
        self._column_names = [str(index) for index in range(self._column_count)]
        sample = lines.take(np.arange(0, len(lines), len(lines) // _SAMPLE_SIZE + 1)).to_pylist()
        sample_rows = [rows.split_row(line, header) for line in sample]
        cell_counts = [len(cells) for cells in sample_rows if rows.is_data_row(cells, header)]
        self._usual_cell_count = statistics.mode(cell_counts or [self._column_count])
        # The cells of the lines that pyarrow does not split, or None if they are skipped.
        self._irregular_rows: dict[int, list[str] | None] = {}
        self._misaligned_indices: list[int] = []

    def split_rows(self) -> pd.DataFrame:
        """Returns string cells, indexed by line number."""
        if self._header.delimiter == WHITESPACE:
            regular_cells = self._split_whitespace_lines()
        else:
            regular_cells = self._split_delimited_lines()
        self._check_misaligned_rows()
        cells = regular_cells.to_pandas()
        if not self._irregular_rows:
            return cells.set_axis(cells.index + self._first_line_number)

        cells.index = np.delete(np.arange(len(self._lines)), list(self._irregular_rows))
        kept_rows = {
            index: [*row, *[None] * self._column_count][: self._column_count]
            for index, row in self._irregular_rows.items()
            if row is not None
        }
        irregular_cells = pd.DataFrame(
            list(kept_rows.values()), np.array(list(kept_rows), int), self._column_names, "str"
        )
        cells = pd.concat([cells, irregular_cells]).sort_index()
        return cells.set_axis(cells.index + self._first_line_number)

    def _split_whitespace_lines(self) -> pa.Table:
        words = pc.ascii_split_whitespace(pc.ascii_trim_whitespace(self._lines))
        is_regular = np.asarray(pc.list_value_length(words)) == self._column_count
        is_regular &= ~np.asarray(pc.match_substring(self._lines, '"'))
        self._add_irregular_lines(np.flatnonzero(~is_regular))
        words = words.filter(is_regular)
        columns = [pc.list_element(words, index) for index in range(self._column_count)]
        return pa.table(columns, self._column_names)

    def _split_delimited_lines(self) -> pa.Table:
        lines = self._lines
        delimiter = self._header.delimiter
        if re.search(b'"', lines.buffers()[2]):
            cell_pattern = f'(?:"(?:[^"]|"")*"|[^"{delimiter}]*)'
            line_pattern = f"^{cell_pattern}(?:[{delimiter}]{cell_pattern})*$"
            is_malformed = pc.invert(pc.match_substring_regex(lines, line_pattern))
            for index in pc.indices_nonzero(is_malformed).to_pylist():
                if index not in self._irregular_rows:
                    self._add_quoted_record(index)
        indices = np.delete(np.arange(len(lines)), list(self._irregular_rows))
        if self._irregular_rows:
            lines = lines.take(indices)

        long_row_numbers: list[int] = []

        def collect_long_row(row: pyarrow.csv.InvalidRow) -> str:
            long_row_numbers.append(row.number)
            return "skip"

        empty, newline = pa.scalar("", lines.type), pa.scalar("\n", lines.type)
        terminated_lines = pc.binary_join_element_wise(lines, empty, newline)
        lengths = pc.binary_length(terminated_lines)
        column_types = dict.fromkeys(self._column_names, pa.large_string())
        if not len(lines):
            return pa.schema(column_types).empty_table()
        text = terminated_lines.buffers()[2][: pc.sum(lengths).as_py()]

        def read_cells(handler: Callable[[pyarrow.csv.InvalidRow], str] | None) -> pa.Table:
            return pyarrow.csv.read_csv(
                pa.BufferReader(text),
                pyarrow.csv.ReadOptions(
                    column_names=self._column_names,
                    use_threads=handler is None,  # With threads, an invalid row has no number.
                    block_size=max(_MIN_BLOCK_SIZE, pc.max(lengths).as_py()),
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter,
                    ignore_empty_lines=False,
                    pad_short_rows=True,
                    invalid_row_handler=handler,
                ),
                pyarrow.csv.ConvertOptions(column_types=column_types, check_utf8=False),
            )

        try:
            return read_cells(None)
        except pa.ArrowInvalid:  # A row is longer than the header.
            cells = read_cells(collect_long_row)
        self._add_irregular_lines(indices[np.array(long_row_numbers, int) - 1])
        return cells

    def _add_irregular_lines(self, indices: np.ndarray) -> None:
        for index, line in zip(
            indices.tolist(), self._lines.take(indices).to_pylist(), strict=True
        ):
            self._add_row(index, rows.split_row(line, self._header))

    def _add_quoted_record(self, index: int) -> None:
        """Adds a line with unbalanced quotes. A quoted cell never swallows a row of data."""
        header = self._header
        record = line = self._lines[index].as_py()
        if rows.split_quoted_record(line, header.delimiter) is None:
            for next_index in range(index + 1, min(index + _MAX_LINES_PER_CELL, len(self._lines))):
                next_line = self._lines[next_index].as_py()
                if rows.is_data_row(rows.split_row(next_line, header), header):
                    break
                record += "\n" + next_line
                cells = rows.split_quoted_record(record, header.delimiter)
                if cells is not None:
                    self._add_row(index, cells)
                    for continuation_index in range(index + 1, next_index + 1):
                        self._skip_line(continuation_index, "continuation of a quoted cell")
                    return
        self._add_row(index, rows.split_row(line, header))

    def _add_row(self, index: int, cells: list[str]) -> None:
        is_aligned = rows.can_ignore_extra_cells(cells, self._header, self._usual_cell_count)
        if is_aligned or not rows.is_data_row(cells, self._header):
            self._irregular_rows[index] = cells
        else:
            self._misaligned_indices.append(index)
            self._skip_line(index, EXTRA_CELLS)

    def _skip_line(self, index: int, cause: str) -> None:
        self._irregular_rows[index] = None
        self._skipped.add(cause, [self._first_line_number + index])

    def _check_misaligned_rows(self) -> None:
        """Over 1% of such rows indicates an export that does not quote, not a corrupted line."""
        if len(self._misaligned_indices) <= len(self._lines) // 100:
            return
        index = min(self._misaligned_indices)
        line = self._lines[index].as_py()
        raise InputError(
            f"Line {self._first_line_number + index}, {line[:80]!r}, has "
            f"{len(rows.split_row(line, self._header))} cells, but the header has "
            f"{self._column_count}. Quote any cell that contains {self._header.delimiter!r}, or "
            "name every column in the header."
        )
