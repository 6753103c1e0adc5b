"""Describes how a source is read, and suggests the settings with which to train on it."""

import contextlib
import dataclasses
import re
import shlex
from typing import Any

import numpy as np

from glt_jax.config import Config, DataConfig
from glt_jax.data.names import format_names, normalize_name
from glt_jax.data.series import Series
from glt_jax.data.summary import format_columns, format_time_range
from glt_jax.errors import InputError
from glt_jax.ingest.columns import find_columns
from glt_jax.ingest.headers import HeaderQuery, MissingTimeColumnError
from glt_jax.ingest.layout import Layout
from glt_jax.ingest.parsing import FileReport
from glt_jax.ingest.reading import read_source
from glt_jax.ingest.sources import read_document, resolve_paths
from glt_jax.ingest.tables import Table
from glt_jax.ingest.units import split_unit

_MAX_REPORT_COUNT = 10
_DELIMITER_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "whitespace"}
_DIRECTIVES_BY_FIELD = {
    "year": "%Y",
    "month": "%m",
    "day": "%d",
    "hour": "%H",
    "minute": "%M",
    "second": "%S",
}
_TIME_NAME = re.compile(r"time|date|stamp|created|epoch|^ts$|^utc$")
_TAG_NAME = re.compile(r"_?(?:tag(?:_?name)?|field|variable|parameter|channel)")
_VALUE_NAME = re.compile(r"_?(?:value|reading)")
# Each pattern is tried only if those before it match no column.
_GAS_NAMES = (r"ch4|methane", r"conc|gas|lel|h2s|co2|nh3|voc", r"^value$")
_STATISTIC_NAME = re.compile(r"(?:\b|_)(?:sd|se|std|stdev|unc\w*|flag|quality|status|unit)(?:\b|_)")


def describe_source(source: str, settings: dict[str, Any]) -> str:
    """Reads a source without a model, and returns the text that ``glt inspect`` prints.

    Args:
        source: A file or a glob pattern.
        settings: Data settings, without their prefix. The time and concentration columns are
            guessed from their names if they are not set and the default names are absent.
    """
    guesses = _guess_settings(source, Config.from_dict({"data": settings}).data)
    settings = guesses | settings
    series, reports = read_source(source, Config.from_dict({"data": settings}).data)

    lines = [line for report in reports[:_MAX_REPORT_COUNT] for line in _format_report(report)]
    if len(reports) > _MAX_REPORT_COUNT:
        lines.append(f"And {len(reports) - _MAX_REPORT_COUNT:,} more files.")
    lines += [format_time_range(series), *_format_ranges(series)]
    if series.classes:
        lines.append(f"Classes: {format_names(series.classes)}.")
    lines.append(f"Columns in the file: {format_names(reports[0].names, max_count=100)}.")
    if guesses:
        names = ", ".join(f"data.{name}" for name in guesses)
        lines.append(f"Guessed from the column names, so check them: {names}.")
    lines.append(f"To train:\n  {_format_command(source, settings, series, reports)}")
    return "\n".join(lines)


def _guess_settings(source: str, config: DataConfig) -> dict[str, str]:
    """Returns the column settings that the first file needs and ``config`` lacks."""
    guesses: dict[str, str] = {}
    with contextlib.suppress(InputError):  # The reader raises it again, with the file's name.
        try:
            header_names = list(_read_first_table(source, config).cells.columns)
        except MissingTimeColumnError as error:
            header_names = error.names
        # The gas columns identify a header that is commented or has an unnamed time column.
        guesses = _guess_long_layout(header_names, config)
        guesses = guesses or _guess_concentration(header_names, config)
        time_guesses, layout = _guess_time(source, _apply_guesses(config, guesses), header_names)
        guesses = time_guesses | guesses
        if layout.schema.is_long:
            guesses.pop("concentration", None)
            guesses |= _guess_concentration(layout.names, config)
    return guesses


def _apply_guesses(config: DataConfig, guesses: dict[str, Any]) -> DataConfig:
    return dataclasses.replace(config, **guesses)


def _read_first_table(source: str, config: DataConfig) -> Table:
    path = resolve_paths(source)[0]
    return read_document(path, config, HeaderQuery.from_config(config)).tables[0]


