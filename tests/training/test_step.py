import dataclasses

import chex
import jax
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.special import log_softmax

from glt_jax import ceemdan
from glt_jax.config import DataConfig, TrainConfig
from glt_jax.ingest.reading import read_series
from glt_jax.ops.backend import GPU, force_backend
from glt_jax.training.sampling import Sampler
from glt_jax.training.step import PADDING, Trainer, compute_shard_indices, map_trainer
from glt_jax.training.windows import build_windows
from tests.support import compute_gradient

KEY = jax.random.key(0)
PHYSICS_WEIGHT = 3.0
BATCH = np.array([*range(0, 350, 10), PADDING, PADDING], np.int32)  # An odd size.


@pytest.fixture(scope="module")
def windows(model, frame):
    """The first device's windows are mostly unlabelled, and some have no target."""
    window_arrays = build_windows(model, read_series(frame, DataConfig()), np.arange(100, 500))
    window_arrays.labels[:250] = -1
    window_arrays.forecast_weight[300:] = 0
    return window_arrays


def compute_batch_gradient(model, windows, device_count, key=KEY):
    config = model.config.changed({"train": {"physics_weight": PHYSICS_WEIGHT}})
    devices = jax.devices("cpu")[:device_count]
    return compute_gradient(dataclasses.replace(model, config=config), windows, BATCH, key, devices)


def test_one_and_two_devices_give_the_same_raw_gradient_with_dropout(model, windows):
    assert model.config.model.dropout == 0.2
    expected_gradient, expected_losses = compute_batch_gradient(model, windows, device_count=1)
    gradient, losses = compute_batch_gradient(model, windows, device_count=2)
    chex.assert_trees_all_close(gradient, expected_gradient, rtol=1e-4, atol=1e-6)
    chex.assert_trees_all_close(losses, expected_losses, rtol=1e-4, atol=1e-6)
    _, other_losses = compute_batch_gradient(model, windows, device_count=2, key=jax.random.key(1))
    assert other_losses.forecast != losses.forecast


def test_the_joint_loss_matches_numpy_and_its_gradient_matches_finite_differences(model, windows):
    deterministic_settings = {"model": {"dropout": 0.0}, "train": {"input_noise": 0.0}}
    model = dataclasses.replace(model, config=model.config.changed(deterministic_settings))
    gradient, losses = compute_batch_gradient(model, windows, device_count=2)

    indices = BATCH[BATCH != PADDING]
    history = model.config.model.history
    buffers = np.array(
        [windows.values[end + 1 - history : end + 1] for end in windows.end_indices[indices]]
    )
    components = windows.components[indices]
    inputs = jax.jit(model.pipeline.build_inputs)(model.fitted, buffers, components)
    apply_network = jax.jit(model.pipeline.apply_network)
    weights = windows.forecast_weight[indices]
    labels = windows.labels[indices]
    has_label = labels >= 0

    def compute_reference_losses(params):
        outputs = jax.device_get(apply_network(params, inputs))
        errors = np.abs(outputs.change - windows.change[indices])
        forecast_loss = (weights * errors)[weights > 0].mean()
        cross_entropy = -log_softmax(outputs.logits, 1)[has_label, labels[has_label]].mean()
        return np.array([forecast_loss, cross_entropy, outputs.physics_loss.mean()], float)

    def compute_joint_loss_along_gradient(step_size):
        params = jax.tree.map(lambda leaf, slope: leaf + step_size * slope, model.params, gradient)
        return compute_reference_losses(params) @ [1, 1, PHYSICS_WEIGHT]

    assert_allclose(losses, compute_reference_losses(model.params), rtol=1e-4)
    # The derivative along the gradient equals the gradient's squared norm.
    squared_norm = sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradient))
    step_size = 2e-4 / np.sqrt(squared_norm)
    upper_loss = compute_joint_loss_along_gradient(step_size)
    lower_loss = compute_joint_loss_along_gradient(-step_size)
    assert (upper_loss - lower_loss) / (2 * step_size) == pytest.approx(squared_norm, rel=0.03)


def test_the_step_and_ceemdan_lower_for_cuda(model, windows):
    trainer = Trainer(model.pipeline, model.config.train, 99)
    gather_steps, run_steps = map_trainer(trainer, tuple(jax.devices("cpu")))

    def take_step(state, fitted, windows, shard_indices):
        examples = gather_steps(fitted, windows, BATCH[None], state.step, KEY, shard_indices)
        return run_steps(state, trainer.hyperparameters, np.int32(1), examples)

    with force_backend(GPU):
        shard_indices = compute_shard_indices(len(BATCH), 2)
        assert shard_indices.shape == (2, 1, 19)  # No micro-batches.
        for function, arguments in (
            (take_step, (trainer.init_state(model.params), model.fitted, windows, shard_indices)),
            (ceemdan, (np.ones((9000, 64), "f4"), KEY)),
        ):
            hlo_text = (
                jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
            )
            assert "stablehlo.while" in hlo_text
            assert "xla_cpu" not in hlo_text and "callback" not in hlo_text


def test_the_initial_state_equals_that_of_optax(model):
    trainer = Trainer(model.pipeline, model.config.train, 99)
    expected = trainer.build_optimiser(trainer.hyperparameters).init(ravel_pytree(model.params)[0])
    chex.assert_trees_all_equal(trainer.init_state(model.params).optimiser, expected)


def test_traced_hyperparameters_give_the_updates_of_optax(model):
    trainer = Trainer(model.pipeline, TrainConfig(learning_rate=0.03, weight_decay=0.4), 100)
    schedule = optax.warmup_cosine_decay_schedule(0, 0.03, 2, 100, end_value=0.0003)
    reference = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, weight_decay=0.4))
    gradients = np.random.default_rng(0).normal(size=(100, 3)).astype(np.float32)
    vector = np.ones(3, np.float32)

    def compute_updates(optimiser):
        def take_step(state, gradient):
            updates, state = optimiser.update(gradient, state, vector)
            return state, updates

        return jax.lax.scan(take_step, optimiser.init(vector), gradients)[1]

    updates = jax.jit(lambda values: compute_updates(trainer.build_optimiser(values)))
    assert_allclose(updates(trainer.hyperparameters), compute_updates(reference), atol=1e-8)


def test_a_sample_is_balanced_and_its_correction_restores_the_prior():
    labels = np.repeat([0, 1, 2, -1], [8000, 900, 100, 1000])
    sampler = Sampler(labels, 3, TrainConfig(windows_per_epoch=1000, batch_size=64), seed=0)
    indices = sampler.draw_batches(1).ravel()
    counts = np.bincount(labels[indices[indices != PADDING]] % 4)  # Unlabelled windows are last.
    assert_allclose(counts, [300, 300, 300, 100], atol=1)
    assert_allclose(counts / sampler.oversampling_factors, [800, 90, 10, 100], rtol=0.01)
    assert not np.array_equal(sampler.draw_batches(1), sampler.draw_batches(2))


def test_a_whole_epoch_takes_every_window_once():
    labels = np.resize([0, 0, 0, 0, 1], 158)
    sampler = Sampler(labels, 2, TrainConfig(windows_per_epoch=0, batch_size=32), seed=0)
    assert sorted(sampler.draw_batches(1).ravel()) == [PADDING] * 2 + list(range(158))
    assert sampler.oversampling_factors.tolist() == [1, 1, 1]
