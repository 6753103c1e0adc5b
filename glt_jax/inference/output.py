"""The columns of a prediction, as users see them."""

import logging
from typing import TYPE_CHECKING

import numpy as np

from glt_jax.alarms.level import Trigger
from glt_jax.config import AlarmConfig
from glt_jax.data.geometry import OFF_SITE
from glt_jax.features.screening import Fault
from glt_jax.inference.predictor import StepPredictions
from glt_jax.inference.status import STATUSES

if TYPE_CHECKING:
    from glt_jax.attribution.site import Site
    from glt_jax.inference.model import Model

log = logging.getLogger(__name__)

TRIGGER_NAMES = np.array([trigger.name.lower() if trigger else None for trigger in Trigger], object)
_STATUS_NAMES = np.array(STATUSES, object)
_ALARM_VALUES = np.array([0, 1, None], object)


def build_output_columns(
    model: "Model", alarm_config: AlarmConfig, predictions: StepPredictions, site: "Site | None"
) -> dict[str, np.ndarray]:
    """Builds the columns that follow ``time``. NaN or None marks an empty cell.

    Args:
        model: Names the classes and channels.
        alarm_config: A forecast-only model has alarm columns only if this has setpoints.
        predictions: The steps.
        site: Names the sources, if ``predictions`` has any.
    """
    columns = {
        "status": _STATUS_NAMES[predictions.status],
        "forecast": predictions.forecast,
        "forecast_low": predictions.forecast_low,
        "forecast_high": predictions.forecast_high,
    }
    if predictions.leads is not None:
        columns |= predictions.leads.build_columns()
    is_on = predictions.trigger > 0
    # A step with no prediction must not read as normal.
    alarm = _ALARM_VALUES[np.where(predictions.has_prediction | is_on, is_on, -1)]
    if model.classes:
        class_values = map(int, model.classes) if model.has_integer_classes else model.classes
        labels = np.array([*class_values, None], object)
        columns["p_leak"] = predictions.alarm_inputs.p_leak
        columns["label"] = labels[predictions.label]
        for name, probabilities in zip(model.classes, predictions.probabilities.T, strict=True):
            columns[f"p_class_{name}"] = probabilities
        columns["alarm"] = alarm
        has_class = predictions.alarm_class > 0
        columns["alarm_class"] = labels[np.where(has_class, predictions.alarm_class, -1)]
    elif alarm_config.setpoints:
        columns["alarm"] = alarm
    columns["faults"] = _format_faults(model.roles.channels, predictions.faults)
    if "alarm" in columns:
        columns["alarm_rule"] = TRIGGER_NAMES[predictions.trigger]
        columns["event_id"] = np.full(len(is_on), None)
        columns["event_id"][is_on] = predictions.event_id[is_on]
        if site is not None and predictions.attribution is not None:
            estimates = predictions.attribution.estimates
            columns["source"] = list_source_names(site)[estimates.source]
            columns["source_probability"] = estimates.source_probability
            columns["rate_kg_h"] = estimates.rate
    return columns


def list_source_names(site: "Site") -> np.ndarray:
    """Returns the names that `Estimates.source` indexes. The index -1 gives None."""
    return np.array([*site.geometry.source_names, OFF_SITE, None], object)


def warn_of_suspect_units(channels: tuple[str, ...], faults: np.ndarray) -> None:
    """Logs each channel that has `Fault.SUSPECT_UNIT` in ``faults``, ``[steps, channels]``."""
    step_counts = (faults == Fault.SUSPECT_UNIT).sum(axis=0).tolist()
    for name, step_count in zip(channels, step_counts, strict=True):
        if step_count:
            log.warning(
                "Column %r is far outside its training range in %d steps. If its unit differs "
                "from the training data's, convert it.",
                name,
                step_count,
            )


def _format_faults(channels: tuple[str, ...], faults: np.ndarray) -> np.ndarray:
    """Returns a text such as "pressure: missing; wind_speed: stuck", or None, for each step."""

    def format_pattern(pattern: np.ndarray) -> str:
        named_faults = zip(channels, pattern.tolist(), strict=True)
        return "; ".join(
            f"{name}: {Fault(code).name.lower()}" for name, code in named_faults if code
        )

    texts = np.full(len(faults), None)
    has_fault = faults.any(axis=1)
    if has_fault.any():
        patterns, pattern_indices = np.unique(faults[has_fault], axis=0, return_inverse=True)
        texts[has_fault] = np.array(list(map(format_pattern, patterns)), object)[pattern_indices]
    return texts
