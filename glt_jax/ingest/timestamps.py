"""Parses a column of timestamps by the rules of `dates.parse_timestamp`."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from glt_jax.errors import InputError
from glt_jax.ingest import dates
from glt_jax.ingest.dialect import AmbiguityError, CellDialect
from glt_jax.ingest.numbers import convert_to_text

NO_TIME = np.iinfo(np.int64).min  # NaT as an integer.
_SAMPLE_SIZE = 100
_MAX_INITIAL_FAILURES = 1000


class Timestamps(NamedTuple):
    """A parsed time column.

    Attributes:
        times: Microseconds since 1970, or `NO_TIME`, ``[rows]``.
        is_utc: Which cells state a time zone, ``[rows]``.
        dialect: The dialect, with the date order that the cells determine.
    """

    times: np.ndarray
    is_utc: np.ndarray
    dialect: CellDialect


def parse_timestamps(cells: pd.Series, dialect: CellDialect, default_order: str = "") -> Timestamps:
    """Parses a time column.

    Args:
        cells: Text, numbers or datetimes, ``[rows]``.
        dialect: What is known about the cells.
        default_order: The date order if neither the dialect nor the cells determine it.

    Returns:
        One timestamp per row.
    """
    if pd.api.types.is_datetime64_any_dtype(cells):
        index = pd.DatetimeIndex(cells)
        return Timestamps(_to_integers(index), np.full(len(cells), index.tz is not None), dialect)
    if "%" not in dialect.time_format and cells.dtype == "str":
        for timezone in ("UTC", None):
            with contextlib.suppress(pa.ArrowInvalid):  # Fast path: every cell is in ISO 8601.
                arrow_type = pa.timestamp("us", timezone)
                pa.array(cells.iloc[:1]).cast(arrow_type)  # Failing on every row is slow.
                times = pa.array(cells).cast(arrow_type).cast(pa.int64()).fill_null(NO_TIME)
                return Timestamps(np.array(times), np.full(len(cells), bool(timezone)), dialect)

    texts = convert_to_text(cells)
    if "%" in dialect.time_format:
        timestamps = _parse_with_format(texts, dialect)
    elif _is_numeric(texts):
        timestamps = _parse_numeric_times(texts, dialect)
    else:
        timestamps = _parse_calendar_times(texts, dialect, default_order)
    _parse_remaining_cells(texts, timestamps)
    return timestamps


def _to_integers(index: pd.DatetimeIndex) -> np.ndarray:
    if index.tz is not None:
        index = index.tz_convert(None)
    return index.as_unit("us").to_numpy(copy=True).view("i8")


def _is_numeric(texts: pd.Series) -> bool:
    sample = texts.iloc[:: len(texts) // _SAMPLE_SIZE + 1]
    sample = sample[sample.str.contains(dates.TIMESTAMP_START_PATTERN)]
    return bool(2 * sample.str.fullmatch(dates.NUMERIC_TIME_PATTERN).sum() > len(sample))


def _parse_with_format(texts: pd.Series, dialect: CellDialect) -> Timestamps:
    time_format = dialect.time_format
    is_utc = "%z" in time_format.lower()
    try:
        parsed = pd.to_datetime(texts, format=time_format, errors="coerce", utc=is_utc)
    except (ValueError, re.error) as error:
        raise InputError(f"data.time_format={time_format!r} is invalid: {error}") from None
    return Timestamps(_to_integers(pd.DatetimeIndex(parsed)), np.full(len(texts), is_utc), dialect)


def _parse_numeric_times(texts: pd.Series, dialect: CellDialect) -> Timestamps:
    number_texts = texts.where(texts.str.fullmatch(dates.NUMERIC_TIME_PATTERN))
    numbers = np.asarray(pa.array(number_texts.str.replace(",", ".")).cast(pa.float64()))
    unit = dates.resolve_numeric_unit(float(np.nanmedian(numbers)), dialect)
    times = dates.convert_numeric_times(numbers, unit, dialect)
    times = np.nan_to_num(times, nan=NO_TIME).astype(np.int64)
    return Timestamps(times, np.full(len(texts), unit != "excel"), dialect)


def _parse_calendar_times(texts: pd.Series, dialect: CellDialect, default_order: str) -> Timestamps:
    array = pa.chunked_array(pa.array(texts)).combine_chunks()
    parts = pc.extract_regex(array, dates.CLOCK_PATTERN)
    if parts.null_count > len(parts) // 2:
        array = pc.replace_substring_regex(array, dates.HOUR_WITHOUT_MINUTES_PATTERN, r"\1:00\2")
        parts = pc.extract_regex(array, dates.CLOCK_PATTERN)
    has_clock = parts.is_valid()
    placeholder = pa.scalar(dates.CLOCK_PLACEHOLDER, array.type)
    prefixes = pc.if_else(has_clock, parts.field("prefix"), array)
    contexts = pc.binary_join_element_wise(prefixes, parts.field("suffix"), placeholder)
    contexts = contexts.dictionary_encode()
    distinct_contexts = contexts.dictionary.to_pylist()

    date_order = dates.detect_date_order(distinct_contexts, dialect.date_order) or default_order
    dates.check_year_position(distinct_contexts, date_order or "day")
    dialect = dataclasses.replace(dialect, date_order=date_order)
    midnights, is_utc, meridiem_offsets = _parse_distinct(
        contexts, lambda text: dates.parse_context(text, dialect), field_count=3
    )
    clocks = pc.if_else(has_clock, parts.field("clock"), pa.scalar("0:0", array.type))
    (minutes,) = _parse_distinct(clocks.dictionary_encode(), dates.parse_clock)
    (seconds,) = _parse_distinct(parts.field("seconds").dictionary_encode(), dates.parse_seconds)

    is_valid = (midnights != NO_TIME) & (minutes != NO_TIME) & (seconds != NO_TIME)
    times = midnights + dates.apply_meridiem(minutes + seconds, meridiem_offsets)
    return Timestamps(np.where(is_valid, times, NO_TIME), is_utc == 1, dialect)


def _parse_distinct(
    texts: pa.DictionaryArray, parse: Callable[[str], object], field_count: int = 1
) -> np.ndarray:
    """Parses each distinct text once. Returns ``[field_count, rows]``, `NO_TIME` if invalid."""
    results = np.full((len(texts.dictionary), field_count), NO_TIME)
    for index, text in enumerate(texts.dictionary.to_pylist()):
        try:
            results[index] = parse(text)
        except AmbiguityError:
            raise
        except ValueError:
            continue
    return results.T.take(np.asarray(texts.indices), axis=1)


def _parse_remaining_cells(texts: pd.Series, timestamps: Timestamps) -> None:
    """Updates ``timestamps`` with the cells whose format differs from the column's."""
    row_indices = np.flatnonzero(timestamps.times == NO_TIME)
    has_valid_cell = len(row_indices) < len(texts)
    remaining_cells = zip(row_indices, texts.iloc[row_indices], strict=True)
    for attempt_count, (index, text) in enumerate(remaining_cells):
        if attempt_count > _MAX_INITIAL_FAILURES and not has_valid_cell:
            return
        if text and not re.fullmatch(dates.NUMERIC_TIME_PATTERN, text):
            with contextlib.suppress(ValueError, OverflowError):
                timestamp = dates.parse_timestamp(text, timestamps.dialect)
                timestamps.times[index] = timestamp.microseconds
                timestamps.is_utc[index] = timestamp.is_utc
                has_valid_cell = True
