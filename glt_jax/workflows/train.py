"""A whole run: from settings to a directory with a model, its test scores and a report."""

# Orbax and matplotlib take seconds to import, and a finished run needs neither.
__lazy_modules__ = [
    "glt_jax.reporting",
    "glt_jax.training.checkpoints",
    "glt_jax.training",
    "glt_jax.workflows.refit",
]

import dataclasses
import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, cast

import flax.linen as nn
import jax
import pandas as pd

from glt_jax.config import Config, DataConfig
from glt_jax.data.leakage import check_target_leakage
from glt_jax.data.series import Series, WindowSet
from glt_jax.data.splits import Split, make_refit_split, split_chronologically
from glt_jax.data.summary import format_dataset_summary
from glt_jax.evaluation.history import History, select_best_epoch, write_history
from glt_jax.evaluation.results import CalibrationResults, DataSource, RunMetrics
from glt_jax.evaluation.scoring import EvaluationTable
from glt_jax.evaluation.simple_forecasts import select_simple_forecasts
from glt_jax.files import write_json
from glt_jax.inference import model_file
from glt_jax.inference.model import Model
from glt_jax.ingest.arrays import Arrays
from glt_jax.ingest.reading import read_series, read_training_data
from glt_jax.ops.backend import get_platform
from glt_jax.reporting import page
from glt_jax.training import distributed, loop
from glt_jax.training.calibration import calibrate_model
from glt_jax.training.checkpoints import open_checkpoints
from glt_jax.training.preparation import TrainingData, prepare_training
from glt_jax.training.tensorboard import make_epoch_logger
from glt_jax.training.windows import DecompositionCache
from glt_jax.workflows import run_directory
from glt_jax.workflows.refit import refit_model

log = logging.getLogger(__name__)


class FittedRun(NamedTuple):
    """A calibrated model at its best epoch, and the records of its training and calibration."""

    model: Model
    history: History
    calibration: CalibrationResults


class ScoredRun(NamedTuple):
    """A run's metrics, and the predictions on ``plotted_series`` that its report draws."""

    metrics: RunMetrics
    plotted_series: Series
    plotted_table: EvaluationTable


def train(
    config: Config,
    workdir: str | Path | None = None,
    name: str = "run",
    *,
    data: pd.DataFrame | Arrays | None = None,
    module: nn.Module | None = None,
) -> tuple[Path, RunMetrics]:
    """Trains a run, resumes it, or reads its results if it has finished.

    Args:
        config: The settings.
        workdir: The run directory. The default is ``runs/<name>-<hash of settings and data>``.
        name: The prefix of the default directory's name.
        data: A data frame or arrays, which replace ``data.path``.
        module: A Linen module to train in place of the built-in network: see docs/api.md.

    Returns:
        The run directory and the content of its ``metrics.json``. Under ``jax.distributed``,
        every process calls this function, and all but the first get an empty dictionary.
    """
    read_data: Callable[[DataConfig], Series] = read_training_data
    if data is not None:
        config = config.changed({"data": {"path": "a data frame"}})
        read_data = functools.partial(read_series, data)
    directory = Path(workdir) if workdir else None
    if module is None:  # No format-1 run has a user's module.
        config = run_directory.resolve_config(config, directory, name, read_data)
    series = read_data(config.data)
    split = split_chronologically(series, config)
    return train_on_split(
        config, series, split, directory, run_directory.RUNS / name, module=module
    )


def describe_data(config: Config) -> DataSource:
    """Returns the source of the data, as results state it."""
    description = config.data.path or f"simulated {config.data.site} site"
    return DataSource(data=description, simulated=not config.data.path)


def check_and_log_dataset(series: Series, split: Split) -> None:
    """Logs a summary of the data, and raises an `InputError` if an input copies the label."""
    log.info("%s", format_dataset_summary(series, split))
    for warning in check_target_leakage(series, split.train):
        log.warning("%s", warning)


