"""A run directory: its files, and the description that identifies its run."""

import contextlib
import dataclasses
import glob
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from glt_jax import migrations
from glt_jax.config import DEFAULT_COLUMNS, Config, DataConfig, flatten_settings
from glt_jax.data.geometry import Geometry
from glt_jax.data.series import Series
from glt_jax.data.splits import Split
from glt_jax.errors import InputError
from glt_jax.files import acquire_write_lock, write_json
from glt_jax.hashing import compute_sha256
from glt_jax.inference import model_file
from glt_jax.inference.model import Model
from glt_jax.ingest.geometry import read_geometry
from glt_jax.models.user_module import UserModule
from glt_jax.training import distributed

CONFIG, HISTORY, METRICS = "config.json", "history.jsonl", "metrics.json"
CHECKPOINTS, REPORT, TENSORBOARD = "checkpoints", "report.html", "tensorboard"
REFIT_CHECKPOINTS, SCORED_MODEL = "refit/checkpoints", "scored_model.npz"
RUNS = Path("runs")
_LOCK = ".lock"
_MODULE_KEY = "the module"
# Files are identified by their content, so that they may move. Logging changes no result.
_IGNORED_SETTINGS = ("data.path", "data.events", "train.init_from", "train.tensorboard")
REMEDY = "Choose another --workdir, or leave it out."


class RunDescription(TypedDict):
    """The content of ``config.json``."""

    format_version: int
    config: dict[str, Any]
    data_sha256: str
    split_sha256: str
    init_sha256: str
    geometry_sha256: NotRequired[str]  # Only with ``data.geometry``.
    module: NotRequired[str]  # Only with a user's module, as is its hash.
    module_sha256: NotRequired[str]


def describe_run(
    config: Config,
    series: Series,
    split: Split,
    initial_model: Model | None,
    user_module: UserModule | None = None,
) -> RunDescription:
    """Returns the settings, and hashes of the other inputs of a run.

    Args:
        config: The run's settings.
        series: The data.
        split: The windows of each partition.
        initial_model: The model that ``train.init_from`` names, if any.
        user_module: The user's own network, if any.
    """
    initial_arrays = []
    if initial_model is not None:
        parameters = model_file.flatten_params(initial_model.params)
        initial_arrays = [*parameters.values(), initial_model.fitted.modes]
    description = RunDescription(
        format_version=migrations.RUN_VERSION,
        config=dataclasses.asdict(config),
        data_sha256=compute_data_hash(series),
        split_sha256=compute_sha256([split.train, b"/", split.validation, b"/", split.test]),
        init_sha256=compute_sha256(initial_arrays),
    )
    if config.data.geometry:
        geometry = read_geometry(config.data.geometry, series.roles.concentration)
        description["geometry_sha256"] = _compute_geometry_hash(geometry)
    if user_module is not None:
        description["module"] = user_module.identity.format()
        description["module_sha256"] = user_module.identity.sha256
    return description


def compute_data_hash(series: Series) -> str:
    """Returns a hash of everything that training reads. The hashed text is part of the format."""
    roles = series.roles
    header = (
        f"(Roles(concentration={roles.concentration!r}, controls={roles.controls!r}, "
        f"covariates={roles.covariates!r}, ambient={roles.ambient!r}, valve={roles.valve!r}, "
        f"direction={roles.direction!r}, wind={roles.wind!r}), {series.classes!r}, {series.step})"
    )
    arrays = [series.times.view("i8"), series.values, series.is_observed, series.labels]
    return compute_sha256([header.encode(), *arrays, series.is_recorded])


def _compute_geometry_hash(geometry: Geometry) -> str:
    """Rounds positions to millimetres, since their last digits depend on the processor."""
    text = json.dumps(dataclasses.asdict(geometry), default=lambda array: array.round(3).tolist())
    return compute_sha256([text.encode()])


def compute_digest(description: RunDescription) -> str:
    """Returns the short hash that names a run's default directory."""
    identity = _build_identity(description)
    for name, value in migrations.ADDED_SETTINGS.items():
        if identity.get(name) == value:  # A format-1 run keeps its directory.
            identity.pop(name, None)
    return compute_sha256([json.dumps(identity, sort_keys=True).encode()])[:10]


def resolve_config(
    config: Config, workdir: Path | None, name: str, read_data: Callable[[DataConfig], Series]
) -> Config:
    """Returns the settings with which to run a command: format 1's, if it started a run then.

    Args:
        config: The command's settings under the current defaults.
        workdir: The directory of the run or the experiment, or None for the default.
        name: The prefix of the default directory's name.
        read_data: Reads the command's data. It is called only if a saved run's settings match.
    """
    for previous_config in migrations.list_format_1_configs(config):
        if previous_config == config:
            continue
        data_hashes = _find_saved_data_hashes(previous_config, workdir, name)
        is_saved = (
            bool(data_hashes) and compute_data_hash(read_data(previous_config.data)) in data_hashes
        )
        if distributed.broadcast_from_primary(is_saved):
            return previous_config
    return config


