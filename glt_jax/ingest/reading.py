"""The reader that training, prediction, evaluation and the Python API share."""

import contextlib
import dataclasses
import logging
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd

from glt_jax.config import Config, DataConfig
from glt_jax.data.aggregation import choose_aggregation
from glt_jax.data.classes import UNLABELLED
from glt_jax.data.grid import (
    MAX_STEPS,
    Grid,
    check_not_monthly,
    check_sampling_interval,
    format_step,
    forward_fill,
    infer_step,
    parse_step,
)
from glt_jax.data.roles import Roles
from glt_jax.data.series import Series
from glt_jax.datasets import simulator
from glt_jax.errors import InputError
from glt_jax.ingest.arrays import Arrays, convert_arrays, is_array_source
from glt_jax.ingest.dialect import AmbiguityError
from glt_jax.ingest.headers import HeaderQuery
from glt_jax.ingest.labels import read_event_labels
from glt_jax.ingest.parsing import DocumentParser, FileReport
from glt_jax.ingest.recordings import ParsedRows, Signal, join_files
from glt_jax.ingest.sources import read_document, resolve_paths
from glt_jax.ingest.tables import Document, convert_frame

log = logging.getLogger(__name__)

type Source = str | Path | pd.DataFrame | Arrays

# With fewer rows, a long interval may be a gap and not the sampling interval.
_MIN_ROWS_FOR_INTERVAL_CHECK = 8


def read(path: Source, **settings: Any) -> pd.DataFrame:
    """Reads data as training does, and returns one row for each step of the time grid.

    Args:
        path: A file, a glob pattern, a data frame, or arrays in a form of `convert_arrays`.
        settings: Any data settings, without their prefix, such as ``concentration="CH4*"``.

    Returns:
        The columns ``time``, each input and, if there are labels, ``label``. A step with no reading
        is NaN, and an over-range reading that states no number is infinite. ``attrs`` has the
        concentrations' ``unit``, and the counts of ``skipped_lines`` by cause.
    """
    series, reports = read_source(path, Config.from_dict({"data": settings}).data)
    values = np.where(series.is_observed, series.values, np.nan)
    concentrations = values[:, : len(series.roles.concentration)]
    concentrations[np.isnan(concentrations) & np.isposinf(series.maxima)] = np.inf
    frame = pd.DataFrame(values, columns=list(series.roles.channels))
    frame.insert(0, "time", pd.to_datetime(series.times, utc=series.has_timezone), True)
    if series.classes:
        frame["label"] = pd.Categorical.from_codes(series.labels, pd.Index(series.classes))
    skipped_counts = sum((report.skipped.counts for report in reports), Counter[str]())
    frame.attrs = {"unit": series.unit, "skipped_lines": dict(skipped_counts)}
    return frame


def read_training_data(config: DataConfig) -> Series:
    """Reads ``data.path``, or runs the simulator if that is empty."""
    source = config.path or simulator.simulate(config.site, config.samples, config.seed)
    series = read_series(source, config)
    is_built_in = not config.path or config.path.startswith("metec:")
    return dataclasses.replace(series, unit=series.unit or "ppm") if is_built_in else series


def read_series(
    source: Source,
    config: DataConfig,
    roles: Roles | None = None,
    step: int | None = None,
    unit: str = "",
) -> Series:
    """Parses a source and resamples it onto a regular time grid.

    Args:
        source: A data frame, arrays, a file, a glob pattern, or a data set such as "metec:week".
        config: The data settings.
        roles: A trained model's input columns. By default, they are resolved from ``config`` and
            the first file.
        step: A trained model's time step in microseconds. The default is ``data.step``, or else
            the first file's sampling interval.
        unit: A trained model's unit of concentration, to which stated units are converted.

    Returns:
        The recordings, concatenated in order of their start times.

    Raises:
        InputError: The source is malformed, ambiguous or over a size limit.
    """
    return read_source(source, config, roles, step, unit)[0]


