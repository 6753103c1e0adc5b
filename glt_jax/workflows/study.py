"""A group of resumable runs on one series, with shared decompositions and cached predictions."""

import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from glt_jax.config import Config
from glt_jax.data.series import Series, WindowSet
from glt_jax.data.splits import Split
from glt_jax.evaluation.results import MethodScores, RunMetrics
from glt_jax.evaluation.scoring import EvaluationTable
from glt_jax.files import open_atomic
from glt_jax.inference import model_file
from glt_jax.inference.model import Model
from glt_jax.reporting.tables import SeedTable
from glt_jax.training.calibration import AlarmCalibrator, LeakScorer
from glt_jax.training.preparation import TrainingData, prepare_training
from glt_jax.training.windows import DecompositionCache
from glt_jax.workflows import run_directory
from glt_jax.workflows.sklearn_baselines import predict_sklearn_baselines
from glt_jax.workflows.train import describe_data, train_on_split

log = logging.getLogger(__name__)

SubsetName = Literal["train", "validation", "test"]  # The fields of `Split`.


class _Baseline(NamedTuple):
    """A baseline's title and its prediction columns. None means that it has no such output."""

    title: str
    forecast_column: str | None = None
    class_column: str | None = None


_NORMAL_QUANTILE = 0.99
_BASELINES = (
    _Baseline("persistence", forecast_column="persistence"),
    _Baseline("best simple forecast", forecast_column="baseline"),
    _Baseline("ridge on 20 lags", forecast_column="ridge_lags"),
    _Baseline("ridge on all inputs", forecast_column="ridge_inputs"),
    _Baseline("threshold", class_column="threshold"),
    _Baseline("threshold at normal's 99th percentile", class_column="percentile"),
    _Baseline("boosted trees", forecast_column="trees_forecast", class_column="trees_label"),
)


class Run(NamedTuple):
    """A finished run."""

    config: Config
    split: Split
    directory: Path
    metrics: RunMetrics


class Study:
    """Trains and evaluates runs on one series, under one output directory.

    Args:
        config: The base settings. The baselines use them unchanged.
        series: The data of every run.
        split: The first split. It enters only the hash in the default directory's name.
        workdir: The output directory, or None for ``runs/<name>-<hash>``.
        name: The prefix of the default directory's name.
        run_count: The planned number of runs, for progress messages.
    """

    def __init__(
        self,
        config: Config,
        series: Series,
        split: Split,
        workdir: Path | None,
        name: str,
        run_count: int,
    ) -> None:
        self.config = config
        self.series = series
        self.workdir = workdir or run_directory.RUNS / f"{name}-{self._compute_digest(split)}"
        self.data_source: str = describe_data(config)["data"]
        self._decomposition_cache = DecompositionCache()
        self._run_count = run_count
        self._finished_count = 0
        log.info("%d runs in %s. Finished runs are reused.", run_count, self.workdir)

    def train_run(self, name: str, config: Config, split: Split) -> Run:
        """Trains or resumes a run, or loads its metrics if it has finished.

        Args:
            name: The prefix of the run's directory, ``<workdir>/runs/<name>-seed<seed>-<hash>``.
            config: The run's settings.
            split: The run's training, validation and test windows.

        Returns:
            The finished run.
        """
        start_time = time.monotonic()
        stem = self.workdir / run_directory.RUNS / f"{name}-seed{config.seed}"
        directory, metrics = train_on_split(
            config, self.series, split, None, stem, self._decomposition_cache
        )
        self._finished_count += 1
        seconds = time.monotonic() - start_time
        log.info(
            "%d of %d: %s, %.0f s", self._finished_count, self._run_count, directory.name, seconds
        )
        return Run(config, split, directory, metrics)

    def evaluate_run(self, run: Run, subset: SubsetName = "test") -> EvaluationTable:
        """Returns the run's predictions on one subset of its split, cached in its directory."""
        model = model_file.load(run.directory)
        windows = WindowSet(self.series, getattr(run.split, subset))
        table = _read_cached_table(
            run.directory / f"outcome-{subset}.parquet",
            lambda: model.build_evaluation_table(windows).table,
        )
        _, classes = model.get_labels(self.series)
        _, sizes = model.get_size_labels(self.series)
        return EvaluationTable(table, classes, sizes, self.series.step, self.series.unit)

    def predict_baselines(
        self, split: Split, end_indices: np.ndarray, run: Run | None = None
    ) -> pd.DataFrame:
        """Returns the cached predictions of baselines fitted on ``split``.

        Args:
            split: The training and validation windows.
            end_indices: The windows to predict.
            run: A run on ``split`` with the study's settings. If it is given, each classifier
                also gets an alarm, with that run's screening, level rule and calibration method.
        """
        suffix = "" if run is None else "-alarms"
        file_name = f"{self._compute_digest(split)}-{len(end_indices)}{suffix}.parquet"
        return _read_cached_table(
            self.workdir / "baselines" / file_name,
            lambda: self._compute_baseline_predictions(split, end_indices, run),
        )

    def format_note(self, seed_count: int) -> str:
        """Returns a table's footnote: the data, the training budget and the number of seeds."""
        train = self.config.train
        sentences = [f"Data: {self.data_source}."]
        if self.series.unit:
            sentences.append(f"Concentrations are in {self.series.unit}.")
        if self.config.data.inject_leaks:
            sentences.append("Trained on injected leaks alone.")
        if train.windows_per_epoch:
            epoch_size = f"{train.windows_per_epoch:,} windows"
        else:
            epoch_size = "every window"
        sentences.append(f"Each run: {train.epochs} epochs of {epoch_size}.")
        if seed_count > 1:
            sentences.append(f"Mean ± standard deviation over up to {seed_count} seeds.")
        else:
            sentences.append("One seed.")
        sentences.append("Precision, recall and F1 are means over the classes.")
        return " ".join(sentences)

    def format_results(self, tables: Sequence[SeedTable], note: str) -> str:
        """Returns the text to print: ``tables`` as Markdown, ``note`` and the output directory."""
        markdown_tables = [table.format_markdown() for table in tables]
        return "\n".join([*markdown_tables, note, f"Results: {self.workdir}"])

    def _compute_baseline_predictions(
        self, split: Split, end_indices: np.ndarray, run: Run | None
    ) -> pd.DataFrame:
        model, data = prepare_training(self.series, split, self.config)
        windows = WindowSet(self.series, end_indices)
        compute_alarm = None
        if run is not None and model.classes:
            compute_alarm = _make_alarm_function(model_file.load(run.directory), data, windows)
        predictions = predict_sklearn_baselines(
            model, data, windows, self._decomposition_cache, compute_alarm
        )
        if self.config.data.inject_leaks:
            assert model.threshold is not None
            compute_statistic = model.threshold.compute_statistic
            normal_statistic = compute_statistic(
                data.real_train.series, data.real_train.end_indices
            )
            limit = np.quantile(normal_statistic, _NORMAL_QUANTILE)
            predictions["percentile"] = (
                compute_statistic(self.series, end_indices) > limit
            ).astype(int)
            if compute_alarm is not None:
                predictions["percentile_alarm"] = compute_alarm(
                    lambda subset: compute_statistic(subset.series, subset.row_indices) > limit
                )
        return predictions

    def _compute_digest(self, split: Split) -> str:
        description = run_directory.describe_run(self.config, self.series, split, None)
        return run_directory.compute_digest(description)


