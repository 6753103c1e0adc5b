"""Splits a stream of delimited text or JSON Lines into cells, one line at a time."""

import io
import itertools
import json
import logging
import statistics
from collections import deque
from collections.abc import Callable, Iterator
from typing import BinaryIO

from glt_jax.config import DataConfig
from glt_jax.errors import InputError
from glt_jax.ingest import rows
from glt_jax.ingest.columns import make_names_unique
from glt_jax.ingest.headers import HeaderQuery, find_first_header, parse_later_header
from glt_jax.ingest.icartt import is_icartt

log = logging.getLogger(__name__)

_MAX_LINE_LENGTH = 2**20
_RECENT_LINE_COUNT = 9


def iterate_cells(
    stream: BinaryIO, config: DataConfig, check_header: Callable[[list[str], str], None]
) -> Iterator[dict[str, object]]:
    """Yields the cells of each line by column name, as the line arrives.

    Args:
        stream: Delimited text with a header, or one JSON object per line.
        config: The data settings.
        check_header: Is called with the names and the delimiter of the first header of text.
    """
    try:
        text_stream = io.TextIOWrapper(stream, config.encoding, errors="replace")
    except LookupError as error:
        raise InputError(f"data.encoding: {error}") from None
    lines: Iterator[str] = iter(lambda: text_stream.readline(_MAX_LINE_LENGTH), "")
    lines = filter(str.strip, lines)
    first_lines = list(itertools.islice(lines, 1))
    lines = itertools.chain(first_lines, lines)
    if any(map(is_icartt, first_lines)):
        raise InputError("An ICARTT file cannot be streamed. Use glt predict.")
    # A feed of JSON Lines may start in the middle of an object, but no header ends with a brace.
    if any(line.lstrip().startswith("{") or line.rstrip().endswith("}") for line in first_lines):
        yield from _iterate_json_objects(lines)
    else:
        yield from _iterate_delimited_rows(lines, HeaderQuery.from_config(config), check_header)


def _log_malformed_line(line: str, cause: str) -> None:
    log.warning("Skipped a malformed row, %r: %s", line.strip()[:80], cause)


def _iterate_json_objects(lines: Iterator[str]) -> Iterator[dict[str, object]]:
    for line in lines:
        try:
            cells = json.loads(line)
        except (ValueError, RecursionError):
            cells = None
        if isinstance(cells, dict):
            yield cells
        else:
            _log_malformed_line(line, "it is not a JSON object.")


def _iterate_delimited_rows(
    lines: Iterator[str], query: HeaderQuery, check_header: Callable[[list[str], str], None]
) -> Iterator[dict[str, object]]:
    header, _, consumed_lines = find_first_header((line.rstrip("\n") for line in lines), query)
    names = make_names_unique(header.names)
    check_header(names, header.delimiter)
    recent_lines: deque[str] = deque(maxlen=_RECENT_LINE_COUNT)
    has_logged_short_row = False
    for raw_line in itertools.chain((f"{line}\n" for line in consumed_lines), lines):
        line = raw_line.rstrip("\n").replace("\0", "")  # NUL pads interrupted writes.
        later_header = parse_later_header(line, header, query)
        if later_header:
            header, names = later_header, make_names_unique(later_header.names)
            recent_lines.clear()
            continue
        if not raw_line.endswith("\n"):
            line = rows.trim_last_line(line, list(recent_lines), header)
        cells = rows.split_row(line, header)
        if rows.is_fragment(cells, header):
            _log_malformed_line(raw_line, "it is not a complete row.")
            continue
        if any(cell.startswith('"') for cell in cells):
            log.warning("Read a malformed row, %r, as if its quote were text.", line[:80])
        if rows.is_data_row(cells, header):
            recent_lines.append(line)
        if len(cells) > len(names):
            cell_counts = [len(rows.split_row(text, header)) for text in recent_lines]
            usual_cell_count = statistics.mode(cell_counts or [len(names)])
            if not rows.can_ignore_extra_cells(cells, header, usual_cell_count):
                _log_malformed_line(line, f"it has {len(cells)} cells, not {len(names)}.")
                continue
        elif len(cells) < len(names) and not has_logged_short_row:
            log.warning(
                "The row %r has fewer cells than the header. The rest count as missing.", line[:80]
            )
        has_logged_short_row = len(cells) < len(names)
        yield dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
