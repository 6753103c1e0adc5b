"""Parses the tables of one source into signals that share their roles, classes and unit."""

import dataclasses
import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from glt_jax.config import DataConfig
from glt_jax.data.names import format_names
from glt_jax.data.roles import Roles
from glt_jax.errors import InputError
from glt_jax.ingest.columns import find_model_columns, find_role_columns, resolve_roles
from glt_jax.ingest.dialect import CellDialect
from glt_jax.ingest.labels import LabelEncoder
from glt_jax.ingest.layout import INVALID_TIMESTAMP, NO_TIMESTAMP, Column, Layout
from glt_jax.ingest.numbers import Readings, detect_decimal_mark, parse_readings
from glt_jax.ingest.recordings import ParsedRows, Signal, concatenate_rows
from glt_jax.ingest.schema import Schema
from glt_jax.ingest.tables import Document, SkippedLines, Table
from glt_jax.ingest.text import EXTRA_CELLS, TRUNCATED
from glt_jax.ingest.units import UNITS, compute_conversion_factor, parse_unit_setting, split_unit
from glt_jax.ingest.workbooks import UNCALCULATED

log = logging.getLogger(__name__)

# The causes for which a skipped line may have held a reading.
_LOSSY_CAUSES = {EXTRA_CELLS, INVALID_TIMESTAMP, NO_TIMESTAMP, TRUNCATED}
_ROUTINE_CAUSES = {"header", "empty"}


class FileReport(NamedTuple):
    """How one file was read. Each of its lines is among ``row_count`` or in ``skipped``.

    Attributes:
        name: The path, or an empty string for a data frame.
        format_name: Such as "text" or "Parquet".
        delimiter: See `Table`.
        dialect: That of the file's first table.
        names: The columns of a wide table, except the time, or the tags of a long one.
        row_count: The number of rows that are used.
        skipped: The other lines.
    """

    name: str
    format_name: str
    delimiter: str
    dialect: CellDialect
    names: list[str]
    row_count: int
    skipped: SkippedLines


class _UsedTable(NamedTuple):
    layout: Layout
    dialect: CellDialect
    columns: list[Column]
    label_column: Column | None


