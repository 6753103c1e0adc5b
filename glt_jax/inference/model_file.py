"""The model file: a NumPy archive of arrays and one JSON description, with no pickle.

The strings in this module are the format. They do not change when a Python name does.
"""

__lazy_modules__ = ["glt_jax.inference.site_record"]

import dataclasses
import json
import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import flax.linen as nn
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from glt_jax import migrations
from glt_jax.alarms.level import LevelRule
from glt_jax.alarms.rule import AlarmRule
from glt_jax.config import Config
from glt_jax.data.roles import Roles
from glt_jax.errors import InputError
from glt_jax.evaluation.baselines import Threshold
from glt_jax.evaluation.simple_forecasts import SimpleForecast
from glt_jax.features.limits import Limits, TrainingRange
from glt_jax.features.scaling import Scaling
from glt_jax.files import open_atomic
from glt_jax.hashing import compute_sha256
from glt_jax.inference.model import Model
from glt_jax.inference.module_record import (
    attach_module,
    decode_module_record,
    encode_module_record,
)
from glt_jax.inference.pipeline import FittedConstants, Params
from glt_jax.inference.site_record import decode_site, encode_site
from glt_jax.models.user_module import ModuleIdentity

log = logging.getLogger(__name__)

FILE_NAME = "model.npz"

# For each type: the Python field, and its archive member or JSON key.
_SCALING_MEMBERS = {
    "offset": "scaling/offset",
    "gain": "scaling/gain",
    "change_gain": "scaling/change_gain",
    "level": "scaling/level",
    "noise": "scaling/noise",
    "jump": "scaling/jump",
    "positions": "scaling/positions",
}
_RANGE_MEMBERS = {
    "low": "usual/low",
    "high": "usual/high",
    "step": "usual/step",
    "minimum": "usual/minimum",
    "maximum": "usual/maximum",
    "stuck_steps": "usual/stuck_steps",
}
_LIMIT_MEMBERS = {
    "floor": "limits/floor",
    "ceiling": "limits/ceiling",
    "stuck_steps": "limits/flat",
}
_LEVEL_MEMBERS = {"durations": "level/durations", "thresholds": "level/thresholds"}
_ALARM_MEMBERS = {
    "high": "alarm/high",
    "on_delay": "alarm/on_delay",
    "low": "alarm/low",
    "off_delay": "alarm/off_delay",
    "margin": "alarm/margin",
}
_THRESHOLD_ALARM_MEMBERS = {field: f"threshold_{key}" for field, key in _ALARM_MEMBERS.items()}
_ROLE_KEYS = {
    "concentration": "concentration",
    "controls": "controls",
    "covariates": "covariates",
    "ambient": "ambient",
    "valve": "valve",
    "direction": "direction",
    "wind": "wind",
}
_THRESHOLD_KEYS = {"kind": "kind", "steps": "steps", "cuts": "cuts", "order": "order"}
_SIMPLE_FORECAST_KEYS = {"kind": "kind", "steps": "steps", "value": "value"}

# The members that follow the parameters in `compute_model_hash`, in order.
_HASHED_MEMBERS = (
    *("scaling/offset", "scaling/gain", "scaling/change_gain", "scaling/level", "scaling/noise"),
    *("scaling/jump", "scaling/positions", "modes", "logit_shift"),
    *("limits/floor", "limits/ceiling", "limits/flat"),
)


def save(model: Model, path: Path) -> None:
    """Writes ``model``. An existing file stays intact until the new one is complete."""
    settings = dataclasses.asdict(model.config)
    settings["data"] = {
        name: value for name, value in settings["data"].items() if value is not None
    }
    description = {
        "format_version": migrations.MODEL_VERSION,
        "config": settings,
        "roles": _encode_fields(model.roles, _ROLE_KEYS),
        "step_microseconds": model.step,
        "unit": model.unit,
        "classes": model.classes,
        "module": encode_module_record(model),
        "site": model.site and encode_site(model.site),
        "threshold": model.threshold and _encode_fields(model.threshold, _THRESHOLD_KEYS),
        "simple_forecasts": {
            lead: _encode_fields(rule, _SIMPLE_FORECAST_KEYS)
            for lead, rule in model.simple_forecasts.items()
        },
    }
    description_bytes = np.frombuffer(json.dumps(description).encode(), np.uint8)
    with open_atomic(path) as file:
        np.savez(file, allow_pickle=False, description=description_bytes, **_encode_arrays(model))


def load(path: str | Path, *, module: nn.Module | None = None) -> Model:
    """Loads a model.

    Args:
        path: A run directory, or the model file in it.
        module: The module that was given to `glt_jax.train`, if any. The file holds no code.
    """
    model, saved_module = _read_model(path)
    return attach_module(model, saved_module, module, Path(path))


