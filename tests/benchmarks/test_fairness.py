"""The assumptions behind the benchmarks' results. No test here measures time."""

import importlib

import jax
import numpy as np
import optax
import pytest
from attention_scaling import compile_attention, fit_exponent
from gpu_launches import count_launches
from numpy.testing import assert_allclose

from glt_jax import GLTransLSTM, ModelConfig
from tests.support import make_random_inputs, perturb_params


def import_torch_module(name):
    """Imports a module that needs PyTorch, or skips the test if PyTorch is not installed."""
    pytest.importorskip("torch", reason="needs the bench extra")
    return importlib.import_module(name)


def test_attention_flops_and_memory_grow_quadratically():
    lengths = [128, 256, 512, 1024]
    costs = [compile_attention(length)[1] for length in lengths]
    assert 1.9 < fit_exponent(lengths, [cost["flops"] for cost in costs]) <= 2.05
    assert fit_exponent(lengths, [cost["bytes"] for cost in costs]) <= 2.05


def test_the_twin_gives_the_products_outputs_and_gradients():
    torch = import_torch_module("torch")
    twin_module = import_torch_module("twin")

    inputs = make_random_inputs(batch=4, components=5, steps=32)._replace(positions=None)
    change = np.float32([3, -3, 2, -5])
    labels = np.array([0, 1, 2, 0])
    network = GLTransLSTM()
    params = perturb_params(jax.jit(network.init)(jax.random.key(0), inputs)["params"])

    def compute_loss(params):
        outputs = network.apply({"params": params}, inputs)
        cross_entropy = optax.softmax_cross_entropy_with_integer_labels(outputs.logits, labels)
        return (abs(outputs.change - change) + cross_entropy + outputs.physics_loss).mean(), outputs

    with jax.default_matmul_precision("highest"):
        gradients, expected_outputs = jax.jit(jax.grad(compute_loss, has_aux=True))(params)
    batch = twin_module.Batch.from_arrays(inputs._asdict())
    twin = twin_module.Twin(ModelConfig(), batch).eval()
    twin_module.load_weights(twin, params)
    with torch.no_grad():
        for has_physics_loss in (False, True):
            forecast, logits, physics_loss = twin(batch, has_physics_loss)
            assert_allclose(forecast, expected_outputs.change, atol=1e-4)
            assert_allclose(logits, expected_outputs.logits, atol=1e-4)
    assert_allclose(physics_loss, expected_outputs.physics_loss.mean(), rtol=1e-4)

    twin.compute_loss(batch, torch.tensor(change), torch.tensor(labels)).backward()
    expected_gradients = twin_module.convert_to_torch_layout(jax.device_get(gradients))
    for name, weight in twin.named_parameters():
        expected = expected_gradients[name.replace("bias_hh", "bias_ih")]
        tolerance = 1e-3 * float(expected.abs().max())
        assert_allclose(weight.grad, expected, atol=tolerance, err_msg=name)


HLO_TEXT = """
%fused (p: f32[4]) -> f32[4] {
  ROOT %inner = f32[4] copy(%p)
}
%step (p: f32[4]) -> f32[4] {
  %product = f32[4] custom-call(%p), custom_call_target="__cublas$gemm"
  %view = f32[2,2] bitcast(%product)
  ROOT %gates = f32[4] fusion(%view), kind=kLoop, calls=%fused
}
%finish (p: f32[4]) -> f32[4] {
  ROOT %result = f32[4] copy(%p)
}
ENTRY %main (p: f32[4]) -> f32[4] {
  %start = f32[4] fusion(%p), kind=kLoop, calls=%fused
  %loop = f32[4] while(%start), body=%step, backend_config={"known_trip_count":{"n":"7"}}
  ROOT %end = f32[4] call(%loop), to_apply=%finish
}
"""


def test_launches_are_counted_through_loops_and_calls():
    assert count_launches(HLO_TEXT) == 1 + 7 * 2 + 1
    with pytest.raises(ValueError, match="%loop depend on the data"):
        count_launches(HLO_TEXT.replace("known_trip_count", "other"))


def test_the_layerwise_lstm_equals_the_stacked_one():
    torch = import_torch_module("torch")
    twin_cuda = import_torch_module("twin_cuda")

    stacked = torch.nn.LSTM(3, 4, 2, batch_first=True, dropout=0.2).eval()
    x = torch.randn(2, 5, 3)
    torch.testing.assert_close(twin_cuda.LayerwiseLSTM(stacked).eval()(x)[0], stacked(x)[0])


@pytest.mark.gpu
def test_the_twin_gives_the_same_outputs_from_a_graph_with_streams():
    torch = import_torch_module("torch")
    twin_module = import_torch_module("twin")
    twin_cuda = import_torch_module("twin_cuda")

    batch = twin_module.Batch.from_arrays(
        make_random_inputs(batch=8, components=5, steps=32)._asdict(), "cuda"
    )
    twin = twin_module.Twin(ModelConfig(), batch).eval().cuda()
    with torch.no_grad():
        expected = twin(batch.slice_windows(4, 8))[1]
        twin_cuda.use_lstm_streams(twin)
        replay = twin_cuda.capture_graph(
            lambda *fields: twin(twin_module.Batch(*fields))[1], list(batch.slice_windows(0, 4))
        )
        torch.testing.assert_close(
            replay(*batch.slice_windows(4, 8)), expected, atol=1e-3, rtol=1e-3
        )
