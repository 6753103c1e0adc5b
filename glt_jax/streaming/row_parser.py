"""Parses rows that arrive one at a time, with the functions that parse the cells of a file.

A stream cannot look ahead, so this module holds only how earlier rows determine the dialect.
"""

import dataclasses
import datetime
import functools
import logging
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, BinaryIO, NamedTuple

import pandas as pd

from glt_jax.config import DataConfig
from glt_jax.data.names import format_names
from glt_jax.data.roles import Roles
from glt_jax.errors import InputError
from glt_jax.ingest import dates
from glt_jax.ingest.columns import find_model_columns, match_model_columns
from glt_jax.ingest.dialect import AmbiguityError, CellDialect
from glt_jax.ingest.numbers import (
    Reading,
    find_decimal_marks,
    is_mark_ambiguous,
    is_number,
    make_decimal_mark_error,
    parse_reading,
)
from glt_jax.ingest.quality import Quality, is_good_da_code, parse_quality
from glt_jax.ingest.schema import Schema
from glt_jax.ingest.streams import iterate_cells
from glt_jax.ingest.units import (
    UNITS,
    compute_conversion_factor,
    parse_unit,
    parse_unit_setting,
    split_unit,
)

log = logging.getLogger(__name__)

# This many consecutive rows with one problem are a property of the feed, and not bad rows.
_PERSISTENT_ROW_COUNT = 3
# A feed is unreadable if this many first rows have no timestamp, or no gas column.
_MAX_INITIAL_ROWS = 100
_CACHE_SIZE = 1024


class Row(NamedTuple):
    """One parsed row.

    Attributes:
        timestamp: The timestamp in microseconds since 1970, in UTC if the stream has a time zone.
        readings: The values of the channels that the row has, by index. NaN is a missing value.
        over_range_channels: The concentration sensors that reported being over their range.
    """

    timestamp: int
    readings: dict[int, float]
    over_range_channels: frozenset[int] = frozenset()


@dataclasses.dataclass
class Dialect:
    """What earlier rows have determined. None or "" means not yet known.

    Attributes:
        zoned: Whether the timestamps have a time zone, from the cells or from ``data.timezone``.
        decimal: The decimal mark.
        date_order: "day" or "month", whichever comes first in a date.
        previous: The last timestamp in microseconds, which disambiguates a repeated hour.
        has_da_quality: Whether a quality was a good OPC DA code, so that 0 is a bad one.
    """

    zoned: bool | None = None
    decimal: str = ""
    date_order: str = ""
    previous: int = 0
    has_da_quality: bool = False


class _Source(NamedTuple):
    """Where a row has one channel's cell, and the unit that the column's or tag's name states."""

    channel_index: int
    column: str
    quality_columns: list[str]
    unit_columns: list[str]
    unit: str


