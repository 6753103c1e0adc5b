"""Recognises header lines: the first, after any preamble, and those that follow rows of data."""

import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from glt_jax.config import DataConfig
from glt_jax.data.names import format_names, normalize_name
from glt_jax.errors import InputError
from glt_jax.ingest.columns import find_columns
from glt_jax.ingest.numbers import is_number
from glt_jax.ingest.rows import WHITESPACE, HeaderLine, is_data_row, split_line, split_row
from glt_jax.ingest.tables import SkippedLines

MAX_COLUMNS = 4096
MAX_PREAMBLE_LINES = 10_000
_MAX_NUMERIC_PREAMBLE_LINES = 100
# Metadata such as "Time,Local" may precede a line that resembles a row, but not this many.
_MIN_ROWS_WITHOUT_SIGNALS = 5
_MAX_HEADER_LENGTH = 2**20
_COMMENT_PREFIX = re.compile(r"#+(?![,;\t|])\s*(?:\w+:\s+)?")
_DATE_OR_CLOCK = re.compile(r"\d[-/.]\d+[-/.]\d|\d:\d\d")
_NUMERIC_LINE = re.compile(r"(?!#).*\d\"?[,;|\s]+\"?[+-]?\d")
# A word, and the unit in brackets that may follow it.
_NAME = re.compile(r'"[^"]*"(?!\S)|\S+(?: [(\[][^\s)\]]*[)\]](?!\S))?')


