"""Masks, biases, Flax's layers, the blockwise form, and the prior's time types."""

import datetime
import functools
from zoneinfo import ZoneInfo

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import glt_jax as glt
from tests import reference

RNG = np.random.default_rng(0)
Q, K, V = RNG.normal(size=(3, 2, 7, 3, 4)).astype("f4")
GATE = RNG.random((2, 7, 3), "f4")
BIAS = RNG.normal(size=(2, 3, 7, 7)).astype("f4")
MASK = RNG.random((2, 1, 7, 7)) < 0.6
MASK[0, 0, 2] = False  # A query with no allowed key.


@pytest.mark.parametrize(
    ("query_count", "options"),
    [
        (7, {"bias": BIAS, "mask": MASK, "is_causal": True}),
        (5, {"bias": BIAS[0, :, :1], "mask": MASK[:, :, :1], "is_causal": True}),
    ],
)
def test_both_forms_equal_jaxs_attention_on_gated_queries(query_count, options):
    def attend_with_jax(q, k, v, gate):
        return jax.nn.dot_product_attention(q * gate[..., None], k, v, **options)

    def attend_with_weights(*arrays):
        return glt.paga_attention(*arrays, **options)[0]

    attend_in_blocks = functools.partial(glt.blockwise_paga_attention, block_size=3, **options)

    @jax.jit
    def compute_outputs_and_gradients(*arrays):
        functions = (attend_with_jax, attend_with_weights, attend_in_blocks)
        results = [jax.vjp(function, *arrays) for function in functions]
        return [(output, apply_vjp(V[:, :query_count])) for output, apply_vjp in results]

    results = compute_outputs_and_gradients(Q[:, :query_count], K, V, GATE[:, :query_count])
    chex.assert_trees_all_close(*results, atol=1e-5)


def test_the_blockwise_forms_memory_is_linear():
    def compute_loss(q, gate, key_mask):
        return glt.blockwise_paga_attention(q, q, q, gate, mask=key_mask, is_causal=True).sum()

    def measure_temporary_bytes(length):
        arrays = (np.ones((length, 2, 4), "f4"), np.ones((length, 2), "f4"), np.ones(length, bool))
        compiled = jax.jit(jax.grad(compute_loss, (0, 1))).lower(*arrays).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert measure_temporary_bytes(4096) < 8.5 * measure_temporary_bytes(512)


def test_linens_layer_computes_paga_with_its_own_mask():
    x = Q.reshape(2, 7, 12)
    attention_fn = glt.make_paga_attention_fn(GATE, nn.dot_product_attention)
    layer = nn.MultiHeadAttention(3, attention_fn=attention_fn, use_bias=False)
    projection, output = {"kernel": np.eye(12).reshape(12, 3, 4)}, np.eye(12).reshape(3, 4, 12)
    params = dict.fromkeys(("query", "key", "value"), projection) | {"out": {"kernel": output}}

    @jax.jit
    def apply_layer(x):
        mask = nn.make_causal_mask(x[..., 0])
        variables = {"params": params}
        return layer.apply(variables, x, mask=mask, sow_weights=True, mutable="intermediates")

    actual, collections = jax.device_get(apply_layer(x))
    (weights,) = collections["intermediates"]["attention_weights"]
    # A causal query attends to its own prefix.
    expected, expected_weights = reference.compute_attention(*[Q[1, :5]] * 3, GATE[1, :5])
    assert_allclose(actual[1, 4], expected[4].ravel(), atol=1e-5)
    assert_allclose(weights[1, :, 4, :5], expected_weights[:, 4], atol=1e-6)


@pytest.mark.parametrize("normalise", [True, False])
def test_the_loss_of_a_padded_sequence_is_that_of_the_unpadded_one(normalise):
    is_valid = np.arange(7) < np.array([[4], [0]])
    mask = (is_valid[:, :, None] & is_valid[:, None, :])[:, None]
    weights = np.where(mask, np.abs(BIAS), np.nan)
    prior = weights[:, 0].mT
    compute_loss = functools.partial(glt.physics_loss, normalise=normalise, mask=mask)
    losses, gradients = jax.jit(
        lambda *arrays: (compute_loss(*arrays), jax.jacrev(compute_loss, (0, 1))(*arrays))
    )(weights, prior)
    target = prior[0, :4, :4] / (prior[0, :4, :4].sum(1, keepdims=True) if normalise else 1)
    assert_allclose(losses, [np.square(weights[0, :, :4, :4] - target).mean(), 0], rtol=1e-5)
    chex.assert_tree_all_finite(jax.device_get(gradients))


