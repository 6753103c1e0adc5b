"""Pairwise differences of times and coordinates, without overflow or loss of precision."""

import datetime
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_SECOND = np.timedelta64(1, "s")


def compute_pairwise_distances(values: ArrayLike) -> jax.Array:
    """Maps numbers, ``[..., n]``, to floating-point ``|values_i - values_j|``, ``[..., n, n]``."""
    if not isinstance(values, jax.Array):
        return _compute_host_distances(np.asarray(values))
    rows, columns = values[..., :, None], values[..., None, :]
    if not jnp.issubdtype(values.dtype, jnp.integer):
        return jnp.abs(rows - columns)
    # A signed difference may overflow, but is exact when it is read as unsigned.
    distances = jnp.maximum(rows, columns) - jnp.minimum(rows, columns)
    return distances.astype(f"uint{8 * values.dtype.itemsize}").astype(float)


def _compute_host_distances(values: np.ndarray) -> jax.Array:
    """JAX would cast 64-bit values to 32 bits, in which Unix timestamps are minutes apart."""
    dtype = jnp.result_type(values, float)
    if np.issubdtype(values.dtype, np.integer):
        values = _subtract_minimum(values).view(f"uint{8 * values.itemsize}")
    # Each value is the sum of two numbers in dtype, which together have twice its precision.
    high = values.astype(dtype)
    low = (values.astype(float) - high.astype(float)).astype(dtype)
    high_differences, low_differences = (
        jnp.subtract(part[..., :, None], part[..., None, :]) for part in (high, low)
    )
    return jnp.abs(high_differences + low_differences)


def _subtract_minimum(values: np.ndarray) -> np.ndarray:
    """Subtracts each sequence's minimum, ignoring NaT."""
    return values - np.fmin.reduce(values, axis=-1, keepdims=True) if values.size else values


def convert_to_seconds(times: Any, tau: Any) -> tuple[ArrayLike, ArrayLike]:
    """Converts datetimes or durations, and a duration ``tau``, to seconds. Numbers pass through.

    Args:
        times: ``[..., n]``: numbers, or NumPy, pandas or standard-library times.
        tau: ``[...]``: a duration if and only if ``times`` are not numbers.

    Raises:
        ValueError: Only one of the arguments holds numbers.
    """
    times, tau = _convert_to_array(times), _convert_to_array(tau)
    if times.dtype.kind not in "mM" and tau.dtype.kind not in "mM":
        # JAX would wrap a 64-bit integer, such as a number of nanoseconds, to 32 bits.
        return times, tau.astype(float) if tau.dtype.kind in "iu" else tau
    if times.dtype.kind not in "mM":
        raise ValueError(f"tau must be a number when times are {times.dtype}, got {tau.dtype}.")
    if tau.dtype.kind != "m":
        raise ValueError(
            "tau must be a duration, such as np.timedelta64(5, 'm'), when times are "
            f"{times.dtype}, got {tau.dtype}."
        )
    return _subtract_minimum(times) / _SECOND, tau / _SECOND


def _convert_to_array(values: Any) -> Any:
    """Returns an array, with ``datetime`` and ``timedelta`` objects in NumPy's dtypes."""
    if isinstance(values, jax.Array):
        return values
    if isinstance(values, int | float):
        return jnp.asarray(float(values))  # Weakly typed, so it does not widen the result.
    array = np.asarray(values)
    if array.dtype != object:
        return array
    return np.array([_convert_time_object(value) for value in array.flat]).reshape(array.shape)


def _convert_time_object(value: Any) -> Any:
    if hasattr(value, "to_numpy"):  # A pandas scalar, which gives UTC and keeps nanoseconds.
        return value.to_numpy()
    if isinstance(value, datetime.timedelta):
        return np.timedelta64(value)
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(value) if isinstance(value, datetime.date) else value
