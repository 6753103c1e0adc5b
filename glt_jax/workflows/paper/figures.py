"""The paper's figures, with a panel or a line for each model."""

import math
from collections.abc import Callable, Collection

import jax
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.manifold import TSNE

from glt_jax.data.series import Series, WindowSet
from glt_jax.evaluation.history import History, read_history
from glt_jax.evaluation.results import EpochRecord
from glt_jax.evaluation.scoring import EvaluationTable
from glt_jax.files import open_atomic
from glt_jax.inference import model_file
from glt_jax.inference.inspection import inspect_windows
from glt_jax.models.interface import Inputs, Outputs
from glt_jax.reporting import plots
from glt_jax.training.validation import subsample_evenly
from glt_jax.workflows import run_directory
from glt_jax.workflows.study import Run, Study

_MAX_TSNE_POINTS = 800
_FORECAST_STEP_COUNT = 200
_STEPS_BEFORE_LEAK = 50


def write_figures(study: Study, runs_by_title: dict[str, list[Run]]) -> None:
    """Writes PNG files to ``study.workdir``. Each model title has a run for each seed."""
    evaluations_by_title = {}
    histories_by_title = {}
    for title, runs in runs_by_title.items():
        evaluations_by_title[title] = [study.evaluate_run(run) for run in runs]
        histories_by_title[title] = [
            read_history(run.directory / run_directory.HISTORY) for run in runs
        ]
    first_evaluation = next(iter(evaluations_by_title.values()))[0]
    with plots.use_style():
        figures = {
            "convergence": _plot_convergence(histories_by_title),
            "forecast": _plot_forecasts(evaluations_by_title),
        }
        if first_evaluation.has_labels:
            figures["confusion"] = _plot_confusions(evaluations_by_title)
            figures["tsne"] = _plot_embeddings(study.series, runs_by_title)
        for name, figure in figures.items():
            figure.supxlabel(f"Data: {study.data_source}", size=8, x=0.995, ha="right")
            with open_atomic(study.workdir / f"{name}.png") as file:
                file.write(plots.render_png(figure))


def _add_panels(figure: Figure, titles: Collection[str]) -> dict[str, Axes]:
    """Adds a panel for each title, in two rows."""
    column_count = math.ceil(len(titles) / 2)
    return {
        title: figure.add_subplot(2, column_count, index, title=title)
        for index, title in enumerate(titles, 1)
    }


def _sum_training_losses(record: EpochRecord) -> float:
    losses = record["train"]
    return sum([losses["forecast"], losses["classification"], losses["physics"]])


def _plot_convergence(histories_by_title: dict[str, list[History]]) -> Figure:
    curves: dict[str, Callable[[EpochRecord], float]] = {
        "training loss": _sum_training_losses,
        "validation loss": lambda record: record["validation"]["loss"],
    }
    first_history = next(iter(histories_by_title.values()))[0]
    if "f1" in first_history[0]["validation"]:
        curves["validation macro-F1"] = lambda record: record["validation"]["f1"]

    figure = plots.create_figure(height=3.6)
    panels = figure.subplots(1, len(curves))
    for axes, (curve_name, get_value) in zip(panels, curves.items(), strict=True):
        for title, histories in histories_by_title.items():
            values = np.array([[get_value(record) for record in history] for history in histories])
            _draw_mean_and_range(axes, values, title)
        axes.set(title=curve_name, xlabel="epoch")
    plots.draw_legend_below(panels[0], column_count=2)
    figure.suptitle("Convergence: the mean and the range over seeds")
    return figure


def _draw_mean_and_range(axes: Axes, values: np.ndarray, label: str) -> None:
    """``values`` is ``[seeds, epochs]``."""
    epochs = np.arange(1, values.shape[1] + 1)
    (line,) = axes.plot(epochs, values.mean(0), label=label)
    colour = line.get_color()
    axes.fill_between(epochs, values.min(0), values.max(0), color=colour, alpha=0.15, lw=0)


def _plot_confusions(evaluations_by_title: dict[str, list[EvaluationTable]]) -> Figure:
    figure = plots.create_figure(height=5.6, width=11)
    for title, axes in _add_panels(figure, evaluations_by_title).items():
        plots.draw_confusion(axes, evaluations_by_title[title])
    figure.suptitle("Confusion by leak size on the test set, summed over seeds")
    return figure


def _plot_forecasts(evaluations_by_title: dict[str, list[EvaluationTable]]) -> Figure:
    figure = plots.create_figure(height=5.2, width=11)
    for title, axes in _add_panels(figure, evaluations_by_title).items():
        evaluation = evaluations_by_title[title][0]
        start = 0
        if evaluation.has_labels:
            first_leak_offset = int((evaluation.table.truth > 0).argmax())
            start = max(first_leak_offset - _STEPS_BEFORE_LEAK, 0)
        rows = evaluation.table.iloc[start : start + _FORECAST_STEP_COUNT]
        axes.plot(rows.target.to_numpy(), color=plots.GREY, lw=0.7, label="truth")
        axes.plot(rows.forecast.to_numpy(), color=plots.ORANGE, label="forecast")
        plots.configure_concentration_axis(axes, rows.target.to_numpy(), evaluation.unit)
        axes.set_xlabel("step")
    figure.legend(*figure.axes[-1].get_legend_handles_labels(), loc=(0.82, 0.25))
    figure.suptitle("Forecast against truth where the test set's first leak begins, first seed")
    return figure


def _select_features(_: Inputs, outputs: Outputs) -> jax.Array:
    return outputs.features


def _plot_embeddings(series: Series, runs_by_title: dict[str, list[Run]]) -> Figure:
    figure = plots.create_figure(height=5.6, width=11)
    for title, axes in _add_panels(figure, runs_by_title).items():
        run = runs_by_title[title][0]
        model = model_file.load(run.directory)
        end_indices = subsample_evenly(run.split.test, _MAX_TSNE_POINTS)
        features = inspect_windows(model, WindowSet(series, end_indices), _select_features)
        tsne = TSNE(perplexity=min(30, len(end_indices) / 4), random_state=0)
        points = tsne.fit_transform(features)
        labels, class_names = model.get_size_labels(series)
        for class_index, name in enumerate(class_names):
            x, y = points[labels[end_indices] == class_index].T
            axes.plot(x, y, ".", ms=3, label=f"class {name}")
        axes.set(xticks=[], yticks=[])
    figure.legend(*figure.axes[-1].get_legend_handles_labels(), loc=(0.82, 0.2), markerscale=3)
    figure.suptitle("t-SNE of the classifier's input features on the test set, first seed")
    return figure
