"""Recognises and converts the units of gas concentrations."""

import functools
import re
import unicodedata

from glt_jax.config import DataConfig
from glt_jax.errors import InputError
from glt_jax.ingest.dialect import AmbiguityError

# Each unit's spellings, after NFKC normalisation and case folding, which turn a micro sign into mu.
_PATTERNS_BY_UNIT = {
    "ppm": r"ppmv?|[u\u03bc]mol(?:/mol| ?mol-1)",
    "ppb": r"ppbv?|nmol(?:/mol| ?mol-1)",
    "%LEL": r"(?:%|pct|percent)?[ _]?(?:lel|lfl)(?: ?%)?",
    "%": r"(?:%|pct|percent)[ _]?(?:vol|v/v)|vol\.?[ _-]?(?:%|pct|percent)|%|pct|percent",
    "mg/m3": r"mg(?:[/_]m\^?3| ?m-3)",
    "ug/m3": r"[u\u03bc]g(?:[/_]m\^?3| ?m-3)",
}
# An array of units holds indices into this tuple. Index 0 is an unknown unit.
UNITS = ("", *_PATTERNS_BY_UNIT)
_ANY_UNIT_PATTERN = "|".join(_PATTERNS_BY_UNIT.values())
# The lookahead excludes path-integrated units (ppm-m) and rates (ppm/s).
_UNIT_IN_NAME = re.compile(
    rf"(?:[\s_,/(\[]+|(?=%))(?P<unit>{_ANY_UNIT_PATTERN})(?![^\W_]|/|[\s_*.\u00b7-]m\b)[)\]]?"
)
_MOLAR_VOLUME = 24.465  # Litres per mole of an ideal gas at 25 C and 101.325 kPa.


@functools.lru_cache(256)
def parse_unit(text: str) -> str:
    """Returns the element of `UNITS` that ``text`` spells, or an empty string."""
    folded = _fold_case(text).strip(" ()[]")
    for unit, pattern in _PATTERNS_BY_UNIT.items():
        if re.fullmatch(pattern, folded):
            return unit
    return ""


def split_unit(name: str) -> tuple[str, str]:
    """Splits a column name such as ``CH4 (ppm)`` into the case-folded quantity and the unit."""
    folded = _fold_case(name)
    match = _UNIT_IN_NAME.search(folded)
    if match is None or match.start() == 0:
        return folded, ""
    return folded[: match.start()] + folded[match.end() :], parse_unit(match["unit"])


def parse_unit_setting(config: DataConfig) -> str:
    """Parses ``data.unit``, which may be empty."""
    unit = parse_unit(config.unit)
    if config.unit and not unit:
        raise InputError(f"data.unit must be one of {', '.join(UNITS[1:])}, got {config.unit!r}.")
    return unit


def compute_conversion_factor(source_unit: str, target_unit: str, config: DataConfig) -> float:
    """Computes the factor that converts a concentration between two elements of `UNITS`.

    Args:
        source_unit: The unit of the readings.
        target_unit: The unit of the result.
        config: Supplies ``data.lel`` and ``data.molar_mass``.

    Returns:
        The factor. It is 1 if either unit is unknown.

    Raises:
        AmbiguityError: The factor depends on a property of the gas that is not set.
    """
    if not source_unit or not target_unit or source_unit == target_unit:
        return 1.0
    units = {source_unit, target_unit}
    message = f"The readings are in {source_unit}, and converting them to {target_unit} needs"
    if "%LEL" in units and not config.lel:
        raise AmbiguityError(
            f"{message} the lower explosive limit that the detector uses, in percent by volume. "
            "For methane, set --config.data.lel=5 or 4.4.",
            "lel",
        )
    if len(units & {"mg/m3", "ug/m3"}) == 1 and not config.molar_mass:
        raise AmbiguityError(
            f"{message} the gas's molar mass in g/mol. For methane, set "
            "--config.data.molar_mass=16.04.",
            "molar_mass",
        )
    ppb_per_microgram = _MOLAR_VOLUME / (config.molar_mass or 1.0)  # It cancels if it is unset.
    ppb_per_unit = {
        "ppb": 1.0,
        "ppm": 1e3,
        "%": 1e7,
        "%LEL": 1e5 * config.lel,
        "ug/m3": ppb_per_microgram,
        "mg/m3": 1e3 * ppb_per_microgram,
    }
    return ppb_per_unit[source_unit] / ppb_per_unit[target_unit]


def _fold_case(text: str) -> str:
    return unicodedata.normalize("NFKC", text).strip().casefold()
