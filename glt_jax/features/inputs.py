"""From trailing buffers to the network's inputs, as pure functions.

A buffer is ``[history, channels]`` of centred readings, newest last. Its peak, the maximum over
the concentration sensors, is never NaN, but any one channel may be. With ``model.plume_features``
or ``model.plume_prior``, the plume filter's outputs follow the readings as further channels.
"""

__lazy_modules__ = ["chex"]

import functools
from collections.abc import Callable
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp

from glt_jax.config import Config, ModelConfig
from glt_jax.data.roles import Roles
from glt_jax.features.reference_ceemdan import decompose_with_pyemd
from glt_jax.features.scaling import Scaling, wrap_degrees
from glt_jax.models.interface import Inputs
from glt_jax.ops.ceemdan.decomposition import decompose_signals

# Maps a feature count n to random offsets, ``[batch, n]``.
NoiseSampler = Callable[[int], jax.Array]

# `FilterOutput.features`: summaries of the belief, then the source's two coordinates.
_PLUME_FEATURE_COUNT, _PLUME_POSITION_COUNT = 6, 2
_PYRAMID_LEVEL_COUNT = 6
_PULSE_STEPS = 8
_VOLATILITY_STEPS = 16
# A fraction of the median wind speed. Calm air or a stalled anemometer must not zero the signals.
_MIN_RELATIVE_WIND = 0.3
# The naive forecasts: earlier values, moving averages, and averages over similar wind directions.
_LAG_COUNT = 4
_AVERAGE_TIME_CONSTANTS = (2, 4, 8, 16, 48)  # steps
_DIRECTION_KERNELS = ((6, 40), (15, 20), (15, 80))  # bandwidth in degrees, time constant in steps


class _AuxiliaryFeatures(NamedTuple):
    """The features of the channels other than concentration. None means that a role is absent."""

    covariates: list[jax.Array]  # each [batch, history]
    control_changes: list[jax.Array]  # each [batch, steps]
    valve_changes: jax.Array | None  # [batch, steps], 1 where any valve moved
    ambient: jax.Array | None  # [batch], the newest temperature in the data's unit
    relative_wind: jax.Array | None  # [batch, history], in multiples of the median speed
    wind_direction: jax.Array | None  # [batch, history], in degrees


def count_plume_channels(config: ModelConfig) -> int:
    """Returns how many of a buffer's channels are outputs of the plume filter."""
    uses_filter = config.plume_features or config.plume_prior
    return _PLUME_FEATURE_COUNT + _PLUME_POSITION_COUNT if uses_filter else 0


def compute_compressed_peak(buffers: jax.Array, scaling: Scaling, roles: Roles) -> jax.Array:
    """Computes ``asinh(peak / level)``, which is `Scaling.compress` for centred readings.

    Args:
        buffers: ``[batch, history, channels]``.
        scaling: The fitted scales.
        roles: Identifies the concentration channels.

    Returns:
        ``[batch, history]``.
    """
    sensors = buffers[..., : len(roles.concentration)]
    return jnp.arcsinh(_max_over_sensors(sensors) / scaling.level)


def compute_volatility(compressed_peak: jax.Array, scaling: Scaling) -> jax.Array:
    """Computes the recent mean absolute change, the unit in which changes are forecast.

    Changes during a steady leak are a twentieth of those in clean air, and would otherwise be
    smaller than the network's output noise. A tenth of the sensor's median change is added, so a
    constant history has a positive volatility.

    Args:
        compressed_peak: ``[batch, history]``.
        scaling: The fitted scales.

    Returns:
        ``[batch]``, on the compressed scale.
    """
    chex.assert_rank(compressed_peak, 2)
    mean_change = jnp.abs(jnp.diff(compressed_peak[:, -_VOLATILITY_STEPS - 1 :])).mean(1)
    return mean_change + 0.1 * scaling.noise / scaling.level / jnp.cosh(compressed_peak[:, -1])


def compute_window_components(
    buffers: jax.Array, scaling: Scaling, modes: jax.Array, roles: Roles, config: Config
) -> jax.Array:
    """Decomposes each buffer's compressed peak, and keeps the newest steps.

    Args:
        buffers: ``[batch, history, channels]``.
        scaling: The fitted scales.
        modes: The noise modes, ``[num_imfs, trials, config.ceemdan.buffer]``.
        roles: Identifies the concentration channels.
        config: The CEEMDAN and model settings.

    Returns:
        ``[batch, components, steps]``. With CEEMDAN off, the only component is the peak itself.
    """
    settings = config.ceemdan
    compressed_peak = compute_compressed_peak(buffers[:, -settings.buffer :], scaling, roles)
    if not config.model.ceemdan:
        return compressed_peak[:, None, -config.model.steps :]
    decompose = decompose_signals if settings.backend == "jax" else decompose_with_pyemd
    components = decompose(compressed_peak, modes, sifts=settings.sifts, epsilon=settings.epsilon)
    return components[..., -config.model.steps :]