class DocumentParser:
    """Parses documents one at a time, and accumulates what they share.

    Args:
        config: The data settings.
        roles: A trained model's input columns, or None to resolve them from the first table.
        unit: A trained model's unit of concentration, or an empty string.

    Attributes:
        roles: The input columns, once they are known.
        has_timezone: Whether the timestamps are in UTC, once it is known.
        label_encoder: The classes.
        missing_counts: For each channel, the number of missing values by cause.
        reports: One for each document.
    """

    def __init__(self, config: DataConfig, roles: Roles | None, unit: str) -> None:
        self.roles = roles
        self.has_timezone: bool | None = None
        self.label_encoder = LabelEncoder()
        self.missing_counts: dict[str, Counter[str]] = {}
        self.reports: list[FileReport] = []
        self._config = config
        self._has_model = roles is not None
        self._model_unit = unit
        self._setting_unit = parse_unit_setting(config)
        self._target_units: dict[str, str] = {}
        self._date_orders: set[str] = set()
        self._decimal_marks: set[str] = set()

    @property
    def unit(self) -> str:
        """The unit of the parsed concentrations, or an empty string if it is not known."""
        units = set(self._target_units.values())
        return self._model_unit or (units.pop() if len(units) == 1 else "")

    def parse_document(self, document: Document) -> ParsedRows | None:
        """Returns the document's rows, or None if it has none.

        Raises:
            AmbiguityError: The parser is unchanged, and may succeed after other documents.
        """
        tables = _merge_long_tables(document.tables, self._config)
        layouts = [
            Layout(
                table, self._config, _get_only_item(self._date_orders), allows_gap=self._has_model
            )
            for table in tables
        ]
        used_tables = [
            self._select_columns(layout, table.delimiter)
            for layout, table in zip(layouts, tables, strict=True)
            if layout.row_count
        ]
        parts = [self._parse_table(document.name, table) for table in used_tables]

        row_count = 0
        for layout in layouts:
            used_names = [
                str(column.cells.name)
                for table in used_tables
                for column in [*table.columns, table.label_column]
                if table.layout is layout and column is not None
            ]
            row_count += layout.count_skipped_rows(used_names, document.skipped)
        _log_skipped_lines(document)
        if not parts:
            return None
        self.reports.append(
            FileReport(
                name=document.name,
                format_name=document.format_name,
                delimiter=document.tables[0].delimiter,
                dialect=used_tables[0].dialect,
                names=used_tables[0].layout.names,
                row_count=row_count,
                skipped=document.skipped,
            )
        )
        return concatenate_rows(parts)

    def _select_columns(self, layout: Layout, delimiter: str) -> _UsedTable:
        config = self._config
        label_name = self._find_label_name(layout)
        if self.roles is None:
            self.roles = resolve_roles(config, layout.names, label_name)
        columns = [layout.get_column(name) for name in find_model_columns(self.roles, layout.names)]
        label_column = None if label_name is None else layout.get_column(label_name)
        decimal_mark = config.decimal or detect_decimal_mark(
            [column.cells for column in columns], delimiter, _get_only_item(self._decimal_marks)
        )
        dialect = dataclasses.replace(layout.dialect, decimal_mark=decimal_mark)
        return _UsedTable(layout, dialect, columns, label_column)

    def _find_label_name(self, layout: Layout) -> str | None:
        if self._config.events:
            return None
        names = find_role_columns(self._config, "label", layout.names)
        if len(names) > 1:
            raise InputError(f"data.label must name one column, got {format_names(names)}.")
        return names[0] if names else None

    def _parse_table(self, name: str, table: _UsedTable) -> ParsedRows:
        assert self.roles is not None
        channels = self.roles.channels
        sensor_count = len(self.roles.concentration)
        if self.has_timezone not in (None, table.layout.has_timezone):
            raise InputError("Only some recordings have a time zone. Set --config.data.timezone.")
        self.has_timezone = table.layout.has_timezone
        if table.dialect.date_order:
            self._date_orders.add(table.dialect.date_order)
        if table.dialect.decimal_mark == "," or _has_decimal_point(table.columns):
            self._decimal_marks.add(table.dialect.decimal_mark)

        def parse_channel(index: int) -> Readings:
            return _parse_column(table.columns[index], table.dialect, is_gas=index < sensor_count)

        with ThreadPoolExecutor(pa.cpu_count()) as executor:
            readings = list(executor.map(parse_channel, range(len(channels))))
        self._convert_units(table, readings[:sensor_count])
        signals = []
        for channel, column, parsed in zip(channels, table.columns, readings, strict=True):
            self.missing_counts.setdefault(channel, Counter()).update(parsed.causes)
            signals.append(Signal(column.times, parsed.values, parsed.is_over_range))

        labels = self._parse_labels(table.label_column, table.dialect)
        # An array that signals share is included once.
        distinct_times = {id(signal.times): signal.times for signal in [*signals, labels]}
        return ParsedRows(name, np.concatenate(list(distinct_times.values())), signals, labels)

    def _parse_labels(self, column: Column | None, dialect: CellDialect) -> Signal:
        if column is None:
            return Signal(np.zeros(0, np.int64), np.zeros(0), np.zeros(0, bool))
        cells = column.cells.mask(column.is_bad_quality)
        labels = self.label_encoder.encode_column(cells, dialect.sentinels)
        return Signal(column.times, labels, np.zeros(len(labels), bool))

    def _convert_units(self, table: _UsedTable, sensor_readings: list[Readings]) -> None:
        """Converts each sensor's values in place, to the model's unit or to the first stated."""
        assert self.roles is not None
        sensors = self.roles.concentration
        unit_indices = [
            self._resolve_units(table.layout, column, readings)
            for column, readings in zip(table.columns, sensor_readings, strict=False)
        ]
        first_units = [UNITS[indices[np.argmax(indices > 0)]] for indices in unit_indices]
        for sensor, stated_unit in zip(sensors, first_units, strict=True):
            if self._has_model:  # With no stored unit, the sensors were not converted in training.
                unit = self._model_unit or split_unit(sensor)[1] or stated_unit
            else:
                unit = next(filter(None, first_units), "")
            self._target_units[sensor] = self._target_units.get(sensor) or unit

        for sensor, readings, indices in zip(sensors, sensor_readings, unit_indices, strict=True):
            target_unit = self._target_units[sensor]
            for index in np.flatnonzero(np.bincount(indices)):
                factor = compute_conversion_factor(UNITS[index], target_unit, self._config)
                if factor != 1:
                    readings.values[indices == index] *= factor
                    log.info("%s: 1 %s is %.6g %s.", sensor, UNITS[index], factor, target_unit)

    def _resolve_units(self, layout: Layout, column: Column, readings: Readings) -> np.ndarray:
        """Returns each row's index into `UNITS`: the cell's, ``data.unit`` or the table's."""
        indices = layout.get_unit_indices(str(column.cells.name))
        if self._setting_unit:
            stated_unit = UNITS[indices.max()]
            if stated_unit not in ("", self._setting_unit):
                log.warning(
                    "Column %r states the unit %s, which data.unit=%s overrides.",
                    column.cells.name,
                    stated_unit,
                    self._setting_unit,
                )
            indices = np.full_like(indices, UNITS.index(self._setting_unit))
        return np.where(readings.unit_indices > 0, readings.unit_indices, indices)


