"""Shape checks whose messages name the argument."""

import numpy as np
from jax.typing import ArrayLike

_BATCH_AXES = "..."


def check_shapes(**arguments: tuple[ArrayLike | None, str]) -> None:
    """Checks arrays against shape patterns, as in ``q=(q, "..., n, heads, d")``.

    Axes with the same name must have the same size, and the leading ``...`` axes of all the
    arrays must broadcast together.

    Args:
        **arguments: For each argument name, its array and its pattern. None is not checked.

    Raises:
        ValueError: An array has the wrong shape. The message starts with its argument name.
    """
    axis_sizes: dict[str, int] = {}
    batch_shape: tuple[int, ...] = ()
    for name, (array, pattern) in arguments.items():
        if array is None:
            continue
        shape = np.shape(array)
        axes = [axis for axis in pattern.split(", ") if axis != _BATCH_AXES]
        batch_rank = len(shape) - len(axes)
        has_valid_rank = batch_rank >= 0 if pattern.startswith(_BATCH_AXES) else batch_rank == 0
        known_sizes = [f"{axis}={axis_sizes[axis]}" for axis in axes if axis in axis_sizes]
        if not has_valid_rank or not _bind_axes(axis_sizes, axes, shape[batch_rank:]):
            constraint = f" with {', '.join(known_sizes)}" if known_sizes else ""
            raise ValueError(f"{name} must be [{pattern}]{constraint}, got {shape}.")
        try:
            batch_shape = np.broadcast_shapes(batch_shape, shape[:batch_rank])
        except ValueError:
            raise ValueError(
                f"{name} has the leading axes {shape[:batch_rank]}, "
                f"which do not broadcast with {batch_shape}."
            ) from None


def check_broadcast(name: str, array: ArrayLike | None, shape: tuple[int, ...], axes: str) -> None:
    """Checks that ``array`` broadcasts with ``shape``, and enlarges none of its trailing axes.

    Args:
        name: The argument's name, which starts the error message.
        array: The argument. None is not checked.
        shape: The leading axes, then the named ones.
        axes: The names of the trailing axes, as in ``"heads, queries, n"``.

    Raises:
        ValueError: The array has the wrong shape.
    """
    if array is None:
        return
    axis_count = len(axes.split(", "))
    try:
        is_valid = np.broadcast_shapes(np.shape(array), shape)[-axis_count:] == shape[-axis_count:]
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError(
            f"{name} must broadcast to [..., {axes}] = {shape}, got {np.shape(array)}."
        )


def _bind_axes(axis_sizes: dict[str, int], axes: list[str], sizes: tuple[int, ...]) -> bool:
    """Adds new axes to ``axis_sizes``. Returns False if a known axis has a different size."""
    for axis, size in zip(axes, sizes, strict=True):
        axis_sizes.setdefault(axis, size)
        if axis_sizes[axis] != size:
            return False
    return True
