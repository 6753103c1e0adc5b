"""Parses cells as numbers. Any other cell becomes NaN, never zero, and its cause is counted.

`parse_reading` defines the result for one cell. `parse_readings` casts a column's plain numbers
with pyarrow, and applies the same rules to each distinct remaining cell.
"""

import contextlib
import functools
import math
import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from glt_jax.errors import InputError
from glt_jax.ingest.dialect import AmbiguityError, CellDialect, round_to_float32
from glt_jax.ingest.units import UNITS, parse_unit

OVER_RANGE = "over range"
# In 1,234 and 1.234, the punctuation may be a decimal mark or a thousands separator.
_AMBIGUOUS_NUMBER_PATTERN = r"[1-9]\d{0,2}[.,]\d{3}"
# What may surround a number: a bound, a sign, quotes and a unit.
_PREFIX_PATTERN = "[\\s\"'<>=\u2264\u2265]*[+\u2212-]?\\s*"
_SUFFIX_PATTERN = r"""\s*(?:[^\d\s.,:'"+-][^.,:]*?)?"?\s*"""
# Text that starts like a number, such as "2.5x" or "(0.2)", and is no spreadsheet error code.
_MALFORMED_NUMBER = re.compile(r"[^\w#]*\d[^#]*")
# Spaces and apostrophes, which separate thousands with either decimal mark.
_THOUSANDS_SEPARATORS = " '\u00a0\u202f\u2019"
# The units of other quantities that a cell may state. K and M are absent: they may be multipliers.
_OTHER_UNIT = re.compile(
    r"[\u00b0\u00ba] ?[cf]?|deg ?[cf]?|[\u2103\u2109]|[hkm]?pa|m?bar[ag]?|psi[ag]?|atm|torr|mmhg"
    r"|inhg|m/s|km/h|mph|kn|kt|m?v|ma|% ?rh|n?m[3\u00b3]/h|kg/h|l/min|w/m[2\u00b2]",
    re.IGNORECASE,
)
_OVER_RANGE_TEXT = re.compile(
    r"\+? ?(?:over[ _-]?(?:range|load|flow|limit|scale)?|above[ _-]?(?:range|limit|max)"
    r"|(?:high?|upper)[ _-]?limit|off[ _-]?scale(?:[ _-]high)?|saturat(?:ed|ion)|inf(?:inity)?"
    r"|o[./]?l\.?|o[./]r\.?|ovr|ovf|ovl|ofl|hi|high|hhh+|\u221e|1\.#inf0*)"
    r"|\+{2,}|\^{2,}|>+ ?(?:range|max|limit|fs|lel|ulod)?",
    re.IGNORECASE,
)
_STATE_VALUES = {"true": 1.0, "open": 1.0, "on": 1.0, "false": 0.0, "closed": 0.0, "off": 0.0}
_MAX_MAGNITUDE = 1e30  # Data loggers write the largest float32 for a missing value.
_SAMPLE_SIZE = 100


class Reading(NamedTuple):
    """One parsed cell.

    Attributes:
        value: The number, or NaN.
        cause: Why the value is missing: "empty", `OVER_RANGE`, a sentinel or the cell's text.
        unit: The unit that the cell states: an element of `UNITS`, or another in lower case.
        is_over_range: Whether a gas sensor reports a concentration above its range.
    """

    value: float
    cause: str = ""
    unit: str = ""
    is_over_range: bool = False


class Readings(NamedTuple):
    """One parsed column. Each array is ``[rows]``.

    Attributes:
        values: float64, with NaN where missing.
        is_over_range: See `Reading`.
        unit_indices: The index into `UNITS` of the gas unit that each cell states.
        causes: The number of missing values by cause.
    """

    values: np.ndarray
    is_over_range: np.ndarray
    unit_indices: np.ndarray
    causes: Counter[str]


def convert_to_text(cells: pd.Series) -> pd.Series:
    """Converts cells to stripped strings. A missing cell becomes an empty string."""
    return cells.astype("str").fillna("").str.strip()


def is_number(text: str) -> bool:
    """Whether ``text`` is a number without thousands separators, with either decimal mark."""
    return _compile_plain_pattern(".,").fullmatch(text.strip()) is not None


