"""A run's report: one HTML page with embedded figures and no scripts."""

from pathlib import Path

from glt_jax.config import MODELS
from glt_jax.data.series import Series
from glt_jax.evaluation.history import History
from glt_jax.evaluation.results import RunMetrics
from glt_jax.evaluation.scoring import EvaluationTable
from glt_jax.inference.model import Model
from glt_jax.reporting import plots
from glt_jax.reporting.event_figures import plot_events
from glt_jax.reporting.run_figures import plot_confusion, plot_timeline, plot_training_curves
from glt_jax.reporting.summary import build_score_sections, format_calibration_summary
from glt_jax.reporting.templates import encode_image, write_page


def write_report(
    path: Path,
    model: Model,
    metrics: RunMetrics,
    history: History,
    dataset_summary: str,
    series: Series,
    evaluation: EvaluationTable,
) -> None:
    """Renders ``report.html.jinja`` and writes the page.

    Args:
        path: The file to write or replace.
        model: The trained and calibrated model.
        metrics: The content of the run's ``metrics.json``.
        history: The run's epoch records.
        dataset_summary: Plain text that describes the data.
        series: The series that ``evaluation`` indexes.
        evaluation: The predictions to plot: those on the test set, or on the synthetic test set
            if only that has labels.
    """
    is_synthetic = "synthetic_test" in metrics and "f1" not in metrics["test"]["model"]
    with plots.use_style():
        timeline = plot_timeline(series, evaluation, use_timestamps=not is_synthetic)
        timeline_image = encode_image(timeline)
        confusion_image = None
        if evaluation.has_labels:
            confusion_image = encode_image(plot_confusion(evaluation))
        training_image = encode_image(plot_training_curves(history, metrics["best_epoch"]))
        event_images = {
            title: encode_image(figure) for title, figure in plot_events(model, series, evaluation)
        }
    write_page(
        path,
        "report.html.jinja",
        title=f"{MODELS.get(metrics['model'], metrics['model'])} on {metrics['data']}",
        is_simulated=metrics["simulated"],
        is_synthetic=is_synthetic,
        score_sections=build_score_sections(metrics),
        calibration_sentences=format_calibration_summary(metrics["calibration"]),
        timeline_image=timeline_image,
        confusion_image=confusion_image,
        training_image=training_image,
        event_images=event_images,
        dataset_summary=dataset_summary,
    )
