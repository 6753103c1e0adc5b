"""Each public function under jit, vmap and grad, with leading axes, in both precisions."""

import chex
import jax
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

import glt_jax as glt
from tests.support import make_random_inputs, make_tiny_model_config, perturb_params

KEY = jax.random.key(0)
# Each function, and the shapes of its arguments without leading axes.
FUNCTIONS = {
    "paga_attention": (glt.paga_attention, [(5, 2, 3)] * 3 + [(5, 2)]),
    "physics_gate": (
        lambda x: glt.physics_gate(x, np.ones((3, 2), x.dtype), np.ones(2, x.dtype)),
        [(5, 3)],
    ),
    "physics_prior": (lambda *args: glt.physics_prior(*args, delta=0.5), [(5,), (), (5, 2)]),
    "physics_loss": (glt.physics_loss, [(2, 5, 5), (5, 5)]),
    "soft_window": (lambda *args: glt.soft_window(*args, 6), [(), (), ()]),
    "ceemdan": (lambda x: glt.ceemdan(x, KEY, num_imfs=2, trials=3, sifts=2), [(16,)]),
}


def draw_arguments(shapes, dtype, batch_shape=()):
    rng = np.random.default_rng(0)
    return [rng.uniform(0.5, 1.5, (*batch_shape, *shape)).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_leading_axes_equal_vmap_and_a_loop(name, dtype):
    function, shapes = FUNCTIONS[name]
    args = draw_arguments(shapes, dtype, (2, 3))
    with jax.enable_x64(dtype is np.float64):
        batched = jax.tree.leaves(jax.jit(function)(*args))
        mapped = jax.tree.leaves(jax.jit(jax.vmap(jax.vmap(function)))(*args))
        single = jax.tree.leaves(function(*(x[1, 2] for x in args)))
    batched, mapped, single = jax.device_get((batched, mapped, single))
    tolerance = {"rtol": 1e-7, "atol": 100 * np.finfo(dtype).eps}
    assert {leaf.dtype for leaf in batched} == {np.dtype(dtype)}
    chex.assert_trees_all_close(batched, mapped, **tolerance)
    chex.assert_trees_all_close([leaf[1, 2] for leaf in batched], single, **tolerance)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_match_finite_differences(name, float64):
    function, shapes = FUNCTIONS[name]
    check_grads(jax.jit(function), draw_arguments(shapes, float, (2,)), 1, ["rev"], eps=1e-7)


def test_ceemdans_gradient_is_finite_on_signals_with_few_extrema(float64):
    times = np.linspace(0, 1, 16)
    signals = np.array([0 * times, times, *(np.sin(k * times) for k in range(2, 30))])
    decompose = FUNCTIONS["ceemdan"][0]
    assert np.isfinite(jax.jit(jax.grad(lambda x: (decompose(x) ** 2).sum()))(signals)).all()


def test_attention_broadcasts_its_leading_axes(float64):
    q, k, v, gate = draw_arguments(FUNCTIONS["paga_attention"][1], float, (4,))
    shared = (q, k[:1], v[0], gate[0])
    full = [np.broadcast_to(x, y.shape) for x, y in zip(shared, (q, k, v, gate), strict=True)]
    assert_allclose(glt.paga_attention(*shared)[0], glt.paga_attention(*full)[0])
    check_grads(jax.jit(glt.paga_attention), shared, 1, ["rev"])


def test_the_network_runs_under_vmap_in_float64(float64):
    network = glt.GLTransLSTM(make_tiny_model_config())
    inputs = make_random_inputs(4, dtype=np.float64)
    params = perturb_params(jax.jit(network.init)(KEY, inputs))
    pairs = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), inputs)
    mapped = jax.jit(jax.vmap(network.apply, (None, 0)))(params, pairs).logits
    assert mapped.dtype == np.float64
    assert_allclose(mapped.reshape(4, -1), jax.jit(network.apply)(params, inputs).logits, 1e-10)


def make_ones(*shape):
    return np.ones(shape, "f4")


QKV = make_ones(4, 5, 2, 3)


@pytest.mark.parametrize(
    ("call", "argument"),
    [
        (lambda: glt.paga_attention(make_ones(5, 3), QKV, QKV, None), "q"),
        (lambda: glt.paga_attention(QKV, make_ones(4, 5, 2, 7), QKV, None), "k"),
        (lambda: glt.paga_attention(QKV, QKV, make_ones(4, 6, 2, 3), None), "v"),
        (lambda: glt.paga_attention(QKV, QKV, QKV, make_ones(4, 2, 5)), "gate"),
        (lambda: glt.paga_attention(QKV, QKV, QKV, make_ones(3, 5, 2)), "gate"),
        (lambda: glt.physics_gate(make_ones(5, 3), make_ones(2, 2), make_ones(2)), "kernel"),
        (lambda: glt.physics_gate(make_ones(5, 3), make_ones(3, 2), make_ones(3)), "bias"),
        (lambda: glt.physics_prior(1.0, 1.0), "times"),
        (lambda: glt.physics_prior(make_ones(2, 5), make_ones(3)), "tau"),
        (lambda: glt.physics_prior(make_ones(5), 1.0, make_ones(5)), "positions"),
        (lambda: glt.physics_loss(make_ones(5, 5), make_ones(5, 5)), "weights"),
        (lambda: glt.physics_loss(make_ones(2, 5, 5), make_ones(4, 4)), "prior"),
        (lambda: glt.soft_window(make_ones(2), make_ones(3), 1.0, 8), "offset"),
        (lambda: glt.ceemdan(1.0, KEY), "x"),
        (
            lambda: glt.GLTransLSTM().init(KEY, glt.Inputs(make_ones(2, 3, 9), make_ones(2, 8, 1))),
            "covariates",
        ),
    ],
)
def test_a_wrong_shape_names_its_argument(call, argument):
    with pytest.raises(ValueError, match=f"^{argument} "):
        call()


@pytest.mark.parametrize("name", ["num_imfs", "trials", "sifts"])
def test_ceemdan_names_a_count_that_is_below_one(name):
    with pytest.raises(ValueError, match=f"^{name} must be at least 1, got 0"):
        glt.ceemdan(make_ones(8), KEY, **{name: 0})
