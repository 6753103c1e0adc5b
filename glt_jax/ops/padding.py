"""Zero padding at the end of an axis."""

import jax
import jax.numpy as jnp
import numpy as np


def pad_axis(x: jax.Array, size: int, axis: int = 1) -> jax.Array:
    """Appends zeros to ``axis`` until it has ``size`` entries."""
    padding = [(0, 0)] * x.ndim
    padding[axis] = (0, size - x.shape[axis])
    return jnp.pad(x, padding)


def pad_rows[Array: (jax.Array, np.ndarray)](rows: Array, multiple: int) -> Array:
    """Appends rows of zeros until ``multiple`` divides the row count.

    A NumPy array stays on the host, and so keeps its float64 precision.
    """
    padding = [(0, -len(rows) % multiple)] + [(0, 0)] * (rows.ndim - 1)
    return rows.__array_namespace__().pad(rows, padding)
