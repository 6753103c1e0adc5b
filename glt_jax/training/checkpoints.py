"""Orbax checkpoints of a run's epochs, each with the history up to it.

A checkpoint holds one array of three rows: the parameters and AdamW's two moments. Its metadata
gives the step count, and the path and shape of each parameter in a row, by which it is restored.
Any number of devices can restore it. With several arrays, Orbax would access them concurrently, and
after one failed on a full disk the others would print tracebacks.

Each checkpoint is read separately, so damage to one affects no other. Orbax does not detect a
changed byte in an array, so the metadata also has a checksum.
"""

import contextlib
import errno
import functools
import itertools
import json
import logging
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optax
from flax.traverse_util import unflatten_dict
from orbax.checkpoint import v1 as ocp

from glt_jax import migrations
from glt_jax.errors import InputError
from glt_jax.evaluation.history import History, select_best_epoch
from glt_jax.files import sync_path
from glt_jax.hashing import compute_sha256
from glt_jax.inference import model_file
from glt_jax.inference.model_file import flatten_params
from glt_jax.inference.pipeline import Params
from glt_jax.training.step import TrainState

log = logging.getLogger(__name__)

type _Shapes = Mapping[str, tuple[int, ...]]
type _Layout = Sequence[Mapping[str, Any]]

