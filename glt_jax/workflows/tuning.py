"""A resumable search for the settings with the highest validation score."""

import logging
import shlex
import time
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from glt_jax.config import Config, nest_settings
from glt_jax.data.series import Series
from glt_jax.data.splits import Split, split_chronologically
from glt_jax.errors import InputError
from glt_jax.evaluation.history import History, select_best_epoch, write_history
from glt_jax.inference import model_file
from glt_jax.inference.model import Model
from glt_jax.ingest.reading import read_training_data
from glt_jax.training import loop
from glt_jax.training.checkpoints import open_checkpoints
from glt_jax.training.preparation import prepare_training
from glt_jax.training.tensorboard import make_epoch_logger
from glt_jax.training.windows import DecompositionCache
from glt_jax.workflows import run_directory
from glt_jax.workflows.search_file import SearchFile
from glt_jax.workflows.search_space import SearchSpace
from glt_jax.workflows.train import check_and_log_dataset
from glt_jax.workflows.trial_sampling import Settings, Trial, TrialSampler

log = logging.getLogger(__name__)

_MAX_PRINTED_TRIALS = 10


class SearchResult(NamedTuple):
    """A search's directory, and its trials in descending order of score. The first succeeded."""

    directory: Path
    ranked_trials: list[Trial]


def tune(
    config: Config, space: SearchSpace, trial_count: int, workdir: Path | None = None
) -> SearchResult:
    """Runs or resumes a search, on the training and validation windows of `train`.

    Args:
        config: The settings that are not searched. Every trial has ``config.seed``.
        space: The searched settings. None of them changes what the validation score measures.
        trial_count: The total number of trials, including those that have finished before.
        workdir: The output directory. The default is ``runs/tuning-<hash>``.
    """
    sampler = TrialSampler(config, space)
    sampler.propose_settings([])  # An invalid space raises here, before the directory exists.
    series = read_training_data(config.data)
    split = split_chronologically(series, config)
    check_and_log_dataset(series, split)
    runner = _TrialRunner(config, series, split)
    search_file = SearchFile(workdir, runner.describe_run(config), space)

    with search_file.acquire_lock():
        trials = search_file.read_trials()
        log.info(
            "%d of %d trials have finished in %s.", len(trials), trial_count, search_file.directory
        )
        for number in range(len(trials) + 1, trial_count + 1):
            settings = sampler.propose_settings(trials)
            if settings is None:
                log.info("Every valid combination of values has been trained.")
                break
            start_time = time.monotonic()
            trials.append(runner.run_trial(number, settings, search_file.directory))
            search_file.write_trials(trials)
            log.info(
                "%d of %d: score %.4f with %s, %.0f s",
                number,
                trial_count,
                trials[-1].score,
                " ".join(f"{name}={value}" for name, value in settings.items()),
                time.monotonic() - start_time,
            )
    if not any(trial.best_epoch for trial in trials):
        raise InputError(
            f"All {len(trials)} trials failed. Lower train.learning_rate in the search space, or "
            "check the data for extreme values."
        )
    ranked_trials = sorted(trials, key=lambda trial: trial.score, reverse=True)
    return SearchResult(search_file.directory, ranked_trials)


def format_search_result(result: SearchResult, config_source: str, overrides: Settings) -> str:
    """Returns a table of the best trials. The last line is the command that trains the best.

    Args:
        result: From `tune`.
        config_source: The search's ``--config``.
        overrides: The search's ``--config.GROUP.NAME`` flags, by dotted name.
    """
    rows: list[dict[str, Any]] = []
    for trial in result.ranked_trials[:_MAX_PRINTED_TRIALS]:
        if trial.best_epoch:
            scores = trial.best_epoch["validation"]
            row = {"trial": trial.number, "score": f"{scores['score']:.4f}"}
            row["standard error"] = f"{scores['standard_error']:.4f}"
            if "f1" in scores:
                row["F1"] = f"{scores['f1']:.3f}"
            rows.append(row | {"epoch": trial.best_epoch["epoch"]} | trial.settings)
    table = tabulate(rows, "keys", "plain", disable_numparse=True, stralign="right")
    settings = overrides | result.ranked_trials[0].settings
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    return (
        f"Validation scores of the best {len(rows)} of {len(result.ranked_trials)} trials\n"
        f"{table}\nResults: {result.directory}\nTo train and test the best settings:\n"
        + shlex.join(["glt", "train", f"--config={config_source}", *flags])
    )


class _TrialRunner:
    """Trains trials that share decompositions. It calibrates nothing, and has no test windows."""

    def __init__(self, config: Config, series: Series, split: Split) -> None:
        self._config = config
        self._series = series
        self._split = split._replace(test=split.test[:0])
        init_path = config.train.init_from
        self._initial_model = model_file.load(init_path) if init_path else None
        self._cache = DecompositionCache()

    def describe_run(self, config: Config) -> run_directory.RunDescription:
        """Returns the identity of a run with ``config`` on the search's data."""
        return run_directory.describe_run(config, self._series, self._split, self._initial_model)

    def run_trial(self, number: int, settings: Settings, workdir: Path) -> Trial:
        """Trains a trial in its own directory under ``workdir``, or resumes its training."""
        config = self._config.changed(nest_settings(settings))
        description = self.describe_run(config)
        name = f"trial{number}-{run_directory.compute_digest(description)}"
        directory = workdir / run_directory.RUNS / name
        model, data = prepare_training(self._series, self._split, config, self._initial_model)
        with (
            run_directory.lock_run_directory(directory, description),
            open_checkpoints(directory / run_directory.CHECKPOINTS) as checkpoints,
        ):
            log_epochs = make_epoch_logger(
                directory / run_directory.TENSORBOARD, config.train.tensorboard
            )

            def save_history(_: Model, history: History) -> None:
                write_history(directory / run_directory.HISTORY, history)
                log_epochs(history)

            try:
                _, history = loop.fit_model(
                    model, data.train, data.validation, checkpoints, save_history, self._cache
                )
                best_epoch = history[select_best_epoch(history) - 1]
            except InputError as error:  # The loss is not finite.
                log.warning("Trial %d failed. %s", number, error)
                best_epoch = None
        return Trial(number, settings, directory.relative_to(workdir).as_posix(), best_epoch)
