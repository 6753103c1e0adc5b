"""The adaptive window and its rules: Eq. 13 to 15."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from glt_jax.ops.shapes import check_shapes

_JUMP_SHARPNESS = 8.0


def soft_window(length: ArrayLike, offset: ArrayLike, sigma: ArrayLike, size: int) -> jax.Array:
    """Eq. 13: a Gaussian window centred ``offset + length / 2`` steps ago.

    Args:
        length: The window's length in steps, ``[...]``.
        offset: The number of steps between its end and the newest sample, ``[...]``.
        sigma: The Gaussian's standard deviation in steps, ``[...]``.
        size: The number of steps to weight.

    Returns:
        ``[..., size]``, newest sample last.
    """
    return jnp.exp(compute_log_window(length, offset, sigma, size))


def compute_log_window(
    length: ArrayLike, offset: ArrayLike, sigma: ArrayLike, size: int
) -> jax.Array:
    """Returns the logarithm of `soft_window`, which stays finite where the window underflows."""
    check_shapes(length=(length, "..."), offset=(offset, "..."), sigma=(sigma, "..."))
    length, offset, sigma = (x[..., None] for x in jnp.broadcast_arrays(length, offset, sigma))
    dtype = jnp.result_type(length, offset, sigma, float)
    age = jax.lax.broadcast(jnp.arange(size - 1, -1, -1, dtype=dtype), length.shape[:-1])
    return -jnp.square((age - offset - length / 2) / sigma) / 2


def weight_inputs(x: jax.Array, window: jax.Array, feature_weights: jax.Array) -> jax.Array:
    """Eq. 14 with the time axis kept: ``window[t] * feature_weights[j] * x[t, j]``.

    Args:
        x: ``[..., n, features]``.
        window: The weight of each step, ``[..., n]``.
        feature_weights: ``[..., features]``.

    Returns:
        ``[..., n, features]``.
    """
    return x * window[..., :, None] * feature_weights[..., None, :]


def jump_rule(
    length: jax.Array, rise: jax.Array, valve_change: jax.Array, longest: float
) -> jax.Array:
    """Blends ``length`` towards ``longest`` when concentration jumps and no valve moved.

    Args:
        length: The window length in steps, ``[...]``.
        rise: The newest change as a multiple of the jump threshold, ``[...]``. At 1, the result
            is halfway between ``length`` and ``longest``.
        valve_change: 1 where a valve moved, else 0, ``[...]``.
        longest: The maximum window length in steps.

    Returns:
        The adjusted length in steps, ``[...]``.
    """
    blend = jax.nn.sigmoid(_JUMP_SHARPNESS * (rise - 1)) * (1 - valve_change)
    return length + blend * (longest - length)


def cold_rule(
    length: jax.Array, temperature: jax.Array, threshold: float, gain: float, longest: float
) -> jax.Array:
    """Eq. 15: ``min(longest, length + gain * max(0, threshold - temperature))``.

    Args:
        length: The window length in steps, ``[...]``.
        temperature: The ambient temperature, ``[...]``.
        threshold: The temperature below which the window lengthens, in the same unit.
        gain: The steps added for each degree below ``threshold``.
        longest: The maximum window length in steps.

    Returns:
        The adjusted length in steps, ``[...]``.
    """
    return jnp.minimum(longest, length + gain * jax.nn.relu(threshold - temperature))