def _find_saved_data_hashes(config: Config, workdir: Path | None, name: str) -> set[str]:
    """Returns the data's hash in each saved run with ``config``. See `resolve_config`."""
    settings = _normalise_settings(dataclasses.asdict(config))
    data_hashes = set()
    for directory in [workdir] if workdir else RUNS.glob(f"{glob.escape(name)}-*"):
        for path in [*directory.glob(CONFIG), *directory.glob(f"{RUNS}/*/{CONFIG}")]:
            with contextlib.suppress(InputError):  # It is reported if the run needs this file.
                saved = _read_description(path)
                if _normalise_settings(saved["config"]) == settings:
                    data_hashes.add(saved["data_sha256"])
    return data_hashes


@contextlib.contextmanager
def lock_run_directory(directory: Path, description: RunDescription) -> Iterator[None]:
    """Locks ``directory``, which must be new, empty or that of the run ``description``."""
    _check_same_run(directory, description)
    directory.mkdir(parents=True, exist_ok=True)
    busy_message = (
        f"Another process is training in {directory}. Wait for it, or choose another --workdir."
    )
    with acquire_write_lock(directory / _LOCK, busy_message):
        _check_same_run(directory, description)
        if not is_finished(directory):  # New checkpoints have the current format version.
            write_json(directory / CONFIG, description)
        yield


def is_finished(directory: Path) -> bool:
    """Returns whether ``directory`` holds a run's final model and metrics."""
    return (directory / METRICS).exists() and (directory / model_file.FILE_NAME).exists()


def upgrade_description(saved: RunDescription, path: Path) -> RunDescription:
    """Adds the newer settings to a description from ``path``, and raises if it lacks a key."""
    migrations.check_version(path, saved["format_version"], migrations.RUN_VERSION)
    saved["config"] = migrations.upgrade_settings(saved["config"])
    _build_identity(saved)
    return saved


def find_difference(saved: RunDescription, current: RunDescription) -> str:
    """Describes the first difference between two runs, or returns "" if they are the same run."""
    saved_identity, identity = _build_identity(saved), _build_identity(current)
    for name in [*identity, _MODULE_KEY]:
        if saved_identity.get(name) != identity.get(name):
            return f"{name} is {saved_identity.get(name)!r} there and {identity.get(name)!r} here"
    return ""


def _normalise_settings(nested: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that affect results, with default columns spelled out."""
    settings = flatten_settings(nested)
    for role, columns in DEFAULT_COLUMNS.items():
        if settings[f"data.{role}"] is None:
            settings[f"data.{role}"] = columns
    return {name: value for name, value in settings.items() if name not in _IGNORED_SETTINGS}


def _build_identity(description: RunDescription) -> dict[str, Any]:
    """Returns all that must be equal in two descriptions of one run. Its keys are hashed."""
    identity = _normalise_settings(description["config"]) | {
        "the data": description["data_sha256"][:12],
        "the split": description["split_sha256"][:12],
        "the starting weights": description["init_sha256"][:12],
    }
    if "geometry_sha256" in description:
        identity["the geometry"] = description["geometry_sha256"][:12]
    if "module" in description:
        identity[_MODULE_KEY] = description["module"]
        identity["the module's compiled code"] = description["module_sha256"][:12]
    return identity


def _read_description(path: Path) -> RunDescription:
    try:
        return upgrade_description(json.loads(path.read_bytes()), path)
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged or does not describe a run. {REMEDY}") from None


def _check_no_results(directory: Path, description: RunDescription) -> None:
    """Raises InputError if the new run ``description`` would replace a file in ``directory``."""
    patterns = [HISTORY, METRICS, CHECKPOINTS, REPORT, model_file.FILE_NAME]
    patterns += [REFIT_CHECKPOINTS, SCORED_MODEL]
    if description["config"]["train"]["tensorboard"]:
        patterns.append(f"{TENSORBOARD}/events.out.tfevents.*")
    for pattern in patterns:
        for path in directory.glob(pattern):
            raise InputError(
                f"{directory} holds results but no {CONFIG}, and training would overwrite "
                f"{path.relative_to(directory)}. {REMEDY}"
            )


def _check_same_run(directory: Path, description: RunDescription) -> None:
    if not (directory / CONFIG).exists():
        _check_no_results(directory, description)
        return
    if difference := find_difference(_read_description(directory / CONFIG), description):
        raise InputError(f"{directory} holds a different run: {difference}. {REMEDY}")
