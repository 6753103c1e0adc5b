"""Standard building blocks, in the forms that XLA compiles best."""

import jax
import jax.numpy as jnp

from glt_jax.ops.backend import get_backend
from glt_jax.ops.derivatives import attach_gradient

# A minimax fit of tanh(x) / x as a ratio of polynomials in x^2, to a relative error of 2e-8.
_TANH_LIMIT = 8.5
_TANH_NUMERATOR = (1.433303741e-08, 2.129939373e-05, 0.003537079118, 0.1341585994, 1.0)
_TANH_DENOMINATOR = (8.171893562e-07, 0.000335377331, 0.02603449324, 0.4674918619, 1.0)
_NORM_EPSILON = 1e-6


def tanh(x: jax.Array) -> jax.Array:
    """``jnp.tanh`` to within float32 rounding. The CPU path's form is several times as fast."""
    if x.dtype != jnp.float32 or get_backend().is_gpu:
        return jnp.tanh(x)
    x = jnp.clip(x, -_TANH_LIMIT, _TANH_LIMIT)
    numerator = x * _evaluate_polynomial(_TANH_NUMERATOR, x * x)
    return numerator / _evaluate_polynomial(_TANH_DENOMINATOR, x * x)


def _evaluate_polynomial(coefficients: tuple[float, ...], x: jax.Array) -> jax.Array:
    """Uses Horner's method. ``coefficients`` starts with the highest degree."""
    total = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def sigmoid(x: jax.Array) -> jax.Array:
    """Computes the logistic function through `tanh`."""
    return 0.5 + 0.5 * tanh(0.5 * x)


def widen_to_float32(x: jax.Array) -> jax.Array:
    """Casts a half-precision array to float32, and returns a wider one unchanged."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def softmax(x: jax.Array) -> jax.Array:
    """Computes the softmax over the last axis, in float32 or wider. It stores only its output."""
    return _softmax(widen_to_float32(x)).astype(x.dtype)


def _softmax_forward(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    y = _softmax(x)
    return y, y


def _softmax_backward(y: jax.Array, d_y: jax.Array) -> tuple[jax.Array]:
    return (y * (d_y - (d_y * y).sum(-1, keepdims=True)),)


_softmax = attach_gradient(lambda x: jax.nn.softmax(x), _softmax_forward, _softmax_backward)


def standardise(x: jax.Array) -> jax.Array:
    """Gives the last axis zero mean and unit variance, computed in float32 or wider.

    Its backward pass needs two reductions.
    """
    return _standardise(widen_to_float32(x)).astype(x.dtype)


def _standardise_forward(x: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    centred = x - x.mean(-1, keepdims=True)
    inverse_std = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + _NORM_EPSILON)
    return centred * inverse_std, (centred * inverse_std, inverse_std)


def _standardise_backward(
    residuals: tuple[jax.Array, jax.Array], d_y: jax.Array
) -> tuple[jax.Array]:
    y, inverse_std = residuals
    d_centred = d_y - d_y.mean(-1, keepdims=True) - y * (d_y * y).mean(-1, keepdims=True)
    return (inverse_std * d_centred,)


_standardise = attach_gradient(
    lambda x: _standardise_forward(x)[0], _standardise_forward, _standardise_backward
)


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """``a @ b``. Its gradient is in the form that XLA runs fastest on CPU."""
    batch_shape = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    dtype = jnp.result_type(a, b)
    a = jnp.broadcast_to(a, (*batch_shape, *a.shape[-2:])).astype(dtype)
    b = jnp.broadcast_to(b, (*batch_shape, *b.shape[-2:])).astype(dtype)
    return _matmul(a, b)


def _matmul_forward(a: jax.Array, b: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    return a @ b, (a, b)


def _matmul_backward(
    residuals: tuple[jax.Array, jax.Array], d_y: jax.Array
) -> tuple[jax.Array, jax.Array]:
    a, b = residuals
    d_a = d_y @ b.mT
    d_b = a.mT @ d_y if a.size <= d_y.size else (d_y.mT @ a).mT  # Transposes the smaller operand.
    return d_a, d_b


_matmul = attach_gradient(lambda a, b: a @ b, _matmul_forward, _matmul_backward)
