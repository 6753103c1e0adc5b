"""Parses one timestamp. Every result is in microseconds since 1970.

A calendar timestamp is split into its clock time and its context: the date, AM or PM, and the
time zone. A column has few distinct values of each, so it is parsed by the same functions.
"""

import contextlib
import datetime
import functools
import re
import zoneinfo
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from glt_jax.errors import InputError
from glt_jax.ingest.dialect import AmbiguityError, CellDialect

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR
# These patterns are valid for both Python's and pyarrow's regular expressions.
CLOCK_PATTERN = (
    r"^(?P<prefix>(?:.*?[\sTt_,:-])??)(?P<clock>\d{1,2}[:h]\d{1,2})"
    r"(?::(?P<seconds>\d{1,2}(?:[.,]\d+)?))?(?P<suffix>.*)$"
)
HOUR_WITHOUT_MINUTES_PATTERN = r"^(\w+[-/.]\w+[-/.]\w+ \d{1,2})(\s*[AaPp][Mm]|)$"
NUMERIC_TIME_PATTERN = r"-?\d+(?:[.,]\d*)?(?:[eE]\+?\d+)?"
CLOCK_PLACEHOLDER = "\x1f"  # Replaces the clock time in a context.

_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july"),
    *("august", "september", "october", "november", "december"),
)
_WEEKDAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_IGNORED_WORDS = {"t", "at", "of", "st", "nd", "rd", "th"}
_NAME_PREFIXES = "|".join(name[:3] for name in _MONTHS + _WEEKDAYS)
TIMESTAMP_START_PATTERN = rf"""(?i)^["'\s]*-?(?:(?:{_NAME_PREFIXES})[a-z]*\W+){{0,2}}\d"""