def build_network_inputs(
    buffers: jax.Array,
    components: jax.Array,
    scaling: Scaling,
    roles: Roles,
    config: Config,
    noise: NoiseSampler | None = None,
) -> Inputs:
    """Builds all the inputs of the network.

    Args:
        buffers: ``[batch, history, channels]``.
        components: ``[batch, components, steps]``, from `compute_window_components`.
        scaling: The fitted scales.
        roles: The role of each channel.
        config: The model settings.
        noise: In training, draws offsets for the residue and the level features. Their exact
            values would identify each of a site's few leaks, and the network would overfit.

    Returns:
        The inputs. ``covariates`` holds the compressed peak, the gas signals, the other channels,
        the peak's change and any valve changes. ``pyramid`` ends with the naive forecasts.
    """
    chex.assert_rank([buffers, components], 3)
    steps = config.model.steps
    sensors = buffers[..., : len(roles.concentration)]
    compressed_peak = compute_compressed_peak(buffers, scaling, roles)
    volatility = compute_volatility(compressed_peak, scaling)
    auxiliary = _build_auxiliary_features(buffers, scaling, roles, config.model)
    positions = None
    if config.model.plume_prior:  # Steps interact if the filter gives them the same source.
        positions = buffers[:, -steps:, -_PLUME_POSITION_COUNT:]
    elif len(scaling.positions):
        positions = jnp.asarray(scaling.positions)[jnp.nanargmax(sensors[:, -steps:], axis=-1)]

    peak_feature = compressed_peak[..., None] / 2
    gas_signals = _compute_gas_signals(sensors, auxiliary.relative_wind, scaling)
    gas_features = jnp.concatenate([peak_feature, gas_signals], -1)
    pyramid = _pool_pyramid(gas_features, auxiliary.covariates)
    level_columns = [gas_features[:, -steps:]]
    level_columns += [covariate[:, -steps:, None] for covariate in auxiliary.covariates]
    levels = jnp.concatenate(level_columns, -1)
    if noise is not None:
        pyramid_start = 1 + levels.shape[-1]
        offsets = noise(pyramid_start + pyramid.shape[-1])
        components = components.at[:, -1].add(offsets[:, :1])
        levels += offsets[:, None, 1:pyramid_start]
        pyramid += offsets[:, pyramid_start:]

    changes = [_compress_feature(jnp.diff(compressed_peak[:, -steps - 1 :]) / volatility[:, None])]
    if auxiliary.valve_changes is not None:
        changes.append(auxiliary.valve_changes)
    covariates = jnp.concatenate([levels, jnp.stack(changes, -1)], -1)
    control_changes = None
    if auxiliary.control_changes:
        control_changes = jnp.stack(auxiliary.control_changes, -1)
    rise = (compressed_peak[:, -1] - compressed_peak[:, -2]) / scaling.jump
    forecasts = _compute_naive_forecasts(compressed_peak, volatility, auxiliary.wind_direction)
    return Inputs(
        components=components,
        covariates=covariates,
        control_changes=control_changes,
        valve_changes=auxiliary.valve_changes,
        rise=rise,
        ambient=auxiliary.ambient,
        positions=positions,
        pyramid=jnp.concatenate([pyramid, forecasts], -1),
    )


def _build_auxiliary_features(
    buffers: jax.Array, scaling: Scaling, roles: Roles, config: ModelConfig
) -> _AuxiliaryFeatures:
    covariates = []
    control_changes = []
    valve_changes = ambient = relative_wind = wind_direction = None
    for channel in range(len(roles.concentration), len(roles.channels)):
        name = roles.channels[channel]
        values = buffers[..., channel]
        changes = jnp.diff(values[:, -config.steps - 1 :])
        if name in roles.direction:
            covariates.append(jnp.nan_to_num(jnp.sin(jnp.deg2rad(values))))
            covariates.append(jnp.nan_to_num(jnp.cos(jnp.deg2rad(values))))
            changes = wrap_degrees(changes)
            wind_direction = values
        else:
            covariates.append(_compress_feature(values * scaling.gain[channel]))
        if name in roles.controls:
            control_changes.append(_compress_feature(changes * scaling.change_gain[channel]))
        if name in roles.valve:
            moves = (jnp.abs(changes) > 0).astype(jnp.result_type(buffers, scaling.level))
            valve_changes = moves if valve_changes is None else jnp.maximum(valve_changes, moves)
        if name in roles.ambient:
            # A missing temperature becomes the threshold, at which the cold rule has no effect.
            temperature = values[:, -1] + scaling.offset[channel]
            ambient = jnp.nan_to_num(temperature, nan=config.cold_threshold)
        if name in roles.wind:
            # If the median speed is zero, the infinite divisor makes the relative speed constant.
            median_wind = jnp.where(scaling.offset[channel] > 0, scaling.offset[channel], jnp.inf)
            relative_wind = jnp.hypot(1 + jnp.nan_to_num(values) / median_wind, _MIN_RELATIVE_WIND)
    if config.plume_features:
        covariates += jnp.unstack(
            buffers[..., len(roles.channels) : -_PLUME_POSITION_COUNT], axis=-1
        )
    return _AuxiliaryFeatures(
        covariates, control_changes, valve_changes, ambient, relative_wind, wind_direction
    )


