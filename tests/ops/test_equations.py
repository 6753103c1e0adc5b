import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose

from glt_jax import paga_attention, physics_gate, physics_loss, physics_prior, soft_window
from glt_jax.ops import primitives
from glt_jax.ops.dropout import apply_dropout
from glt_jax.ops.recurrence import lstm
from glt_jax.ops.window import cold_rule, jump_rule, weight_inputs
from tests import reference


@pytest.fixture
def draw_normal():
    """Returns a function that draws a Gaussian array of the given shape."""
    rng = np.random.default_rng(0)
    return lambda *shape: rng.normal(size=shape)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 2e-6), ("f8", 1e-13)])
def test_lstm_eq_1_to_6(float64, draw_normal, dtype, tolerance):
    x, kernel, bias = draw_normal(7, 3, 2), draw_normal(20, 8), draw_normal(20)
    hidden = lstm(*(jnp.asarray(a, dtype) for a in (x, kernel, bias)))
    assert hidden.dtype == dtype
    for example in range(2):
        assert_allclose(
            hidden[..., example], reference.run_lstm(x[..., example], kernel, bias), atol=tolerance
        )


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lstm, [(5, 3, 2), (16, 7), (16,)]),
        (primitives.softmax, [(3, 5)]),
        (primitives.standardise, [(3, 5)]),
        (primitives.matmul, [(2, 3, 4), (2, 4, 5)]),
    ],
)
def test_custom_gradients_match_finite_differences(float64, draw_normal, function, shapes):
    check_grads(
        jax.jit(function), [draw_normal(*shape) for shape in shapes], order=1, modes=["rev"]
    )


def test_fast_tanh_is_accurate_to_float32_rounding():
    x = np.concatenate([np.linspace(-12, 12, 100_001), [1e-20, 1e30, -np.inf, np.nan]]).astype("f4")
    assert_allclose(jax.jit(primitives.tanh)(x), np.tanh(x.astype(float)), rtol=5e-7)


def test_gate_eq_8(float64, draw_normal):
    changes, kernel, bias = draw_normal(2, 5, 3), draw_normal(3, 4), draw_normal(4)
    assert_allclose(physics_gate(changes, kernel, bias), reference.sigmoid(changes @ kernel + bias))


def test_attention_eq_7_and_9(float64, draw_normal):
    q, k, v = (draw_normal(2, 6, 3, 4) for _ in range(3))
    gate = reference.sigmoid(draw_normal(2, 6, 3))
    for gate_argument, reference_gate in ((gate, gate), (None, np.ones_like(gate))):
        output, weights = jax.jit(paga_attention)(q, k, v, gate_argument)
        expected = reference.compute_attention(q[1], k[1], v[1], reference_gate[1])
        chex.assert_trees_all_close((output[1], weights[1]), expected, rtol=1e-7)


def test_prior_eq_10(float64, draw_normal):
    times, positions = np.cumsum(np.abs(draw_normal(6))), draw_normal(6, 2)
    expected = reference.compute_prior(times, 2.0, positions, 1.5)
    assert 0 < (expected == 0).sum() < 30
    assert_allclose(physics_prior(times, 2.0, positions, delta=1.5), expected)
    assert_allclose(
        physics_prior(times, 2.0), reference.compute_prior(times, 2.0, 0 * positions, 1.5)
    )


def test_prior_takes_epoch_seconds_in_float32():
    prior = physics_prior(1.7e9 + np.array([0.0, 60.0]), 60.0)
    assert_allclose(prior[0], [1, np.exp(-1)], rtol=1e-6)


def test_consistency_loss_eq_11(float64, draw_normal):
    weights, prior = np.abs(draw_normal(3, 5, 5)), np.abs(draw_normal(5, 5))
    for normalise, reference_prior in ((False, prior), (True, prior / prior.sum(1, keepdims=True))):
        expected = np.mean(
            [reference.compute_physics_loss(head, reference_prior) for head in weights]
        )
        assert_allclose(physics_loss(weights, prior, normalise=normalise), expected)


def test_soft_window_eq_13(float64):
    windows = soft_window(np.array([20.0, 9.0]), np.array([0.0, 2.5]), 3.0, 32)
    assert_allclose(
        windows, [reference.compute_window(20, 0, 3, 32), reference.compute_window(9, 2.5, 3, 32)]
    )
    assert windows[0].argmax() == 31 - 10


def test_weighted_inputs_sum_to_eq_14(float64, draw_normal):
    x, window, features = draw_normal(6, 3), draw_normal(6), draw_normal(3)
    expected = sum(
        window[t] * features[j] * x[t, j] * np.eye(3)[j] for t in range(6) for j in range(3)
    )
    assert_allclose(weight_inputs(x, window, features).sum(0), expected)


def test_cold_rule_eq_15():
    assert_allclose(
        cold_rule(20.0, jnp.array([9.0, 5.0, 1.0, -40.0]), 5.0, 0.5, 32), [20, 20, 22, 32]
    )


def test_a_jump_lengthens_the_window_unless_a_valve_moved():
    lengths = jump_rule(10.0, jnp.array([0.0, 1.0, 3.0, 3.0]), jnp.array([0, 0, 0, 1.0]), 32)
    assert_allclose(lengths, [10, 21, 32, 10], atol=0.01)


def test_dropout_masks_are_unbiased_and_independent():
    seeds, ones = jnp.arange(4, dtype=jnp.uint32), jnp.ones((4, 50_000))
    masks = np.concatenate([apply_dropout(ones, seeds, 0.2, site) for site in "ab"])
    assert set(np.unique(masks)) == {0, 1.25}
    assert_allclose(masks.mean(1), 1, atol=0.01)
    shifted = np.concatenate([masks[:, 1:], masks[:1, :-1]])
    assert np.abs(np.corrcoef(shifted) - np.eye(9)).max() < 0.02
    assert_allclose(apply_dropout(ones[:1], seeds[2:3], 0.2, "a")[0], masks[2])


def test_wrong_shapes_name_the_argument():
    q = jnp.zeros((6, 2, 4))
    with pytest.raises(ValueError, match="gate must be"):
        paga_attention(q, q, q, jnp.zeros((2, 6)))
    with pytest.raises(ValueError, match="positions must be"):
        physics_prior(jnp.arange(6), 1.0, jnp.zeros((5, 2)))
