"""A table of unparsed cells, and the account of the lines that are not used."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence

import pandas as pd

from glt_jax.ingest.columns import find_columns, make_names_unique

MAX_BYTES = 4 * 2**30


@dataclasses.dataclass
class SkippedLines:
    """The number of unused lines by cause, and the number of the first line with each cause."""

    counts: Counter[str] = dataclasses.field(default_factory=Counter)
    first_line_numbers: dict[str, int] = dataclasses.field(default_factory=dict)

    def add(self, cause: str, line_numbers: Sequence[int] | pd.Index) -> None:
        """Counts ascending ``line_numbers``, which start at 1."""
        if len(line_numbers):
            self.counts[cause] += len(line_numbers)
            first_number = int(line_numbers[0])
            previous_number = self.first_line_numbers.get(cause, first_number)
            self.first_line_numbers[cause] = min(first_number, previous_number)

    def format(self, causes: Iterable[str]) -> str:
        """Lists each of ``causes`` with its count and its first line."""
        return ", ".join(
            f"{self.counts[cause]:,} {cause} (line {self.first_line_numbers[cause]:,})"
            for cause in sorted(causes, key=self.first_line_numbers.__getitem__)
        )


@dataclasses.dataclass
class Table:
    """The rows below one header.

    Attributes:
        cells: Unparsed cells with unique column names. The index holds the line numbers.
        delimiter: The delimiter, " " for any whitespace, or "" if the source was not text.
        units: The unit of each column for which the file's metadata states one.
        time_format: The unit of the timestamps, if the file's format defines it.
        time_origin: The microseconds to add to a numeric timestamp.
    """

    cells: pd.DataFrame
    delimiter: str = ""
    units: dict[str, str] = dataclasses.field(default_factory=dict)
    time_format: str = ""
    time_origin: int = 0


@dataclasses.dataclass
class Document:
    """One file or data frame. Each line is a row of one of ``tables``, or is in ``skipped``.

    Attributes:
        name: The path, or an empty string for a data frame.
        format_name: Such as "text" or "Parquet".
        tables: One table for each header that differs from the previous one.
        skipped: The unused lines. Later stages add the rows that they omit.
    """

    name: str
    format_name: str
    tables: list[Table]
    skipped: SkippedLines = dataclasses.field(default_factory=SkippedLines)


def convert_frame(frame: pd.DataFrame, time_columns: str) -> Table:
    """Converts a data frame whose timestamps are in ``time_columns`` or in its index."""
    frame = frame.rename(columns=str)
    has_time = bool(find_columns(time_columns, list(frame.columns)))
    if not has_time and not isinstance(frame.index, pd.RangeIndex):
        is_unnamed = isinstance(frame.index, pd.DatetimeIndex) and frame.index.name is None
        frame = frame.reset_index(names=time_columns if is_unnamed else None, allow_duplicates=True)
    frame = frame.set_axis(make_names_unique(map(str, frame.columns)), axis=1)
    return Table(frame.set_axis(pd.RangeIndex(1, len(frame) + 1)))