_CLOCK = re.compile(CLOCK_PATTERN)
_NUMERIC_TIME = re.compile(NUMERIC_TIME_PATTERN)
_ISO_START = re.compile(r"\d{4}-\d\d-\d\d(?:$|[T ]\d\d)|\d{8}T\d\d")
_SUFFIX = re.compile(
    rf"""
    \s* (?: (?P<meridiem>[AaPp]) \.?[Mm]\.? (?![A-Za-z]) )? [\s(]*
    (?: (?i:UTC|GMT|UT|Z)? \s* (?P<sign>[+\u2212-]) (?P<hours>[01]?\d) (?::?(?P<minutes>[0-5]\d))?
            (?![\d/.-]) \)? \s* (?: [(\[].*[)\]] | [A-Z]{{3,5}}$ )?
        | (?P<utc>(?i:UTC|GMT|UT|Z)) \b \)?
        | (?!(?i:{_NAME_PREFIXES})) (?P<abbreviation>[A-Z]{{3,5}}) \b \)?
    )?
    (?P<remainder>.*)
    """,
    re.VERBOSE | re.DOTALL,
)
_EPOCH = datetime.datetime(1970, 1, 1)
_MICROSECOND = datetime.timedelta(microseconds=1)
_UNITS_PER_SECOND = {"s": 1e0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_MIN_EPOCH_SECONDS = 6e8  # 1989
_MAX_EPOCH_SECONDS = 4.2e9  # 2103
_EXCEL_DAYS_AT_EPOCH = 25_569  # Spreadsheets count days from 30 December 1899.
_MAX_NUMERIC_TIME = 2.5e17  # The year 9892


class Timestamp(NamedTuple):
    """Microseconds since 1970: in UTC if ``is_utc``, and otherwise on the local clock."""

    microseconds: int
    is_utc: bool


class Context(NamedTuple):
    """What a timestamp states besides its clock time.

    Attributes:
        midnight: The start of the date, less any UTC offset.
        is_utc: Whether it states a time zone.
        meridiem_offset: 0 for AM, 12 hours for PM, and -1 with a 24-hour clock.
    """

    midnight: int
    is_utc: bool
    meridiem_offset: int


def parse_timestamp(text: str, dialect: CellDialect) -> Timestamp:
    """Parses a stripped cell. ISO 8601 is valid whatever the dialect's time format is.

    Raises:
        AmbiguityError: The date order, the time zone or a number's unit needs a setting.
        ValueError: The text is no timestamp.
    """
    if "%" in dialect.time_format:
        try:
            return _parse_with_format(text, dialect.time_format)
        except (ValueError, re.error):
            if not _ISO_START.match(text):
                raise ValueError(f"it does not match {dialect.time_format!r}.") from None
    if _ISO_START.match(text):
        with contextlib.suppress(ValueError):
            return convert_datetime(datetime.datetime.fromisoformat(text))
    if _NUMERIC_TIME.fullmatch(text):
        number = float(text.replace(",", "."))
        unit = resolve_numeric_unit(number, dialect)
        microseconds = convert_numeric_times(np.float64(number), unit, dialect)
        if np.isnan(microseconds):
            raise ValueError("it is out of range.")
        return Timestamp(int(microseconds), is_utc=unit != "excel")

    match = _match_clock(text)
    if match is None:
        return Timestamp(parse_context(text + CLOCK_PLACEHOLDER, dialect).midnight, is_utc=False)
    context = parse_context(match["prefix"] + CLOCK_PLACEHOLDER + match["suffix"], dialect)
    time_of_day = parse_clock(match["clock"]) + parse_seconds(match["seconds"] or "")
    time_of_day = int(apply_meridiem(time_of_day, context.meridiem_offset))
    return Timestamp(context.midnight + time_of_day, context.is_utc)


def convert_datetime(value: datetime.datetime) -> Timestamp:
    """Converts a naive or a timezone-aware datetime."""
    offset = value.utcoffset()
    elapsed = value.replace(tzinfo=None) - _EPOCH - (offset or datetime.timedelta())
    return Timestamp(elapsed // _MICROSECOND, is_utc=offset is not None)


def parse_clock(text: str) -> int:
    """Parses ``hours:minutes``. 24:00 is the end of the day."""
    hours, minutes = map(int, re.split("[:h]", text))
    if minutes > 59 or 60 * hours + minutes > 24 * 60:
        raise ValueError(f"{text} is not a time of day.")
    return hours * HOUR + minutes * 60 * SECOND


def parse_seconds(text: str) -> int:
    """Parses seconds with an optional fraction, or an empty string. 60 is a leap second."""
    seconds, _, fraction = text.replace(",", ".").partition(".")
    if int(seconds or 0) > 60:
        raise ValueError(f"{text} is not a second of a minute.")
    return int(seconds or 0) * SECOND + int(fraction[:6].ljust(6, "0"))


def apply_meridiem(time_of_day: np.ndarray | int, meridiem_offset: np.ndarray | int) -> np.ndarray:
    """Converts times on a 12-hour clock. An hour over 12 is already on the 24-hour clock."""
    is_converted = (meridiem_offset >= 0) & (time_of_day < 13 * HOUR)
    return np.where(is_converted, time_of_day % (12 * HOUR) + meridiem_offset, time_of_day)


@functools.lru_cache(256)
def parse_context(text: str, dialect: CellDialect) -> Context:
    """Parses a timestamp in which `CLOCK_PLACEHOLDER` replaces the clock time."""
    date_text, suffix = _split_context(text)
    date = _parse_date(date_text, dialect.date_order)
    offset = None
    if suffix["sign"]:
        offset = parse_clock(f"{suffix['hours']}:{suffix['minutes'] or 0}")
        if suffix["sign"] != "+":
            offset = -offset
    elif suffix["utc"]:
        offset = 0
    elif suffix["abbreviation"]:
        offset = _resolve_abbreviation(suffix["abbreviation"], date.year, dialect.timezone)
    meridiem_offset = {"": -1, "a": 0, "p": 12 * HOUR}[(suffix["meridiem"] or "").lower()]
    midnight = (date - _EPOCH.date()).days * DAY
    return Context(midnight - (offset or 0), offset is not None, meridiem_offset)


def extract_context(text: str) -> str:
    """Replaces a timestamp's clock time with `CLOCK_PLACEHOLDER`."""
    match = _match_clock(text)
    if match is None:
        return text + CLOCK_PLACEHOLDER
    return match["prefix"] + CLOCK_PLACEHOLDER + match["suffix"]


def detect_date_order(contexts: Iterable[str], date_order: str = "") -> str:
    """Determines whether the day or the month comes first, from a field that is over 12.

    Args:
        contexts: Results of `extract_context`.
        date_order: The order that the dates must have, if it is known.

    Returns:
        "day", "month", or an empty string if the dates do not determine it. Dotted dates are
        day-first unless they cannot be.
    """
    example_by_order = {}
    is_dotted = []
    for context in contexts:
        date_text, _ = _split_context(context)
        valid_orders = [order for order in ("day", "month") if _is_valid_date(date_text, order)]
        if len(valid_orders) == 1:
            example_by_order[valid_orders[0]] = date_text
        elif valid_orders and not _is_valid_date(date_text, ""):
            is_dotted.append(re.search(r"\d\. ?\d", date_text) is not None)

    date_order = date_order or min(example_by_order, default="")  # "day" sorts first.
    for order, date_text in example_by_order.items():
        if order != date_order:
            raise InputError(
                f"The date {date_text!r} is not {date_order}-first, which conflicts with the "
                "other dates or with data.date_order."
            )
    if not date_order and is_dotted and all(is_dotted):
        return "day"
    return date_order


def check_year_position(contexts: Iterable[str], date_order: str) -> None:
    """Rejects dates such as 24/03/14 if they span less time with the year first than last."""
    dates_by_order: dict[str, list[datetime.date]] = {date_order: [], "year": []}
    for context in contexts:
        date_text, _ = _split_context(context)
        if not _is_valid_date(date_text, date_order):
            continue
        if not _is_valid_date(date_text, "year"):
            return
        for order, dates in dates_by_order.items():
            dates.append(_parse_date(date_text, order))
    year_last, year_first = dates_by_order[date_order], dates_by_order["year"]
    if year_last and max(year_first) - min(year_first) < max(year_last) - min(year_last):
        raise InputError(
            f"The dates range from {min(year_last)} to {max(year_last)} if the year is last, and "
            f"from {min(year_first)} to {max(year_first)} if it is first. Set the format, as in "
            "--config.data.time_format='%y/%m/%d %H:%M'."
        )


def resolve_numeric_unit(number: float, dialect: CellDialect) -> str:
    """Returns the dialect's unit of time, or the one in which ``number`` is a plausible date."""
    if dialect.time_format in (*_UNITS_PER_SECOND, "excel"):
        return dialect.time_format
    if not dialect.time_format:
        for unit, units_per_second in _UNITS_PER_SECOND.items():
            if _MIN_EPOCH_SECONDS < number / units_per_second < _MAX_EPOCH_SECONDS:
                return unit
    raise AmbiguityError(
        f"Timestamps such as {number:.15g} need a unit. Set --config.data.time_format to s, ms, "
        "us, ns, excel (spreadsheet days) or a format such as %Y%m%d%H%M.",
        "time_format",
    )


def convert_numeric_times(
    numbers: np.ndarray | np.float64, unit: str, dialect: CellDialect
) -> np.ndarray:
    """Converts spreadsheet days or Unix times.

    Args:
        numbers: The timestamps, in any shape.
        unit: A result of `resolve_numeric_unit`.
        dialect: Supplies the origin. If it has no unit, only plausible dates are valid.

    Returns:
        Whole microseconds as floats, with NaN for a number that is out of range.
    """
    with np.errstate(over="ignore"):
        if unit == "excel":
            deciseconds = np.round((numbers - _EXCEL_DAYS_AT_EPOCH) * (DAY // SECOND) * 10)
            times = deciseconds * (SECOND // 10)
        else:
            times = np.round(numbers * (SECOND / _UNITS_PER_SECOND[unit]))
    is_valid = np.abs(times) < _MAX_NUMERIC_TIME
    if not dialect.time_format:
        is_valid = (times > _MIN_EPOCH_SECONDS * SECOND) & (times < _MAX_EPOCH_SECONDS * SECOND)
    return np.where(is_valid, times + dialect.time_origin, np.nan)


def parse_timezone(name: str) -> zoneinfo.ZoneInfo:
    """Parses ``data.timezone``."""
    try:
        return zoneinfo.ZoneInfo(name)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise InputError(
            f"data.timezone must be an IANA name such as Europe/Oslo, got {name!r}."
        ) from None


def convert_local_time(local_time: int, timezone: zoneinfo.ZoneInfo) -> tuple[int, int]:
    """Converts to UTC with the offsets before and after a clock change.

    The first result is the earlier in a repeated hour, and the later in a skipped hour. At any
    other time they are equal.
    """
    value = (_EPOCH + local_time * _MICROSECOND).replace(tzinfo=timezone)
    before = convert_datetime(value)
    after = convert_datetime(value.replace(fold=1))
    return before.microseconds, after.microseconds


def _match_clock(text: str) -> re.Match[str] | None:
    return _CLOCK.match(text) or _CLOCK.match(
        re.sub(HOUR_WITHOUT_MINUTES_PATTERN, r"\1:00\2", text)
    )


def _parse_with_format(text: str, time_format: str) -> Timestamp:
    text, end_of_day_count = re.subn(r"(?<=[ T])24(?=:00)", "00", text, count=1)
    value = datetime.datetime.strptime(text, time_format)
    if "%Z" in time_format and value.tzinfo is None and re.search("UTC|GMT", text):
        value = value.replace(tzinfo=datetime.UTC)
    return convert_datetime(value + datetime.timedelta(days=end_of_day_count))


def _split_context(text: str) -> tuple[str, re.Match[str]]:
    """Returns the date's text, which may surround the clock time, and the match of `_SUFFIX`."""
    prefix, _, suffix = text.partition(CLOCK_PLACEHOLDER)
    match = _SUFFIX.match(suffix)
    assert match is not None  # Every part of the pattern is optional.
    return f"{prefix} {match['remainder']}".strip(), match


def _is_valid_date(text: str, date_order: str) -> bool:
    try:
        _parse_date(text, date_order)
    except ValueError:
        return False
    return True


@functools.lru_cache(256)
def _parse_date(text: str, date_order: str) -> datetime.date:
    """Parses a year, a month and a day. ``date_order`` may also be "year"."""
    numbers, named_month = _extract_date_fields(text)
    if len(numbers[0]) == 4 or date_order == "year":
        year, *month_and_day = numbers
    else:
        *month_and_day, year = numbers
        if not named_month and not date_order:
            if not _is_valid_date(text, "day") and not _is_valid_date(text, "month"):
                raise ValueError("it is not a date.")
            raise AmbiguityError(
                f"{text!r} could be day-first or month-first, and no other date determines the "
                "order. Set --config.data.date_order=day or month.",
                "date_order",
            )
        if date_order == "day":
            month_and_day.reverse()
    if len(year) not in (2, 4) or any(len(field) > 2 for field in month_and_day):
        raise ValueError("it is not a date.")
    full_year = int(year)
    if len(year) == 2:
        full_year += 1900 if full_year >= 69 else 2000  # The pivot of POSIX strptime.
    return datetime.date(full_year, named_month or int(month_and_day[0]), int(month_and_day[-1]))


def _extract_date_fields(text: str) -> tuple[list[str], int]:
    """Returns three numbers and 0, or two numbers and the number of a month that is named."""
    numbers = []
    months = []
    for token in re.findall(r"\d+|[^\W\d_]+|#", text.lower()):
        if token.isdecimal():
            numbers.append(token)
            continue
        names = [name for name in _MONTHS + _WEEKDAYS if len(token) > 2 and name.startswith(token)]
        if not names and token not in _IGNORED_WORDS:
            raise ValueError("it is not a date.")
        months += [_MONTHS.index(name) + 1 for name in names if name in _MONTHS]
    if [len(number) for number in numbers] == [8]:
        numbers = [numbers[0][:4], numbers[0][4:6], numbers[0][6:]]
    if len(numbers) + len(months) != 3 or len(months) > 1:
        raise ValueError("it is not a date.")
    return numbers, months[0] if months else 0


def _resolve_abbreviation(abbreviation: str, year: int, timezone_name: str) -> int:
    """Returns the UTC offset that an abbreviation has in ``data.timezone``, or else everywhere."""
    offsets = _list_offsets(timezone_name, year).get(abbreviation) if timezone_name else None
    offsets = offsets or _list_offsets("", year).get(abbreviation)
    if not offsets:
        raise ValueError(f"{abbreviation!r} is not a time zone.")
    if len(offsets) > 1:
        raise AmbiguityError(
            f"{abbreviation!r} abbreviates several time zones. Name the zone, as in "
            "--config.data.timezone=America/Chicago.",
            "timezone",
        )
    return min(offsets)


@functools.lru_cache(64)
def _list_offsets(timezone_name: str, year: int) -> dict[str | None, set[int]]:
    """Returns the winter and summer offsets by abbreviation, of one zone or, with "", of all."""
    offsets: dict[str | None, set[int]] = {}
    for name in [timezone_name] if timezone_name else zoneinfo.available_timezones():
        for month in (1, 7):
            value = datetime.datetime(year, month, 15, tzinfo=parse_timezone(name))
            offset = value.utcoffset() or datetime.timedelta()
            offsets.setdefault(value.tzname(), set()).add(offset // _MICROSECOND)
    return offsets
