"""Configurations as ml_collections dictionaries: presets, users' files and flag overrides."""

import dataclasses
import re
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags
from ml_collections import ConfigDict, config_dict, config_flags

from glt_jax.config import (
    AS_PRINTED,
    TYPE_NAMES,
    Config,
    check_setting_name,
    flatten_settings,
    nest_settings,
)
from glt_jax.errors import InputError

OVERRIDE_PREFIX = "--config."


def _to_config_dict(group: Any) -> ConfigDict:
    config = ConfigDict()
    for name, value in vars(group).items():
        if dataclasses.is_dataclass(value):
            config[name] = _to_config_dict(value)
        elif value is None:
            config[name] = config_dict.placeholder(str)
        else:
            config[name] = value
    return config


def full() -> ConfigDict:
    """Returns the defaults: every module at the paper's sizes."""
    return _to_config_dict(Config()).lock()


def quick() -> ConfigDict:
    """Returns `full` with less simulated data and fewer epochs."""
    config = full()
    config.data.samples = 20_000
    config.train.epochs = 8
    config.train.windows_per_epoch = 4096
    config.train.batch_size = 64
    config.train.learning_rate = 2e-3
    config.train.validation_windows = 1024
    return config


def paper() -> ConfigDict:
    """Returns the paper's equations and protocol as printed, wherever they can run."""
    config = _to_config_dict(Config.from_dict(AS_PRINTED)).lock()
    config.train.windows_per_epoch = 0
    config.train.validation_windows = 0
    return config


def metec() -> ConfigDict:
    """Returns `full` on a week of real methane releases."""
    config = full()
    config.data.path = "metec:week"
    config.data.concentration = "ch4*"
    config.data.controls = "wind_speed,wind_direction"
    config.data.ambient = config.data.valve = ""
    # Metres east and north of the southern sensor, from the published coordinates.
    config.data.positions = (
        "ch4_e=54:29,ch4_n=-8:73,ch4_ne=26:73,ch4_nw=-39:74,"
        "ch4_s=0:0,ch4_se=32:0,ch4_sw=-36:3,ch4_w=-66:38"
    )
    config.data.geometry = "metec:site"
    config.train.epochs = 8
    return config


PRESETS = {"full": full, "quick": quick, "paper": paper, "metec": metec}


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Parses ``--config.GROUP.NAME=VALUE`` flags into values of each setting's type, by name."""
    names = [
        argument.removeprefix(OVERRIDE_PREFIX).partition("=")[0]
        for argument in arguments
        if argument.startswith(OVERRIDE_PREFIX)
    ]
    for name in names:
        check_setting_name(name)
    argv, flag_values = ["glt", *arguments], flags.FlagValues()
    try:
        config_flags.DEFINE_config_dict("config", full(), flag_values=flag_values, sys_argv=argv)
        for name in names:
            flag_values[f"config.{name}"].boolean = False  # So that "--flag false" sets a boolean.
        _, *unused_arguments = flag_values(argv)
    except flags.Error as error:
        if match := re.match(r"flag --config\.([\w.]+)=(.*?): ", str(error)):
            expected_type = type(flag_values[f"config.{match[1]}"].default)
            message = f"{match[1]} must be {TYPE_NAMES[expected_type]}, got {match[2]!r}."
            raise InputError(message) from None
        raise InputError(f"{error}. See docs/configuration.md.") from None
    if unused_arguments:
        raise InputError(f"unrecognized arguments: {' '.join(unused_arguments)}. See glt --help.")
    overrides = dict(config_flags.get_override_values(flag_values["config"]))
    for name, value in overrides.items():
        if str(value).startswith(OVERRIDE_PREFIX):
            raise InputError(f"{name} needs a value: {OVERRIDE_PREFIX}{name}=VALUE.")
    return overrides


def load_config(source: str, overrides: dict[str, Any]) -> Config:
    """Loads a preset or a config file.

    Args:
        source: A key of `PRESETS`, or the path of a Python file that defines ``get_config()``.
        overrides: Values by dotted name, such as ``{"train.epochs": 5}``.
    """
    settings = PRESETS[source]().to_dict() if source in PRESETS else _run_config_file(source)
    return Config.from_dict(nest_settings(flatten_settings(settings) | overrides))


def _run_config_file(path: str) -> dict[str, Any]:
    if not Path(path).is_file():
        raise InputError(
            f"There is no config {path}. Give a FILE.py or one of {', '.join(PRESETS)}."
        )
    try:
        return dict(runpy.run_path(path)["get_config"]().to_dict())
    except Exception as error:
        raise InputError(
            f"{path} must define a get_config() that returns a ConfigDict, as configs/full.py "
            f"does. {type(error).__name__}: {error}"
        ) from None
