"""The network's inputs and targets as arrays, for a user's own training loop."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from glt_jax.config import Config
from glt_jax.data.series import WindowSet
from glt_jax.data.splits import split_chronologically
from glt_jax.errors import InputError
from glt_jax.features.leads import compute_lead_units
from glt_jax.inference.model import Model
from glt_jax.inference.pipeline import Pipeline
from glt_jax.ingest.reading import Source, read_series, read_training_data
from glt_jax.models.interface import Inputs
from glt_jax.training.preparation import prepare_training
from glt_jax.training.windows import build_windows

_build_inputs = jax.jit(Pipeline.build_inputs, static_argnums=0)


class Examples(NamedTuple):
    """Windows in time order. Every array is a NumPy array with a row for each window.

    Attributes:
        inputs: The network's inputs, in float32.
        change: The target of ``Outputs.change``: the change of the compressed concentration over
            ``model.horizon`` steps in multiples of ``volatility``, or 0 without a target.
        forecast_weight: The weight in the trainer's forecast loss, or 0 without a target.
        labels: Indices into ``Dataset.classes``, or -1 if the window has none of those classes.
        concentration: The newest peak over the gas sensors, in the data's unit.
        volatility: The recent mean absolute change of the compressed concentration.
        row_indices: The window's newest row in the table of `glt_jax.read`. With injected leaks,
            it is a row of the longer series that has them.
        step_changes: The target of ``Outputs.step_changes``, in multiples of ``step_units``, or 0
            without a target, ``[windows, forecast_steps]``. None if that setting is 0.
        has_step_target: Whether each of those has a target, likewise.
        step_units: The unit of each step's compressed change, likewise.
    """

    inputs: Inputs
    change: np.ndarray
    forecast_weight: np.ndarray
    labels: np.ndarray
    concentration: np.ndarray
    volatility: np.ndarray
    row_indices: np.ndarray
    step_changes: np.ndarray | None = None
    has_step_target: np.ndarray | None = None
    step_units: np.ndarray | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """The three sets of `glt_jax.train`, with scaling that is fitted on the training rows only.

    Attributes:
        train: The first 70% of the rows.
        validation: 10% of the rows, after a gap.
        test: The last 10% of the rows, after another gap.
        classes: The class names, the normal class first. Empty if the data has no labels.
    """

    train: Examples
    validation: Examples
    test: Examples
    classes: tuple[str, ...]
    _model: Model = dataclasses.field(repr=False)

    def read_examples(self, data: Source, **settings: Any) -> Examples:
        """Returns each window of other data that has a whole history, with the same scaling.

        Args:
            data: A data frame, arrays, a file or a glob.
            settings: How the data is written, as for ``model.predict``.
        """
        model = self._model
        config = model.resolve_config(settings)
        series = read_series(data, config.data, model.roles, model.step, model.unit)
        end_indices = np.flatnonzero(series.contiguous_row_count >= config.model.history)
        if not len(end_indices):
            raise InputError(
                f"A window needs model.history={config.model.history} consecutive rows with a "
                f"concentration, and data has at most {series.contiguous_row_count.max()}."
            )
        return _build_examples(model, WindowSet(series, end_indices))

    def compute_forecast(self, examples: Examples, change: Any) -> np.ndarray:
        """Converts a network's output to concentrations in the data's unit, of the same shape.

        Args:
            examples: The windows.
            change: ``Outputs.change``, ``[windows]``, or ``Outputs.step_changes``,
                ``[windows, forecast_steps]``.
        """
        change, scaling = np.asarray(change), self._model.fitted.scaling
        peak, unit = scaling.compress(examples.concentration), examples.volatility
        if change.ndim == 2 and examples.step_units is not None:
            peak, unit = peak[:, None], examples.step_units
        if change.shape != unit.shape:
            raise ValueError(f"change must have the shape {unit.shape}, got {change.shape}.")
        return scaling.decompress(peak + change * unit)


def build_dataset(config: Config, *, data: Source | None = None) -> Dataset:
    """Splits, scales and decomposes data as `glt_jax.train` does, without its augmentation.

    Args:
        config: The data, CEEMDAN and model settings.
        data: A data frame or arrays, which replace ``data.path``.
    """
    series = read_training_data(config.data) if data is None else read_series(data, config.data)
    split = split_chronologically(series, config)
    model, windows = prepare_training(series, split, config)
    return Dataset(
        train=_build_examples(model, windows.train),
        validation=_build_examples(model, windows.validation),
        test=_build_examples(model, windows.injected_test or WindowSet(series, split.test)),
        classes=model.classes,
        _model=model,
    )


def _build_examples(model: Model, window_set: WindowSet) -> Examples:
    series, end_indices = window_set
    windows = build_windows(model, series, end_indices)
    pipeline, fitted = model.pipeline, jax.device_put(model.fitted)
    inputs = pipeline.map_windows(
        lambda buffers, components: _build_inputs(pipeline, fitted, buffers, components),
        windows.values,
        end_indices,
        windows.components,
    )
    examples = Examples(
        inputs=jax.device_get(inputs),
        change=windows.change,
        forecast_weight=windows.forecast_weight,
        labels=np.where(windows.labels < len(model.classes), windows.labels, -1),
        concentration=series.peak[end_indices],
        volatility=np.asarray(windows.volatility),
        row_indices=end_indices,
    )
    if windows.lead_changes is None:
        return examples
    assert model.fitted.lead_scales is not None and windows.lead_weights is not None
    units = compute_lead_units(
        examples.volatility, model.fitted.lead_scales, model.config.model.leads
    )
    return examples._replace(
        step_changes=windows.lead_changes / units,
        has_step_target=windows.lead_weights > 0,
        step_units=units,
    )
