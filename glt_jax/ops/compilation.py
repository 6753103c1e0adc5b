"""Helpers that control how XLA fuses, orders and batches a computation."""

import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax.experimental.xla_metadata import set_xla_metadata

from glt_jax.ops.backend import get_backend
from glt_jax.ops.padding import pad_rows


def fuse_on_cpu[Function: Callable[..., Any]](function: Function) -> Function:
    """On CPU, compiles ``function`` and its loops into one kernel.

    Loop steps then cost no dispatch, and the results are stored rather than
    recomputed by each consumer. This hint is an XLA internal. It needs a
    function of arrays that returns at least two arrays and calls no other
    function with this decorator: otherwise large inputs fail to link.
    """
    compiled = jax.jit(function)

    def call_with_hint(*args: Any) -> Any:
        return set_xla_metadata(compiled(*args), xla_cpu_small_call="true", inlineable="false")

    @jax.custom_jvp
    @functools.wraps(function)
    def dispatch_call(*args: Any) -> Any:
        if get_backend().is_gpu:
            return compiled(*args)
        return jax.lax.platform_dependent(*args, cpu=call_with_hint, default=compiled)

    # The hint on a differentiated function aborts the compiler.
    dispatch_call.defjvp(functools.partial(jax.jvp, compiled))
    return cast(Function, dispatch_call)


def reduce_pairwise(
    combine: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array
) -> jax.Array:
    """Reduces the first axis pairwise, in an order that is independent of the other axes' sizes."""
    while len(x) > 1:
        pair_count = len(x) // 2
        combined = combine(x[:pair_count], x[pair_count : 2 * pair_count])
        x = jnp.concatenate([combined, x[-1:]]) if len(x) % 2 else combined
    return x[0]


def map_chunks[Rows, Result](function: Callable[[Rows], Result], rows: Rows, size: int) -> Result:
    """Applies a batched ``function`` to one chunk at a time, so its working set stays in cache.

    Unlike ``lax.map`` with a batch size, it pads a partial last chunk and compiles one shape.

    Args:
        function: Maps a tree of ``[size, ...]`` arrays to a tree of ``[size, ...]`` arrays.
        rows: A tree of arrays, each ``[row_count, ...]``.
        size: The maximum number of rows in a chunk.

    Returns:
        The results of ``function``, each ``[row_count, ...]``.
    """
    row_count = len(jax.tree.leaves(rows)[0])
    if row_count <= size:
        return function(rows)

    def split_into_chunks(x: jax.Array) -> jax.Array:
        padded = pad_rows(x, size)
        return padded.reshape(len(padded) // size, size, *x.shape[1:])

    chunks = jax.lax.map(function, jax.tree.map(split_into_chunks, rows))
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2)[:row_count], chunks)
