"""Attention masks, which are True where a query may attend to a key."""

import jax
import jax.numpy as jnp

from glt_jax.ops.shapes import check_broadcast


def check_mask(mask: jax.Array | None, weights_shape: tuple[int, ...]) -> None:
    """Raises a ValueError unless ``mask`` is None, or boolean and broadcasts with the weights."""
    if mask is not None and jnp.result_type(mask) != jnp.bool_:
        raise ValueError(
            f"mask must be boolean, got {jnp.result_type(mask)}. "
            "For a mask of zeros and ones, pass mask.astype(bool)."
        )
    check_broadcast("mask", mask, weights_shape, "heads, queries, n")


def combine_masks(
    mask: jax.Array | None, is_causal: bool, query_indices: jax.Array, key_count: int
) -> jax.Array | None:
    """Returns ``mask``, with the keys after each query also excluded if ``is_causal``.

    Args:
        mask: Broadcasts with ``[..., heads, queries, key_count]``. None allows every key.
        is_causal: Whether query i may attend only to keys 0 to i.
        query_indices: Each query's index in its sequence, ``[queries]``.
        key_count: The number of keys.
    """
    if not is_causal:
        return mask
    causal_mask = jnp.arange(key_count)[None] <= query_indices[:, None]
    return (
        causal_mask if mask is None else jnp.logical_and(*jnp.broadcast_arrays(mask, causal_mask))
    )
