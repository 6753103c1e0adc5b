"""PyEMD's default rule for when sifting stops, on ``[time, lanes]``."""

import jax
import jax.numpy as jnp

from glt_jax.ops.compilation import reduce_pairwise

# PyEMD 1.10's defaults.
MAX_SIFTS = 999
_MIN_ENERGY = 1e-10
_MAX_SCALED_VARIANCE = 0.001
_MAX_RELATIVE_CHANGE = 0.2
_MAX_ENERGY_RATIO = 0.2


def _find_extrema(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns whether each interior sample is a maximum, and whether it is a minimum."""
    is_rising = x[1:] > x[:-1]
    return is_rising[:-1] & ~is_rising[1:], ~is_rising[:-1] & is_rising[1:]


def count_extrema(x: jax.Array) -> jax.Array:
    """Maps ``[n, lanes]`` to the number of interior extrema, ``[lanes]``."""
    is_maximum, is_minimum = _find_extrema(x)
    return (is_maximum | is_minimum).sum(0)


def _count_zero_crossings(x: jax.Array) -> jax.Array:
    """Counts the changes of sign, and each run of zeros once."""
    signs = jnp.sign(x)
    starts_zero_run = (signs[1:] == 0) & (signs[:-1] != 0)
    return ((signs[1:] * signs[:-1] < 0) | starts_zero_run).sum(0) + (signs[0] == 0)


def _sum_squares(x: jax.Array) -> jax.Array:
    return reduce_pairwise(jnp.add, jnp.square(x))


def has_converged(previous: jax.Array, mode: jax.Array) -> jax.Array:
    """Returns whether each lane stops after the sift that turned ``previous`` into ``mode``.

    It stops if ``previous`` has no maximum below zero and no minimum above it, the sift changed
    little by any of three measures, and the counts of extrema and zero crossings of ``mode``
    differ by at most one.

    Args:
        previous: ``[n, lanes]``.
        mode: ``[n, lanes]``.

    Returns:
        ``[lanes]``.
    """
    is_maximum, is_minimum = _find_extrema(previous)
    interior = previous[1:-1]
    has_wrong_sign = ((is_maximum & (interior < 0)) | (is_minimum & (interior > 0))).any(0)
    change = mode - previous
    change_energy = _sum_squares(change)
    is_change_small = (
        (change_energy / jnp.ptp(previous, axis=0) < _MAX_SCALED_VARIANCE)
        | (_sum_squares(change / mode) < _MAX_RELATIVE_CHANGE)
        | (change_energy / _sum_squares(previous) < _MAX_ENERGY_RATIO)
    )
    is_oscillation = jnp.abs(count_extrema(mode) - _count_zero_crossings(mode)) <= 1
    return ~has_wrong_sign & (_sum_squares(mode) >= _MIN_ENERGY) & is_change_small & is_oscillation
