"""Sifting, the inner loop of empirical mode decomposition, on ``[time, lanes]``.

Every lane is an independent signal and every operation is a select or a multiply-add across
lanes. The spline through the extrema is solved by a masked forward sweep and a masked backward
sweep, with no sorting or compaction. Two neighbouring samples hold at most one maximum and one
minimum, so a sweep takes one step for each pair and serves both envelopes.
"""

from functools import partial
from operator import itemgetter
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp

from glt_jax.ops.backend import get_backend
from glt_jax.ops.ceemdan.extrema import find_outer_extrema, find_pair_extrema, mark_extrema
from glt_jax.ops.ceemdan.spline_ends import (
    EndCondition,
    Knot,
    compute_end_conditions,
    mirror_extrema,
)
from glt_jax.ops.ceemdan.stopping import MAX_SIFTS, has_converged
from glt_jax.ops.compilation import fuse_on_cpu
from glt_jax.ops.derivatives import attach_gradient

# Lanes are padded to whole SIMD vectors, and to a count at which the CPU compiler vectorises.
_VECTOR_WIDTH = 8
_MIN_LANE_COUNT = 40
# Sweep steps in each loop iteration on a GPU. The default buffer of 64 samples is fully unrolled.
_GPU_UNROLL = 32

type _CubicRelation = tuple[jax.Array, jax.Array]  # cubic, cubic_gain
type _ForwardCarry = tuple[Knot, jax.Array, jax.Array]  # knot, slope, slope_gain
type _BackwardCarry = tuple[Knot, jax.Array, jax.Array, jax.Array]  # knot, slope, curvature, cubic


