"""Splits one line of text into cells. Files and streams share these rules."""

import csv
import itertools
import re
from typing import NamedTuple

from glt_jax.ingest.dates import TIMESTAMP_START_PATTERN
from glt_jax.ingest.numbers import is_number

WHITESPACE = " "  # As a delimiter, any run of spaces and tabs.
CLOCK_OR_EPOCH_PATTERN = r"\d:\d\d|\d{10}"

_TIMESTAMP_START = re.compile(TIMESTAMP_START_PATTERN)
_WORD = re.compile(r'"[^"]*"(?!\S)|\S+')
_TIMESTAMP_CONTINUATION = re.compile(r"\d{1,2}:\d\d\S*|[AP]M|(?:UTC|GMT)\S*|[+-]\d\d:\d\d")


class HeaderLine(NamedTuple):
    """A line of column names.

    Attributes:
        delimiter: The character between cells, or `WHITESPACE`.
        names: The stripped names.
        time_indices: The indices of the time columns.
        spans: Each name's start and end in the line, if whitespace aligns the columns.
    """

    delimiter: str
    names: tuple[str, ...]
    time_indices: tuple[int, ...]
    spans: tuple[tuple[int, int], ...] = ()


def split_line(line: str, delimiter: str) -> list[str]:
    """Splits a line into cells. A quote that is not closed is an ordinary character."""
    if '"' not in line:
        return line.split(None if delimiter == WHITESPACE else delimiter)
    cells = None if delimiter == WHITESPACE else split_quoted_record(line, delimiter)
    if cells is not None:
        return cells
    cells = _WORD.findall(line) if delimiter == WHITESPACE else line.split(delimiter)
    return [re.sub(r'^\s*"(.*)"\s*$', r"\1", cell) for cell in cells]


def split_quoted_record(text: str, delimiter: str) -> list[str] | None:
    """Splits a CSV record, which may span lines. Returns None if its quotes are malformed."""
    text = re.sub(rf'" +(?=[{delimiter}]|$)', '"', text)
    try:
        return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return None


def split_row(line: str, header: HeaderLine) -> list[str]:
    """Splits a line so that its cells correspond to the header's names, as far as it has cells."""
    cells = split_line(line, header.delimiter)
    column_count = len(header.names)
    if header.delimiter != WHITESPACE or len(cells) == column_count:
        return cells
    time_index = header.time_indices[-1]
    while len(cells) > column_count and time_index + 1 < len(cells):
        if not _TIMESTAMP_CONTINUATION.fullmatch(cells[time_index + 1]):
            break
        cells[time_index] += " " + cells.pop(time_index + 1)
    if len(cells) >= column_count:
        return cells
    for separator in " \t":  # With one separator between cells, two enclose an empty cell.
        if line.count(separator) == column_count - 1 and not line.startswith(separator):
            return line.split(separator)
    return _assign_aligned_cells(line, header) or cells


def is_data_row(cells: list[str], header: HeaderLine) -> bool:
    """Whether the time cell starts like a timestamp, and another cell has content."""
    time_index = header.time_indices[0]
    if time_index >= len(cells) or not _TIMESTAMP_START.match(cells[time_index]):
        return False
    if header.delimiter == WHITESPACE:
        return any(is_number(cell) for index, cell in enumerate(cells) if index != time_index)
    return len(cells) > 1


def is_fragment(cells: list[str], header: HeaderLine) -> bool:
    """Whether a short row ends with a timestamp that is all of the row or may be incomplete."""
    if len(cells) >= len(header.names) or len(cells) > max(header.time_indices) + 1:
        return False
    return len(cells) <= len(header.time_indices) or not re.search(
        CLOCK_OR_EPOCH_PATTERN, cells[-1]
    )


def can_ignore_extra_cells(cells: list[str], header: HeaderLine, usual_cell_count: int) -> bool:
    """Whether a row's first cells are those that the header names.

    They are not if an unquoted delimiter has split a cell, as in a decimal comma.

    Args:
        cells: The row.
        header: Its header.
        usual_cell_count: The most common number of cells among the rows.
    """
    extra_cells = [cell for cell in cells[len(header.names) :] if cell.strip()]
    if not extra_cells:
        return True
    is_usual = len(cells) == usual_cell_count
    if not is_usual and any(map(is_number, extra_cells)):
        return False
    if header.delimiter != ",":
        return True
    has_decimal_point = any("." in cell and is_number(cell) for cell in cells)
    for left, right in itertools.pairwise(cells[: len(header.names) + 1]):
        if re.fullmatch(r"\s*[+-]?\d+", left) and re.fullmatch(r"\d+(\.\d+)?", right):
            is_thousands_group = re.fullmatch(r"\d{3}(\.\d+)?", right) is not None
            if is_thousands_group or not has_decimal_point or not is_usual:
                return False
    return True


def trim_last_line(line: str, previous_lines: list[str], header: HeaderLine) -> str:
    """Removes what an interrupted write may have cut short from a line that has no terminator.

    Args:
        line: The last line.
        previous_lines: Some lines before it, which show what a complete row has.
        header: Its header.

    Returns:
        The line if it is complete, or its complete cells if they include a timestamp and another
        cell, or else an empty string.
    """
    previous_rows = [split_row(text, header) for text in previous_lines]
    previous_rows = [cells for cells in previous_rows if is_data_row(cells, header)]
    cells = split_row(line, header)
    if not previous_rows or not cells:
        return line
    last_index = len(cells) - 1
    last_time_index = max(header.time_indices)
    if last_index == last_time_index:
        lengths = [len(row[last_index]) for row in previous_rows if last_index < len(row)]
        return "" if len(cells[last_index]) < min(lengths, default=0) else line
    is_short = len(cells) < min(len(header.names), *map(len, previous_rows))
    if not is_short and not cells[last_index].startswith('"'):
        return line
    if last_index < last_time_index or last_index == len(header.time_indices):
        return ""
    if header.delimiter == WHITESPACE:
        return line.rsplit(maxsplit=1)[0]
    return line[: line.rindex(header.delimiter, 0, len(line) - len(cells[last_index])) + 1]


def _assign_aligned_cells(line: str, header: HeaderLine) -> list[str] | None:
    """Assigns each word to the name above it. Returns None if the words are not aligned."""
    cells = [""] * len(header.names)
    for word in _WORD.finditer(line):
        indices = [
            index
            for index, (start, end) in enumerate(header.spans)
            if word.start() < end and start < word.end()
        ]
        if len(indices) != 1:
            return None
        cells[indices[0]] = f"{cells[indices[0]]} {word[0]}".strip()
    return cells