def read_source(
    source: Source,
    config: DataConfig,
    roles: Roles | None = None,
    step: int | None = None,
    unit: str = "",
) -> tuple[Series, list[FileReport]]:
    """Returns the result of `read_series`, and a report of how each file was read."""
    if not step and config.step:
        step = parse_step(config.step)
    if is_array_source(source):
        source = convert_arrays(cast(Arrays, source), config, roles, step)
    parser = DocumentParser(config, roles, unit)
    files = _parse_files(source, config, parser)
    assert parser.roles is not None
    sensor_count = len(parser.roles.concentration)
    for rows in files:
        with _prefix_errors(rows.name):
            step = _resolve_step(rows.channels[:sensor_count], step, config)
    if step is None:
        with _prefix_errors(files[0].name):
            raise InputError("There are too few rows to infer the time step. Set data.step.")

    builder = _SeriesBuilder(config, parser, step, has_model=roles is not None)
    for rows in join_files(files, step, config):
        with _prefix_errors(rows.name):
            builder.add_recording(rows)
    return builder.build_series(), parser.reports


@contextlib.contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    """Starts the message of an `InputError` with a file's name, if there is one."""
    try:
        yield
    except InputError as error:
        if name:
            error.args = (f"{name}: {error}",)
        raise


def _iterate_documents(source: Source, config: DataConfig) -> Iterator[Document]:
    query = HeaderQuery.from_config(config)
    if isinstance(source, pd.DataFrame):
        yield Document("", "data frame", [convert_frame(source, query.time_columns)])
        return
    for path in resolve_paths(str(source)):
        with _prefix_errors(str(path)):
            document = read_document(path, config, query)
        yield document


def _parse_files(source: Source, config: DataConfig, parser: DocumentParser) -> list[ParsedRows]:
    """Parses each file. One whose dates or numbers are ambiguous follows the other files."""
    results = {}
    ambiguous_documents = []
    for document in _iterate_documents(source, config):
        with _prefix_errors(document.name):
            try:
                results[document.name] = parser.parse_document(document)
            except AmbiguityError as error:
                if error.setting not in ("date_order", "decimal"):
                    raise
                ambiguous_documents.append(document)
    for document in ambiguous_documents:
        with _prefix_errors(document.name):
            results[document.name] = parser.parse_document(document)

    files = [rows for rows in results.values() if rows is not None]
    for name, rows in results.items():
        if not files:
            with _prefix_errors(name):
                time_columns = config.get_columns("time")
                raise InputError(f"There are no rows with a timestamp in column {time_columns!r}.")
        if rows is None:
            log.warning("%s has no rows of data.", name)
    return files


def _resolve_step(sensors: list[Signal], step: int | None, config: DataConfig) -> int | None:
    """Infers the time step if it is not yet known, and checks one file's rows against it."""
    times = max((sensor.times for sensor in sensors), key=len)
    sampling_interval = infer_step(times)
    if not sampling_interval:
        return step
    if not config.step:
        check_not_monthly(times, sampling_interval)
    step = step or sampling_interval
    if not config.step and len(times) >= _MIN_ROWS_FOR_INTERVAL_CHECK:
        check_sampling_interval(sampling_interval, step)
    if sampling_interval < step / 1.5:
        log.info(
            "The rows are less than %s apart, so each step aggregates its readings.",
            format_step(step),
        )
    return step


class _Recording(NamedTuple):
    """The arrays of a `Series` for one recording."""

    times: np.ndarray
    values: np.ndarray
    is_observed: np.ndarray
    maxima: np.ndarray
    labels: np.ndarray
    is_recorded: np.ndarray


