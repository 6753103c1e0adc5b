"""Converts what earlier releases stored to the current formats.

Every function takes and returns plain JSON values and arrays, so no Python name is part of a
format. docs/architecture.md says what to add here when a format or a setting changes.
"""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from glt_jax.config import Config, flatten_settings, nest_settings
from glt_jax.errors import InputError

MODEL_VERSION = 2
RUN_VERSION = 2
MONITOR_STATE_VERSION = 2
SEARCH_VERSION = 1

# Each setting that format 1 lacks, with the value that gives format 1's behaviour.
ADDED_SETTINGS: dict[str, Any] = {
    "alarm.mute": "",
    "alarm.setpoints": "",
    "data.aggregate": "last",
    "data.geometry": "",
    "data.recordings": "separate",
    "data.unit": "",
    "data.lel": 0.0,
    "data.molar_mass": 0.0,
    "model.forecast_steps": 0,
    "model.plume_features": False,
    "model.plume_prior": False,
    "train.gap_rate": 0.0,
}
# Each setting whose default has changed, with its default in format 1.
CHANGED_DEFAULTS: dict[str, Any] = {"data.missing": "-9999,-99999,-999"}

# Every parameter path that a format-1 checkpoint can hold. It stores them in sorted order.
_FORMAT_1_PARAMETER_PATH = re.compile(
    r"""
    (classifier | fusion | fusion_output | projection | controller/choice | (Dense|Conv)_\d+
        | encoder_\d+/(query|output|expand|contract)) / (kernel|bias)
    | (fusion_norm | encoder_\d+/(attention_norm|feed_forward_norm)) / (scale|bias)
    | encoder_\d+ / (gate_bias | gate_kernel | key_kernel | value_kernel)
    | (lstms | controller/lstm | LSTM_0) / (kernel|bias)_\d+
    | GRUCell_\d+ / [hi][nrz] / (kernel|bias)
    | forecast_bias | forecast_kernel
    """,
    re.VERBOSE,
)


def check_version(path: Path, version: int, current_version: int) -> None:
    """Raises an `InputError` if the file at ``path`` is from a newer release.

    Args:
        path: The file, for the message.
        version: Its ``format_version``.
        current_version: The highest version of that kind of file that this release reads.
    """
    if version > current_version:
        raise InputError(
            f"{path} has format version {version}, from a newer glt_jax. This one reads up to "
            f"version {current_version}. Upgrade glt_jax."
        )