def is_over_range_text(text: str) -> bool:
    """Whether ``text`` is what instruments write for a reading above their range."""
    return _OVER_RANGE_TEXT.fullmatch(text) is not None


def find_decimal_marks(text: str) -> str:
    """Returns the marks with which ``text`` is a number: ".", ",", ".," or, with no mark, ""."""
    if "." not in text and "," not in text:
        return ""
    if re.fullmatch(_add_affixes(_AMBIGUOUS_NUMBER_PATTERN), text):
        return ".,"
    return "".join(mark for mark in ".," if _compile_formatted_pattern(mark).fullmatch(text))


def is_mark_ambiguous(mark: str, delimiter: str) -> bool:
    """Whether ``mark`` may separate thousands in ``1<mark>234``. A point does only beside ";"."""
    return mark == "," or delimiter == ";"


def make_decimal_mark_error(text: str) -> AmbiguityError:
    """Returns the error for a number such as ``1,234``."""
    return AmbiguityError(
        f"{text!r} could have a decimal mark or a thousands separator. Name the decimal mark "
        "with --config.data.decimal=. or --config.data.decimal=,",
        "decimal",
    )


def detect_decimal_mark(columns: Iterable[pd.Series], delimiter: str, default: str = "") -> str:
    """Determines the decimal mark from the numbers that can be parsed with only one mark.

    Args:
        columns: The unparsed input columns of one table.
        delimiter: The table's delimiter. With ";", a point may be a thousands separator.
        default: The mark of numbers such as ``1,234``, if no other number determines it.

    Returns:
        "." or ",". It is "." if no number has a mark.

    Raises:
        InputError: Both marks occur, or the only numbers with a mark are ambiguous.
    """
    text_columns = [
        _select_text_cells(cells) for cells in columns if not pd.api.types.is_numeric_dtype(cells)
    ]
    example_by_mark: dict[str, str] = {}
    ambiguous_example = None
    for mark in ",.":
        if mark == "." and delimiter != ";" and not example_by_mark and not ambiguous_example:
            return "."
        for candidates in _iterate_cells_with_mark(text_columns, mark):
            is_ambiguous = candidates.str.fullmatch(_add_affixes(_AMBIGUOUS_NUMBER_PATTERN))
            if is_ambiguous.any() and is_mark_ambiguous(mark, delimiter):
                ambiguous_example = candidates[is_ambiguous].iloc[0]
            is_valid = candidates.str.fullmatch(_add_affixes(_make_grouped_pattern(mark)))
            unambiguous_numbers = candidates[is_valid & ~is_ambiguous]
            if not unambiguous_numbers.empty:
                example_by_mark[mark] = unambiguous_numbers.iloc[0].strip()
                break

    if len(example_by_mark) == 2:
        raise InputError(
            f"The numbers {example_by_mark['.']!r} and {example_by_mark[',']!r} use different "
            "decimal marks. Export them with one, or set data.decimal."
        )
    if ambiguous_example and not example_by_mark:
        if not default:
            raise make_decimal_mark_error(ambiguous_example.strip())
        return default
    return "," if "," in example_by_mark else "."


def parse_reading(cell: object, dialect: CellDialect, *, is_gas: bool) -> Reading:
    """Parses one cell.

    Args:
        cell: A number or text. None is an empty cell.
        dialect: Supplies the decimal mark, which defaults to a point, and the sentinels.
        is_gas: Whether the cell is a concentration, which may be over range and has no "off" state.

    Returns:
        The reading, with its cause if the value is missing.
    """
    if isinstance(cell, float | bool | np.number | np.bool_):
        reading = Reading(float(cell))
    elif isinstance(cell, str):
        reading = _parse_text(cell.strip(), dialect.decimal_mark or ".", is_gas)
    elif cell is None or cell is pd.NA or cell is pd.NaT:
        reading = Reading(math.nan)
    else:
        reading = _parse_text(str(cell), ".", is_gas)

    value = reading.value
    if math.isnan(value):
        return reading._replace(cause=reading.cause or "empty")
    if is_gas and value == math.inf:
        return Reading(math.nan, OVER_RANGE, is_over_range=True)
    if abs(value) > _MAX_MAGNITUDE or round_to_float32(value) in dialect.sentinels:
        return Reading(math.nan, f"{value:g}")
    return reading


