"""Written-out gradients under every order of JAX's transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from glt_jax import paga_attention
from glt_jax.ops.derivatives import attach_gradient

X, Y = np.random.default_rng(0).normal(size=(2, 4, 4)).astype("f4")


def multiply_sine(x, y):
    return jnp.sin(x) * y


def test_only_reverse_mode_uses_the_written_out_gradient():
    function = attach_gradient(
        lambda x: 2 * x, lambda x: (2 * x, None), lambda _, d_output: (7 * d_output,)
    )
    assert jax.grad(function)(1.0) == 7
    assert jax.grad(lambda x: jax.jit(jax.vmap(function))(x).sum())(np.ones(1)) == 7
    assert jax.jvp(function, (1.0,), (1.0,))[1] == 2


def test_nested_transformations_equal_plain_differentiation():
    with_gradient = attach_gradient(
        multiply_sine,
        lambda x, y: (multiply_sine(x, y), (jnp.cos(x) * y, jnp.sin(x))),
        lambda slopes, d_output: (slopes[0] * d_output, slopes[1] * d_output),
    )

    def compute_derivatives(function):
        def compute_loss(x):
            # One argument is shared by the batch, and the other is mapped on its second axis.
            mapped = jax.checkpoint(jax.vmap(function, (None, 1)))
            result, _ = jax.lax.scan(lambda y, row: (mapped(row, y), None), Y, x[None].repeat(2, 0))
            return jnp.square(result).sum()

        modes = (jax.jacfwd, jax.jacrev)
        hessians = [outer(inner(compute_loss))(X[0]) for outer in modes for inner in modes]
        return hessians, jax.linearize(compute_loss, X[0])[1](Y[0])

    actual, expected = jax.jit(
        lambda: (compute_derivatives(with_gradient), compute_derivatives(multiply_sine))
    )()
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=1e-6)


def test_attentions_forward_mode_and_hessian_equal_those_of_jaxs():
    def compute_derivatives(attend):
        def compute_loss(x):
            return jnp.square(attend(x, x, x)).sum()

        x = X.reshape(4, 2, 2)
        return jax.jacfwd(compute_loss)(x), jax.hessian(compute_loss)(x)

    functions = (lambda *arrays: paga_attention(*arrays, None)[0], jax.nn.dot_product_attention)
    results = jax.jit(lambda: list(map(compute_derivatives, functions)))()
    chex.assert_trees_all_close(*results, atol=1e-4)


@pytest.mark.parametrize("dtypes", [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_gradients_keep_their_arguments_dtypes(dtypes):
    q, k = (x.reshape(4, 2, 2).astype(dtype) for x, dtype in zip((X, Y), dtypes, strict=True))

    @jax.grad
    def compute_gradients(arrays):
        return jnp.square(paga_attention(*arrays, None)[0]).sum()

    arrays = (q, k, q)
    widened = [array.astype("f4") for array in arrays]
    actual, expected = jax.jit(lambda *trees: list(map(compute_gradients, trees)))(arrays, widened)
    for array, gradient, expected_gradient in zip(arrays, actual, expected, strict=True):
        assert gradient.dtype == array.dtype
        assert_allclose(np.float32(gradient), expected_gradient, atol=0.03, rtol=0.02)