def _guess_time(source: str, config: DataConfig, names: list[str]) -> tuple[dict[str, str], Layout]:
    """Returns the first time settings with which the file has rows, and the resulting layout."""
    candidates = [] if config.is_chosen("time") else _list_time_candidates(names, config)
    for guesses in [{}, *candidates]:
        candidate_config = _apply_guesses(config, guesses)
        with contextlib.suppress(InputError):
            table = _read_first_table(source, candidate_config)
            layout = Layout(table, candidate_config, default_order="day")
            if layout.row_count:
                return guesses, layout
    raise InputError("No column has timestamps.")


def _list_time_candidates(names: list[str], config: DataConfig) -> list[dict[str, str]]:
    time_names = [name for name in names if _TIME_NAME.search(name.lower())]
    dates = [name for name in time_names if "date" in name.lower() and "time" not in name.lower()]
    clocks = [name for name in time_names if "time" in name.lower() and "date" not in name.lower()]
    candidates = []
    if dates and clocks:
        candidates.append({"time": f"{dates[0]},{clocks[0]}"})
    candidates += [{"time": name} for name in time_names]

    names_by_field = {}
    for field in _DIRECTIVES_BY_FIELD:
        matches = [name for name in names if re.search(rf"(?:^|_){field}s?$", normalize_name(name))]
        if not matches:
            break
        names_by_field[field] = matches[0]
    if len(names_by_field) > 1:
        time_format = " ".join(_DIRECTIVES_BY_FIELD[field] for field in names_by_field)
        time_setting = ",".join(names_by_field.values())
        candidates.append({"time": time_setting, "time_format": config.time_format or time_format})
    return candidates + [{"time": name} for name in names[:1] if name]


def _guess_long_layout(names: list[str], config: DataConfig) -> dict[str, str]:
    tags = [name for name in names if _TAG_NAME.fullmatch(normalize_name(name))]
    values = [name for name in names if _VALUE_NAME.fullmatch(normalize_name(name))]
    is_known = config.is_chosen("tag") or find_columns("tag,value", names)
    return {"tag": tags[0], "value": values[0]} if tags and values and not is_known else {}


def _guess_concentration(names: list[str], config: DataConfig) -> dict[str, str]:
    setting = config.get_columns("concentration")
    if config.is_chosen("concentration") or find_columns(setting, names, ignores_unit=True):
        return {}
    sensors = _guess_sensors(names)
    return {"concentration": ",".join(sensors)} if sensors else {}


def _guess_sensors(names: list[str]) -> list[str]:
    names = [name for name in names if not _STATISTIC_NAME.search(normalize_name(name))]
    for pattern in _GAS_NAMES:
        sensors = [name for name in names if re.search(pattern, normalize_name(name))]
        if sensors:
            return sensors
    return [name for name in names if split_unit(name)[1]][:1]


def _format_report(report: FileReport) -> list[str]:
    dialect = report.dialect
    properties = [report.format_name]
    if report.delimiter:
        properties.append(f"delimited by {_DELIMITER_NAMES[report.delimiter]}")
        properties.append(f"decimal mark {dialect.decimal_mark!r}")
    if dialect.time_format:
        properties.append(f"time format {dialect.time_format!r}")
    if dialect.date_order:
        properties.append(f"{dialect.date_order}-first dates")
    if dialect.timezone:
        properties.append(f"time zone {dialect.timezone}")
    skipped = report.skipped
    line_count = report.row_count + skipped.counts.total()
    account = f"  {report.row_count:,} of {line_count:,} lines are rows of readings."
    if skipped.counts:
        account += f" The others: {skipped.format(skipped.counts)}."
    return [f"{report.name}: {', '.join(properties)}.", account]


def _format_ranges(series: Series) -> list[str]:
    lines = []
    for index, line in enumerate(format_columns(series)):
        values = series.values[series.is_observed[:, index], index]
        if len(values):
            line += f"; {values.min():.6g} to {values.max():.6g}, median {np.median(values):.6g}"
        lines.append(line)
    return lines


def _format_command(
    source: str, settings: dict[str, Any], series: Series, reports: list[FileReport]
) -> str:
    """A model keeps its settings, so the date order is included for later, ambiguous input."""
    suggestions = {"path": source} | settings
    date_orders = {report.dialect.date_order for report in reports} - {""}
    if len(date_orders) == 1:
        suggestions["date_order"] = date_orders.pop()
    flags = [
        f"--config.data.{name}={shlex.quote(str(value))}" for name, value in suggestions.items()
    ]
    if not series.classes:
        flags.append("--config.data.inject_leaks=true")
    return f"glt train --config=full {' '.join(flags)}"
