"""Interprets quality cells: the values in ``data.good``, and OPC DA and OPC UA status codes.

An OPC DA quality is the bit field QQSSSSLL: quality, substatus and limit (OPC 10000-8, A.3.2.3).
An OPC UA status code has its severity in bits 30 and 31, and its limit in bits 8 and 9
(OPC 10000-4, 7.39).
"""

import functools
import re
from typing import NamedTuple

from glt_jax.config import DataConfig
from glt_jax.data.names import normalize_name, split_list
from glt_jax.ingest.numbers import is_over_range_text

_DA_GOOD = 0b11_0000_00
_DA_UNCERTAIN = 0b01_0000_00
_DA_HIGH_LIMIT = 0b10
_DA_SENSOR_FAILURE_AT_HIGH_LIMIT = 0b00_0100_10
_UA_DATA_VALUE = 0x400  # The InfoType with which the limit bits are defined.
_UA_HIGH_LIMIT = 0x200
_HIGH_LIMIT_NAME = re.compile(r"high_?limit|limit(?:ed)?[\W_]*high|[\W_]high\W*$|over_?range")


class Quality(NamedTuple):
    """Whether a reading is usable, and whether its sensor is at the upper limit of its range."""

    is_good: bool
    is_high_limit: bool = False


def is_good_da_code(text: str) -> bool:
    """Whether ``text`` is a good OPC DA quality, which shows that 0 means bad in its column."""
    code = _parse_code(text)
    return code is not None and code <= 0xFFFF and code & _DA_GOOD == _DA_GOOD


@functools.lru_cache(1024)
def parse_quality(text: str, good: str, *, has_da_codes: bool) -> Quality:
    """Interprets one quality cell.

    Args:
        text: The cell. An empty cell is good.
        good: ``data.good``. Its item "good" stands for every name with that prefix, and "192" for
            every good OPC DA code. OPC UA's numeric codes apply with the default value only.
        has_da_codes: Whether the cell's column has good OPC DA codes. 0 is bad in OPC DA, and
            good in OPC UA.

    Returns:
        The cell's meaning.
    """
    name = normalize_name(text).removesuffix(".0")
    good_names = [normalize_name(value) for value in split_list(good)]
    is_listed = name == "" or name in good_names
    code = _parse_code(text)
    if code is None:
        is_good = is_listed or ("good" in good_names and name.startswith("good"))
        return Quality(is_good, is_over_range_text(name) or bool(_HIGH_LIMIT_NAME.search(name)))

    is_ua_code = code == 0 or code > 0xFFFF or code & 0xCE0 == _UA_DATA_VALUE
    if is_ua_code and not has_da_codes and good == DataConfig.good:
        return Quality(code >> 30 == 0, code & 0xF00 == _UA_DATA_VALUE | _UA_HIGH_LIMIT)
    if "192" not in good_names or code > 0xFFFF:
        return Quality(is_listed)
    code &= 0xFF  # The high byte is vendor-specific.
    has_valid_limit = code & _DA_UNCERTAIN or code == _DA_SENSOR_FAILURE_AT_HIGH_LIMIT
    is_high_limit = bool(has_valid_limit) and code & 0b11 == _DA_HIGH_LIMIT
    return Quality(is_listed or code >= _DA_GOOD, is_high_limit)


def _parse_code(text: str) -> int | None:
    text = text.strip().lower().removesuffix(".0")
    if re.fullmatch(r"0x[\da-f]{1,8}", text):
        return int(text, 16)
    return int(text) if re.fullmatch(r"\d{1,10}", text) else None
