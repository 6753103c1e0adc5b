"""Runs a compiled function over many rows, one block at a time, on every core."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from glt_jax.ops.backend import bind_contexts, get_backend, get_core_count


def map_blocks[Tree](
    function: Callable[[np.ndarray], Tree], row_count: int, block_size: int
) -> Tree:
    """Calls ``function`` on blocks of the indices ``0 .. row_count - 1``, from a thread pool.

    Args:
        function: Maps row indices, ``[block_size]``, to a tree of arrays with a row for each.
        row_count: The total number of rows.
        block_size: The number of indices in each call. A partial last block repeats its last
            index, so that one shape is compiled. A single block is not padded.

    Returns:
        The same tree of NumPy arrays, each ``[row_count, ...]``.
    """
    if row_count <= block_size:
        return jax.device_get(function(np.arange(row_count)))

    def compute_block(start: int) -> Tree:
        return function(np.minimum(np.arange(start, start + block_size), row_count - 1))

    first_block = compute_block(0)  # Compiles once, before the threads start.
    results = jax.tree.map(lambda x: np.empty((row_count, *x.shape[1:]), x.dtype), first_block)

    @bind_contexts
    def fill_block(start: int) -> None:
        block = first_block if start == 0 else compute_block(start)
        for result, leaf in zip(jax.tree.leaves(results), jax.tree.leaves(block), strict=True):
            result[start : start + block_size] = np.asarray(leaf)[: row_count - start]

    # Each concurrent call allocates temporary memory, and one block saturates a GPU.
    thread_count = 1 if get_backend().is_gpu else get_core_count()
    with ThreadPoolExecutor(thread_count) as pool:
        list(pool.map(fill_block, range(0, row_count, block_size)))
    return results
