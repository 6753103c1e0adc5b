"""Decomposes the training windows once, and computes their targets and loss weights."""

from collections.abc import Hashable

import jax
import numpy as np

from glt_jax.data.series import Series, WindowSet
from glt_jax.features.leads import compute_lead_changes, compute_lead_units
from glt_jax.hashing import compute_sha256
from glt_jax.inference.model import Model
from glt_jax.training.step import Windows

_MAX_CACHE_ENTRIES = 4


class DecompositionCache:
    """Stores the decomposed windows of the most recently added series, for later runs."""

    def __init__(self) -> None:
        # Each entry is [rows, components, window_max], with NaN where nothing is computed yet.
        self._entries: dict[Hashable, np.ndarray] = {}

    def get_components(self, model: Model, series: Series, end_indices: np.ndarray) -> np.ndarray:
        """Returns the result of `decompose_windows`, and computes only the uncached windows.

        Args:
            model: Provides the CEEMDAN settings, the scaling and the noise modes.
            series: The readings.
            end_indices: The increasing rows at which the windows end, ``[windows]``.

        Returns:
            The components, ``[windows, components, steps]``.
        """
        model_config = model.pipeline.config.model
        if not model_config.ceemdan:
            return decompose_windows(model, series, end_indices)
        step_count = model_config.steps
        entry = self._get_or_create_entry(model, series)
        missing_indices = end_indices[np.isnan(entry[end_indices, 0, -step_count])]
        if len(missing_indices):
            components = decompose_windows(model, series, missing_indices)
            entry[missing_indices, :, -step_count:] = components
        return entry[end_indices, :, -step_count:]

    def _get_or_create_entry(self, model: Model, series: Series) -> np.ndarray:
        config = model.pipeline.config
        scaling = model.fitted.scaling
        digest = compute_sha256((series.peak, scaling.offset[0], scaling.level, model.fitted.modes))
        key = (digest, config.ceemdan, config.model.window_max)
        if key not in self._entries:
            if len(self._entries) == _MAX_CACHE_ENTRIES:
                oldest_key = next(iter(self._entries))
                del self._entries[oldest_key]
            shape = (len(series), config.ceemdan.num_imfs + 1, config.model.window_max)
            self._entries[key] = np.full(shape, np.nan, np.float32)
        return self._entries[key]


def decompose_windows(model: Model, series: Series, end_indices: np.ndarray) -> np.ndarray:
    """Decomposes the compressed peak concentration of each window.

    Args:
        model: Provides the CEEMDAN settings, the scaling and the noise modes.
        series: The readings.
        end_indices: The increasing rows at which the windows end, ``[windows]``.

    Returns:
        The components, ``[windows, components, steps]``.
    """
    pipeline = model.pipeline
    fitted = jax.device_put(model.fitted)
    components = pipeline.map_windows(
        lambda buffers: pipeline.compute_components(fitted, buffers),
        model.build_buffer_rows(WindowSet(series, end_indices)),
        end_indices,
    )
    return np.asarray(components)


def build_windows(
    model: Model, series: Series, end_indices: np.ndarray, cache: DecompositionCache | None = None
) -> Windows[np.ndarray]:
    """Decomposes windows, and computes their targets, labels and forecast weights.

    Args:
        model: Provides the settings and the fitted constants.
        series: The readings and labels.
        end_indices: The increasing rows at which the windows end, ``[windows]``.
        cache: Decompositions to reuse and extend, or None.

    Returns:
        The windows, on the host.
    """
    if cache is None:
        components = decompose_windows(model, series, end_indices)
    else:
        components = cache.get_components(model, series, end_indices)

    pipeline = model.pipeline
    scaling = model.fitted.scaling
    values = model.build_buffer_rows(WindowSet(series, end_indices))
    fitted = jax.device_put(model.fitted)
    volatility = pipeline.map_windows(
        lambda buffers: pipeline.compute_volatility(fitted, buffers), values, end_indices
    )
    peak = scaling.compress(series.peak[end_indices])
    target_peak = scaling.compress(series.compute_target(model.config.model.horizon)[end_indices])
    labels, _ = model.get_labels(series)
    lead_changes = lead_weights = None
    if model.config.model.forecast_steps:
        lead_changes, lead_weights = _build_lead_targets(
            model, WindowSet(series, end_indices), peak, volatility
        )
    return Windows(
        values=values,
        end_indices=end_indices.astype(np.int32),
        components=components,
        volatility=volatility,
        change=np.nan_to_num((target_peak - peak) / volatility).astype(np.float32),
        forecast_weight=_compute_forecast_weights(
            model.config.train.forecast_loss, peak, target_peak, volatility
        ),
        labels=labels[end_indices].astype(np.int32),
        lead_changes=lead_changes,
        lead_weights=lead_weights,
    )


def make_placeholder_windows(model: Model, window_count: int) -> Windows[np.ndarray]:
    """Returns zeros with the dtypes of `build_windows`, for compiling before the data is ready."""
    config = model.pipeline.config
    zeros = np.zeros(window_count, np.float32)
    lead_count = config.model.forecast_steps
    lead_zeros = np.zeros((window_count, lead_count), np.float32) if lead_count else None
    component_count = config.ceemdan.num_imfs + 1 if config.model.ceemdan else 1
    return Windows(
        values=np.zeros((config.model.history, model.pipeline.channel_count), np.float32),
        end_indices=np.full(window_count, config.model.history - 1, np.int32),
        components=np.zeros((window_count, component_count, config.model.steps), np.float32),
        volatility=zeros,
        change=zeros,
        forecast_weight=zeros,
        labels=np.zeros(window_count, np.int32),
        lead_changes=lead_zeros,
        lead_weights=lead_zeros,
    )


def _build_lead_targets(
    model: Model, window_set: WindowSet, peak: np.ndarray, volatility: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns ``lead_changes`` and ``lead_weights``. Each lead is weighted as the horizon is."""
    loss_type, lead_scales = model.config.train.forecast_loss, model.fitted.lead_scales
    assert lead_scales is not None
    changes = compute_lead_changes(
        window_set, model.fitted.scaling, model.config.model.forecast_steps
    )
    units = compute_lead_units(volatility, lead_scales, model.config.model.leads)
    weights = np.column_stack(
        [
            _compute_forecast_weights(loss_type, peak, peak + change, unit)
            for change, unit in zip(changes.T, units.T, strict=True)
        ]
    )
    if loss_type == "absolute":  # The loss is in multiples of the unit, and `changes` are not.
        weights /= units
    return np.nan_to_num(changes).astype(np.float32), weights


def _compute_forecast_weights(
    loss_type: str, peak: np.ndarray, target_peak: np.ndarray, volatility: np.ndarray
) -> np.ndarray:
    """Returns each window's float32 weight, or 0 where ``target_peak`` is not finite."""
    has_target = np.isfinite(target_peak)
    if loss_type == "absolute":
        # The geometric mean of a uniform weight and the weight that measures errors in ppm.
        weight = np.sqrt(volatility * np.cosh(peak))
        weight /= weight.mean()
    else:
        # One weight for all windows, which gives the persistence forecast a loss of about 1.
        persistence_errors = np.square(np.sinh(target_peak) - np.sinh(peak))
        persistence_loss = persistence_errors[has_target].sum() / len(peak)
        weight = 1 / (persistence_loss or 1)
    return np.asarray(has_target * weight, np.float32)
