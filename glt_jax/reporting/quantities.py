"""Formats numbers for a reader who is not an engineer."""

import math

import numpy as np

_SECONDS_BY_UNIT = {"day": 86_400, "h": 3_600, "min": 60, "s": 1}


def format_quantity(value: float, digit_count: int = 2) -> str:
    """Rounds ``value`` to ``digit_count`` significant digits, but keeps its integer part."""
    if math.isnan(value):
        return "-"
    if abs(value) >= 10 ** (digit_count - 1):
        return f"{value:,.0f}"
    return np.format_float_positional(value, digit_count, fractional=False, trim="-")


def format_duration(minutes: float) -> str:
    """Formats ``minutes`` in its largest unit and the next, such as "2 h 5 min"."""
    seconds = round(minutes * 60, 3)
    if seconds < 60:
        return f"{seconds:g} s"
    parts: list[str] = []
    for unit, unit_seconds in _SECONDS_BY_UNIT.items():
        count, seconds = divmod(seconds, unit_seconds)
        if count or parts:
            suffix = "s" if unit == "day" and count > 1 else ""
            parts.append(f"{count:.0f} {unit}{suffix}" if count else "")
    return " ".join(parts[:2]).strip()


def format_share(fraction: float) -> str:
    """Formats ``fraction`` as a percentage that reads 0% or 100% only if it is exactly that."""
    if fraction in (0, 1):
        return f"{fraction:.0%}"
    if fraction < 0.001:
        return "under 0.1%"
    return f"{min(fraction, 0.999):.1%}"