def parse_readings(cells: pd.Series, dialect: CellDialect, *, is_gas: bool) -> Readings:
    """Parses a column of numbers, text or both. The arguments are those of `parse_reading`.

    Raises:
        InputError: The cells state units that cannot be converted to each other, or over 1% of
            them are malformed numbers.
    """
    values, is_special = _cast_plain_numbers(cells, dialect.decimal_mark or ".")
    with np.errstate(over="ignore"):
        is_sentinel = np.isin(values.astype(np.float32), list(dialect.sentinels))
    is_special |= is_sentinel | (np.abs(values) > _MAX_MAGNITUDE)
    is_over_range = np.zeros(len(cells), bool)
    unit_indices = np.zeros(len(cells), np.int8)
    causes = Counter(empty=int(np.count_nonzero(np.isnan(values) & ~is_special)))
    if not is_special.any():
        return Readings(values, is_over_range, unit_indices, +causes)  # Plus removes zero counts.

    indices, distinct_cells = pd.factorize(cells[is_special], use_na_sentinel=False)
    readings = [parse_reading(cell, dialect, is_gas=is_gas) for cell in distinct_cells]
    values[is_special] = np.array([reading.value for reading in readings])[indices]
    is_over_range[is_special] = np.array([reading.is_over_range for reading in readings])[indices]
    units = {reading.unit for reading in readings} - {""}
    if is_gas and units <= set(UNITS):
        distinct_indices = np.array([UNITS.index(reading.unit) for reading in readings])
        unit_indices[is_special] = distinct_indices[indices]
    elif len(units) > 1:
        raise InputError(
            f"Column {cells.name!r} mixes the units {', '.join(sorted(units))}. Export it in one."
        )

    malformed_counts: Counter[str] = Counter()
    for cell, reading, count in zip(distinct_cells, readings, np.bincount(indices), strict=True):
        if reading.cause:
            causes[reading.cause] += int(count)
            if _is_malformed_number(cell, dialect):
                malformed_counts[reading.cause] += int(count)
    # Over 1% of malformed numbers indicates an unsupported number format, not a sensor fault.
    if malformed_counts.total() > np.isfinite(values).sum() // 100:
        raise InputError(
            f"Column {cells.name!r} has {malformed_counts.total():,} values such as "
            f"{next(iter(malformed_counts))[:40]!r}, which are not numbers with the decimal mark "
            f"{dialect.decimal_mark!r}. Export plain numbers, or set data.decimal."
        )
    return Readings(values, is_over_range, unit_indices, +causes)


def _parse_text(text: str, decimal_mark: str, is_gas: bool) -> Reading:
    if _compile_plain_pattern(decimal_mark).fullmatch(text):
        return Reading(float(text.replace(",", ".")))
    word = text.strip('"').lower()
    if word in ("", "nan"):
        return Reading(math.nan)
    if is_gas and is_over_range_text(word):
        return Reading(math.inf)
    if not is_gas and word in _STATE_VALUES:
        return Reading(_STATE_VALUES[word])

    match = _compile_formatted_pattern(decimal_mark).fullmatch(text)
    if match is None:
        return Reading(math.nan, text)
    prefix = match["prefix"]
    suffix = match["suffix"].strip().strip('"')
    unit = parse_unit(suffix)
    if suffix and not unit:
        if not _OTHER_UNIT.fullmatch(suffix):
            return Reading(math.nan, text)
        unit = suffix.lower()
    value = float(re.sub(rf"[^\deE{decimal_mark}+-]", "", match["number"]).replace(",", "."))
    if "-" in prefix or "\u2212" in prefix:
        value = -value
    is_lower_bound = ">" in prefix or "\u2265" in prefix
    return Reading(value, unit=unit, is_over_range=is_gas and is_lower_bound)