def train_on_split(
    config: Config,
    series: Series,
    split: Split,
    workdir: Path | None,
    directory_prefix: Path,
    cache: DecompositionCache | None = None,
    module: nn.Module | None = None,
) -> tuple[Path, RunMetrics]:
    """Fits, scores and reports one run on data that is already read. Returns what `train` does.

    Args:
        config: The settings.
        series: The data.
        split: The windows of each partition.
        workdir: The run directory. The default is ``<directory_prefix>-<hash>``.
        directory_prefix: See ``workdir``.
        cache: Shared by the runs of an experiment, which log less, write no report and are
            not refitted.
        module: As for `train`.
    """
    is_standalone = cache is None
    init_path = config.train.init_from
    initial_model = model_file.load(init_path, module=module) if init_path else None
    prepare = functools.cache(
        lambda: prepare_training(series, split, config, initial_model, module)
    )
    user_module = None if module is None else prepare()[0].user_module
    description = run_directory.describe_run(config, series, split, initial_model, user_module)
    digest = run_directory.compute_digest(description)
    workdir = workdir or Path(f"{directory_prefix}-{digest}")
    distributed.check_same_configuration(digest)
    is_primary = jax.process_index() == 0

    if distributed.broadcast_from_primary(run_directory.is_finished(workdir)):
        if not is_primary:
            return workdir, cast(RunMetrics, {})
        with run_directory.lock_run_directory(workdir, description):
            log.log(
                logging.INFO if is_standalone else logging.DEBUG, "This run has finished before."
            )
            return workdir, json.loads((workdir / run_directory.METRICS).read_bytes())

    # Data that cannot train raises here, before the directory exists.
    if is_primary and is_standalone:
        check_and_log_dataset(series, split)
    model, training_data = prepare()
    refit = None
    # The simulator can always supply more rows instead.
    if is_standalone and config.train.refit and config.data.path:
        refit_split = make_refit_split(series, config, split)
        refit = prepare_training(series, refit_split, config, initial_model, module)
    if not is_primary:
        loop.run_worker(model, training_data.train)
        if refit is not None:
            loop.run_worker(refit[0], refit[1].train)
        return workdir, cast(RunMetrics, {})

    with run_directory.lock_run_directory(workdir, description):
        fitted = fit_run(model, training_data, workdir, cache)
        scored = score_run(fitted, WindowSet(series, split.test), training_data.injected_test)
        if refit is not None:
            scored = scored._replace(
                metrics=_deliver_refit(*refit, fitted, scored.metrics, workdir)
            )
        if is_standalone:
            page.write_report(
                workdir / run_directory.REPORT,
                fitted.model,
                scored.metrics,
                fitted.history,
                format_dataset_summary(series, split),
                scored.plotted_series,
                scored.plotted_table,
            )
        write_json(workdir / run_directory.METRICS, scored.metrics)
        return workdir, scored.metrics


def fit_run(
    model: Model, data: TrainingData, workdir: Path, cache: DecompositionCache | None
) -> FittedRun:
    """Trains and calibrates a model.

    Args:
        model: The untrained model.
        data: Its training and validation windows.
        workdir: A locked run directory, which receives the checkpoints, history and model file.
        cache: As for `train_on_split`.
    """
    model_path = workdir / model_file.FILE_NAME
    log_epochs = make_epoch_logger(
        workdir / run_directory.TENSORBOARD, model.config.train.tensorboard
    )

    def save_progress(best_model: Model, history: History) -> None:
        model_file.save(best_model, model_path)
        write_history(workdir / run_directory.HISTORY, history)
        log_epochs(history)

    if cache is None:
        devices = jax.devices(get_platform())
        log.info("Training in %s on %d x %s.", workdir, len(devices), devices[0].device_kind)
    with open_checkpoints(workdir / run_directory.CHECKPOINTS) as checkpoints:
        model, history = loop.fit_model(
            model, data.train, data.validation, checkpoints, save_progress, cache
        )
    injected_validation = data.validation if model.config.data.inject_leaks else None
    model, calibration = calibrate_model(model, data.real_validation, injected_validation)
    config = model.config
    simple_forecasts = select_simple_forecasts(
        data.real_train,
        data.real_validation,
        leads=sorted({config.model.horizon, *config.model.leads}),
        history=config.model.history,
        loss_type=config.train.forecast_loss,
    )
    model = dataclasses.replace(model, simple_forecasts=simple_forecasts)
    model_file.save(model, model_path)
    return FittedRun(model, history, calibration)


def _deliver_refit(
    model: Model, data: TrainingData, run: FittedRun, metrics: RunMetrics, workdir: Path
) -> RunMetrics:
    """Replaces the model file of ``run`` by that of `refit_model`, and returns the new metrics."""
    model_file.save(run.model, workdir / run_directory.SCORED_MODEL)
    model, calibration = refit_model(
        model, data, run.model, metrics["best_epoch"], workdir / run_directory.REFIT_CHECKPOINTS
    )
    model_file.save(model, workdir / model_file.FILE_NAME)
    window_count = len(data.real_train.end_indices)
    return {**metrics, "calibration": calibration, "refit_windows": window_count}


def score_run(run: FittedRun, test: WindowSet, injected_test: WindowSet | None) -> ScoredRun:
    """Scores a fitted run.

    Args:
        run: From `fit_run`.
        test: The real test windows.
        injected_test: The same with injected leaks, if any. The report draws these if ``test``
            has no labels.
    """
    table = run.model.build_evaluation_table(test)
    user_module = run.model.user_module
    metrics: RunMetrics = {
        **describe_data(run.model.config),
        "model": user_module.identity.name if user_module else run.model.config.model.name,
        "best_epoch": select_best_epoch(run.history),
        "calibration": run.calibration,
        "test": table.compute_scores(),
    }
    if injected_test is not None:
        injected_table = run.model.build_evaluation_table(injected_test)
        metrics["synthetic_test"] = injected_table.compute_scores()
        if not table.has_labels:
            return ScoredRun(metrics, injected_test.series, injected_table)
    return ScoredRun(metrics, test.series, table)