def _select_update(has_knot: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """``where``, written so that it never compiles to a masked store, which is slow on AMD."""
    if get_backend().is_gpu:
        return jnp.where(has_knot, new, old)
    return jnp.where(has_knot, new, 0) + jnp.where(has_knot, 0, old)


def _compute_mean_envelope(knots: Knot, start: EndCondition, end: EndCondition) -> jax.Array:
    """Evaluates the mean of the upper and the lower spline at every sample.

    The forward sweep propagates the linear relations of `EndCondition` from knot to knot. At the
    last knot, the relations from both ends determine ``curvature``, a sixth of the second
    derivative. The backward sweep re-expands the current cubic about each knot.

    Args:
        knots: ``[pairs, envelope, lanes]``, with position 0 where a pair has no knot.
        start: The condition at the first sample, ``[envelope, lanes]``.
        end: The condition at the last sample, ``[envelope, lanes]``.

    Returns:
        ``[2 * pairs, lanes]``.
    """
    unroll = _GPU_UNROLL if get_backend().is_gpu else 1

    def eliminate_knot(carry: _ForwardCarry, knot: Knot) -> tuple[_ForwardCarry, _CubicRelation]:
        previous, slope, slope_gain = carry
        interval = knot.position - previous.position
        pivot = slope_gain + 2 * interval
        has_knot = interval > 0
        inverse = 1 / jnp.where(has_knot, interval * pivot, 1)
        secant = (knot.value - previous.value) * pivot * inverse
        cubic = jnp.where(has_knot, (slope - secant) * inverse, start.cubic)
        cubic_gain = jnp.where(has_knot, (pivot + interval) * inverse, start.cubic_gain)
        next_slope = secant - cubic * interval * interval
        next_slope_gain = interval * (3 - cubic_gain * interval)
        next_carry = (knot, next_slope, next_slope_gain)
        carry = jax.tree.map(partial(_select_update, has_knot), next_carry, carry)
        return carry, (cubic, cubic_gain)

    def substitute_knot(
        carry: _BackwardCarry, step: tuple[Knot, _CubicRelation, jax.Array]
    ) -> tuple[_BackwardCarry, jax.Array]:
        origin, slope, curvature, cubic = carry
        knot, (next_cubic, next_cubic_gain), pair_positions = step
        has_knot = knot.position > 0
        interval = jnp.where(has_knot, origin.position - knot.position, 0)
        origin = jax.tree.map(partial(_select_update, has_knot), knot, origin)
        slope = slope + 3 * interval * (cubic * interval - 2 * curvature)
        curvature = curvature - cubic * interval
        cubic = _select_update(has_knot, next_cubic + next_cubic_gain * curvature, cubic)
        offset = pair_positions[:, None, None] - origin.position
        envelopes = origin.value + offset * (slope + offset * (3 * curvature + offset * cubic))
        # The second envelope is that of the negated signal.
        return (origin, slope, curvature, cubic), (envelopes[:, 0] - envelopes[:, 1]) / 2

    (last_knot, slope, slope_gain), relations = jax.lax.scan(
        eliminate_knot, (start.anchor, start.slope, start.slope_gain), knots, unroll=unroll
    )
    curvature = -(slope + end.slope) / (slope_gain + end.slope_gain)
    positions = jnp.arange(2 * len(knots.position), dtype=curvature.dtype).reshape(-1, 2)
    last_slope = slope + slope_gain * curvature
    last_cubic = -(end.cubic + end.cubic_gain * curvature)
    _, mean = jax.lax.scan(
        substitute_knot,
        (last_knot, last_slope, curvature, last_cubic),
        (knots, relations, positions),
        reverse=True,
        unroll=unroll,
    )
    return mean.reshape(positions.size, -1)


@fuse_on_cpu
def _subtract_mean_envelope(
    x: jax.Array,
    padded: jax.Array,
    extremum_bits: jax.Array,
    end_conditions: EndCondition,
    outer_positions: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Returns ``x`` minus its mean envelope, and whether each lane has the 3 extrema it needs."""
    start = jax.tree.map(itemgetter(0), end_conditions)
    end = jax.tree.map(itemgetter(1), end_conditions)
    extrema = find_pair_extrema(padded, extremum_bits, (len(x) + 1) // 2)
    min_position = start.anchor.position[None]
    max_position = len(x) - 1 - end.anchor.position[None]
    is_between_anchors = (extrema.position >= min_position) & (extrema.position <= max_position)
    knots = Knot(jnp.where(is_between_anchors, extrema.position, 0), extrema.value)
    # Maxima and minima alternate, so a second one of either type implies three extrema.
    has_second = outer_positions[1, 0] < jnp.inf
    return x - _compute_mean_envelope(knots, start, end)[: len(x)], has_second[0] | has_second[1]


def _sift_once(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Runs one iteration. The results are those of `_subtract_mean_envelope`."""
    padded, extremum_bits = mark_extrema(x)
    outer_extrema, end_values = find_outer_extrema(x, extremum_bits)
    near, far = mirror_extrema(outer_extrema, end_values)
    last_index = jnp.asarray(len(x) - 1, x.dtype)
    end_conditions = compute_end_conditions(outer_extrema, near, far, last_index)
    return _subtract_mean_envelope(x, padded, extremum_bits, end_conditions, outer_extrema.position)


def _pad_lanes(x: jax.Array) -> jax.Array:
    lane_count = x.shape[1]
    return jnp.pad(x, ((0, 0), (0, max(-lane_count % _VECTOR_WIDTH, _MIN_LANE_COUNT - lane_count))))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def extract_first_mode(x: jax.Array, sifts: int) -> tuple[jax.Array, jax.Array]:
    """Extracts the first intrinsic mode function of each lane.

    Args:
        x: ``[n, lanes]``.
        sifts: The number of sifting iterations.

    Returns:
        The mode, ``[n, lanes]``, and whether each lane has one, ``[lanes]``. A lane with fewer
        than three extrema in any iteration has none, and its mode is all zeros.
    """

    def run_iteration(_: int, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        mode, has_mode = state
        mode, has_enough_extrema = _sift_once(mode)
        return mode, has_mode & has_enough_extrema

    lane_count = x.shape[1]
    x = _pad_lanes(x)
    mode, has_mode = jax.lax.fori_loop(0, sifts, run_iteration, (x, jnp.ones_like(x[0], bool)))
    return jnp.where(has_mode[None], mode, 0)[:, :lane_count], has_mode[:lane_count]


@extract_first_mode.defjvp
def _compute_first_mode_jvp(
    sifts: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    """A lane with no mode holds infinities, which must not reach the gradient."""
    function = partial(extract_first_mode.fun, sifts=sifts)
    (mode, has_mode), apply_jvp = jax.linearize(function, *primals)
    return (mode, has_mode), apply_jvp(jnp.where(has_mode[None], tangents[0], 0))


class _SiftingState(NamedTuple):
    """The state of `_sift_until_converged`. All but ``iteration`` have a last axis of lanes."""

    iteration: jax.Array
    mode: jax.Array
    sift_counts: jax.Array  # 0 in a lane with no mode.
    is_active: jax.Array


def extract_converged_mode(x: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`extract_first_mode`, with each lane sifted until it meets PyEMD's stopping rule.

    Args:
        x: ``[n, lanes]``.
        offsets: A constant that was subtracted from each lane, ``[lanes]``. The first sift would
            remove it, so it affects only whether the rule stops after that sift.

    Returns:
        As in `extract_first_mode`.
    """
    lane_count = x.shape[1]
    mode, sift_counts = _sift_until_converged(_pad_lanes(x), _pad_lanes(offsets[None]))
    return mode[:, :lane_count], sift_counts[:lane_count] > 0


@jax.custom_jvp
def _sift_until_converged(x: jax.Array, offsets: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the modes, and each lane's number of sifts in the dtype of ``x``."""

    def run_iteration(state: _SiftingState) -> _SiftingState:
        sifted, has_mode = _sift_once(state.mode)
        previous = state.mode + jnp.where(state.iteration == 0, offsets, 0)
        sift_counts = jnp.where(has_mode, state.sift_counts + 1, 0)
        return _SiftingState(
            iteration=state.iteration + 1,
            mode=jnp.where(state.is_active[None], sifted, state.mode),
            sift_counts=jnp.where(state.is_active, sift_counts, state.sift_counts),
            is_active=state.is_active & has_mode & ~has_converged(previous, sifted),
        )

    final = jax.lax.while_loop(
        lambda state: state.is_active.any() & (state.iteration < MAX_SIFTS),
        run_iteration,
        _SiftingState(jnp.int32(0), x, jnp.zeros_like(x[0]), jnp.ones_like(x[0], bool)),
    )
    return jnp.where(final.sift_counts[None] > 0, final.mode, 0), final.sift_counts


@_sift_until_converged.defjvp
def _compute_converged_mode_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[tuple[jax.Array, jax.Array], tuple[jax.Array, jax.Array]]:
    """Holds each lane's number of sifts constant."""
    mode, sift_counts = _sift_until_converged(*primals)
    replay = partial(_replay_sifts_with_gradient, sift_counts=sift_counts)
    _, d_mode = jax.jvp(replay, primals[:1], tangents[:1])
    d_mode = jnp.where(sift_counts[None] > 0, d_mode, 0)
    return (mode, sift_counts), (d_mode, jnp.zeros_like(sift_counts))


def _replay_sifts(x: jax.Array, sift_counts: jax.Array) -> jax.Array:
    """Sifts each lane of ``x`` the given number of times."""

    def run_iteration(iteration: jax.Array, mode: jax.Array) -> jax.Array:
        return jnp.where(iteration < sift_counts[None], _sift_once(mode)[0], mode)

    return cast(jax.Array, jax.lax.fori_loop(0, sift_counts.max().astype(int), run_iteration, x))


def _backpropagate_sifts(
    arguments: tuple[jax.Array, jax.Array], d_mode: jax.Array
) -> tuple[jax.Array, None]:
    """A loop of unknown length cannot store its states, so each is recomputed from the input."""
    x, sift_counts = arguments
    iteration_count = sift_counts.max().astype(int)

    def run_iteration(index: jax.Array, d_mode: jax.Array) -> jax.Array:
        iteration = iteration_count - 1 - index
        mode = _replay_sifts(x, jnp.minimum(sift_counts, iteration))
        _, apply_vjp, _ = jax.vjp(_sift_once, mode, has_aux=True)
        return jnp.where(iteration < sift_counts[None], apply_vjp(d_mode)[0], d_mode)

    return jax.lax.fori_loop(0, iteration_count, run_iteration, d_mode), None


_replay_sifts_with_gradient = attach_gradient(
    _replay_sifts, lambda *arguments: (_replay_sifts(*arguments), arguments), _backpropagate_sifts
)
