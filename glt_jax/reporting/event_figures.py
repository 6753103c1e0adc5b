"""The report's figures of single events: the network's inputs, intermediates and outputs."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from glt_jax.config import ModelConfig
from glt_jax.data.series import Series, WindowSet
from glt_jax.evaluation.events import find_true_intervals
from glt_jax.evaluation.scoring import EvaluationTable
from glt_jax.inference.inspection import inspect_windows
from glt_jax.inference.model import Model
from glt_jax.models.interface import Inputs, Outputs
from glt_jax.ops.attention import physics_prior
from glt_jax.ops.backend import use_cpu_device
from glt_jax.reporting import plots

_STEPS_BEFORE_EVENT = 24
_STEPS_AFTER_EVENT = 40
# Components and attention are plotted for the window that ends nearest this many steps after it.
_SNAPSHOT_OFFSET = 8
_MAX_LEAK_EVENTS = 3
_X_LABEL = "steps from the event"


class _Intermediates(NamedTuple):
    """The plotted values of each window. A field is None if the model does not compute it."""

    components: jax.Array  # [windows, components, steps]
    positions: jax.Array | None  # [windows, steps, dims]
    gate: jax.Array | None  # The first layer's, at the newest step, [windows, heads].
    window_length: jax.Array | None  # [windows]
    attention: jax.Array | None  # The first layer's mean, [windows, steps, steps].


def plot_events(
    model: Model, series: Series, evaluation: EvaluationTable
) -> Iterator[tuple[str, Figure]]:
    """Plots the first leak of each size and the first false alarm, or else the largest rise.

    Args:
        model: The model that made the predictions.
        series: The series that ``evaluation`` indexes.
        evaluation: The predictions, from which the events are selected.

    Yields:
        The title and the figure of each event.
    """
    timezone_suffix = "Z" if series.has_timezone else ""
    for description, event_index in _select_events(evaluation).items():
        first_index = event_index - _STEPS_BEFORE_EVENT
        last_index = event_index + _STEPS_AFTER_EVENT - 1
        rows = evaluation.table.loc[first_index:last_index]
        if rows.scored.any():
            timestamp = series.times[event_index].astype("M8[s]")
            title = f"{description}, at {timestamp}{timezone_suffix}"
            yield title, _plot_event(model, series, rows, event_index)


def _select_events(evaluation: EvaluationTable) -> dict[str, int]:
    """Returns the series' row at which each event starts, by the event's description."""
    table = evaluation.table
    offsets: dict[str, int] = {}
    if evaluation.has_labels:
        is_segment_start = table["first"].to_numpy()
        size_labels = table["size"].to_numpy()
        for leak in find_true_intervals(size_labels > 0, is_segment_start):
            if len(offsets) < _MAX_LEAK_EVENTS and not is_segment_start[leak.start]:
                size = evaluation.sizes[size_labels[leak.start]]
                offsets.setdefault(f"A leak of class {size}", leak.start)
        for alarm in find_true_intervals(table.alarm.to_numpy(), is_segment_start):
            if not size_labels[alarm].any():
                offsets.setdefault("A false alarm", alarm.start)
    if not offsets:
        rise = table.persistence.diff().where(table.scored).fillna(-np.inf)
        offsets["The largest rise"] = int(rise.argmax())
    return {description: table.index[offset] for description, offset in offsets.items()}


def _select_intermediates(inputs: Inputs, outputs: Outputs) -> _Intermediates:
    gate = outputs.gates[0] if outputs.gates else None
    return _Intermediates(
        components=inputs.components,
        positions=inputs.positions,
        gate=None if gate is None else gate[:, -1],
        window_length=None if outputs.window is None else outputs.window.length,
        attention=outputs.attention[0].mean((1, 2)) if outputs.attention else None,
    )


def _plot_event(model: Model, series: Series, rows: pd.DataFrame, event_index: int) -> Figure:
    """``rows`` are the evaluation table's rows around ``event_index``."""
    config = model.config.model
    end_indices = rows.index[rows.scored].to_numpy()
    with use_cpu_device():  # Compiling for a GPU takes longer than running these windows on a CPU.
        values: _Intermediates = inspect_windows(
            model, WindowSet(series, end_indices), _select_intermediates
        )
    steps = end_indices - event_index
    snapshot = int(np.abs(steps - _SNAPSHOT_OFFSET).argmin())

    figure = plots.create_figure(height=5.4)
    panels = figure.subplots(2, 3).ravel()
    forecast_axes, gate_axes, length_axes, component_axes, attention_axes, prior_axes = panels
    _draw_forecast(forecast_axes, rows, event_index, model)
    if values.gate is not None:
        _draw_trace(gate_axes, steps, values.gate)
        gate_axes.set(title="gate of each head, first layer", ylim=(0, 1))
    if values.window_length is not None:
        _draw_trace(length_axes, steps, values.window_length)
        length_axes.set(title="window length, in steps", ylim=(0, config.window_max + 1))
    _draw_components(component_axes, values.components[snapshot], steps[snapshot])
    if values.attention is not None:
        attention = values.attention[snapshot]
        positions = None if values.positions is None else values.positions[snapshot]
        prior = _compute_normalised_prior(config, len(attention), positions)
        _draw_attention(attention_axes, np.asarray(attention), "mean attention, first layer")
        _draw_attention(prior_axes, prior, "prior, rows normalised")
    for axes in panels:
        axes.set_visible(axes.has_data())
    return figure


