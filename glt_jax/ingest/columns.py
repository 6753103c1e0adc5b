"""Resolves the column names and patterns in the settings against a table's columns."""

import dataclasses
import fnmatch
import itertools
import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from glt_jax.config import DataConfig
from glt_jax.data.names import format_names, normalize_name, split_list
from glt_jax.data.roles import Roles
from glt_jax.errors import InputError
from glt_jax.ingest.units import split_unit

log = logging.getLogger(__name__)

MAX_INPUTS = 256
_INPUT_ROLES = [field.name for field in dataclasses.fields(Roles)]


def make_names_unique(names: Iterable[str]) -> list[str]:
    """Appends spaces to repeated names, which are then distinct keys but still match alike."""
    counts: Counter[str] = Counter()
    unique_names = []
    for name in names:
        unique_names.append(name + " " * counts[name])
        counts[name] += 1
    return unique_names


def match_columns(pattern: str, columns: Sequence[str], *, ignores_unit: bool = False) -> list[str]:
    """Finds the columns that match one pattern, and rejects two with the same name.

    Args:
        pattern: A name, in which ``*`` is the only wildcard.
        columns: The table's column names.
        ignores_unit: Whether, if nothing else matches, ``CH4 (ppb)`` matches ``CH4`` and
            ``CH4 (ppm)``.

    Returns:
        The matches, sorted in normalised form so that the file's column order has no effect.
    """
    matches = _filter_columns(pattern, columns, ignores_unit)
    if len({normalize_name(name) for name in matches}) < len(matches):
        raise InputError(
            f"Two columns have the same name among {format_names(matches)}. Rename one."
        )
    return matches


def find_columns(setting: str, columns: Sequence[str], *, ignores_unit: bool = False) -> list[str]:
    """Returns the matches of a list of patterns, or none unless every pattern has a match."""
    matches = [
        _filter_columns(pattern, columns, ignores_unit)
        for pattern in split_patterns(setting, columns)
    ]
    return list(dict.fromkeys(itertools.chain(*matches))) if all(matches) else []


def split_patterns(setting: str, columns: Sequence[str]) -> list[str]:
    """Splits a setting at its commas, except those inside the name of one of ``columns``."""
    names_with_comma = {normalize_name(name) for name in columns if "," in name}
    if not names_with_comma:
        return split_list(setting)
    items = setting.split(",")
    patterns = []
    while items:
        item_count = len(items)
        while (
            item_count > 1 and normalize_name(",".join(items[:item_count])) not in names_with_comma
        ):
            item_count -= 1
        patterns.append(",".join(items[:item_count]).strip())
        items = items[item_count:]
    return [pattern for pattern in patterns if pattern]


def _filter_columns(pattern: str, columns: Sequence[str], ignores_unit: bool) -> list[str]:
    escaped_pattern = re.sub(r"[\[?]", r"[\g<0>]", normalize_name(pattern))
    matches = [
        name for name in columns if fnmatch.fnmatchcase(normalize_name(name), escaped_pattern)
    ]
    if not matches and ignores_unit:
        quantity = normalize_name(split_unit(pattern)[0])
        matches = [name for name in columns if normalize_name(split_unit(name)[0]) == quantity]
    return sorted(matches, key=normalize_name)


def find_role_columns(
    config: DataConfig, role: str, columns: Sequence[str], *, is_required: bool = False
) -> list[str]:
    """Finds the columns that the setting ``data.<role>`` names.

    A default name with no match is logged and omitted. A name that the user chose must match.

    Args:
        config: The data settings.
        role: The name of a column setting, such as "controls".
        columns: The table's column names.
        is_required: Whether the setting must be non-empty, and a default name must match too.

    Returns:
        The distinct matching columns, in the order of the setting's patterns.
    """
    role_columns = []
    for pattern in split_patterns(config.get_columns(role), columns):
        matches = match_columns(pattern, columns, ignores_unit=role == "concentration")
        if matches:
            role_columns += matches
        elif is_required or config.is_chosen(role):
            raise InputError(
                f"There is no column {pattern!r} for data.{role}. The columns are "
                f"{format_names(columns)}. Choose with --config.data.{role}=NAME."
            )
        else:
            log.info("No column %r, so it is omitted from data.%s.", pattern, role)
    if is_required and not role_columns:
        raise InputError(f"data.{role} is empty. It must name a column.")
    return list(dict.fromkeys(role_columns))