_ROW_NAMES = ("params", "first_moment", "second_moment")
_TEMPORARY_SUFFIX = ".orbax-checkpoint-tmp"
# A read that fails with one of these does not imply that the file is damaged.
_RESOURCE_ERROR_CODES = (errno.EACCES, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


class TrainingProgress(NamedTuple):
    """The state after the last epoch of ``history``, and the parameters of its best epoch."""

    state: TrainState
    history: History
    best_params: Params


class _Checkpoint(NamedTuple):
    state: TrainState
    history: History


class Checkpoints:
    """Saves and restores a `TrainState` in ``directory``, which is beside the run's model file.

    It keeps the latest and the best epoch. Until `delete_fallback`, it also keeps the two that had
    those roles before the last save.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory.resolve()
        self._model_path = directory.parent / model_file.FILE_NAME
        self._required_epochs: set[int] = set()

    def restore(self, template: TrainState) -> TrainingProgress | None:
        """Returns the latest progress that is intact, shaped like ``template``, or None.

        Any later checkpoints are moved to a backup directory, with a copy of the model file.
        """
        read_checkpoint = functools.cache(functools.partial(self._read_checkpoint, template))
        unusable_epochs: list[int] = []
        progress = None
        for epoch in sorted(self._list_epochs(), reverse=True):
            checkpoint = read_checkpoint(epoch)
            if checkpoint is not None:
                best_epoch = select_best_epoch(checkpoint.history)
                best_checkpoint = read_checkpoint(best_epoch)
                best_params = best_checkpoint.state.params if best_checkpoint else None
                # The model file is from the best epoch of the latest checkpoint.
                if best_params is None and not unusable_epochs:
                    best_params = self._read_model_params(best_epoch)
                if best_params is not None:
                    progress = TrainingProgress(checkpoint.state, checkpoint.history, best_params)
                    self._required_epochs = {epoch, best_epoch}
                    break
            unusable_epochs.append(epoch)
        if unusable_epochs:
            backup_directory = self._move_to_backup(unusable_epochs)
            log.warning(
                "Training continues from %s. The later checkpoints and any model are kept in %s.",
                f"the end of epoch {len(progress.history)}" if progress else "the initial weights",
                backup_directory,
            )
        return progress

    def save(self, state: TrainState, history: History) -> None:
        """Saves the state after the last epoch of ``history``, and waits until it is on disk."""
        epoch, params = len(history), flatten_params(state.params)
        arrays = {
            "step": np.asarray(state.step),
            "params": np.concatenate([np.ravel(value) for value in params.values()]),
            "first_moment": np.asarray(optax.tree.get(state.optimiser, "mu")),
            "second_moment": np.asarray(optax.tree.get(state.optimiser, "nu")),
        }
        layout = [{"path": path, "shape": list(value.shape)} for path, value in params.items()]
        checksum = _compute_checksum(arrays, layout, history)
        metadata: Any = {
            "history": history,
            "parameters": layout,
            "step": int(state.step),
            "sha256": checksum,
        }
        rows = np.stack([arrays[name] for name in _ROW_NAMES])
        path = self._get_path(epoch)
        # ocp.save would wait for every process. A lightweight Checkpointer reads no checkpoint.
        with ocp.training.Checkpointer(
            self._directory, context=_make_orbax_context(), lightweight_initialize=True
        ) as checkpointer:
            checkpointer.save(epoch, {"rows": rows}, force=True, custom_metadata=metadata)
        for written_path in [*path.rglob("*"), path, self._directory]:
            sync_path(written_path)

        fallback_epochs = self._required_epochs
        self._required_epochs = {epoch, select_best_epoch(history)}
        self._delete_epochs_except(self._required_epochs | fallback_epochs)

    def delete_fallback(self) -> None:
        """Deletes all but the latest and the best epoch."""
        self._delete_epochs_except(self._required_epochs)

    def _get_path(self, epoch: int) -> Path:
        return self._directory / str(epoch)

    def _list_epochs(self) -> set[int]:
        return {int(path.name) for path in self._directory.iterdir() if path.name.isdecimal()}

    def _delete_epochs_except(self, kept_epochs: set[int]) -> None:
        for epoch in self._list_epochs() - kept_epochs:
            # The rename is atomic, so a kill leaves no partial checkpoint under an epoch's name.
            path = self._get_path(epoch)
            shutil.rmtree(path.rename(path.with_suffix(_TEMPORARY_SUFFIX)))

    def _read_checkpoint(self, template: TrainState, epoch: int) -> _Checkpoint | None:
        """Returns the checkpoint of ``epoch``, or logs a warning if it is damaged or missing."""
        path = self._get_path(epoch)
        try:
            return _load_checkpoint(path, template)
        except (InputError, MemoryError):
            raise
        except Exception as error:  # Orbax, TensorStore and json raise many types for bad bytes.
            if _find_error_code(error) in _RESOURCE_ERROR_CODES:
                raise
            log.warning("The checkpoint %s is damaged or missing.", path)
            log.debug("Reading it failed.", exc_info=True)
            return None

    def _read_model_params(self, best_epoch: int) -> Params | None:
        try:
            params = model_file.load_params(self._model_path)
        except InputError:
            return None
        log.warning("The weights of epoch %d are restored from %s.", best_epoch, self._model_path)
        return params

    def _move_to_backup(self, epochs: Sequence[int]) -> Path:
        """Moves the checkpoints of ``epochs`` to a new directory, and copies the model file."""
        candidates = (self._directory / f"backup-{number}" for number in itertools.count(1))
        backup_directory = next(path for path in candidates if not path.exists())
        backup_directory.mkdir()
        if self._model_path.exists():
            sync_path(Path(shutil.copy(self._model_path, backup_directory)))
        # The latest is moved last, so that after a kill no other is taken for the latest.
        for epoch in sorted(epochs):
            self._get_path(epoch).rename(backup_directory / str(epoch))
        sync_path(backup_directory)
        return backup_directory


def _make_orbax_context() -> Any:
    context = ocp.Context()
    context.multiprocessing.active_processes = {0}  # Only the first of several processes writes.
    return context


def _load_array(path: Path, name: str) -> np.ndarray:
    with _make_orbax_context():
        arrays: Any = ocp.load(path, {name: np.ndarray}, checkpointable_name="state")
    return np.asarray(arrays[name])


def _load_checkpoint(path: Path, template: TrainState) -> _Checkpoint:
    """Reads and verifies a checkpoint. An InputError means that it is from another model."""
    epoch = int(path.name)
    shapes = {name: value.shape for name, value in flatten_params(template.params).items()}
    metadata = json.loads((path / "_CHECKPOINT_METADATA").read_bytes())["custom_metadata"]
    history = metadata["history"]
    if "parameters" not in metadata:  # Format 1 has one vector, and no checksum.
        vector = _load_array(path, "state")
        if not np.isfinite(vector).all():
            raise ValueError("An array has a value that is not finite.")
        arrays, layout = migrations.upgrade_checkpoint(vector, shapes)
    else:
        arrays = dict(zip(_ROW_NAMES, _load_array(path, "rows"), strict=True))
        arrays["step"] = np.asarray(metadata["step"])
        layout = metadata["parameters"]
        if metadata["sha256"] != _compute_checksum(arrays, layout, history):
            raise ValueError("The checksum does not match.")
    recorded_epochs = [record["epoch"] for record in history]
    if recorded_epochs != list(range(1, epoch + 1)) or select_best_epoch(history) == 0:
        raise ValueError(f"The history is not that of epochs 1 to {epoch}.")
    _check_layout(epoch, layout, shapes)

    def restore_moment(name: str) -> np.ndarray:
        moments = _split_vector(arrays[name], layout)
        return np.concatenate([moments[parameter_path].ravel() for parameter_path in shapes])

    step = np.asarray(arrays["step"], np.int32)
    optimiser = optax.tree.set(
        template.optimiser,
        count=step,
        mu=restore_moment("first_moment"),
        nu=restore_moment("second_moment"),
    )
    params = unflatten_dict(_split_vector(arrays["params"], layout), sep="/")
    return _Checkpoint(TrainState(step=step, params=params, optimiser=optimiser), history)


def _compute_checksum(arrays: Mapping[str, np.ndarray], layout: _Layout, history: History) -> str:
    metadata_bytes = json.dumps([layout, history, int(arrays["step"])], sort_keys=True).encode()
    return compute_sha256([metadata_bytes, *(arrays[name] for name in _ROW_NAMES)])


def _check_layout(epoch: int, layout: _Layout, shapes: _Shapes) -> None:
    saved_shapes = {entry["path"]: tuple(entry["shape"]) for entry in layout}
    for path in sorted({*saved_shapes, *shapes}):
        if saved_shapes.get(path) != shapes.get(path):
            raise InputError(
                f"The parameter {path!r} has the shape {saved_shapes.get(path)} in the checkpoint "
                f"of epoch {epoch}, and {shapes.get(path)} in the model."
            )


def _split_vector(vector: np.ndarray, layout: _Layout) -> dict[str, np.ndarray]:
    arrays, start = {}, 0
    for entry in layout:
        stop = start + math.prod(entry["shape"])
        arrays[entry["path"]] = np.asarray(vector[start:stop]).reshape(entry["shape"])
        start = stop
    return arrays


def _find_error_code(error: Exception) -> int | None:
    """Returns the ``errno`` of a failed read or write. TensorStore puts it in a ValueError."""
    if isinstance(error, OSError):
        return error.errno
    match = re.search(r"os_error_code='(\d+)'", str(error))
    return int(match[1]) if match else None


@contextlib.contextmanager
def open_checkpoints(directory: Path) -> Iterator[Checkpoints]:
    """Opens ``directory``, and deletes any incomplete checkpoint."""
    directory.mkdir(parents=True, exist_ok=True)
    for path in directory.glob(f"*{_TEMPORARY_SUFFIX}*"):
        shutil.rmtree(path)
    try:
        yield Checkpoints(directory)
    except ValueError as error:
        error_code = _find_error_code(error)
        if error_code is None:
            raise
        raise OSError(
            f"{directory}: {os.strerror(error_code)}. Once that is fixed, the same command "
            "resumes from the last saved epoch."
        ) from error