def _compute_normalised_prior(
    config: ModelConfig, step_count: int, positions: jax.Array | None
) -> np.ndarray:
    times = np.arange(step_count, dtype=np.float32)
    with use_cpu_device():
        prior = np.asarray(physics_prior(times, config.prior_tau, positions, config.prior_delta))
    return prior / prior.sum(1, keepdims=True)


def _draw_forecast(axes: Axes, rows: pd.DataFrame, event_index: int, model: Model) -> None:
    horizon = model.config.model.horizon
    steps = rows.index.to_numpy() - event_index
    axes.fill_between(
        steps + horizon, rows.forecast_low, rows.forecast_high, color=plots.BLUE, alpha=0.2, lw=0
    )
    axes.plot(steps, rows.persistence, color=plots.GREY, label="reading")
    axes.plot(steps + horizon, rows.forecast, color=plots.BLUE, label="forecast")
    if "alarm" in rows and rows.alarm.any():
        alarm_steps = steps[rows.alarm]
        transform = axes.get_xaxis_transform()  # y runs from 0 at the bottom to 1 at the top.
        y = np.full(len(alarm_steps), 0.02)
        axes.plot(alarm_steps, y, "s", ms=3, c=plots.RED, transform=transform, label="alarm")
    plots.configure_concentration_axis(axes, rows.persistence.to_numpy(), model.unit)
    axes.set(title="reading, forecast and interval", xlabel=_X_LABEL)
    plots.draw_legend_below(axes, column_count=3)


def _draw_trace(axes: Axes, steps: np.ndarray, values: jax.Array) -> None:
    axes.plot(steps, values)
    axes.axvline(0, color=plots.GREY, ls=":")
    axes.set_xlabel(_X_LABEL)


def _draw_components(axes: Axes, components: jax.Array, newest_step: int) -> None:
    component_count, step_count = components.shape
    steps = np.arange(1 - step_count, 1) + newest_step
    if component_count == 1:  # Without CEEMDAN, it is the compressed concentration itself.
        names = ["u"]
    else:
        names = [*(f"IMF {number}" for number in range(1, component_count)), "residue"]
    for name, component in zip(names, components, strict=True):
        axes.plot(steps, component, label=name)
    axes.set(title=f"components at step {newest_step}", xlabel=_X_LABEL)
    plots.draw_legend_below(axes, column_count=3)


def _draw_attention(axes: Axes, weights: np.ndarray, title: str) -> None:
    image = axes.imshow(weights, cmap="viridis", vmin=0, aspect="auto")
    axes.set(title=title, xlabel="key step", ylabel="query step")
    axes.figure.colorbar(image, ax=axes)