class RowParser:
    """Converts cells to `Row` values. A bad row is logged, and a feed that needs a setting raises.

    Args:
        config: The data settings.
        roles: The model's input columns, whose order defines the channel indices.
        step: The model's time step in microseconds.
        unit: The model's unit of concentration, to which stated units are converted.
    """

    def __init__(self, config: DataConfig, roles: Roles, step: int, *, unit: str = "") -> None:
        self.config = config
        self.dialect = Dialect()
        self._roles = roles
        self._step = step
        self._timezone = dates.parse_timezone(config.timezone) if config.timezone else None
        self._setting_unit = parse_unit_setting(config)
        self._target_units = {
            index: unit or split_unit(name)[1] for index, name in enumerate(roles.concentration)
        }
        settings = CellDialect.from_config(config)
        self._get_cell_dialect = functools.cache(functools.partial(dataclasses.replace, settings))
        self._get_schema = functools.lru_cache(_CACHE_SIZE)(self._resolve_schema)
        self._get_sources = functools.lru_cache(_CACHE_SIZE)(self._resolve_sources)
        self._delimiter = ""
        self._units_by_column: dict[str, str] = {}  # From a unit row.
        self._first_cell_units: dict[int, str] = {}
        self._last_time_text = ""
        self._last_decimal_mark = ""
        self._last_values: dict[int, float] = {}
        self._warned_channel_indices: set[int] = set()
        self._problem_counts: Counter[str] = Counter()  # Consecutive occurrences.
        self._is_zone_confirmed = False
        self._has_gas_column = False

    @property
    def has_timezone(self) -> bool:
        """Whether the timestamps are in UTC, according to the cells or to ``data.timezone``."""
        return bool(self.dialect.zoned or self._timezone)

    def get_state(self) -> dict[str, Any]:
        """Returns what earlier rows have determined, as strict JSON values."""
        dialect = self.dialect
        return {
            "zoned": dialect.zoned,
            "decimal": dialect.decimal,
            "date_order": dialect.date_order,
            "previous": dialect.previous,
            "has_da_quality": dialect.has_da_quality,
        }

    def set_state(self, saved: Mapping[str, Any]) -> None:
        """Restores a result of `get_state`."""
        self.dialect = Dialect(
            zoned=saved["zoned"],
            decimal=saved["decimal"],
            date_order=saved["date_order"],
            previous=saved["previous"],
            has_da_quality=saved["has_da_quality"],
        )
        self._is_zone_confirmed = saved["zoned"] is not None

    def read_cells(self, stream: BinaryIO) -> Iterator[dict[str, object]]:
        """Yields the cells of each line of delimited text or JSON Lines, as the line arrives."""
        return iterate_cells(stream, self.config, self._check_header)

    def parse_row(self, cells: Mapping[str, object]) -> Row | None:
        """Parses one row, given by column name.

        Returns:
            The row, or None if its timestamp is invalid or it has no channel of the model.

        Raises:
            InputError: The feed cannot be read without a setting, which the message names.
        """
        keys = tuple(cells.keys())
        try:
            schema = self._get_schema(keys)
            tag = str(cells.get(schema.tag_column)).strip() if schema.is_long else ""
            sources = self._get_sources(keys, tag)
        except InputError as error:
            # Once a row has been read, objects of another kind may be interleaved with the rows.
            if self._is_persistent("columns") and self.dialect.zoned is None:
                raise
            log.warning("Skipped a malformed row: %s", error)
            return None
        self._problem_counts["columns"] = 0
        if not schema.is_long:
            self._check_gas_column(sources, keys)
        if not sources:
            return None

        timestamp = self._parse_time_cells(cells, schema, sources)
        if timestamp is None:
            return None
        readings = {}
        over_range_channels = []
        for source in sources:
            reading = self._parse_channel(cells, source)
            readings[source.channel_index] = reading.value
            if reading.is_over_range:
                over_range_channels.append(source.channel_index)
        return Row(timestamp, readings, frozenset(over_range_channels))

    def _is_persistent(self, problem: str, row_count: int = _PERSISTENT_ROW_COUNT) -> bool:
        """Counts one more consecutive row with ``problem``."""
        self._problem_counts[problem] += 1
        return self._problem_counts[problem] >= row_count

    def _check_header(self, names: list[str], delimiter: str) -> None:
        self._delimiter = delimiter
        if not self._get_schema(tuple(names)).is_long:
            find_model_columns(self._roles, names)

    def _check_gas_column(self, sources: list[_Source], keys: tuple[Hashable, ...]) -> None:
        if self._has_gas_column:
            return
        self._has_gas_column = any(source.channel_index in self._target_units for source in sources)
        if not self._has_gas_column and self._is_persistent("gas", _MAX_INITIAL_ROWS):
            find_model_columns(self._roles, [str(key) for key in keys])

    def _resolve_schema(self, keys: tuple[Hashable, ...]) -> Schema:
        return Schema.from_names([key for key in keys if isinstance(key, str)], self.config)

    def _resolve_sources(self, keys: tuple[Hashable, ...], tag: str) -> list[_Source]:
        """Finds the channels among a wide row's keys, or that of a long row's tag."""
        schema = self._get_schema(keys)
        channels = self._roles.channels
        names = [tag] if schema.is_long else [key for key in keys if isinstance(key, str)]
        names_by_channel = match_model_columns(self._roles, names)
        absent_channels = [name for name in channels if name not in names_by_channel]
        if absent_channels and not schema.is_long:
            log.warning(
                "Rows with the columns %s lack %s.",
                format_names(names),
                format_names(absent_channels),
            )
        sources = []
        for channel, name in names_by_channel.items():
            column = schema.value_column or name
            sources.append(
                _Source(
                    channel_index=channels.index(channel),
                    column=column,
                    quality_columns=schema.get_quality_columns(column),
                    unit_columns=schema.get_unit_columns(column),
                    unit=split_unit(name)[1] or split_unit(column)[1],
                )
            )
        return sources

    def _parse_time_cells(
        self, cells: Mapping[str, object], schema: Schema, sources: list[_Source]
    ) -> int | None:
        """Returns the timestamp in microseconds, or None if the row is skipped."""
        cell = cells[schema.time_columns[0]]
        for name in schema.time_columns[1:]:
            cell = f"{str(cell).strip().removesuffix(' 00:00:00')} {str(cells[name]).strip()}"
        try:
            timestamp = self._convert_to_utc(self._parse_timestamp(cell), schema)
        except (ValueError, OverflowError) as error:
            if isinstance(error, AmbiguityError):
                # A number that needs a unit may be a stray cell, unlike a complete date.
                is_first_date = self.dialect.zoned is None and error.setting != "time_format"
                if self._is_persistent("time") or is_first_date:
                    raise
            elif self._store_units(cells, sources):
                return None
            elif self.dialect.zoned is None and self._is_persistent("format", _MAX_INITIAL_ROWS):
                raise InputError(
                    f"No row has a date and time. The last has {str(cell)[:60]!r}. Set the format, "
                    "as in --config.data.time_format='%d/%m/%Y %H:%M'."
                ) from None
            log.warning("Skipped a malformed row with the time %.80r: %s", cell, error)
            return None
        self._problem_counts["time"] = 0
        self.dialect.previous = timestamp
        return timestamp

    def _store_units(self, cells: Mapping[str, object], sources: list[_Source]) -> bool:
        """Stores the units of a row without a timestamp. Returns whether it states any."""
        units = {source.column: parse_unit(str(cells[source.column])) for source in sources}
        stated_units = {column: unit for column, unit in units.items() if unit}
        self._units_by_column |= stated_units
        return bool(stated_units)

    def _parse_timestamp(self, cell: object) -> dates.Timestamp:
        if cell is None or cell is pd.NaT:
            raise ValueError("it is empty.")
        if isinstance(cell, datetime.datetime):
            return dates.convert_datetime(cell)
        text = str(cell).strip()
        date_order = self.config.date_order or self.dialect.date_order
        try:
            timestamp = dates.parse_timestamp(text, self._get_cell_dialect(date_order=date_order))
        except AmbiguityError as error:
            if error.setting == "time_format" and self.dialect.zoned is not None:
                return self._parse_implausible_epoch(text)
            if error.setting != "date_order":
                raise
            date_order = dates.detect_date_order([dates.extract_context(text)])
            if not date_order:
                raise
            timestamp = dates.parse_timestamp(text, self._get_cell_dialect(date_order=date_order))
            self.dialect.date_order = date_order
        self._last_time_text = text
        self._problem_counts["epoch"] = 0
        return timestamp

    def _parse_implausible_epoch(self, text: str) -> dates.Timestamp:
        """Keeps the unit of earlier Unix times, so that a clock reset to 1970 loses few rows."""
        if not is_number(self._last_time_text) or not self._is_persistent("epoch"):
            raise ValueError("it is not a plausible date.")
        last_number = float(self._last_time_text.replace(",", "."))
        unit = dates.resolve_numeric_unit(last_number, self._get_cell_dialect())
        return dates.parse_timestamp(text, self._get_cell_dialect(time_format=unit))

    def _convert_to_utc(self, timestamp: dates.Timestamp, schema: Schema) -> int:
        """Applies ``data.timezone``. In a repeated hour, it selects the time nearer the last."""
        self._check_zone(timestamp)
        if timestamp.is_utc or not self._timezone:
            return timestamp.microseconds
        before, after = dates.convert_local_time(timestamp.microseconds, self._timezone)
        if before > after:
            log.warning(
                "A row's time does not exist in data.timezone=%s. It is read as if the clock had "
                "not yet changed.",
                self.config.timezone,
            )
            return before
        # In a long layout, consecutive rows usually have the same timestamp.
        expected_timestamp = self.dialect.previous + (0 if schema.is_long else self._step)
        return min(before, after, key=lambda time: abs(time - expected_timestamp))

    def _check_zone(self, timestamp: dates.Timestamp) -> None:
        """Rejects a row that differs from the feed in having a time zone, unless that persists."""
        dialect = self.dialect
        has_timezone = timestamp.is_utc or self._timezone is not None
        if has_timezone == dialect.zoned:
            # The rows of a long layout's first timestamp do not confirm each other.
            self._is_zone_confirmed |= timestamp.microseconds != dialect.previous
        elif dialect.zoned is not None:
            cause = "only some rows have a zone. Set --config.data.timezone."
            if self._is_zone_confirmed and not self._is_persistent("zone"):
                raise ValueError(cause)
            log.warning("The timestamps are read as they are written, but %s", cause)
            self._is_zone_confirmed = False
        dialect.zoned = has_timezone
        self._problem_counts["zone"] = 0

    def _parse_channel(self, cells: Mapping[str, object], source: _Source) -> Reading:
        """Applies the quality and the unit. A gas reading at its high limit is always kept."""
        index = source.channel_index
        is_gas = index in self._target_units
        qualities = [self._parse_quality(cells[name]) for name in source.quality_columns]
        is_high_limit = is_gas and any(quality.is_high_limit for quality in qualities)
        if not is_high_limit and not all(quality.is_good for quality in qualities):
            self._log_missing_value(index, cells[source.column], "Its quality is not in data.good.")
            return Reading(math.nan)

        cell = cells[source.column]
        reading = self._parse_cell(cell, index)
        if reading.unit and not (is_gas and reading.unit in UNITS):  # It cannot be converted.
            first_unit = self._first_cell_units.setdefault(index, reading.unit)
            if reading.unit != first_unit:
                self._log_missing_value(index, cell, f"The earlier cells are in {first_unit}.")
                return Reading(math.nan)
        if not math.isnan(reading.value):
            self._warned_channel_indices.discard(index)
            self._last_values[index] = reading.value
        elif reading.cause != "empty" and not reading.is_over_range:
            self._log_missing_value(index, cell, "It is not a reading.")
        if not is_gas:
            return reading
        value = reading.value * self._get_conversion_factor(reading, cells, source)
        return Reading(value, is_over_range=reading.is_over_range or is_high_limit)

    def _parse_quality(self, cell: object) -> Quality:
        is_empty = cell is None or cell is pd.NA or (isinstance(cell, float) and math.isnan(cell))
        text = "" if is_empty else str(cell)
        dialect = self.dialect
        dialect.has_da_quality = dialect.has_da_quality or is_good_da_code(text)
        return parse_quality(text, self.config.good, has_da_codes=dialect.has_da_quality)

    def _parse_cell(self, cell: object, channel_index: int) -> Reading:
        is_gas = channel_index in self._target_units
        mark = self.config.decimal
        if not mark and isinstance(cell, str):
            mark = self._infer_decimal_mark(cell, channel_index)
            if not mark:
                return Reading(math.nan, "ambiguous")
        return parse_reading(cell, self._get_cell_dialect(decimal_mark=mark), is_gas=is_gas)

    def _infer_decimal_mark(self, text: str, channel_index: int) -> str:
        """Returns the mark with which to parse a cell, or "" if nothing determines it yet."""
        dialect = self.dialect
        marks = find_decimal_marks(text)
        if len(marks) == 1:
            if not dialect.decimal or marks == self._last_decimal_mark:
                dialect.decimal = marks
            self._last_decimal_mark = marks
            return marks
        if not marks or dialect.decimal:
            return dialect.decimal or "."
        if not is_mark_ambiguous("," if "," in text else ".", self._delimiter):
            return "."

        error = make_decimal_mark_error(text)
        if channel_index in self._last_values:  # A feed that has worked is not stopped.
            log.warning("%s. It is read as the value nearer the previous reading.", error)
            return min(marks, key=lambda mark: self._compute_change(text, mark, channel_index))
        if self._is_persistent(f"decimal {channel_index}"):
            raise error
        self._log_missing_value(channel_index, text, str(error))
        return ""

    def _compute_change(self, text: str, decimal_mark: str, channel_index: int) -> float:
        """Returns the distance from the channel's last reading, on a nearly logarithmic scale."""
        reading = parse_reading(text, CellDialect(decimal_mark), is_gas=False)
        return abs(math.asinh(reading.value) - math.asinh(self._last_values[channel_index]))

    def _get_conversion_factor(
        self, reading: Reading, cells: Mapping[str, object], source: _Source
    ) -> float:
        """The precedence of the stated units is that of a file."""
        stated_units = [
            reading.unit if reading.unit in UNITS else "",
            self._setting_unit,
            *(parse_unit(str(cells[name])) for name in source.unit_columns),
            self._units_by_column.get(source.column, ""),
            source.unit,
        ]
        unit = next(filter(None, stated_units), "")
        index = source.channel_index
        self._target_units[index] = self._target_units[index] or unit
        try:
            factor = compute_conversion_factor(unit, self._target_units[index], self.config)
        except AmbiguityError as error:
            if self._is_persistent(f"unit {index}") or unit in (self._setting_unit, source.unit):
                raise
            self._log_missing_value(index, cells[source.column], str(error))
            return math.nan
        self._problem_counts[f"unit {index}"] = 0
        return factor

    def _log_missing_value(self, channel_index: int, cell: object, cause: str) -> None:
        """Logs only a channel's first invalid cell since a valid one."""
        if channel_index not in self._warned_channel_indices:
            self._warned_channel_indices.add(channel_index)
            name = self._roles.channels[channel_index]
            log.warning("%s: %.40r counts as missing. %s", name, cell, cause)
