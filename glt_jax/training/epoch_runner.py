"""Passes an epoch's batches to the pmapped step."""

from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from glt_jax.inference.model import Model
from glt_jax.ops.backend import get_backend, get_platform
from glt_jax.training.step import (
    PADDING,
    Array,
    Examples,
    Losses,
    Trainer,
    TrainState,
    Windows,
    compute_shard_indices,
    divide_rounding_up,
    map_trainer,
)
from glt_jax.training.windows import make_placeholder_windows

# Smaller training sets are padded to a power of two, so that folds share compiled code.
_MIN_UNPADDED_ROW_COUNT = 2**16


class EpochRunner:
    """Holds the training set on every device, and runs batches of it.

    Args:
        model: Provides the settings, the scaling and the parameter shapes.
        steps_per_epoch: The number of batches in each epoch.
    """

    def __init__(self, model: Model, steps_per_epoch: int) -> None:
        config = model.config.train
        platform = get_platform()
        self.trainer = Trainer(model.pipeline, config, config.epochs * steps_per_epoch)
        self.steps_per_call = choose_steps_per_call(steps_per_epoch, config.batch_size)
        self._model = model
        self._gather_steps, self._run_steps = map_trainer(
            self.trainer, tuple(jax.devices(platform))
        )
        mesh = Mesh(jax.local_devices(backend=platform), "devices")
        self._replicated = NamedSharding(mesh, PartitionSpec())
        self._sharded = NamedSharding(mesh, PartitionSpec("devices"))
        self._hyperparameters = jax.device_put(self.trainer.hyperparameters, self._replicated)
        self._key = jax.random.fold_in(jax.random.key(model.config.seed), 1)
        global_indices = compute_shard_indices(config.batch_size, jax.device_count(platform))
        self._shard_indices = np.split(global_indices, jax.process_count())[jax.process_index()]

    def compile_steps(self) -> None:
        """Compiles the steps, for later calls to reuse. It does not need `load_windows`.

        It runs nothing: a collective would time out behind other threads' work on a device.
        """
        batches = np.zeros((self.steps_per_call, self.trainer.config.batch_size), np.int32)
        shapes = jax.eval_shape(
            self.trainer.gather_steps,
            self._model.fitted,
            make_placeholder_windows(self._model, 1),
            batches,
            np.int32(0),
            self._key,
            self._shard_indices[0],
        )
        device_count = len(self._shard_indices)
        examples = jax.tree.map(
            lambda leaf: np.zeros((device_count, *leaf.shape), leaf.dtype), shapes
        )
        examples = jax.device_put(examples, self._sharded)
        state = jax.device_put(self.trainer.init_state(self._model.params), self._replicated)
        self._run_steps.lower(state, self._hyperparameters, np.int32(0), examples).compile()

    def load_windows(self, windows: Windows[np.ndarray]) -> None:
        """Copies the training set to the devices, and compiles the gathering of its batches."""
        if len(windows.values) < _MIN_UNPADDED_ROW_COUNT:
            row_count = 2 ** len(windows.values).bit_length()
            windows = jax.tree.map(
                lambda array: np.resize(array, (row_count, *array.shape[1:])), windows
            )
        if get_platform() == "cpu":
            # CPU devices share an array that JAX has aligned, but each copies a NumPy array.
            windows = jax.device_get(jax.device_put(windows))
        self._fitted, self._windows = jax.device_put(
            (self._model.fitted, windows), self._replicated
        )
        empty_batches = np.zeros((0, self.trainer.config.batch_size), np.int32)
        self._gather_examples(empty_batches, jax.device_put(np.int32(0), self._replicated))

    def run_epoch(
        self,
        state: TrainState,
        batches: np.ndarray,
        on_progress: Callable[[int], object] = lambda _: None,
    ) -> tuple[TrainState, Losses[float]]:
        """Takes a step on each row of ``batches``, or stops when a loss is not finite.

        Args:
            state: The state before the epoch, on the host or on the devices.
            batches: Window indices, ``[steps, batch_size]``.
            on_progress: Receives the number of steps after each call of the compiled loop.

        Returns:
            The new state, on the devices, and the mean losses.
        """
        state = jax.device_put(state, self._replicated)
        loss_sums = np.zeros(len(Losses._fields))
        for start in range(0, len(batches), self.steps_per_call):
            call_batches = batches[start : start + self.steps_per_call]
            examples = self._gather_examples(call_batches, state.step)
            state, call_loss_sums = self._run_steps(
                state, self._hyperparameters, np.int32(len(call_batches)), examples
            )
            loss_sums += jax.device_get(call_loss_sums)
            on_progress(len(call_batches))
            if not np.isfinite(loss_sums).all():
                break
        mean_losses: list[float] = (loss_sums / len(batches)).tolist()
        return state, Losses(*mean_losses)

    def _gather_examples(self, batches: np.ndarray, first_step: Array) -> Examples:
        """Pads ``batches`` to ``steps_per_call`` rows, and gathers each device's examples."""
        pad_width = ((0, self.steps_per_call - len(batches)), (0, 0))
        padded_batches = np.pad(batches, pad_width, constant_values=PADDING)
        examples = self._gather_steps(
            self._fitted, self._windows, padded_batches, first_step, self._key, self._shard_indices
        )
        return cast(Examples, examples)


def choose_steps_per_call(steps_per_epoch: int, batch_size: int) -> int:
    """Divides an epoch into the fewest equal calls that respect ``Backend.windows_per_call``."""
    max_steps = max(get_backend().windows_per_call // batch_size, 1)
    call_count = divide_rounding_up(steps_per_epoch, max_steps)
    return divide_rounding_up(steps_per_epoch, call_count)