def upgrade_settings(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Returns saved nested settings with every added setting, and with values of the right type."""
    settings = ADDED_SETTINGS | flatten_settings(saved)
    defaults = _get_defaults()
    for name, value in settings.items():
        # Format 1 did not check types. Any truthy value, even "false", turned a module on.
        if isinstance(defaults.get(name), bool):
            settings[name] = bool(value)
        elif isinstance(defaults.get(name), int):
            settings[name] = int(value)
    return nest_settings(settings)


def apply_format_1_defaults(config: Config) -> Config:
    """Returns the settings that the command behind ``config`` had in format 1."""
    settings, defaults = flatten_settings(dataclasses.asdict(config)), _get_defaults()
    changes = {
        name: value
        for name, value in (ADDED_SETTINGS | CHANGED_DEFAULTS).items()
        if settings[name] == defaults[name]
    }
    return config.changed(nest_settings(changes))


def upgrade_model(
    description: dict[str, Any], arrays: dict[str, np.ndarray]
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the description and the archive members of a model file in the current format."""
    settings = flatten_settings(upgrade_settings(description["config"]))
    # A model reads new data by the current rules, even if its run began under earlier ones.
    for name, value in CHANGED_DEFAULTS.items():
        if name.startswith("data.") and settings[name] == value:
            settings[name] = _get_defaults()[name]
    if description["format_version"] == 1:
        settings["data.aggregate"] = "mean"
        description = description | {"unit": ""}
        arrays = arrays | _derive_format_2_arrays(description, arrays)
    return description | {"config": nest_settings(settings)}, arrays


def _derive_format_2_arrays(
    description: dict[str, Any], arrays: dict[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Derives conservative values for what format 2 fits to the training data."""
    roles = description["roles"]
    channels = list(dict.fromkeys(name for names in roles.values() for name in names))
    is_wind = np.isin(channels, roles["wind"] + roles["direction"])
    is_constant = np.isnan(arrays["usual/step"])
    # One tier, which outlasts a vent or a bump test.
    level_threshold = arrays["scaling/offset"][0] + 50 * arrays["scaling/level"]
    return {
        "usual/minimum": arrays["usual/low"],
        "usual/maximum": arrays["usual/high"],
        "usual/stuck_steps": np.where(is_constant, np.nan, np.where(is_wind, 32, 1024)),
        "level/durations": np.array([20] if description["classes"] else [], int),
        "level/thresholds": np.array([level_threshold] if description["classes"] else []),
        # The threshold baseline had this fixed rule.
        "threshold_alarm/high": np.array(0.5),
        "threshold_alarm/on_delay": np.array(3),
        "threshold_alarm/low": np.array(0.5),
        "threshold_alarm/off_delay": np.array(10),
        "threshold_alarm/margin": np.array(np.inf),
    }


def upgrade_checkpoint(
    vector: np.ndarray, shapes: Mapping[str, tuple[int, ...]]
) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
    """Splits a format-1 checkpoint, which is one unnamed float32 vector.

    Args:
        vector: The step, the parameters, Adam's count, its two moments, and any schedule's count.
        shapes: The shape of each of the model's parameters, by path.

    Returns:
        The arrays and the parameter layout of a current checkpoint.
    """
    for path in shapes:
        if not _FORMAT_1_PARAMETER_PATH.fullmatch(path):
            raise InputError(f"A format-1 checkpoint has no parameter {path!r}.")
    size = sum(math.prod(shape) for shape in shapes.values())
    if len(vector) not in (3 * size + 2, 3 * size + 3):
        raise InputError(
            f"The checkpoint has {len(vector):,} values, which do not fit {size:,} parameters."
        )
    arrays = {
        "step": np.asarray(vector[0], np.int32),
        "params": vector[1 : size + 1],
        "first_moment": vector[size + 2 : 2 * size + 2],
        "second_moment": vector[2 * size + 2 : 3 * size + 2],
    }
    paths = sorted(shapes, key=lambda path: path.split("/"))
    return arrays, [{"path": path, "shape": list(shapes[path])} for path in paths]


def upgrade_monitor_state(saved: dict[str, Any], sensor_count: int) -> dict[str, Any]:
    """Returns the content of a monitor's state file in the current format.

    Its model has ``sensor_count`` concentration sensors, which are its first channels.
    """
    if saved["format_version"] > 1:
        return saved
    record_count, last_time, _ = saved["progress"]
    upgraded = {
        "record_count": record_count,
        "outbox": [record | {"revised": False} for record in saved["outbox"]],
        "dialect": saved["dialect"] | {"has_da_quality": False},
        "stream": {},
    }
    binner = saved["binner"]
    if binner["open"] is None:
        return upgraded

    def convert_values(values: Mapping[str, float]) -> dict[str, str]:
        return {channel: str(value) for channel, value in values.items()}

    open_readings: dict[int, dict[str, str]] = {}
    for channel, (timestamp, value) in binner["filled"].items():
        open_readings.setdefault(timestamp, {})[channel] = str(value)
    open_bin = json.dumps({"readings": open_readings, "extra_maxima": {}})
    closed_time = binner["open"] - binner["step"]
    upgraded["stream"] = {
        "first_time": binner["open"],
        "newest_time": binner["open"] if open_readings else closed_time,
        "closed_time": closed_time,
        "newest_timestamp": binner["newest"],
        "interval": binner["interval"],
        "has_final_steps": True,
        "bins": {binner["open"]: open_bin} if open_readings else {},
        "published_time": closed_time,
        "changed_time": None,
        "reported_time": last_time if record_count else None,
        "pending_rows": [
            {"timestamp": timestamp, "readings": convert_values(values), "over_range": []}
            for timestamp, values in binner["ahead"]
        ],
        "spans": [[0, binner["newest"]]],
        "predictor": _upgrade_predictor_state(saved["past"], sensor_count),
    }
    return upgraded


def _upgrade_predictor_state(past: dict[str, Any], sensor_count: int) -> dict[str, Any]:
    last_values, reading_ages, change_ages = map(np.array, past["memory"])
    is_on, pending_steps, background, mean_excess = past["alarm"]
    values = np.array(past["values"])
    return {
        "last_values": last_values,
        "reading_ages": reading_ages,
        "change_ages": change_ages,
        "history": values[~np.isnan(values[:, :sensor_count]).all(axis=1)],
        "contiguous_steps": past["unbroken"],
        "alarm_trigger": int(is_on),  # 1 is the network.
        "alarm_pending_steps": pending_steps,
        "alarm_background": background,
        "alarm_mean_excess": mean_excess,
        "votes": past["votes"],
    }


def _get_defaults() -> dict[str, Any]:
    return flatten_settings(dataclasses.asdict(Config()))