class MissingTimeColumnError(InputError):
    """No line names the time column. ``names`` are those of the most probable header."""

    def __init__(self, message: str, names: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.names = list(names)


@dataclasses.dataclass(frozen=True)
class HeaderQuery:
    """What identifies a header. Each column setting is a comma-separated list of patterns.

    Attributes:
        time_columns: The columns that every header has.
        signal_columns: Alternative settings, one of which distinguishes a header from a title.
        allows_unnamed_time: Whether a first column without a name may be the time column.
        delimiters: The possible delimiters, in order of preference.
    """

    time_columns: str
    signal_columns: tuple[str, ...] = ()
    allows_unnamed_time: bool = False
    delimiters: str = ",;\t|" + WHITESPACE

    @classmethod
    def from_config(cls, config: DataConfig) -> "HeaderQuery":
        """Returns the query for a table of readings, in the wide or the long layout."""
        time_columns = config.get_columns("time")
        if not time_columns.strip(", "):
            raise InputError("data.time is empty. It must name a column.")
        long_columns = f"{config.get_columns('tag')},{config.get_columns('value')}"
        signal_columns = (config.get_columns("concentration"), long_columns)
        return cls(time_columns, signal_columns, allows_unnamed_time=time_columns == "time")


class Section(NamedTuple):
    """A header and the range of line indices that it applies to."""

    header: HeaderLine
    start: int
    stop: int


class _Rank(NamedTuple):
    """The evidence that a line is a header, in decreasing order of weight."""

    has_signals: bool
    has_named_time: bool
    has_explicit_delimiter: bool
    is_uncommented: bool
    name_count: int


class _Candidate(NamedTuple):
    rank: _Rank
    header: HeaderLine


def find_first_header(
    lines: Iterable[str], query: HeaderQuery
) -> tuple[HeaderLine, int, list[str]]:
    """Consumes lines up to the first row of data, and selects the best header among them.

    Returns:
        The header, its index among the lines, and the consumed lines that follow it.
    """
    consumed_lines: list[str] = []
    best: _Candidate | None = None
    header_index = 0
    numeric_line_count = 0
    data_row_count = 0
    for line in lines:
        consumed_lines.append(line)
        candidate = _parse_candidate(line, query)
        if candidate and (best is None or _replaces(candidate.rank, best.rank)):
            best = candidate
            header_index = len(consumed_lines) - 1
        elif best and _is_first_data_row(line, best):
            data_row_count += 1
            if best.rank.has_signals or data_row_count == _MIN_ROWS_WITHOUT_SIGNALS:
                return best.header, header_index, consumed_lines[header_index + 1 :]
        elif _NUMERIC_LINE.match(line):
            numeric_line_count += 1
        is_past_preamble = numeric_line_count > _MAX_NUMERIC_PREAMBLE_LINES
        if is_past_preamble or len(consumed_lines) == MAX_PREAMBLE_LINES:
            break
    if best is None or not best.rank.has_named_time:
        raise _make_missing_header_error(consumed_lines, query)
    return best.header, header_index, consumed_lines[header_index + 1 :]


def parse_later_header(line: str, current: HeaderLine, query: HeaderQuery) -> HeaderLine | None:
    """Returns the header that a line among the rows of ``current`` states, or None."""
    cells = split_row(line, current)
    if is_data_row(cells, current):
        time_text = " ".join(cells[index] for index in current.time_indices if index < len(cells))
        if _DATE_OR_CLOCK.search(time_text) or re.fullmatch(r"[\d\s.,]{5,}", time_text):
            return None
    candidate = _parse_candidate(line, query)
    if candidate is None:
        return None
    rank, header = candidate.rank, candidate.header
    if rank.has_explicit_delimiter and rank.is_uncommented:
        is_header = rank.has_signals or header.delimiter == current.delimiter
    else:  # A sentence may mention the time and the gas, but few of its words are column names.
        shared_names = set(map(normalize_name, header.names)) & set(
            map(normalize_name, current.names)
        )
        is_header = (
            header.delimiter == current.delimiter and 2 * len(shared_names) > rank.name_count
        )
    return header if is_header else None


def find_sections(lines: pa.Array, query: HeaderQuery, skipped: SkippedLines) -> list[Section]:
    """Divides a file at each header that differs from the previous one.

    Args:
        lines: The file's lines, without their terminators.
        query: What identifies a header.
        skipped: Gains the lines that are in no section.

    Returns:
        The sections, in order.
    """
    header, header_index, _ = find_first_header((line.as_py() for line in lines), query)
    skipped.add("preamble", range(1, header_index + 1))
    skipped.add("header", [header_index + 1])
    start = header_index + 1
    # Every header has the time column's name or, if that is unnamed, another name of the first.
    words = re.findall(r"[^\W_]+", query.time_columns)
    if header.names[header.time_indices[0]].lower() not in lines[header_index].as_py().lower():
        words = re.findall(r"[^\W_]+", " ".join(header.names[1:]))

    sections = []
    for index in _find_lines_with_word(lines, start, max(words, key=len, default="")):
        later_header = parse_later_header(lines[index].as_py(), header, query)
        if later_header and later_header != header:
            sections.append(Section(header, start, index))
            skipped.add("header", [index + 1])
            header, start = later_header, index + 1
    return [*sections, Section(header, start, len(lines))]


def _find_lines_with_word(lines: pa.Array, start: int, word: str) -> list[int]:
    """Returns the indices from ``start`` of the large strings that contain ``word`` in any case."""
    _, offset_buffer, text_buffer = lines.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[lines.offset :]
    bounds = pa.py_buffer(offsets[[start, len(lines)]])
    # Most files have no such line, and one search of the whole text is faster than one per line.
    whole_text = pa.LargeStringArray.from_buffers(1, bounds, text_buffer)
    if not pc.match_substring(whole_text, word, ignore_case=True)[0].as_py():
        return []
    has_word = pc.match_substring(lines[start:], word, ignore_case=True)
    return list(pc.add(pc.indices_nonzero(has_word), start).to_pylist())


def _replaces(later: _Rank, earlier: _Rank) -> bool:
    """Of two lines that name the signals, the one nearer the data wins even with fewer names."""
    if later.has_signals:
        earlier = earlier._replace(name_count=0)
    return later >= earlier


def _is_first_data_row(line: str, candidate: _Candidate) -> bool:
    cells = split_row(line, candidate.header)
    if not is_data_row(cells, candidate.header) or line.startswith("# "):
        return False
    # An unnamed first column may also hold row numbers.
    return candidate.rank.has_named_time or bool(_DATE_OR_CLOCK.search(cells[0]))


def _parse_candidate(line: str, query: HeaderQuery) -> _Candidate | None:
    """Returns the best interpretation of a line as a header, or None if it has no time column."""
    is_comment = _COMMENT_PREFIX.match(line) is not None
    candidates = []
    for delimiter, names, spans in _split_names(line, query):
        time_names = find_columns(query.time_columns, names)
        is_unnamed = query.allows_unnamed_time and names[0] in ("", "Unnamed: 0")
        if not time_names and not is_unnamed:
            continue
        has_signals = not query.signal_columns or any(
            find_columns(setting, names, ignores_unit=True) for setting in query.signal_columns
        )
        has_values = any(is_number(name) or _DATE_OR_CLOCK.match(name) for name in names)
        is_prose = delimiter == WHITESPACE and is_comment
        if not has_signals and (has_values or is_prose or not time_names):
            continue
        if len(names) > MAX_COLUMNS:
            raise InputError(f"{len(names)} columns are over the limit of {MAX_COLUMNS}.")
        if not time_names:
            names[0] = query.time_columns
        rank = _Rank(
            has_signals=has_signals,
            has_named_time=bool(time_names),
            has_explicit_delimiter=delimiter != WHITESPACE,
            is_uncommented=not is_comment,
            name_count=sum(map(bool, names)),
        )
        if rank.name_count > 1:
            time_indices = tuple(names.index(name) for name in time_names) or (0,)
            candidates.append(
                _Candidate(rank, HeaderLine(delimiter, (*names,), time_indices, spans))
            )
    return max(candidates, key=lambda candidate: candidate.rank, default=None)


def _split_names(
    line: str, query: HeaderQuery
) -> Iterator[tuple[str, list[str], tuple[tuple[int, int], ...]]]:
    """Yields the delimiter, the names and their spans for each delimiter that the line has."""
    line = line[:_MAX_HEADER_LENGTH].lstrip("\ufeff")
    prefix = _COMMENT_PREFIX.match(line)
    offset = prefix.end() if prefix else 0
    for delimiter in query.delimiters:
        if delimiter != WHITESPACE:
            if delimiter in line[offset:]:
                yield delimiter, [name.strip() for name in split_line(line[offset:], delimiter)], ()
            continue
        words = list(_NAME.finditer(line, offset))
        if len(words) > 1:
            spans = tuple(word.span() for word in words) if "  " in line else ()
            yield delimiter, [word[0].strip('"') for word in words], spans


def _make_missing_header_error(lines: list[str], query: HeaderQuery) -> InputError:
    if any("\0" in line for line in lines):
        return InputError(
            "The input is not text in data.encoding. Name its encoding, as in "
            "--config.data.encoding=utf-16."
        )
    if not any(line.strip() for line in lines):
        return InputError("The file is empty.")
    names = _guess_names(lines, query)
    message = f"There is no column {query.time_columns!r}."
    if names:
        message += f" The columns seem to be {format_names(names)}."
    else:
        message += " The input seems to have no header."
    if query.signal_columns:
        message += " Choose with --config.data.time=NAME, or run glt inspect."
    return MissingTimeColumnError(message, names)


def _guess_names(lines: list[str], query: HeaderQuery) -> list[str]:
    """Returns the line of names whose cell count is nearest to that of the lines with numbers."""
    numeric_lines = [line for line in lines if _NUMERIC_LINE.match(line)]
    sample = numeric_lines[len(numeric_lines) // 2] if numeric_lines else lines[0]
    delimiters = [delimiter for delimiter in query.delimiters if delimiter in sample]
    best_names: list[str] = []
    best_rank = (0, 0)
    for line in lines:
        for delimiter, names, _ in _split_names(line, query):
            has_values = any(is_number(name) or _DATE_OR_CLOCK.match(name) for name in names)
            if delimiter not in delimiters or has_values:
                continue
            if delimiter == WHITESPACE and len(delimiters) > 1:
                continue
            mismatch = abs(len(names) - len(split_line(sample, delimiter)))
            rank = (-mismatch, len(set(names)))
            if not best_names or rank > best_rank:
                best_names, best_rank = names, rank
    return best_names
