"""Presents wide and long tables through one interface: named columns of timestamped cells.

A wide table has one column per signal. A long table has one row per reading, with the signal's
name in a tag column and the reading in a value column.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd

from glt_jax.config import DataConfig
from glt_jax.data.names import normalize_name
from glt_jax.errors import InputError
from glt_jax.ingest.clock_changes import resolve_local_times
from glt_jax.ingest.dates import TIMESTAMP_START_PATTERN
from glt_jax.ingest.dialect import CellDialect
from glt_jax.ingest.numbers import convert_to_text
from glt_jax.ingest.quality import is_good_da_code, parse_quality
from glt_jax.ingest.rows import CLOCK_OR_EPOCH_PATTERN
from glt_jax.ingest.schema import Schema
from glt_jax.ingest.tables import SkippedLines, Table
from glt_jax.ingest.timestamps import NO_TIME, parse_timestamps
from glt_jax.ingest.units import UNITS, parse_unit, split_unit

INVALID_TIMESTAMP = "invalid timestamp"
NO_TIMESTAMP = "no timestamp"
# It distinguishes an invalid timestamp from another number, such as a total in a footer.
_DATE_PART_PATTERN = r"\d[-/:]\w|\d\.\d+\.\d|\d \d|\d{8}|\d{4}$"


class Column(NamedTuple):
    """One signal's unparsed cells, with timestamps in microseconds. Each field is ``[rows]``."""

    cells: pd.Series
    times: np.ndarray
    is_bad_quality: np.ndarray
    is_high_limit: np.ndarray


class _QualityMasks(NamedTuple):
    is_bad: np.ndarray
    is_high_limit: np.ndarray


