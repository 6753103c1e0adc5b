"""The columns that give a table its structure: times, tags, values, qualities and units."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from glt_jax.config import DataConfig
from glt_jax.data.names import format_names, normalize_name
from glt_jax.errors import InputError
from glt_jax.ingest.columns import find_columns, find_role_columns
from glt_jax.ingest.headers import MissingTimeColumnError
from glt_jax.ingest.units import split_unit

_FLAG_WORDS = {"flag", "quality", "status"}


class Schema(NamedTuple):
    """The names of the structural columns. In a wide table, the tag and value names are empty.

    ``quality_owners`` and ``unit_owners`` map each quality or unit column to the column that it
    describes, or to an empty string if it describes the whole row.
    """

    time_columns: list[str]
    tag_column: str
    value_column: str
    quality_owners: dict[str, str]
    unit_owners: dict[str, str]

    @classmethod
    def from_names(cls, names: list[str], config: DataConfig) -> "Schema":
        """Finds the structural columns among a table's unique column names."""
        try:
            time_columns = find_role_columns(config, "time", names, is_required=True)
        except InputError as error:
            raise MissingTimeColumnError(str(error), names) from None
        tag_column = value_column = ""
        if _is_long_layout(names, config):
            tag_column = find_role_columns(config, "tag", names, is_required=True)[0]
            value_column = find_role_columns(config, "value", names, is_required=True)[0]
        quality_setting = config.get_columns("quality")
        quality_columns = find_columns(quality_setting, names)
        if quality_setting and config.is_chosen("quality") and not quality_columns:
            raise InputError(
                f"There is no column {quality_setting!r} for data.quality. The columns are "
                f"{format_names(names)}. Choose with --config.data.quality=NAME."
            )
        unit_columns = [name for name in names if {"unit", "units"} & set(_split_words(name))]

        structural_columns = [*time_columns, tag_column, *quality_columns, *unit_columns]
        signal_columns = [
            name
            for name in names
            if name not in structural_columns and not _FLAG_WORDS & set(_split_words(name))
        ]
        if value_column:
            signal_columns = []  # Each row of a long table has one reading.
        quality_owners = _find_owners(quality_columns, signal_columns, names)
        unit_owners = _find_owners(unit_columns, signal_columns, names)
        return cls(time_columns, tag_column, value_column, quality_owners, unit_owners)

    @property
    def is_long(self) -> bool:
        """Whether the table has the long layout."""
        return bool(self.tag_column)

    def get_quality_columns(self, column: str) -> list[str]:
        """Returns the quality columns that apply to the cells of ``column``."""
        return [name for name, owner in self.quality_owners.items() if owner in ("", column)]

    def get_unit_columns(self, column: str) -> list[str]:
        """Returns the unit columns that apply to the cells of ``column``."""
        return [name for name, owner in self.unit_owners.items() if owner in ("", column)]


def _is_long_layout(names: list[str], config: DataConfig) -> bool:
    """Whether the tag and value columns are both present, or the user's settings require them."""
    tag_pattern = config.get_columns("tag")
    value_pattern = config.get_columns("value")
    if find_columns(tag_pattern, names) and find_columns(value_pattern, names):
        return True
    is_chosen = config.is_chosen("tag") or config.is_chosen("value")
    return is_chosen and bool(tag_pattern) and bool(value_pattern)


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", normalize_name(split_unit(name)[0]))


def _find_owners(
    annotation_columns: list[str], signal_columns: list[str], names: Sequence[str]
) -> dict[str, str]:
    """Finds the signal that each quality or unit column describes.

    It is the signal with the longest name that the column's name contains. If several such columns
    each follow a different signal, it is otherwise that signal.
    """
    preceding_signals = {}
    previous_signal = ""
    for name in names:
        if name in annotation_columns:
            preceding_signals[name] = previous_signal
        elif name in signal_columns:
            previous_signal = name
    is_interleaved = len(set(preceding_signals.values()) - {""}) == len(annotation_columns) > 1

    phrases = {signal: _make_phrase(signal) for signal in signal_columns}
    owners = {}
    for name in annotation_columns:
        named_signals = [signal for signal in phrases if phrases[signal] in _make_phrase(name)]
        default_owner = preceding_signals[name] if is_interleaved else ""
        owners[name] = max(named_signals, key=len, default=default_owner)
    return owners


def _make_phrase(name: str) -> str:
    """Returns a name's words between spaces, without a unit in brackets after them."""
    words = _split_words(re.sub(r"(?<=\w)\s*[(\[][^)\]]*[)\]]", " ", name))
    return f" {' '.join(words)} "