def _merge_long_tables(tables: list[Table], config: DataConfig) -> list[Table]:
    """Merges the tables of a long layout by column name, since each may have only some tags."""
    if len(tables) == 1 or len({table.delimiter for table in tables}) > 1:
        return tables
    if not all(Schema.from_names(list(table.cells), config).is_long for table in tables):
        return tables
    names = list(dict.fromkeys(name for table in tables for name in table.cells))
    cells = pd.concat([table.cells.reindex(columns=names, fill_value="") for table in tables])
    return [dataclasses.replace(tables[0], cells=cells)]


def _get_only_item(items: set[str]) -> str:
    return min(items) if len(items) == 1 else ""


def _has_decimal_point(columns: list[Column]) -> bool:
    return any("." in str(cell) for column in columns for cell in column.cells.iloc[:20])


def _parse_column(column: Column, dialect: CellDialect, *, is_gas: bool) -> Readings:
    """Applies the quality flags. A gas reading at its high limit is kept, even if uncertain."""
    is_high_limit = column.is_high_limit if is_gas else np.zeros_like(column.is_high_limit)
    is_rejected = column.is_bad_quality & ~is_high_limit
    cells = column.cells.mask(is_rejected) if is_rejected.any() else column.cells
    readings = parse_readings(cells, dialect, is_gas=is_gas)
    causes = readings.causes
    if causes[UNCALCULATED] and np.isnan(readings.values).all():
        raise InputError(
            f"Column {cells.name!r} has formulas with no stored values. Open the workbook in a "
            "spreadsheet program, and save it."
        )
    causes["bad quality"] = int(is_rejected.sum())
    causes["empty"] -= causes["bad quality"]
    return readings._replace(is_over_range=readings.is_over_range | is_high_limit, causes=+causes)


def _log_skipped_lines(document: Document) -> None:
    causes = set(document.skipped.counts) - _ROUTINE_CAUSES
    if causes:
        level = logging.WARNING if causes & _LOSSY_CAUSES else logging.INFO
        name = document.name or "the data frame"
        log.log(level, "Skipped lines of %s: %s.", name, document.skipped.format(causes))
