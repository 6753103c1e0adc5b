"""Repeats a run's training on all of its data, so that the delivered model has seen every row.

The scores and the calibration come from the first model, on rows that it did not train on.
"""

import dataclasses
import logging
from pathlib import Path

from glt_jax.evaluation.results import CalibrationResults
from glt_jax.inference.model import Model
from glt_jax.training import loop
from glt_jax.training.calibration import calibrate_model
from glt_jax.training.checkpoints import open_checkpoints
from glt_jax.training.preparation import TrainingData

log = logging.getLogger(__name__)


def refit_model(
    model: Model, data: TrainingData, scored_model: Model, epoch_count: int, directory: Path
) -> tuple[Model, CalibrationResults]:
    """Trains on all the windows, or resumes that training, and calibrates the result.

    Args:
        model: The untrained model, whose constants are fitted to all the rows.
        data: The windows of `make_refit_split`.
        scored_model: The run's first model, which did not train on ``data``'s validation windows.
        epoch_count: The epoch of the learning-rate schedule at which to stop.
        directory: Receives the checkpoints.

    Returns:
        The model to deliver, and the results of its alarm rule and intervals on the first model's
        predictions.
    """
    log.info("Training again on all of the data, for %d epochs.", epoch_count)
    with open_checkpoints(directory) as checkpoints:
        model, _ = loop.fit_model(
            model, data.train, data.validation, checkpoints, last_epoch=epoch_count
        )
    scored_model = dataclasses.replace(scored_model, level_rule=model.level_rule)
    injected = data.validation if model.config.data.inject_leaks else None
    calibrated, calibration = calibrate_model(scored_model, data.real_validation, injected)
    model = dataclasses.replace(
        model,
        alarm=calibrated.alarm,
        threshold_alarm=calibrated.threshold_alarm,
        interval=calibrated.interval,
        lead_intervals=calibrated.lead_intervals,
        simple_forecasts=calibrated.simple_forecasts,
    )
    return model, calibration
