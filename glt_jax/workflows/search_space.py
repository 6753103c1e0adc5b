"""The settings that ``glt tune`` searches, and their values. docs/experiments.md has the format."""

import dataclasses
import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from glt_jax.config import Config, check_setting_name, check_setting_value, flatten_settings
from glt_jax.errors import InputError


class Range(NamedTuple):
    """The numbers from ``low`` to ``high`` inclusive, in the type of the setting."""

    low: float
    high: float
    is_logarithmic: bool = False

    def includes(self, value: float) -> bool:
        """Returns whether ``value`` is within the bounds."""
        return self.low <= value <= self.high


class Choices(NamedTuple):
    """The listed values of a setting."""

    values: tuple[Any, ...]

    def includes(self, value: Any) -> bool:
        """Returns whether ``value`` is listed."""
        return value in self.values


type SearchSpace = dict[str, Range | Choices]  # By dotted setting name, in sorted order.

# The settings that compiled code depends on have few values, so that trials share that code.
_DEFAULT_SPACE: SearchSpace = {
    "model.dropout": Choices((0.0, 0.1, 0.2, 0.4)),
    "train.batch_size": Choices((64, 128, 256)),
    "train.input_noise": Choices((0.0, 0.35, 0.7, 1.0)),
    "train.learning_rate": Range(2e-4, 1e-2, is_logarithmic=True),
    "train.weight_decay": Range(1e-3, 1.0, is_logarithmic=True),
}
_SEARCHABLE_GROUPS = ("ceemdan", "model", "train")
_INCOMPARABLE = "so the trials' scores would not be comparable"
# The reason for which each of these settings of a searchable group must be equal in every trial.
_FIXED_SETTINGS = {
    "model.forecast_steps": f"it changes the targets, {_INCOMPARABLE}",
    "model.horizon": f"it changes the targets, {_INCOMPARABLE}",
    "model.history": f"it changes the validation windows, {_INCOMPARABLE}",
    "train.validation_windows": f"it changes the validation windows, {_INCOMPARABLE}",
    "train.forecast_loss": f"it defines the validation score, {_INCOMPARABLE}",
    "train.select": f"it defines the validation score, {_INCOMPARABLE}",
    "train.init_from": "a search has one initial model",
    "train.refit": "no trial is refitted",
    "train.tensorboard": "it changes no result",
}


def select_default_space(fixed_names: Collection[str] = ()) -> SearchSpace:
    """Returns the default space without the settings ``fixed_names``."""
    space = {name: domain for name, domain in _DEFAULT_SPACE.items() if name not in fixed_names}
    if not space:
        raise InputError(
            f"Flags fix every setting of the default search space: {', '.join(_DEFAULT_SPACE)}. "
            "Remove one, or give --space."
        )
    return space


def read_search_space(path: Path) -> SearchSpace:
    """Reads a JSON file in the format of `parse_search_space`."""
    try:
        return parse_search_space(json.loads(path.read_bytes()))
    except InputError as error:
        raise InputError(f"--space={path}: {error}") from None
    except ValueError as error:
        raise InputError(f"--space={path} is not valid JSON: {error}.") from None


def parse_search_space(entries: Any) -> SearchSpace:
    """Validates a search space.

    Args:
        entries: For each dotted setting name, a list of values, or a dictionary with ``low``,
            ``high`` and optionally ``log``.
    """
    if not isinstance(entries, Mapping) or not entries:
        raise InputError(
            'A search space must map settings to values, as in {"model.width": [32, 64]}, got '
            f"{entries!r}."
        )
    space: SearchSpace = {}
    for name, entry in sorted(entries.items()):
        _check_is_searchable(name)
        if isinstance(entry, list) and entry:
            for value in entry:
                check_setting_value(name, value)
            space[name] = Choices(tuple(dict.fromkeys(map(_get_setting_type(name), entry))))
        else:
            space[name] = _parse_range(name, entry)
    return space


def encode_search_space(space: SearchSpace) -> dict[str, Any]:
    """Inverts `parse_search_space`."""
    entries: dict[str, Any] = {}
    for name, domain in space.items():
        if isinstance(domain, Choices):
            entries[name] = list(domain.values)
        else:
            entries[name] = {"low": domain.low, "high": domain.high, "log": domain.is_logarithmic}
    return entries


def _check_is_searchable(name: str) -> None:
    check_setting_name(name)
    if name in _FIXED_SETTINGS:
        raise InputError(f"{name} cannot be searched: {_FIXED_SETTINGS[name]}.")
    if name.partition(".")[0] not in _SEARCHABLE_GROUPS:
        raise InputError(
            f"{name} cannot be searched: only the groups {', '.join(_SEARCHABLE_GROUPS)} can."
        )


def _get_setting_type(name: str) -> type:
    return type(flatten_settings(dataclasses.asdict(Config()))[name])


def _parse_range(name: str, entry: Any) -> Range:
    setting_type = _get_setting_type(name)
    if setting_type not in (int, float):
        raise InputError(f"{name} needs a non-empty list of values, got {entry!r}.")
    if not isinstance(entry, Mapping) or set(entry) - {"log"} != {"low", "high"}:
        raise InputError(
            f'{name} needs a non-empty list of values, or "low", "high" and optionally "log", '
            f"got {entry!r}."
        )
    low, high, is_logarithmic = entry["low"], entry["high"], entry.get("log", False)
    check_setting_value(name, low)
    check_setting_value(name, high)
    if not -math.inf < low < high < math.inf:
        raise InputError(f"{name} needs finite bounds with low < high, got {low} and {high}.")
    if not isinstance(is_logarithmic, bool):
        raise InputError(f"{name} needs log to be true or false, got {is_logarithmic!r}.")
    if is_logarithmic and low <= 0:
        raise InputError(f"{name} needs low > 0 for a log scale, got {low}.")
    return Range(setting_type(low), setting_type(high), is_logarithmic)
