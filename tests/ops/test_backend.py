import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from glt_jax.ops.backend import CPU, GPU, force_backend, get_backend
from glt_jax.ops.blocks import map_blocks
from glt_jax.ops.wavefront import run_stacked_lstm
from tests import reference


def test_a_jitted_function_is_traced_again_for_another_backend():
    is_gpu_path = jax.jit(lambda: get_backend().is_gpu)
    assert get_backend() is CPU and not is_gpu_path()
    with force_backend(GPU):
        assert is_gpu_path()
    assert not is_gpu_path()


def test_precision_device_and_backend_reach_the_worker_threads():
    device = jax.devices("cpu")[1]
    observed = []

    def record_contexts(indices):
        result = jax.numpy.ones(len(indices))
        precision = jax.default_matmul_precision.value
        observed.append((result.dtype, result.device, precision, get_backend()))
        return result

    with (
        jax.enable_x64(),
        jax.default_device(device),
        jax.default_matmul_precision("highest"),
        force_backend(GPU),
    ):
        map_blocks(record_contexts, row_count=8, block_size=2)
    assert observed == [(np.float64, device, "highest", GPU)] * 4


@pytest.mark.parametrize(
    ("layer_count", "feature_count", "step_count", "batch_size"),
    [(1, 3, 4, 1), (2, 9, 4, 2), (3, 2, 1, 2)],
)
def test_the_wavefront_equals_stacked_layers(
    float64, layer_count, feature_count, step_count, batch_size
):
    rng = np.random.default_rng(0)
    unit_count = 4
    input_sizes = [feature_count] + [unit_count] * (layer_count - 1)
    x = rng.normal(size=(step_count, feature_count, batch_size))
    kernels = [rng.normal(size=(4 * unit_count, size + unit_count)) for size in input_sizes]
    biases = list(rng.normal(size=(layer_count, 4 * unit_count)))
    masks = list(rng.choice([0, 1.25], (layer_count - 1, step_count, unit_count, batch_size)))
    run_wavefront = jax.jit(lambda *arguments: run_stacked_lstm(*arguments, masks))

    for window in range(batch_size):
        expected = reference.run_lstm(x[..., window], kernels[0], biases[0])
        for kernel, bias, mask in zip(kernels[1:], biases[1:], masks, strict=True):
            expected = reference.run_lstm(expected * mask[..., window], kernel, bias)
        assert_allclose(run_wavefront(x, kernels, biases)[..., window], expected, atol=1e-13)
    check_grads(run_wavefront, (x, kernels, biases), order=1, modes=["rev"])