def resolve_roles(config: DataConfig, columns: Sequence[str], label_column: str | None) -> Roles:
    """Assigns a table's columns to the input roles.

    Args:
        config: The data settings.
        columns: The table's column names.
        label_column: The label's column, if any. It is never an input, even if a ``*`` matches it.

    Returns:
        The columns of each role. A concentration sensor has no other role.
    """
    if label_column is not None:
        _check_label_is_not_input(config, label_column)
    input_columns = [name for name in columns if name != label_column]
    sensors = find_role_columns(config, "concentration", input_columns, is_required=True)
    columns_by_role = {"concentration": tuple(sensors)}
    for role in _INPUT_ROLES:
        if role != "concentration":
            matches = find_role_columns(config, role, input_columns)
            columns_by_role[role] = tuple(name for name in matches if name not in sensors)
    for role in ("ambient", "wind"):
        if len(columns_by_role[role]) > 1:
            raise InputError(
                f"data.{role} must name one column, got {format_names(columns_by_role[role])}."
            )
    roles = Roles(**columns_by_role)
    if len(roles.channels) > MAX_INPUTS:
        raise InputError(f"{len(roles.channels)} input columns are over the limit of {MAX_INPUTS}.")
    return roles


def _check_label_is_not_input(config: DataConfig, label_column: str) -> None:
    for role in _INPUT_ROLES:
        names = {normalize_name(name) for name in split_list(config.get_columns(role))}
        if normalize_name(label_column) in names:
            raise InputError(
                f"data.{role} names the label, {label_column!r}. It cannot be an input."
            )


def match_model_columns(roles: Roles, columns: Sequence[str]) -> dict[str, str]:
    """Maps each of ``roles.channels`` that the table has to its column."""
    columns_by_channel = {}
    other_columns = [name for name in columns if name not in roles.channels]
    for channel in roles.channels:
        matches = match_columns(channel, columns)
        if not matches and channel in roles.concentration:
            matches = match_columns(channel, other_columns, ignores_unit=True)
        if matches:
            columns_by_channel[channel] = matches[0]
    return columns_by_channel


def find_model_columns(roles: Roles, columns: Sequence[str]) -> list[str]:
    """Returns the table's column for each of ``roles.channels``. All of them must be present."""
    columns_by_channel = match_model_columns(roles, columns)
    missing_names = [name for name in roles.channels if name not in columns_by_channel]
    if missing_names:
        raise InputError(
            f"The model needs the columns {format_names(missing_names)}, but there are only "
            f"{format_names(columns)}. A failed sensor's column may be empty, but must be present."
        )
    return list(columns_by_channel.values())


def parse_sensor_positions(config: DataConfig, roles: Roles) -> list[list[float]] | None:
    """Parses ``data.positions``, which has the form ``name=x:y,...``.

    Returns:
        The coordinates of ``roles.concentration``, ``[sensors][dimensions]``, or None if the
        setting is empty.
    """
    if not config.positions:
        return None
    format_message = (
        f"data.positions must have the form 'east=60:0,north=0:35', got {config.positions!r}."
    )
    positions = {}
    try:
        for item in split_list(config.positions):
            name, coordinates = item.rsplit("=", 1)
            positions[normalize_name(name)] = [float(text) for text in coordinates.split(":")]
    except ValueError:
        raise InputError(format_message) from None
    dimension_counts = {len(position) for position in positions.values()}
    if len(dimension_counts) != 1:
        raise InputError(format_message)
    missing_names = [name for name in roles.concentration if normalize_name(name) not in positions]
    if missing_names:
        raise InputError(f"data.positions has no position for {format_names(missing_names)}.")
    return [positions[normalize_name(name)] for name in roles.concentration]
