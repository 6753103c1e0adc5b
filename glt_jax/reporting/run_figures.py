"""The report's figures of a whole run: training curves, confusion matrix and timeline."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from glt_jax.data.series import Series
from glt_jax.evaluation.history import History
from glt_jax.evaluation.scoring import EvaluationTable
from glt_jax.reporting import plots

_MAX_TIMELINE_BINS = 1000  # About one for each pixel.


def plot_training_curves(history: History, best_epoch: int) -> Figure:
    """Plots each epoch's losses and validation scores, and marks ``best_epoch``."""
    epochs = [record["epoch"] for record in history]
    train = pd.DataFrame([record["train"] for record in history])
    validation = pd.DataFrame([record["validation"] for record in history])
    panels = {"training loss": train[["forecast", "classification", "physics"]]}
    if "f1" in validation:
        panels["validation loss"] = validation[["loss", "forecast_loss"]]
        panels["validation scores"] = validation[["f1", "accuracy"]]
    else:
        panels["validation loss"] = validation[["forecast_loss"]]

    figure = plots.create_figure(height=3.1)
    for axes, (title, curves) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for name, values in curves.items():
            if values.any():  # A loss term that the model does not use is always 0.
                axes.plot(epochs, values, ".-", ms=3, label=name.replace("_", " "))
        axes.axvline(best_epoch, color=plots.GREY, ls=":", label="selected epoch")
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        plots.draw_legend_below(axes, column_count=2)
    return figure


def plot_confusion(evaluation: EvaluationTable) -> Figure:
    """Plots the confusion matrix, with row counts and fractions of each true class."""
    figure = plots.create_figure(height=3.2, width=4.4)
    plots.draw_confusion(figure.subplots(), [evaluation])
    return figure


def plot_timeline(series: Series, evaluation: EvaluationTable, *, use_timestamps: bool) -> Figure:
    """Plots the peak concentration and, for a classifier, ``p_leak``, the alarm and the leaks.

    Rows are binned to their minimum and maximum, so that every spike, leak and alarm is visible.

    Args:
        series: The series that ``evaluation`` indexes.
        evaluation: The rows to plot.
        use_timestamps: Whether the x axis shows timestamps instead of step numbers.

    Returns:
        A figure with three panels for a classifier, and otherwise one.
    """
    row_numbers = np.arange(len(evaluation.table))
    table = evaluation.table.assign(
        x=series.times[evaluation.table.index] if use_timestamps else row_numbers
    )
    bins = table.groupby(row_numbers // math.ceil(len(table) / _MAX_TIMELINE_BINS))
    minima = bins.min()
    maxima = bins.max()
    x = minima.x.to_numpy()

    if "alarm" in table:
        figure = plots.create_figure(height=4.2)
        concentration_axes, probability_axes, band_axes = figure.subplots(
            3, sharex=True, height_ratios=[3, 1.2, 0.9]
        )
    else:
        figure = plots.create_figure(height=2.8)
        concentration_axes = figure.subplots()
    concentration_axes.fill_between(
        x, minima.persistence, maxima.persistence, color=plots.GREY, lw=0.5
    )
    concentration_axes.plot(x, maxima.persistence, color=plots.GREY, lw=0.5)
    plots.configure_concentration_axis(
        concentration_axes, table.persistence.to_numpy(), series.unit
    )
    concentration_axes.margins(x=0)
    figure.axes[-1].set_xlabel("" if use_timestamps else "step")
    if "alarm" not in table:
        return figure

    probability_axes.fill_between(x, 0, maxima.p_leak, color=plots.BLUE, lw=0, alpha=0.8)
    probability_axes.set(ylabel="p_leak", ylim=(0, 1))
    bands = {"alarm": maxima.alarm}
    if evaluation.has_labels:
        bands["leak"] = maxima.truth > 0
        _shade_leaks(concentration_axes, x, bands["leak"])
    _draw_bands(band_axes, x, bands)
    return figure


def _shade_leaks(axes: Axes, x: np.ndarray, is_leak: pd.Series) -> None:
    transform = axes.get_xaxis_transform()  # y runs from 0 at the bottom to 1 at the top.
    axes.fill_between(
        x, 0, 1, where=is_leak, color=plots.ORANGE, alpha=0.2, lw=0, transform=transform
    )


def _draw_bands(axes: Axes, x: np.ndarray, masks: dict[str, pd.Series]) -> None:
    """Draws a horizontal band for each of ``masks``, filled where the mask is True."""
    colours = {"alarm": plots.RED, "leak": plots.ORANGE}
    for y, (name, mask) in enumerate(masks.items()):
        axes.fill_between(x, y - 0.35, y + 0.35, where=mask, color=colours[name], lw=0.8)
    axes.set_yticks(range(len(masks)), list(masks))
    axes.set_ylim(-0.6, len(masks) - 0.4)
