"""The GPU code path against the CPU's: forced onto the CPU, and on a GPU if there is one."""

import contextlib
import dataclasses
import itertools

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from flax.traverse_util import flatten_dict
from numpy.testing import assert_allclose, assert_array_equal

from glt_jax import Monitor, ceemdan, load, train
from glt_jax.config import DataConfig
from glt_jax.export.stablehlo import export_model
from glt_jax.ingest.reading import read_series
from glt_jax.ops.backend import GPU, force_backend, get_backend, get_platform
from glt_jax.reporting import page
from glt_jax.training import loop
from glt_jax.training.epoch_runner import EpochRunner
from glt_jax.training.step import PADDING
from glt_jax.training.windows import build_windows
from tests.support import compute_gradient, make_tiny_config

PROBABILITY_COLUMNS = ["p_class_0", "p_class_1", "p_class_2"]


@pytest.fixture(params=["forced", pytest.param("device", marks=pytest.mark.gpu)])
def use_gpu_path(request):
    """Returns a function that creates a context for the GPU path, with float32 matmuls."""

    @contextlib.contextmanager
    def enter_gpu_path(precision="highest"):
        is_forced = request.param == "forced"
        selection = force_backend(GPU) if is_forced else jax.default_device(jax.devices("gpu")[0])
        with selection, jax.default_matmul_precision(None if is_forced else precision):
            assert get_backend() is GPU
            yield

    return enter_gpu_path


def assert_predictions_close(actual, expected, tolerance):
    """In float32, rounding may flip an extremum in a rare window, which then differs more."""
    assert actual.status.tolist() == expected.status.tolist()
    has_prediction = (expected.status == "ok").to_numpy()
    actual = actual[has_prediction]
    expected = expected[has_prediction]
    errors = np.abs(
        actual[PROBABILITY_COLUMNS].to_numpy(float) - expected[PROBABILITY_COLUMNS].to_numpy(float)
    )
    assert np.quantile(errors.max(1), 0.98) < tolerance
    assert errors.max() < 0.05
    assert_allclose(actual.forecast.to_numpy(float), expected.forecast, rtol=0.02, atol=0.02)
    assert actual.alarm.tolist() == expected.alarm.tolist()


def test_the_steps_gradient_equals_the_cpus(use_gpu_path, model, frame):
    assert model.config.model.dropout > 0 and model.config.train.input_noise > 0
    windows = build_windows(model, read_series(frame, DataConfig()), np.arange(100, 500))
    batch = np.array([*range(0, 350, 10), PADDING, PADDING], np.int32)

    def compute_batch_gradient():
        devices = jax.devices(get_platform())
        return compute_gradient(model, windows, batch, jax.random.key(0), devices)

    expected, expected_losses = compute_batch_gradient()
    with use_gpu_path():
        actual, losses = compute_batch_gradient()
    assert_allclose(losses, expected_losses, rtol=1e-4)
    actual = flatten_dict(actual, sep="/")
    for name, gradient in flatten_dict(expected, sep="/").items():
        assert_allclose(actual[name], gradient, atol=1e-3 * np.abs(gradient).max(), err_msg=name)


def test_ceemdan_equals_the_cpus(use_gpu_path, float64):
    signals = np.random.default_rng(0).normal(size=(60, 19)).cumsum(1)
    expected = ceemdan(signals, jax.random.key(0), trials=3)
    with use_gpu_path(), force_backend(dataclasses.replace(GPU, sifting_chunk_samples=2**12)):
        assert_allclose(ceemdan(signals, jax.random.key(0), trials=3), expected, atol=1e-9)


@pytest.mark.gpu
def test_a_windows_components_are_the_same_alone_and_in_a_batch():
    signals = np.random.default_rng(0).normal(size=(5000, 64)).cumsum(1).astype("f4")
    with jax.default_device(jax.devices("gpu")[0]):
        key = jax.random.key(0)
        batched = np.asarray(ceemdan(signals, key))
        assert_array_equal([ceemdan(signal, key) for signal in signals[::10]], batched[::10])