class Layout:
    """The signals of a wide or long table, by name. Rows without a timestamp are omitted.

    Args:
        table: The cells.
        config: The data settings.
        default_order: The date order if neither the settings nor the cells determine it.
        allows_gap: Whether an hour that a clock change skips needs no time zone.

    Attributes:
        schema: The structural columns.
        names: The column names of a wide table, except the time, or the tags of a long one.
        dialect: What the settings, the file's format and the timestamps determine.
        has_timezone: Whether the timestamps are in UTC.
        row_count: The number of rows with a timestamp.
    """

    def __init__(
        self, table: Table, config: DataConfig, default_order: str = "", *, allows_gap: bool = False
    ) -> None:
        cells = table.cells
        self._table = table
        self._config = config
        self.schema = schema = Schema.from_names(list(cells.columns), config)
        dialect = dataclasses.replace(
            CellDialect.from_config(config),
            time_format=table.time_format or config.time_format,
            time_origin=table.time_origin,
        )
        self._time_cells = _join_time_columns(cells, schema.time_columns)
        self._is_fragment = _find_fragments(table, schema)
        time_cells = self._time_cells
        if self._is_fragment.any():
            time_cells = time_cells.mask(self._is_fragment)
        timestamps = parse_timestamps(time_cells, dialect, default_order)
        self.dialect = timestamps.dialect
        self._has_time = timestamps.times != NO_TIME
        self.row_count = int(self._has_time.sum())
        self._causes = self._classify_rows_without_time()

        self._tag_indices = None
        self.names = [name for name in cells.columns if name not in schema.time_columns]
        if schema.is_long:
            tags = convert_to_text(cells[schema.tag_column]).where(self._has_time)
            self._tag_indices, distinct_tags = pd.factorize(tags)
            self.names = list(distinct_tags)
        self._times, self.has_timezone = resolve_local_times(
            timestamps, self._tag_indices, allows_gap=allows_gap
        )
        self._quality_masks = {name: self._parse_quality(name) for name in schema.quality_owners}
        self._check_quality()

    def get_column(self, name: str) -> Column:
        """Returns the signal ``name``, which must be one of ``names``."""
        cell_column = self.schema.value_column or name
        cells = self._table.cells[cell_column].rename(name)
        is_bad_quality = np.zeros(len(cells), bool)
        is_high_limit = np.zeros(len(cells), bool)
        for quality_column in self.schema.get_quality_columns(cell_column):
            is_bad_quality |= self._quality_masks[quality_column].is_bad
            is_high_limit |= self._quality_masks[quality_column].is_high_limit
        is_selected = self._select_rows(name)
        if is_selected.all():  # Avoids a copy of the timestamps for each column.
            return Column(cells, self._times, is_bad_quality, is_high_limit)
        return Column(
            cells=cells[is_selected],
            times=self._times[is_selected],
            is_bad_quality=is_bad_quality[is_selected],
            is_high_limit=is_high_limit[is_selected],
        )

    def get_unit_indices(self, name: str) -> np.ndarray:
        """Returns the index into `UNITS` of the stated unit of each row of `get_column`.

        A unit column takes precedence over a unit row, which takes precedence over the name.
        """
        cells = self._table.cells
        cell_column = self.schema.value_column or name
        unit = parse_unit(self._table.units.get(name, "")) or split_unit(name)[1]
        indices = np.full(len(cells), UNITS.index(unit or split_unit(cell_column)[1]), np.int8)
        row_indices = np.flatnonzero(~self._has_time)
        row_units = _parse_unit_cells(cells[cell_column].iloc[row_indices])
        for row_index, unit_index in zip(row_indices, row_units, strict=True):
            if unit_index:
                indices[row_index:] = unit_index
        for unit_column in self.schema.get_unit_columns(cell_column):
            column_indices = _parse_unit_cells(cells[unit_column])
            indices = np.where(column_indices > 0, column_indices, indices)
        return indices[self._select_rows(name)]

    def count_skipped_rows(self, used_names: list[str], skipped: SkippedLines) -> int:
        """Adds the rows that no signal in ``used_names`` has to ``skipped``. Counts the others."""
        for cause, rows in self._causes.groupby(self._causes):
            skipped.add(str(cause), rows.index)
        if self._tag_indices is None:
            return self.row_count
        is_used = np.isin(self._tag_indices, [self.names.index(name) for name in used_names])
        skipped.add("unused tag", self._table.cells.index[self._has_time & ~is_used])
        return int(is_used.sum())

    def _select_rows(self, name: str) -> np.ndarray:
        if self._tag_indices is None:
            return self._has_time
        return np.asarray(self._tag_indices == self.names.index(name))

    def _classify_rows_without_time(self) -> pd.Series:
        """Returns the cause for each such row, by line number."""
        lacks_time = ~self._has_time
        if not lacks_time.any():
            return pd.Series([], dtype="str")
        texts = self._table.cells[lacks_time].apply(convert_to_text)
        time_texts = convert_to_text(self._time_cells[lacks_time])
        time_column = self.schema.time_columns[0]
        content_counts = (texts != "").sum(axis=1)
        has_unit = texts.apply(_parse_unit_cells).any(axis=1)
        is_like_time = time_texts.str.contains(TIMESTAMP_START_PATTERN)
        masks_by_cause = {
            "empty": content_counts == 0,
            "comment": texts.iloc[:, 0].str.match(r"#(?![A-Z/0]+[!?]|N/A)"),
            "header": texts[time_column].map(normalize_name) == normalize_name(time_column),
            "no values": is_like_time & (self._is_fragment[lacks_time] | (content_counts == 1)),
            INVALID_TIMESTAMP: is_like_time & time_texts.str.contains(_DATE_PART_PATTERN),
            "units": has_unit,
        }
        causes = np.select(list(masks_by_cause.values()), list(masks_by_cause), NO_TIMESTAMP)
        # Over 1% of invalid timestamps indicates an unsupported format, not a corrupted line.
        invalid_texts = time_texts[causes == INVALID_TIMESTAMP]
        if len(invalid_texts) > self.row_count // 100:
            raise InputError(
                f"{invalid_texts.iloc[0][:60]!r} in column {time_column!r}, line "
                f"{invalid_texts.index[0]}, is not a date and time. Correct it, or set the format, "
                "as in --config.data.time_format='%d/%m/%Y %H:%M'. Separate columns are joined by "
                "--config.data.time=date,time."
            )
        return pd.Series(causes, texts.index)

    def _parse_quality(self, name: str) -> _QualityMasks:
        text_indices, texts = pd.factorize(convert_to_text(self._table.cells[name]))
        has_da_codes = any(map(is_good_da_code, texts))
        good = self._config.good
        if good == DataConfig.good and not has_da_codes and {"1", "1.0"} & set(texts):
            good = "good,ok,true"  # In a column of 0 and 1, either may be the good value.
        qualities = [parse_quality(text, good, has_da_codes=has_da_codes) for text in texts]
        return _QualityMasks(
            np.array([not quality.is_good for quality in qualities], bool)[text_indices],
            np.array([quality.is_high_limit for quality in qualities], bool)[text_indices],
        )

    def _check_quality(self) -> None:
        is_rejected = [
            (masks.is_bad & ~masks.is_high_limit)[self._has_time].all()
            for masks in self._quality_masks.values()
        ]
        if self.row_count and is_rejected and all(is_rejected):
            raise InputError(
                f"No row has a quality among data.good ({self._config.good}). List the good "
                "values there, or set --config.data.quality= to ignore quality."
            )


def _join_time_columns(cells: pd.DataFrame, time_columns: list[str]) -> pd.Series:
    """Concatenates separate date and time columns. A spreadsheet's dates end in a zero time."""
    joined = cells[time_columns[0]]
    for name in time_columns[1:]:
        dates = convert_to_text(joined).str.removesuffix(" 00:00:00")
        joined = dates + " " + convert_to_text(cells[name])
    return joined


def _find_fragments(table: Table, schema: Schema) -> np.ndarray:
    """Returns a mask of the rows for which `rows.is_fragment` is true."""
    next_index = max(map(table.cells.columns.get_loc, schema.time_columns)) + 1
    if not table.delimiter or next_index == len(table.cells.columns):
        return np.zeros(len(table.cells), bool)
    is_fragment = table.cells.iloc[:, next_index].isna().to_numpy()
    if is_fragment.any() and next_index > len(schema.time_columns):  # Other cells precede the time.
        last_cells = table.cells.iloc[:, next_index - 1]
        return is_fragment & ~last_cells.str.contains(CLOCK_OR_EPOCH_PATTERN).to_numpy()
    return is_fragment


def _parse_unit_cells(cells: pd.Series) -> np.ndarray:
    text_indices, texts = pd.factorize(convert_to_text(cells))
    return np.array([UNITS.index(parse_unit(text)) for text in texts], np.int8)[text_indices]
