"""Dropout whose mask depends only on an example's seed, not on its batch or device."""

import math
import zlib

import jax
import jax.numpy as jnp
import numpy as np


def apply_dropout(
    x: jax.Array, seeds: jax.Array | None, rate: float, site: str, batch_axis: int = 0
) -> jax.Array:
    """Zeroes a fraction ``rate`` of ``x`` and scales the rest by ``1 / (1 - rate)``.

    The mask is an integer hash of the seed and the element's index. Its few multiplications fuse
    into the neighbouring operations, so the mask is never stored.

    Args:
        x: Any array with a batch axis.
        seeds: ``[batch]`` of uint32, or None to disable dropout.
        rate: The probability that an element is zeroed.
        site: A name that makes this mask independent of the model's other masks. It is hashed,
            so changing it changes the results of training.
        batch_axis: The batch axis of ``x``.

    Returns:
        An array with the shape and dtype of ``x``.
    """
    if seeds is None or rate == 0:
        return x
    example_shape = (*x.shape[:batch_axis], 1, *x.shape[batch_axis + 1 :])
    index = jnp.arange(math.prod(example_shape), dtype=jnp.uint32).reshape(example_shape)
    seeds = jnp.expand_dims(seeds, [axis for axis in range(x.ndim) if axis != batch_axis])
    bits = (index * np.uint32(0x9E3779B1)) ^ seeds ^ np.uint32(zlib.crc32(site.encode()))
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    is_kept = bits >= np.uint32(rate * 2**32)
    return x * jnp.where(is_kept, 1 / (1 - rate), 0).astype(x.dtype)