class _SeriesBuilder:
    """Resamples recordings onto grids of one time step, and concatenates them."""

    def __init__(
        self, config: DataConfig, parser: DocumentParser, step: int, *, has_model: bool
    ) -> None:
        assert parser.roles is not None
        self._config = config
        self._parser = parser
        self._roles = parser.roles
        self._step = step
        self._has_model = has_model
        self._recordings: list[_Recording] = []
        self._empty_step_counts: Counter[str] = Counter()

    def add_recording(self, rows: ParsedRows) -> None:
        """Resamples the rows onto a new grid."""
        config, roles = self._config, self._roles
        grid = Grid.from_timestamps(rows.times, self._step, channel_count=len(roles.channels))
        if sum(len(recording.times) for recording in self._recordings) + grid.size > MAX_STEPS:
            raise InputError(f"The recordings together are over the limit of {MAX_STEPS:,} steps.")

        signals = dict(zip(roles.channels, rows.channels, strict=True))
        readings = [self._resample_values(name, signals[name], grid) for name in roles.channels]
        maxima = [self._resample_maxima(name, signals[name], grid) for name in roles.concentration]
        filled_readings = [
            forward_fill(values, ~np.isnan(values), hold_limit)
            for values, hold_limit in zip(readings, roles.get_hold_limits(config.hold), strict=True)
        ]
        labels = self._resample_labels(rows.labels, grid)
        has_row = grid.find_occupied_bins(rows.times)
        self._recordings.append(
            _Recording(
                times=grid.times.view("M8[us]"),
                values=np.stack(filled_readings, axis=1),
                is_observed=np.stack([~np.isnan(values) for values in readings], axis=1),
                maxima=np.stack(maxima, axis=1),
                labels=np.nan_to_num(labels, nan=UNLABELLED).astype(np.int32),
                is_recorded=~np.isnan(forward_fill(np.zeros(grid.size), has_row, config.hold)),
            )
        )

    def build_series(self) -> Series:
        """Concatenates the recordings in order of their start times."""
        recordings = sorted(self._recordings, key=lambda recording: recording.times[0])
        lengths = [len(recording.times) for recording in recordings]
        missing_counts = {
            name: causes + Counter({"no row": self._empty_step_counts[name] - causes.total()})
            for name, causes in self._parser.missing_counts.items()
        }
        return Series(
            roles=self._roles,
            times=_concatenate([recording.times for recording in recordings]),
            has_timezone=bool(self._parser.has_timezone),
            values=_concatenate([recording.values for recording in recordings]),
            is_observed=_concatenate([recording.is_observed for recording in recordings]),
            maxima=_concatenate([recording.maxima for recording in recordings]),
            labels=_concatenate([recording.labels for recording in recordings]),
            classes=tuple(self._parser.label_encoder.class_names),
            is_recorded=_concatenate([recording.is_recorded for recording in recordings]),
            start_indices=np.cumsum([0, *lengths[:-1]]),
            step=self._step,
            hold_steps=self._config.hold,
            missing_counts=missing_counts,
            unit=self._parser.unit,
        )

    def _resample_values(self, name: str, signal: Signal, grid: Grid) -> np.ndarray:
        config = self._config
        method = choose_aggregation(self._roles, name, config.aggregate)
        values = grid.resample_column(name, signal.times, signal.values, config.repeats, method)
        empty_step_count = int(np.isnan(values).sum())
        self._empty_step_counts[name] += empty_step_count
        if empty_step_count and name not in self._roles.valve:
            self._check_gap_lengths(name, values)
        return values

    def _resample_maxima(self, name: str, signal: Signal, grid: Grid) -> np.ndarray:
        repeats = self._config.repeats
        maxima = grid.resample_column(name, signal.times, signal.values, repeats, "max")
        return np.where(grid.find_occupied_bins(signal.times[signal.is_over_range]), np.inf, maxima)

    def _resample_labels(self, signal: Signal, grid: Grid) -> np.ndarray:
        """Returns class indices as floats, with NaN where there is no label, ``[grid.size]``."""
        config, parser = self._config, self._parser
        if config.events:
            times = grid.times.view("M8[us]")
            return read_event_labels(times, bool(parser.has_timezone), parser.label_encoder, config)
        if not len(signal.times):
            return np.full(grid.size, np.nan)

        name = config.get_columns("label")
        labels = grid.resample_column(name, signal.times, signal.values, config.repeats)
        # Only bins with no row are filled, so an empty cell stays unlabelled. If consecutive rows
        # never have the same label, it is written only on change and is valid until the next row.
        has_row = grid.find_occupied_bins(signal.times)
        is_written_on_change = np.diff(labels[has_row]).all()
        return forward_fill(labels, has_row, grid.size if is_written_on_change else config.hold)

    def _check_gap_lengths(self, name: str, values: np.ndarray) -> None:
        """Reports a column whose gaps often exceed the default ``data.hold``.

        Such a column is written rarely or only on change, and is mostly missing. Training rejects
        it. A trained model only logs it, since every reading must still reach the alarm.
        """
        hold = self._config.hold
        gap_lengths = np.diff(np.flatnonzero(~np.isnan(values))) - 1
        long_gap_count = np.count_nonzero(gap_lengths > hold)
        if hold != DataConfig.hold or long_gap_count <= max(len(gap_lengths) // 10, 4):
            return
        max_gap_length = gap_lengths.max()
        message = (
            f"Column {name!r} often has no value for over {hold} steps, and for up to "
            f"{max_gap_length:,}. Set the number of steps for which a value is valid, as in "
            f"--config.data.hold={max_gap_length} if it is written only on change."
        )
        if not self._has_model:
            raise InputError(message)
        log.warning("%s", message)


def _concatenate(arrays: list[np.ndarray]) -> np.ndarray:
    """As `np.concatenate`, but a single array is not copied."""
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