def load_params(path: Path) -> Params:
    """Returns a model file's parameters, without the module that they may be for."""
    return _read_model(path)[0].params


def _read_model(path: str | Path) -> tuple[Model, ModuleIdentity | None]:
    path = Path(path).expanduser()
    if path.is_dir():
        path /= FILE_NAME
    if not path.is_file():
        raise InputError(f"There is no model at {path}. Give a run directory or its {FILE_NAME}.")
    try:
        # Reading a member checks its CRC.
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            description = json.loads(archive["description"].tobytes())
            migrations.check_version(path, description["format_version"], migrations.MODEL_VERSION)
            model = _decode_model(*migrations.upgrade_model(description, dict(archive)))
            saved_module = decode_module_record(description.get("module"))
    except InputError:
        raise
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError, EOFError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged or is not a glt_jax model ({error}). Restore it, or train again."
        ) from None
    if np.isnan(model.interval).any():
        log.warning(
            "%s is from an unfinished run. Its alarm and intervals are not calibrated.", path
        )
    return model, saved_module


def flatten_params(params: Params) -> dict[str, np.ndarray]:
    """Returns each parameter by its path, such as ``encoder_0/query/bias``, in sorted order."""
    return {"/".join(path): value for path, value in sorted(flatten_dict(params).items())}


def compute_model_hash(model: Model) -> str:
    """Returns the ``model_sha256`` by which a monitor state identifies its model."""
    arrays = _encode_arrays(model)
    constants = [arrays[member] for member in _HASHED_MEMBERS]
    return compute_sha256([*flatten_params(model.params).values(), *constants])


def _encode_fields(value: object, keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(value, field) for field, key in keys.items()}


def _decode_fields(saved: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {field: saved[key] for field, key in keys.items()}


def _decode_alarm_rule(arrays: Mapping[str, np.ndarray], members: Mapping[str, str]) -> AlarmRule:
    return AlarmRule(**{field: arrays[member].item() for field, member in members.items()})


def _encode_arrays(model: Model) -> dict[str, Any]:
    arrays = {
        **{f"params/{path}": value for path, value in flatten_params(model.params).items()},
        **_encode_fields(model.fitted.scaling, _SCALING_MEMBERS),
        "modes": model.fitted.modes,
        "logit_shift": model.fitted.logit_shift,
        **_encode_fields(model.training_range, _RANGE_MEMBERS),
        **_encode_fields(model.limits, _LIMIT_MEMBERS),
        **_encode_fields(model.alarm, _ALARM_MEMBERS),
        **_encode_fields(model.threshold_alarm, _THRESHOLD_ALARM_MEMBERS),
        **_encode_fields(model.level_rule, _LEVEL_MEMBERS),
        "interval": model.interval,
    }
    if model.fitted.lead_scales is not None:
        arrays["leads/scales"] = model.fitted.lead_scales
    if model.config.model.forecast_steps:
        arrays["leads/intervals"] = model.lead_intervals
    return arrays


def _decode_model(description: Mapping[str, Any], arrays: dict[str, np.ndarray]) -> Model:
    roles = _decode_fields(description["roles"], _ROLE_KEYS)
    threshold = description["threshold"]
    config = Config.from_dict(description["config"])
    has_leads = config.model.forecast_steps > 0
    return Model(
        config=config,
        roles=Roles(**{role: tuple(names) for role, names in roles.items()}),
        step=description["step_microseconds"],
        unit=description["unit"],
        classes=tuple(description["classes"]),
        params=unflatten_dict(arrays, sep="/")["params"],
        fitted=FittedConstants(
            scaling=Scaling(**_decode_fields(arrays, _SCALING_MEMBERS)),
            modes=arrays["modes"],
            logit_shift=arrays["logit_shift"],
            lead_scales=arrays.get("leads/scales"),
        ),
        training_range=TrainingRange(**_decode_fields(arrays, _RANGE_MEMBERS)),
        threshold=threshold and Threshold(**_decode_fields(threshold, _THRESHOLD_KEYS)),
        limits=Limits(**_decode_fields(arrays, _LIMIT_MEMBERS)),
        level_rule=LevelRule(**_decode_fields(arrays, _LEVEL_MEMBERS)),
        alarm=_decode_alarm_rule(arrays, _ALARM_MEMBERS),
        threshold_alarm=_decode_alarm_rule(arrays, _THRESHOLD_ALARM_MEMBERS),
        interval=arrays["interval"],
        lead_intervals=arrays["leads/intervals"] if has_leads else np.empty((0, 2)),
        simple_forecasts={
            int(lead): SimpleForecast(**_decode_fields(rule, _SIMPLE_FORECAST_KEYS))
            for lead, rule in description.get("simple_forecasts", {}).items()
        },
        site=decode_site(description["site"]) if description.get("site") else None,
    )
