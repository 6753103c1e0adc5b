"""Local extrema of ``[time, lanes]``, stored as one bit for each sample.

The envelope axis holds the maxima, then the minima as maxima of the negated signal. A plateau
counts as one extremum, so maxima and minima always alternate.
"""

import jax
import jax.numpy as jnp
import numpy as np

from glt_jax.ops.backend import get_backend
from glt_jax.ops.ceemdan.spline_ends import Knot
from glt_jax.ops.compilation import fuse_on_cpu, reduce_pairwise

_WORD_BITS = 32
_OUTER_EXTREMUM_COUNT = 3


def _stack_with_negation(x: jax.Array) -> jax.Array:
    """Maps ``[n, lanes]`` to ``[n, envelope, lanes]``, which holds ``x`` and ``-x``."""
    return x[:, None] * jnp.array([[[1], [-1]]], x.dtype)


@fuse_on_cpu
def mark_extrema(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Marks the interior extrema of each lane.

    Args:
        x: ``[n, lanes]``.

    Returns:
        ``x`` padded to ``[32 * words + 2, lanes]``, and a uint32 bit mask of its extrema,
        ``[words, envelope, lanes]``. Bit b of word w marks sample ``32 * w + b + 1``.
    """
    word_count = -(-len(x) // _WORD_BITS)
    padded = jnp.pad(x, ((0, word_count * _WORD_BITS + 2 - len(x)), (0, 0)))
    is_rising = (padded[1:] > padded[:-1]).astype(jnp.uint32)
    shifts = jnp.arange(_WORD_BITS, dtype=jnp.uint32)[:, None]
    shifted = is_rising[:-1].reshape(word_count, _WORD_BITS, -1) << shifts
    if get_backend().is_gpu:  # A reduction would cost a transpose and a separate kernel.
        rising_before = reduce_pairwise(jnp.bitwise_or, shifted.swapaxes(0, 1))
    else:
        rising_before = shifted.sum(1, dtype=jnp.uint32)
    rising_after = (rising_before >> 1) | (is_rising[_WORD_BITS::_WORD_BITS] << (_WORD_BITS - 1))
    is_interior = np.arange(word_count * _WORD_BITS) < len(x) - 2
    interior_bits = np.packbits(is_interior, bitorder="little").view("<u4")
    extremum_bits = (rising_before ^ rising_after) & interior_bits[:, None]
    # A maximum follows a rise. Inverting the bits selects the minima.
    inversion = np.array([[[0], [2**_WORD_BITS - 1]]], np.uint32)
    return padded, extremum_bits[:, None] & (rising_before[:, None] ^ inversion)


@fuse_on_cpu
def _locate_outer_extrema(x: jax.Array, extremum_bits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns distances from each end and indices into ``x.ravel()``.

    Both are ``[3, end, envelope, lanes]``. An absent extremum has an infinite distance.
    """
    last_index = len(x) - 1
    lane_count = x.shape[1]
    word_numbers = np.arange(1, len(extremum_bits) + 1, dtype=np.int32)
    word_end = _WORD_BITS * word_numbers[:, None, None, None]
    is_start = np.array([True, False]).reshape(1, 2, 1, 1)

    def pop_nearest(remaining: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        # The start takes each word's lowest set bit, and the end its highest.
        leading_zeros = jax.lax.clz(jnp.where(is_start, remaining & -remaining, remaining))
        index = word_end - leading_zeros.astype(jnp.int32)
        distance = jnp.where(
            remaining == 0, last_index, jnp.where(is_start, index, last_index - index)
        )
        nearest = reduce_pairwise(jnp.minimum, distance)
        highest_bit = np.uint32(2 ** (_WORD_BITS - 1))
        nearest_bit = jnp.where(distance == nearest[None], highest_bit >> leading_zeros, 0)
        return remaining & ~nearest_bit, nearest

    bits_by_end = jnp.stack([extremum_bits, extremum_bits], axis=1)
    _, distance = jax.lax.scan(
        pop_nearest, bits_by_end, length=_OUTER_EXTREMUM_COUNT, unroll=get_backend().is_gpu
    )
    index = jnp.where(is_start, distance, last_index - distance)
    position = jnp.where(distance < last_index, distance.astype(x.dtype), jnp.inf)
    return position, index * lane_count + jnp.arange(lane_count, dtype=jnp.int32)[None, None, None]


@fuse_on_cpu
def _gather_outer_values(x: jax.Array, flat_index: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the values at ``flat_index``, and the end samples for both envelopes."""
    values = x.ravel().at[flat_index].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return values, _stack_with_negation(jnp.stack([x[0], x[-1]]))


def find_outer_extrema(x: jax.Array, extremum_bits: jax.Array) -> tuple[Knot, jax.Array]:
    """Finds the three maxima and the three minima that are nearest to each end.

    Args:
        x: ``[n, lanes]``.
        extremum_bits: ``[words, envelope, lanes]``, from `mark_extrema`.

    Returns:
        The extrema, ``[3, end, envelope, lanes]``, with positions measured inwards from their
        end, and the values of the end samples, ``[end, envelope, lanes]``.
    """
    position, flat_index = _locate_outer_extrema(x, extremum_bits)
    values, end_values = _gather_outer_values(x, flat_index)
    return Knot(position, values * jnp.array([1, -1], x.dtype).reshape(1, 1, 2, 1)), end_values


def find_pair_extrema(padded: jax.Array, extremum_bits: jax.Array, pair_count: int) -> Knot:
    """Finds the extremum in each pair of samples: (1, 2), (3, 4) and so on.

    Args:
        padded: The padded signal from `mark_extrema`.
        extremum_bits: ``[words, envelope, lanes]``, from `mark_extrema`.
        pair_count: The number of pairs.

    Returns:
        ``[pair_count, envelope, lanes]``. The position is 0 where a pair has no extremum.
    """
    shifts = jnp.arange(0, _WORD_BITS, 2, dtype=jnp.uint32)[:, None, None]
    pair_bits = ((extremum_bits[:, None] >> shifts) & 0b11).reshape(-1, *extremum_bits.shape[1:])
    offset = pair_bits[:pair_count].astype(jnp.int32)  # 1 or 2 for either sample, 0 for neither
    position = jnp.where(
        offset > 0, 2 * jnp.arange(pair_count, dtype=jnp.int32)[:, None, None] + offset, 0
    )
    left = _stack_with_negation(padded[1 : 2 * pair_count + 1 : 2])
    right = _stack_with_negation(padded[2 : 2 * pair_count + 2 : 2])
    return Knot(position.astype(padded.dtype), jnp.where(left > right, left, right))
