"""Scales fitted on training rows."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import jax

    from glt_jax.data.series import Series


class Scaling(NamedTuple):
    """Float64 arrays. The compressed concentration is ``asinh((peak - offset[0]) / level)``.

    Attributes:
        offset: Subtracted from each channel before any cast to float32, ``[channels]``. It has
            a further 0 for each output of the plume filter that the network reads.
        gain: The reciprocal of each channel's spread, or 0 for a constant one, ``[channels]``.
        change_gain: The same for each channel's step changes, ``[channels]``.
        level: The scale of the concentration, a scalar in the data's unit.
        noise: The median absolute step change of a sensor, a scalar in the data's unit.
        jump: The jump rule's threshold on the rise of the compressed concentration, a scalar.
        positions: ``[sensors, dims]``, with no rows if they are unknown.
    """

    offset: np.ndarray
    gain: np.ndarray
    change_gain: np.ndarray
    level: np.ndarray
    noise: np.ndarray
    jump: np.ndarray
    positions: np.ndarray

    def centre(self, values: np.ndarray) -> np.ndarray:
        """Subtracts ``offset`` from readings, ``[..., channels]``, then casts them to float32."""
        return np.subtract(values, self.offset, out=np.empty(values.shape, np.float32))

    def compress(self, peak: np.ndarray) -> np.ndarray:
        """Converts a concentration in the data's unit to the compressed scale."""
        return np.arcsinh((peak - self.offset[0]) / self.level)

    def decompress(self, compressed: np.ndarray) -> np.ndarray:
        """Inverts `compress`: returns the concentration in the data's unit."""
        return self.offset[0] + self.decompress_centred(compressed)

    def decompress_centred[Array: (np.ndarray, jax.Array)](self, compressed: Array) -> Array:
        """Returns `decompress` minus ``offset[0]``, which keeps its precision in float32.

        It also accepts JAX arrays, including under ``jit``.
        """
        return self.level * compressed.__array_namespace__().sinh(compressed)


def wrap_degrees[Array: (np.ndarray, jax.Array)](angle: Array) -> Array:
    """Wraps an angle in degrees to the interval [-180, 180)."""
    return (angle + 180) % 360 - 180


def fit_scaling(
    series: "Series", rows: np.ndarray, jump_quantile: float, positions: list[list[float]] | None
) -> Scaling:
    """Fits the scales from medians and quantiles, which are robust to spikes.

    Args:
        series: The readings.
        rows: The indices of the training rows. Step changes also read the row before each.
        jump_quantile: The quantile of the absolute compressed changes that becomes ``jump``.
        positions: The coordinates of each sensor, or None if they are unknown.

    Returns:
        The fitted scales.
    """
    roles = series.roles
    sensor_count = len(roles.concentration)
    peak = series.peak[rows]
    background = np.quantile(peak, 0.25)
    # Both are rounded, so that folds of the same data usually have the same compressed peak and
    # can share its decomposition.
    level = 2.0 ** np.round(np.log2(_compute_median_magnitude(peak - background) or 1.0))
    background = np.round(background / level * 2) * level / 2

    offset = np.zeros(len(roles.channels))
    gain = np.zeros_like(offset)
    change_gain = np.zeros_like(offset)
    for channel, name in enumerate(roles.channels):
        values = series.values[rows, channel]
        changes = values - series.values[rows - 1, channel]
        if name in roles.direction:
            changes = wrap_degrees(changes)
        elif channel < sensor_count:
            offset[channel] = background
        elif not np.isnan(values).all():
            offset[channel] = np.nanmedian(values)
        gain[channel] = _compute_inverse_spread(values - offset[channel])
        change_gain[channel] = _compute_inverse_spread(changes)

    sensor_changes = series.values[rows, :sensor_count] - series.values[rows - 1, :sensor_count]
    scaling = Scaling(
        offset=offset,
        gain=gain,
        change_gain=change_gain,
        level=np.array(level),
        noise=np.array(_compute_median_magnitude(sensor_changes) or level),
        jump=np.array(1.0),  # Replaced below, since its fit needs `compress`.
        positions=np.zeros((0, 1)) if positions is None else np.array(positions),
    )
    rise = scaling.compress(peak) - scaling.compress(series.peak[rows - 1])
    return scaling._replace(jump=np.array(np.quantile(np.abs(rise), jump_quantile) or 1.0))


def _compute_median_magnitude(values: np.ndarray) -> float:
    """Returns the median absolute value, ignoring zeros and NaN, or 0 if nothing remains."""
    magnitudes = np.abs(values[np.abs(values) > 0])
    return float(np.median(magnitudes)) if len(magnitudes) else 0.0


def _compute_inverse_spread(deviations: np.ndarray) -> float:
    spread = 2 * _compute_median_magnitude(deviations)
    return 1 / spread if spread else 0.0