def _is_malformed_number(cell: object, dialect: CellDialect) -> bool:
    if not isinstance(cell, str) or not _MALFORMED_NUMBER.fullmatch(cell.strip()):
        return False
    return math.isnan(_parse_text(cell.strip(), dialect.decimal_mark or ".", False).value)


@functools.cache
def _compile_plain_pattern(marks: str) -> re.Pattern[str]:
    """Returns a regular expression for a number without thousands separators."""
    return re.compile(rf"[+-]?(?:\d+(?:[{marks}]\d*)?|[{marks}]\d+)(?:[eE][+-]?\d+)?", re.ASCII)


@functools.cache
def _compile_formatted_pattern(decimal_mark: str) -> re.Pattern[str]:
    return re.compile(_add_affixes(_make_grouped_pattern(decimal_mark)))


def _add_affixes(pattern: str) -> str:
    return f"(?P<prefix>{_PREFIX_PATTERN})(?P<number>{pattern})(?P<suffix>{_SUFFIX_PATTERN})"


def _make_grouped_pattern(decimal_mark: str) -> str:
    """Returns a regular expression for an unsigned number with optional thousands separators."""
    other_mark = "." if decimal_mark == "," else ","
    separator = f"[{other_mark}{_THOUSANDS_SEPARATORS}]"
    integer = rf"(?:[1-9]\d{{0,2}}(?:{separator}\d{{3}})+|\d+)"
    return rf"(?:{integer}(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+)(?:[eE][+-]?\d+)?"


def _select_text_cells(cells: pd.Series) -> pd.Series:
    if cells.dtype == "str":
        return cells
    if cells.dtype == object:
        cells = cells[np.array([isinstance(cell, str) for cell in cells], bool)]
    return convert_to_text(cells)


def _iterate_cells_with_mark(columns: list[pd.Series], mark: str) -> Iterable[pd.Series]:
    """Yields a sample of each column first, which usually saves scanning the rest."""
    for rows in (slice(_SAMPLE_SIZE), slice(_SAMPLE_SIZE, None)):
        for column in columns:
            texts = column.iloc[rows]
            if _contains_character(texts, mark):
                yield texts[texts.str.contains(mark, regex=False)]


def _contains_character(texts: pd.Series, character: str) -> bool:
    """Scans the buffers that hold the text, so it may also find a cell outside a slice."""
    array = pa.chunked_array(pa.array(texts, pa.large_string()))
    buffers = (chunk.buffers()[2] for chunk in array.chunks)
    return any(character.encode() in buffer.to_pybytes() for buffer in buffers if buffer)


def _cast_plain_numbers(cells: pd.Series, decimal_mark: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the plain numbers with NaN elsewhere, and a mask of the cells that need parsing."""
    is_special = np.zeros(len(cells), bool)
    if pd.api.types.is_numeric_dtype(cells):
        return cells.to_numpy(float, na_value=np.nan, copy=True), is_special
    if cells.dtype == object:  # A spreadsheet's numeric cells have no decimal mark to interpret.
        is_numeric = np.array([type(cell) in (int, float) for cell in cells], bool)
        return cells.where(is_numeric).to_numpy(float, copy=True), ~is_numeric

    cells = cells.astype("str")
    texts = pa.array(cells)
    if decimal_mark == "." or not _contains_character(cells, "."):
        with contextlib.suppress(pa.ArrowInvalid):
            _cast_to_float(texts[:_SAMPLE_SIZE], decimal_mark)  # Failing on every row is slow.
            return _cast_to_float(texts, decimal_mark), is_special
    texts = pc.ascii_trim_whitespace(texts)
    pattern = _compile_plain_pattern(decimal_mark).pattern
    is_plain = pc.match_substring_regex(texts, f"^(?:{pattern})$").fill_null(False)
    values = _cast_to_float(pc.if_else(is_plain, texts, None), decimal_mark)
    return values, ~np.asarray(is_plain)


def _cast_to_float(texts: pa.Array, decimal_mark: str) -> np.ndarray:
    if decimal_mark == ",":
        texts = pc.replace_substring(texts, ",", ".")
    return np.asarray(texts.cast(pa.float64())).copy()
