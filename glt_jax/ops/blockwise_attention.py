"""PAGA in memory that is linear in the sequence length."""

import jax
import jax.numpy as jnp

from glt_jax.ops.attention import check_attention_arguments, paga_attention
from glt_jax.ops.masks import combine_masks


def blockwise_paga_attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    gate: jax.Array | None,
    *,
    bias: jax.Array | None = None,
    mask: jax.Array | None = None,
    is_causal: bool = False,
    block_size: int = 64,
) -> jax.Array:
    """Computes the output of `paga_attention`, without its weights, in memory linear in n.

    It attends with one block of queries at a time, and the backward pass recomputes each block's
    weights. ``bias`` and ``mask`` are never broadcast, so give them a query axis of size 1 where
    possible.

    Args:
        q: Queries, ``[..., queries, heads, d]``.
        k: Keys, ``[..., n, heads, d]``.
        v: Values, ``[..., n, heads, dv]``.
        gate: ``[..., queries, heads]``, or None for plain attention.
        bias: As in `paga_attention`.
        mask: As in `paga_attention`.
        is_causal: As in `paga_attention`.
        block_size: The maximum number of queries in a block.

    Returns:
        ``[..., queries, heads, dv]``.
    """
    check_attention_arguments(q, k, v, gate, bias, mask)
    if block_size < 1:
        raise ValueError(f"block_size must be at least 1, got {block_size}.")
    query_count, key_count = q.shape[-3], k.shape[-3]
    if query_count <= block_size:
        return paga_attention(q, k, v, gate, bias=bias, mask=mask, is_causal=is_causal)[0]

    @jax.checkpoint
    def attend_block(query_indices: jax.Array) -> jax.Array:
        def select_queries(x: jax.Array | None) -> jax.Array | None:
            if x is None or jnp.ndim(x) < 2 or x.shape[-2] == 1:
                return x
            return jnp.take(x, query_indices, axis=-2)

        output, _ = paga_attention(
            jnp.take(q, query_indices, axis=-3),
            k,
            v,
            select_queries(gate),
            bias=select_queries(bias),
            mask=combine_masks(select_queries(mask), is_causal, query_indices, key_count),
        )
        return jnp.moveaxis(output, -3, 0)

    # A partial last block repeats the last query.
    padded_count = query_count + -query_count % block_size
    indices = jnp.minimum(jnp.arange(padded_count), query_count - 1).reshape(-1, block_size)
    outputs = jax.lax.collapse(jax.lax.map(attend_block, indices), 0, 2)
    return jnp.moveaxis(outputs[:query_count], 0, -3)