def test_the_causal_loss_covers_only_past_keys():
    weights, prior = np.float32([[[1, 0], [0.5, 0.5]]]), np.float32([[3, 1], [1, 3]])
    loss = jax.jit(functools.partial(glt.physics_loss, is_causal=True))(weights, prior)
    assert_allclose(loss, (0 + 0.25**2 + 0.25**2) / 3)


MINUTES = np.array([60, 0, 250])
MINUTE = np.timedelta64(1, "m")
# The clocks go forward between the first two times and the third.
UTC_TIMES = pd.Timestamp("2026-03-28 23:00", tz="UTC") + pd.to_timedelta(MINUTES, "min")
LOCAL_TIMES = UTC_TIMES.tz_convert(ZoneInfo("Europe/Berlin"))
TIMES = {
    "uint8": (MINUTES.astype("u1"), 100),
    "int8": ((MINUTES - 125).astype("i1"), 100),
    "uint64": (MINUTES.astype("u8") + 2**63, 100),
    "epoch_nanoseconds": (UTC_TIMES.as_unit("ns").asi8, np.int64(6 * 10**12)),
    "datetime64": (np.datetime64("2026-01-01", "ns") + MINUTES * MINUTE, 100 * MINUTE),
    "timedelta64": (MINUTES * MINUTE, np.timedelta64(6000, "s")),
    "pandas": (pd.Series(LOCAL_TIMES), pd.Timedelta("100min")),
    "datetime": (list(LOCAL_TIMES.to_pydatetime()), datetime.timedelta(minutes=100)),
}


@pytest.mark.parametrize("name", TIMES)
def test_the_prior_is_the_same_for_every_type_of_time(name):
    times, tau = TIMES[name]
    expected = np.exp(-np.abs(np.subtract.outer(MINUTES, MINUTES)) / 100)
    assert_allclose(glt.physics_prior(times, tau), expected, rtol=1e-6)
    if name in ("uint8", "int8"):
        assert_allclose(jax.jit(glt.physics_prior)(times, tau), expected, rtol=1e-6)


def test_the_prior_resolves_short_lags_in_a_long_span():
    prior = np.asarray(glt.physics_prior(np.array([0, 1.7e9, 1.7e9 + 1]), 1.0))
    assert_allclose(prior[1], [0, 1, np.exp(-1)], rtol=1e-6)


def test_the_prior_takes_unsigned_positions():
    positions = np.uint8([[0], [16], [1]])  # 16 squared is 0 in uint8.
    prior = jax.jit(glt.physics_prior)(np.zeros(3), 1.0, positions, 2.0)
    assert_allclose(prior, [[1, 0, 1], [0, 1, 0], [1, 0, 1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: glt.paga_attention(Q, K, V, GATE, mask=MASK * 1.0), "mask must be boolean"),
        (lambda: glt.paga_attention(Q, K, V, GATE, mask=MASK[:, 0, 0]), "mask must broadcast"),
        (lambda: glt.paga_attention(Q[:, :1], K, V, None, bias=BIAS), "bias must broadcast"),
        (lambda: glt.blockwise_paga_attention(Q, K, V, GATE, block_size=0), "block_size must"),
        (lambda: glt.physics_loss(BIAS, BIAS[:, 0], mask=MASK[..., :3]), "mask must broadcast"),
        (lambda: glt.make_paga_attention_fn(GATE.mT, jnp.add)(Q, K), "gate must be"),
        (lambda: glt.physics_prior(UTC_TIMES, 4.0), "tau must be a duration"),
        (lambda: glt.physics_prior(MINUTES, MINUTE), "tau must be a number"),
    ],
)
def test_an_invalid_argument_is_named(call, message):
    with pytest.raises(ValueError, match=f"^{message}"):
        call()