def _compute_gas_signals(
    sensors: jax.Array, relative_wind: jax.Array | None, scaling: Scaling
) -> jax.Array:
    """Pools each sensor's excess, pulse height and roughness over the sensors that are not NaN.

    Args:
        sensors: Centred concentrations, ``[batch, history, sensors]``.
        relative_wind: ``[batch, history]``, or None. A plume's concentration is inversely
            proportional to the wind speed, so signals multiplied by it track the release rate.
        scaling: The fitted scales.

    Returns:
        ``[batch, history, signals]``: three maxima and, with several sensors, two means.
    """
    rolling_minimum = jax.lax.reduce_window(
        jnp.nan_to_num(sensors, nan=jnp.inf),
        jnp.inf,
        jax.lax.min,
        window_dimensions=(1, _PULSE_STEPS, 1),
        window_strides=(1, 1, 1),
        padding=((0, 0), (_PULSE_STEPS - 1, 0), (0, 0)),
    )
    excess = sensors - jnp.nanmin(sensors, axis=1, keepdims=True)
    roughness = jnp.abs(_compute_step_changes(_compute_step_changes(sensors)))
    pooled = [
        _max_over_sensors(excess),
        _max_over_sensors(sensors - rolling_minimum),
        _max_over_sensors(roughness),
    ]
    if sensors.shape[-1] > 1:
        pooled += [jnp.nanmean(excess, -1), jnp.nanmean(roughness, -1)]
    signals = jnp.stack(pooled, -1) / (4 * scaling.noise)
    if relative_wind is not None:
        signals *= relative_wind[..., None]
    return _compress_feature(signals) / 2 - 1


def _pool_pyramid(gas_features: jax.Array, covariates: list[jax.Array]) -> jax.Array:
    """Pools over the whole buffer, its newest half, its newest quarter and so on.

    Args:
        gas_features: ``[batch, history, features]``. Each span gives their means and maxima.
        covariates: Each ``[batch, history]``. Every second span gives their means.

    Returns:
        ``[batch, summaries]``.
    """
    spans = [max(gas_features.shape[1] >> level, 1) for level in range(_PYRAMID_LEVEL_COUNT)]
    summaries = []
    for span in spans:
        summaries.append(gas_features[:, -span:].mean(1))
        summaries.append(gas_features[:, -span:].max(1))
    for span in spans[::2]:
        summaries += [covariate[:, -span:].mean(1, keepdims=True) for covariate in covariates]
    return jnp.concatenate(summaries, -1)


def _compute_naive_forecasts(
    compressed_peak: jax.Array, volatility: jax.Array, wind_direction: jax.Array | None
) -> jax.Array:
    """Computes simple forecasts of the peak's change, for the network to combine.

    Args:
        compressed_peak: ``[batch, history]``.
        volatility: The unit of the forecasts, ``[batch]``.
        wind_direction: In degrees, ``[batch, history]``, or None.

    Returns:
        ``[batch, features]``: the changes to the four previous values, to weighted averages of the
        compressed peak and to those of the uncompressed peak, and last the scaled log-volatility.
    """
    age = jnp.arange(compressed_peak.shape[1] - 1, -1, -1, dtype=compressed_peak.dtype)[None]
    kernels = [
        jnp.broadcast_to(jnp.exp(-age / time_constant), compressed_peak.shape)
        for time_constant in _AVERAGE_TIME_CONSTANTS
    ]
    if wind_direction is not None:
        angle = jnp.nan_to_num(wrap_degrees(wind_direction - wind_direction[:, -1:]), nan=180)
        for bandwidth, time_constant in _DIRECTION_KERNELS:
            past_weights = (age > 0) * jnp.exp(-age / time_constant)
            kernels.append(past_weights / (1 + (angle / bandwidth) ** 2) ** 2)
    weights = jnp.stack(kernels, 1)
    weights /= weights.sum(-1, keepdims=True)
    compressed_means = (weights * compressed_peak[:, None]).sum(-1)
    linear_means = jnp.arcsinh((weights * jnp.sinh(compressed_peak)[:, None]).sum(-1))
    lagged_values = compressed_peak[:, -_LAG_COUNT - 1 : -1]
    forecasts = jnp.concatenate([lagged_values, compressed_means, linear_means], -1)
    changes = forecasts - compressed_peak[:, -1:]
    scaled_changes = _compress_feature(changes / volatility[:, None])
    return jnp.concatenate([scaled_changes, jnp.log(volatility)[:, None] / 2 + 1], -1)


def _max_over_sensors(values: jax.Array) -> jax.Array:
    """Returns the maximum over the last axis, ignoring NaN."""
    return functools.reduce(jnp.fmax, jnp.unstack(values, axis=-1))


def _compress_feature(values: jax.Array) -> jax.Array:
    """Applies asinh to limit outliers, after replacing NaN by 0, the centre of the channel."""
    return jnp.arcsinh(jnp.nan_to_num(values))


def _compute_step_changes(values: jax.Array) -> jax.Array:
    """Returns the differences along axis 1, with a first difference of 0."""
    return jnp.diff(values, axis=1, prepend=values[:, :1])
