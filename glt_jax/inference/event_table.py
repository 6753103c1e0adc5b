"""The table of `Model.events`: a row for each leak, with its source, rate and mass."""

from typing import Any

import numpy as np
import pandas as pd

from glt_jax.attribution.estimation import RATE_NOTE_TEXTS, RateNote
from glt_jax.attribution.observing import select_steps
from glt_jax.attribution.separation import Leak, separate_leaks
from glt_jax.attribution.site import Site
from glt_jax.data.series import Series
from glt_jax.evaluation.events import MICROSECONDS_PER_MINUTE
from glt_jax.features.screening import Fault
from glt_jax.inference.output import list_source_names
from glt_jax.inference.predictor import StepPredictions

EVENT_DTYPES = {
    "event_id": "int64",
    "start": "datetime64[us]",
    "end": "datetime64[us]",
    "duration_minutes": "float64",
    "peak": "float64",
    "peak_sensor": "str",
    "source": "str",
    "source_probability": "float64",
    "rate_kg_h": "float64",
    "rate_low": "float64",
    "rate_high": "float64",
    "mass_kg": "float64",
    "rate_note": "str",
}


def build_event_table(
    series: Series, predictions: StepPredictions, site: Site | None, first_row: int = 0
) -> pd.DataFrame:
    """Summarises each event. One with two sources has a row for each, with the same ``event_id``.

    Args:
        series: The readings.
        predictions: From `Model.predict_steps`.
        site: The site with which they were made, if any.
        first_row: The row of ``series`` at which ``predictions`` start.
    """
    rows = slice(first_row, first_row + len(predictions.event_id))
    times = series.times[rows]
    faults = predictions.faults[:, : len(series.roles.concentration)]
    maxima = np.where(
        np.isin(faults, [Fault.MUTED, Fault.IMPLAUSIBLE]), np.nan, series.maxima[rows]
    )
    step_minutes = series.step / MICROSECONDS_PER_MINUTE

    records = []
    alarm_steps = np.flatnonzero(predictions.event_id)
    for event_id, indices in pd.Series(alarm_steps).groupby(predictions.event_id[alarm_steps]):
        event = slice(indices.iloc[0], indices.iloc[-1] + 1)
        is_over_range = bool(np.isposinf(maxima[event]).any())
        for steps, columns in _attribute_event(predictions, site, event, is_over_range):
            duration = (steps.stop - steps.start) * step_minutes
            records.append(
                {
                    "event_id": event_id,
                    "start": times[steps.start],
                    "end": times[steps.stop - 1] + np.timedelta64(series.step, "us"),
                    "duration_minutes": duration,
                    **_find_peak(maxima[steps], series.roles.concentration),
                    **columns,
                    "mass_kg": columns.get("rate_kg_h", np.nan) * duration / 60,
                }
            )
    table = pd.DataFrame(records, columns=list(EVENT_DTYPES)).astype(EVENT_DTYPES)
    for name in ("start", "end"):
        table[name] = pd.to_datetime(table[name], utc=series.has_timezone)
    return table


def _find_peak(maxima: np.ndarray, sensor_names: tuple[str, ...]) -> dict[str, Any]:
    """Returns the highest finite reading of ``maxima``, ``[steps, sensors]``, and its sensor."""
    peaks = np.where(np.isfinite(maxima), maxima, -np.inf).max(axis=0)
    if np.isneginf(peaks).all():
        return {}
    return {"peak": peaks.max(), "peak_sensor": sensor_names[peaks.argmax()]}


def _attribute_event(
    predictions: StepPredictions, site: Site | None, event: slice, is_over_range: bool
) -> list[tuple[slice, dict[str, Any]]]:
    """Returns the steps of each leak in ``event``, and its columns on source and rate."""
    attribution = predictions.attribution
    if site is None or attribution is None:
        return [(event, {"rate_note": RATE_NOTE_TEXTS[RateNote.NO_GEOMETRY]})]
    observations = select_steps(attribution.observations, event)
    if not observations.has_wind.any():
        return [(event, {"rate_note": RATE_NOTE_TEXTS[RateNote.NO_WIND]})]
    model = site.plume_model._replace(noise=attribution.noise[event.start])
    leaks = separate_leaks(model, observations, attribution.vane_offset[event.stop - 1])
    return [
        (
            slice(event.start + leak.steps.start, event.start + leak.steps.stop),
            _build_leak_columns(leak, site, is_over_range),
        )
        for leak in leaks
    ]


def _build_leak_columns(leak: Leak, site: Site, is_over_range: bool) -> dict[str, Any]:
    estimates = leak.estimates
    if is_over_range:  # The readings are lower bounds.
        estimates = estimates._replace(note=np.array([RateNote.OVER_RANGE]))
    rate, factor = estimates.rate.item(), estimates.interval_factor.item()
    return {
        "source": list_source_names(site)[estimates.source.item()],
        "source_probability": estimates.source_probability.item(),
        "rate_kg_h": rate,
        "rate_low": rate / factor,
        "rate_high": rate * factor,
        "rate_note": RATE_NOTE_TEXTS[RateNote(estimates.note.item())],
    }