def score_baselines(evaluation: EvaluationTable) -> dict[str, MethodScores]:
    """Returns the scores of each baseline that has any, by title.

    ``evaluation`` must include the columns of `Study.predict_baselines`.
    """
    scores_by_title = {}
    for baseline in _BASELINES:
        scores: MethodScores = {}
        if baseline.forecast_column == "baseline" and not evaluation.has_baseline:
            continue
        if baseline.forecast_column:
            scores = evaluation.score_method_forecasts(baseline.forecast_column)
        column = baseline.class_column
        if column and column in evaluation.table and evaluation.has_labels:
            scores |= evaluation.score_baseline_classes(column)
        if scores:
            scores_by_title[baseline.title] = scores
    return scores_by_title


def _make_alarm_function(
    model: Model, data: TrainingData, windows: WindowSet
) -> Callable[[LeakScorer], np.ndarray]:
    """Returns a function that calibrates a baseline's alarm, and applies it to ``windows``."""
    injected = data.validation if model.config.data.inject_leaks else None
    validation_predictions = model.predict_steps(data.real_validation)
    calibrator = AlarmCalibrator(model, data.real_validation, injected, validation_predictions)
    alarm_inputs = model.predict_steps(windows).alarm_inputs

    def compute_alarm(compute_scores: LeakScorer) -> np.ndarray:
        rule = calibrator.fit_rule(compute_scores)
        inputs = alarm_inputs.replace_scores(compute_scores(windows))
        alarm = rule.apply(inputs, windows.is_segment_start)
        return np.asarray(alarm[windows.end_indices - windows.end_indices[0]])

    return compute_alarm


def _read_cached_table(path: Path, compute_table: Callable[[], pd.DataFrame]) -> pd.DataFrame:
    """Reads the Parquet file ``path``, after writing it from ``compute_table`` if it is missing."""
    if not path.exists():
        table = compute_table()
        with open_atomic(path) as file:
            table.to_parquet(file)
    return pd.read_parquet(path)