def test_a_model_from_the_cpu_predicts_the_same(use_gpu_path, model, frame):
    expected = model.predict(frame)
    with use_gpu_path():
        assert_predictions_close(model.predict(frame), expected, 1e-4)


def test_streaming_equals_batch_prediction_at_the_default_precision(use_gpu_path, model, frame):
    first_leak = int(np.flatnonzero(frame.label > 0)[0])
    rows = frame[max(first_leak - 150, 0) : first_leak + 150]
    with use_gpu_path(precision=None), Monitor(model) as monitor:
        expected = model.predict(rows)
        records = [record for row in rows.to_dict("records") for record in monitor.push(row)]
    assert (expected.alarm == 1).any()
    assert_predictions_close(pd.DataFrame(records), expected, 5e-3)


@pytest.fixture
def interrupt_training(monkeypatch):
    """Returns a function that trains until the validation of epoch 3, which is interrupted."""
    monkeypatch.setattr(page, "write_report", lambda *_: None)
    compute_validation_scores = loop.compute_validation_scores

    def train_two_epochs(config, run_directory):
        call_numbers = itertools.count(1)

        def validate_or_interrupt(*arguments):
            if next(call_numbers) == 3:
                raise KeyboardInterrupt
            return compute_validation_scores(*arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(loop, "compute_validation_scores", validate_or_interrupt)
            train(config, run_directory)

    return train_two_epochs


@pytest.mark.slow
def test_a_run_resumes_exactly_and_moves_to_the_cpu(
    use_gpu_path, interrupt_training, csv, frame, model, tmp_path
):
    config = make_tiny_config(data={"path": str(csv)})
    with use_gpu_path():
        train(config, tmp_path / "uninterrupted")
        for name in ("resumed", "moved"):
            interrupt_training(config, tmp_path / name)
        train(config, tmp_path / "resumed")
        uninterrupted_model = load(tmp_path / "uninterrupted")
        predictions = uninterrupted_model.predict(frame)
    chex.assert_trees_all_equal(load(tmp_path / "resumed").params, uninterrupted_model.params)
    assert_predictions_close(uninterrupted_model.predict(frame), predictions, 1e-4)

    # Rounding differences grow during training, so runs on other paths agree in their scores.
    train(config, tmp_path / "moved")
    expected = model.evaluate(frame)["model"]
    for trained_model in (uninterrupted_model, load(tmp_path / "moved")):
        scores = trained_model.evaluate(frame)["model"]
        assert scores["f1"] == pytest.approx(expected["f1"], abs=0.02)
        assert scores["mae"] == pytest.approx(expected["mae"], rel=0.03)


@pytest.mark.slow
def test_the_padding_steps_of_a_call_change_nothing(use_gpu_path, model, frame):
    windows = build_windows(model, read_series(frame, DataConfig()), np.arange(100, 500))
    batches = np.arange(3 * 32, dtype=np.int32).reshape(3, 32)

    def run_three_steps():
        runner = EpochRunner(model, steps_per_epoch=64)
        runner.load_windows(windows)
        return jax.device_get(runner.run_epoch(runner.trainer.init_state(model.params), batches))

    expected, expected_losses = run_three_steps()
    with use_gpu_path():
        state, losses = run_three_steps()
    assert state.step == 3
    assert_allclose(losses, expected_losses, rtol=1e-4)
    chex.assert_trees_all_close(state, expected, rtol=1e-7, atol=1e-4)


@pytest.mark.gpu
def test_an_export_made_on_the_cpu_gives_the_same_on_a_gpu(model, frame):
    values = frame[list(model.roles.channels)].to_numpy("f4")
    buffers = values[np.arange(100, 137)[:, None] + np.arange(1 - model.config.model.history, 1)]
    function = export_model(model)
    expected = function.call(buffers)
    actual = function.call(jax.device_put(buffers, jax.devices("gpu")[0]))
    assert actual["p_leak"].device.platform == "gpu"
    assert_allclose(actual["probabilities"], expected["probabilities"], atol=5e-3)
