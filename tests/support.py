"""Settings, inputs and helpers that several test files share."""

import dataclasses
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from glt_jax import Inputs
from glt_jax.config import Config
from glt_jax.training.step import Losses, Trainer, compute_shard_indices, map_over_devices

FORMAT_1_DIRECTORY = Path(__file__).parent / "format_1"
TINY = {
    "model": {
        "history": 24,
        "window": 8,
        "window_max": 12,
        "lstm_units": 8,
        "controller_units": 4,
        "width": 16,
        "heads": 2,
        "dense_units": 16,
    },
    "ceemdan": {"buffer": 16, "num_imfs": 2, "trials": 4},
    "train": {
        "epochs": 4,
        "windows_per_epoch": 2048,
        "batch_size": 32,
        "learning_rate": 0.01,
        "refit": False,
    },
    "data": {},
}
# The forms with which each module solves its planted task.
SELECTIVE_FORMS = {
    "gate_form": "key",
    "prior_form": "bias",
    "window_form": "anchored",
    "lstm_inputs": "component",
}
# The index of the first row that has a whole history.
WARM_UP_STEPS = TINY["model"]["history"] - 1
TINY_FLAGS = [
    f"--config.{group}.{name}={value}"
    for group, settings in TINY.items()
    for name, value in settings.items()
]


def make_tiny_config(**groups):
    """Returns `TINY` as a Config. Each keyword is a group, with a dict of its overrides."""
    return Config.from_dict({name: TINY[name] | groups.get(name, {}) for name in TINY})


def add_gas(table, excess):
    """Returns `table` with `excess`, a number or one for each row, added to its concentration."""
    return table.assign(concentration=table.concentration + excess)


def make_split_config(history, hold=10):
    """Returns a valid Config with the given `model.history` and `data.hold`, for splitting."""
    model = {"history": history, "window_min": 1, "window": 2, "window_max": 3}
    return Config.from_dict({"model": model, "ceemdan": {"buffer": 8}, "data": {"hold": hold}})


def make_tiny_model_config(**changes):
    """Returns the model group of `TINY`, with `changes` applied."""
    return dataclasses.replace(make_tiny_config().model, **changes)


def make_random_inputs(batch=3, components=3, steps=12, dtype=np.float32):
    """Returns seeded network inputs with 4 covariates, 2 controls and sensor positions."""
    rng = np.random.default_rng(0)

    def draw_normal(*shape):
        return rng.normal(size=(batch, *shape)).astype(dtype)

    return Inputs(
        components=draw_normal(components, steps),
        covariates=draw_normal(steps, 4),
        control_changes=draw_normal(steps, 2),
        valve_changes=(draw_normal(steps) > 1).astype(dtype),
        rise=draw_normal(),
        ambient=5 + 3 * draw_normal(),
        positions=40 * draw_normal(steps, 2),
        pyramid=draw_normal(6),
    )


def perturb_params(params):
    """Adds noise to every parameter, since initial values of 0 or 1 would hide errors."""
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda leaf: (leaf + rng.normal(0, 0.1, leaf.shape)).astype(leaf.dtype), params
    )


def compute_gradient(model, windows, batch, key, devices):
    """Returns the training step's raw gradient and its losses, pmapped over `devices`."""
    trainer = Trainer(model.pipeline, model.config.train, 1)
    vector, unravel = ravel_pytree(model.params)

    def differentiate_shard(vector, fitted, windows, key, shard_indices):
        examples = trainer.gather_examples(fitted, windows, jnp.asarray(batch), key, shard_indices)
        return trainer.compute_gradient(vector, unravel, examples)

    shard_indices = compute_shard_indices(len(batch), len(devices))
    mapped = map_over_devices(
        differentiate_shard, replicated_count=4, devices=devices, out_axes=None
    )
    gradient, terms = jax.device_get(mapped(vector, model.fitted, windows, key, shard_indices))
    return jax.device_get(unravel(gradient)), Losses(*terms)


def wait_for_file(process, directory, pattern):
    """Returns once `pattern` matches in `directory`. Fails if `process` exits first."""
    while not any(directory.glob(pattern)):
        assert process.poll() is None, process.communicate()
        time.sleep(0.001)
