"""The epoch loop: steps, validation, checkpoints and progress."""

import dataclasses
import functools
import logging
import math
import sys
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor

import jax
import numpy as np
from tqdm import tqdm

from glt_jax.data.series import WindowSet
from glt_jax.errors import InputError
from glt_jax.evaluation.history import History, select_best_epoch
from glt_jax.evaluation.results import TrainingLosses, ValidationScores
from glt_jax.inference.model import Model
from glt_jax.ops.backend import bind_contexts
from glt_jax.training import distributed
from glt_jax.training.augmentation import interrupt_histories
from glt_jax.training.checkpoints import Checkpoints
from glt_jax.training.epoch_runner import EpochRunner
from glt_jax.training.epoch_writer import EpochWriter
from glt_jax.training.sampling import Sampler, count_steps_per_epoch
from glt_jax.training.step import Losses, TrainState
from glt_jax.training.validation import (
    compile_validation,
    compute_validation_scores,
    prepare_validation,
)
from glt_jax.training.windows import DecompositionCache, build_windows

log = logging.getLogger(__name__)


def fit_model(
    model: Model,
    training_set: WindowSet,
    validation_set: WindowSet,
    checkpoints: Checkpoints,
    on_checkpoint: Callable[[Model, History], None] = lambda *_: None,
    cache: DecompositionCache | None = None,
    last_epoch: int | None = None,
) -> tuple[Model, History]:
    """Trains ``model``, or resumes its training from ``checkpoints``.

    Args:
        model: The model with its initial parameters.
        training_set: The windows to train on.
        validation_set: The windows that select the best epoch.
        checkpoints: Provides any saved epochs, and receives the new ones.
        on_checkpoint: Receives the best model so far and the history: once on resuming, and in a
            background thread after each checkpoint is saved.
        cache: The decompositions that the runs of a study share. With a cache, the run is quiet:
            it logs its messages and progress at DEBUG level.
        last_epoch: If given, training stops after this epoch of the schedule, and returns its
            parameters whatever their validation score.

    Returns:
        The model with the parameters of its best epoch, and a record of each epoch.
    """
    is_quiet = cache is not None
    log_level = logging.DEBUG if is_quiet else logging.INFO
    epoch_count = last_epoch or model.config.train.epochs
    log.log(log_level, "Preparing %s windows and compiling.", f"{len(training_set.end_indices):,}")
    with ThreadPoolExecutor() as executor:
        compilation = executor.submit(bind_contexts(compile_validation), model, validation_set)
        runner, sampler = _prepare_runner(model, training_set, cache, executor)
        validation_windows = prepare_validation(model, validation_set, cache)
        compilation.result()

    best_model = model
    state = runner.trainer.init_state(model.params)
    history: History = []
    progress = checkpoints.restore(state)
    if progress is not None:
        state, history = progress.state, progress.history
        log.log(log_level, "Resuming after epoch %d.", len(history))
        best_model = dataclasses.replace(model, params=progress.best_params)
        on_checkpoint(best_model, history)
    distributed.broadcast_from_primary((len(history), epoch_count, state))

    def save_epoch(state: TrainState, history: History, best_model: Model) -> None:
        checkpoints.save(state, history)
        on_checkpoint(best_model, history)

    progress_bar = tqdm(
        total=epoch_count * sampler.steps_per_epoch,
        initial=len(history) * sampler.steps_per_epoch,
        desc="Training",
        unit="step",
        smoothing=0.02,
        mininterval=0.2 if sys.stderr.isatty() else 30,
        maxinterval=60,
        disable=not log.isEnabledFor(log_level),
    )
    with progress_bar, EpochWriter() as writer:
        for epoch in range(len(history) + 1, epoch_count + 1):
            state, losses = runner.run_epoch(
                state, sampler.draw_batches(epoch), progress_bar.update
            )
            for name, loss in losses._asdict().items():
                _check_loss_is_finite(name, loss, history)
            host_state = jax.device_get(state)
            latest_model = dataclasses.replace(model, params=host_state.params)
            scores = compute_validation_scores(latest_model, validation_windows)
            _check_loss_is_finite("validation", scores["loss"], history)

            history = _append_epoch(history, losses, scores)
            if select_best_epoch(history) == epoch:
                best_model = latest_model
            writer.submit(history, functools.partial(save_epoch, host_state, history, best_model))
            progress_bar.set_postfix(_select_progress_fields(epoch, scores), refresh=False)
    checkpoints.delete_fallback()
    if last_epoch:
        return dataclasses.replace(model, params=jax.device_get(state.params)), history
    return best_model, history


def run_worker(model: Model, training_set: WindowSet) -> None:
    """Computes this process's shard of each step, while the primary process runs `fit_model`."""
    with ThreadPoolExecutor() as executor:
        runner, sampler = _prepare_runner(model, training_set, None, executor)
    initial_state = runner.trainer.init_state(model.params)
    completed_epochs, epoch_count, state = distributed.broadcast_from_primary((0, 0, initial_state))
    for epoch in range(int(completed_epochs) + 1, int(epoch_count) + 1):
        state, _ = runner.run_epoch(state, sampler.draw_batches(epoch))


def _prepare_runner(
    model: Model, training_set: WindowSet, cache: DecompositionCache | None, executor: Executor
) -> tuple[EpochRunner, Sampler]:
    """Decomposes and loads the training windows while ``executor`` compiles the step."""
    config = model.config
    runner = EpochRunner(model, count_steps_per_epoch(len(training_set.end_indices), config.train))
    compilation = executor.submit(bind_contexts(runner.compile_steps))
    windows = build_windows(model, training_set.series, training_set.end_indices, cache)
    windows = interrupt_histories(model, windows)
    sampler = Sampler(windows.labels, len(model.classes), config.train, config.seed)
    # Importance weights restore the data's class distribution in the forecast loss.
    oversampling = sampler.oversampling_factors[windows.labels].astype(np.float32)
    if windows.lead_weights is not None:
        windows = windows._replace(lead_weights=windows.lead_weights / oversampling[:, None])
    runner.load_windows(windows._replace(forecast_weight=windows.forecast_weight / oversampling))
    compilation.result()
    return runner, sampler


def _append_epoch(history: History, losses: Losses[float], scores: ValidationScores) -> History:
    """Returns a new history, since the background writer may still be reading ``history``."""
    training_losses: TrainingLosses = {
        "forecast": losses.forecast,
        "classification": losses.classification,
        "physics": losses.physics,
    }
    return [*history, {"epoch": len(history) + 1, "train": training_losses, "validation": scores}]


def _select_progress_fields(epoch: int, scores: ValidationScores) -> dict[str, float]:
    fields = {"epoch": epoch, "val_loss": scores["loss"]}
    if "f1" in scores:
        fields["val_f1"] = scores["f1"]
    return fields


def _check_loss_is_finite(name: str, loss: float, history: History) -> None:
    """Raises InputError if ``loss``, from the epoch after ``history``, is NaN or infinite."""
    if math.isfinite(loss):
        return
    if history:
        outcome = f"The model of epoch {select_best_epoch(history)} is kept."
    else:
        outcome = "No model was saved."
    raise InputError(
        f"The {name} loss stopped being finite in epoch {len(history) + 1}: got {loss}. {outcome} "
        "Lower train.learning_rate, or check the data for extreme values."
    )
