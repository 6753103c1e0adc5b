"""The end conditions of an envelope's spline, from mirrored extrema.

Both ends and both envelopes are handled at once, on arrays shaped ``[end, envelope, lanes]``.
Positions are measured inwards from their end, and the lower envelope is the upper envelope of the
negated signal, so one rule serves all four cases.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from glt_jax.ops.compilation import fuse_on_cpu


class Knot(NamedTuple):
    """A point of an envelope. An absent knot has an infinite position."""

    position: jax.Array
    value: jax.Array

    @property
    def is_present(self) -> jax.Array:
        """Whether the position is finite."""
        return self.position < jnp.inf


class EndCondition(NamedTuple):
    """The linear relations that the mirrored knots impose on the spline at the knot ``anchor``.

    With ``curvature`` a sixth of the second derivative there, the slope is
    ``slope + slope_gain * curvature``, and the cubic coefficient on the outer side is
    ``cubic + cubic_gain * curvature``.
    """

    anchor: Knot
    slope: jax.Array
    slope_gain: jax.Array
    cubic: jax.Array
    cubic_gain: jax.Array


def _select_knot(condition: jax.Array, if_true: Knot, if_false: Knot) -> Knot:
    """``jnp.where`` for knots."""
    return Knot(
        jnp.where(condition, if_true.position, if_false.position),
        jnp.where(condition, if_true.value, if_false.value),
    )


def _unstack_knots(knots: Knot) -> list[Knot]:
    return list(map(Knot, knots.position, knots.value))


def _swap_envelopes(x: jax.Array) -> jax.Array:
    return x[:, ::-1]


def _sanitise_divisor(divisor: jax.Array) -> jax.Array:
    """Replaces 0 and NaN by 1. Even in an unselected branch, they make the gradient NaN."""
    return jnp.where(jnp.abs(divisor) > 0, divisor, 1)


def _compute_divided_difference(*knots: Knot) -> jax.Array:
    if len(knots) == 1:
        return knots[0].value
    difference = _compute_divided_difference(*knots[1:]) - _compute_divided_difference(*knots[:-1])
    return difference / _sanitise_divisor(knots[-1].position - knots[0].position)


@fuse_on_cpu
def mirror_extrema(outer_extrema: Knot, end_values: jax.Array) -> tuple[Knot, Knot]:
    """Reflects the extrema at each end to positions outside the signal.

    The centre of reflection is the outermost extremum. It is the end sample instead if the images
    would not reach the end, or if that sample's value lies beyond the first opposite extremum. In
    the latter case the end sample is also a knot.

    Args:
        outer_extrema: The extrema nearest to each end, ``[3, end, envelope, lanes]``.
        end_values: The values of the end samples, ``[end, envelope, lanes]``.

    Returns:
        The nearer and the farther image, each ``[end, envelope, lanes]``.
    """
    first, second, third = _unstack_knots(outer_extrema)
    is_outermost = first.position < _swap_envelopes(first.position)
    centre = jnp.minimum(first.position, _swap_envelopes(first.position))
    near = _select_knot(is_outermost, second, first)
    far = _select_knot(is_outermost, third, second)
    is_end_knot = ~is_outermost & (end_values >= first.value)
    is_end_covered = 2 * centre <= _select_knot(far.is_present, far, near).position
    is_valid_centre = is_end_covered & ~is_end_knot
    is_centre_extremum = is_valid_centre & _swap_envelopes(is_valid_centre)

    centre = jnp.where(is_centre_extremum, centre, 0)
    end_knot = Knot(centre, end_values)
    near = _select_knot(is_centre_extremum, near, _select_knot(is_end_knot, end_knot, first))
    far = _select_knot(is_centre_extremum, far, _select_knot(is_end_knot, first, second))
    far_position = jnp.where(far.is_present, 2 * centre - far.position, jnp.inf)
    return Knot(2 * centre - near.position, near.value), Knot(far_position, far.value)


@fuse_on_cpu
def compute_end_conditions(
    outer_extrema: Knot, near: Knot, far: Knot, last_index: jax.Array
) -> EndCondition:
    """Computes not-a-knot end conditions.

    With five knots or more, images included, the two outermost segments are one cubic. Four knots
    make a single cubic, and three a natural spline.

    Args:
        outer_extrema: The extrema nearest to each end, ``[3, end, envelope, lanes]``.
        near: The nearer image from `mirror_extrema`, ``[end, envelope, lanes]``.
        far: The farther image, which may be absent.
        last_index: The index of the signal's last sample, as a floating-point scalar.

    Returns:
        The conditions, ``[end, envelope, lanes]``.
    """

    def swap_ends(knot: Knot) -> Knot:
        """Returns the opposite end's knot, with its position measured from this end."""
        return Knot(last_index - knot.position[::-1], knot.value[::-1])

    first, second, third = _unstack_knots(outer_extrema)
    optional_knots = (second.is_present, third.is_present, far.is_present, far.is_present[::-1])
    knot_count = 3 + sum(is_present.astype(near.value.dtype) for is_present in optional_knots)

    has_one_image = (knot_count > 4) & ~far.is_present
    anchor = _select_knot(has_one_image, second, first)
    inner = _select_knot(has_one_image, first, near)
    outer = _select_knot(has_one_image, near, far)
    interval = anchor.position - inner.position
    divisor = _sanitise_divisor(interval + anchor.position - outer.position)
    fourth = _select_knot(
        second.is_present, second, _select_knot(far.is_present, far, swap_ends(far))
    )

    cubic_gain = jnp.where(knot_count > 4, 3 / divisor, jnp.where(knot_count == 4, 0, 1 / interval))
    cubic = jnp.where(
        knot_count > 4,
        -_compute_divided_difference(outer, inner, anchor) / divisor,
        jnp.where(
            knot_count == 4, _compute_divided_difference(near, first, swap_ends(near), fourth), 0
        ),
    )
    slope = _compute_divided_difference(inner, anchor) - cubic * interval**2
    slope_gain = 3 * interval - cubic_gain * interval**2
    return EndCondition(anchor, slope, slope_gain, cubic, cubic_gain)
