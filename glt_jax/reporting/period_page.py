"""The report of any period: one HTML page that loads nothing else."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from glt_jax.data.geometry import OFF_SITE
from glt_jax.evaluation.scoring import EvaluationTable
from glt_jax.features.screening import Fault
from glt_jax.inference.model import Model
from glt_jax.ingest.reading import Source
from glt_jax.reporting import emissions, plots
from glt_jax.reporting.detection import simulate_detection
from glt_jax.reporting.period import Period, analyse_period
from glt_jax.reporting.period_figures import plot_detection_probability, plot_wind_rose
from glt_jax.reporting.quantities import format_duration
from glt_jax.reporting.run_figures import plot_timeline
from glt_jax.reporting.site_map import SiteMap, build_site_map
from glt_jax.reporting.templates import encode_image, write_page
from glt_jax.reporting.timeline_bins import build_timeline_bins
from glt_jax.reporting.uptime import compute_uptimes, count_gap_steps

_MAX_LISTED_EVENTS = 1000
_MINUTE = pd.Timedelta(minutes=1)
_MILLISECOND = pd.Timedelta(milliseconds=1)

type _Variables = dict[str, Any]  # Variables of the templates, by name.


def write_period_report(path: Path | str, model: Model, data: Source, **settings: Any) -> None:
    """Writes a page on the events, emissions, uptime and detection limit of ``data``.

    Args:
        path: The file to write or replace.
        model: The trained model.
        data: As in `Model.events`.
        settings: As in `Model.events`.
    """
    period = analyse_period(model, data, settings)
    data_name = Path(data).name if isinstance(data, str | Path) else ""
    write_period_page(Path(path), period, data_name)


def write_period_page(path: Path, period: Period, data_name: str) -> None:
    """Renders ``period.html.jinja``. ``data_name`` names the readings' file, and may be empty."""
    rows = _build_rows(period)
    window = emissions.choose_rolling_window(rows.index[-1] - rows.index[0] + period.step)
    rows["rate"] = np.nan
    if period.events.rate_kg_h.notna().any():
        rows["rate"] = emissions.compute_rolling_rate(
            period.events, rows.is_monitored, period.step, window
        )
    detection = simulate_detection(period)
    with plots.use_style():
        images = {
            "timeline_image": _render_static_timeline(period),
            "wind_image": _render_wind_rose(period),
            "detection_image": detection
            and encode_image(plot_detection_probability(detection.scores_by_rate)),
        }
    write_page(
        path,
        "period.html.jinja",
        data_name=data_name,
        **_describe_readings(period, rows),
        **_describe_events(period, rows, window),
        timeline=_build_timeline(period, rows, window),
        site_map=_build_map(period),
        uptimes=compute_uptimes(period.series, period.predictions.faults),
        detection=detection,
        **images,
    )


def _build_rows(period: Period) -> pd.DataFrame:
    """Returns each step's ``peak``, ``is_monitored`` and ``is_event``, in order of time."""
    series = period.series
    rows = pd.DataFrame(
        {"peak": period.peak, "is_monitored": period.predictions.has_prediction},
        pd.to_datetime(series.times, utc=series.has_timezone),
    )
    rows = rows.groupby(level=0).max()  # Separate recordings may overlap.
    is_event = np.zeros(len(rows), bool)
    for event_rows in emissions.find_event_rows(period.events, rows.index):
        is_event[event_rows] = True
    return rows.assign(is_event=is_event)


def _describe_readings(period: Period, rows: pd.DataFrame) -> _Variables:
    series, step_minutes = period.series, period.step / _MINUTE
    step_count = len(rows) + count_gap_steps(series).sum()
    is_over_range = (period.sensor_faults == Fault.OVER_RANGE).any(axis=1)
    history = period.config.model.history
    return {
        "start": rows.index[0],
        "end": rows.index[-1] + period.step,
        "time_format": "%Y-%m-%d %H:%M:%S" if period.step < _MINUTE else "%Y-%m-%d %H:%M",
        "period_minutes": step_count * step_minutes,
        "overlap_minutes": (len(series) - len(rows)) * step_minutes,
        "monitored_share": rows.is_monitored.sum() / step_count,
        "peak": rows.peak.max(),
        "peak_time": _find_time_of_maximum(rows.peak),
        "over_range_minutes": is_over_range.sum() * step_minutes,
        "unit": series.unit,
        "hold_minutes": series.hold_steps * step_minutes,
        "history_minutes": history * step_minutes,
        "is_short": len(rows) < history,
        "has_alarm": period.has_alarm,
        "is_model_simulated": not period.config.data.path,
    }


def _describe_events(period: Period, rows: pd.DataFrame, window: pd.Timedelta) -> _Variables:
    events, step_minutes = period.events, period.step / _MINUTE
    totals = emissions.sum_emissions(events)
    known_hours = (rows.is_monitored | rows.is_event).sum() * step_minutes / 60
    spans = events.groupby("event_id").end.max() - events.groupby("event_id").start.min()
    largest_events = events.sort_values(["mass_kg", "peak"], ascending=False)[:_MAX_LISTED_EVENTS]
    listed_events = largest_events.sort_index().astype(object)
    return {
        "events": listed_events.where(listed_events.notna(), None).to_dict("records"),
        "unlisted_count": len(events) - len(listed_events),
        "totals": totals,
        "totals_by_source": emissions.sum_emissions_by_source(events),
        "event_minutes": rows.is_event.sum() * step_minutes,
        "longest_event_minutes": spans.max() / _MINUTE if len(spans) else 0,
        "off_site_count": events.event_id[events.source == OFF_SITE].nunique(),
        "is_event_open": period.predictions.trigger[-1] > 0,
        "elevation": period.site and period.site.geometry.elevation,
        "rate_obstacle": period.rate_obstacle,
        "mean_rate": totals.mass_kg / known_hours if known_hours else np.nan,
        "max_rate": rows.rate.max(),
        "max_rate_time": _find_time_of_maximum(rows.rate),
        "rolling_minutes": window / _MINUTE,
    }


def _find_time_of_maximum(values: pd.Series) -> pd.Timestamp | None:
    return values.idxmax() if values.notna().any() else None


def _build_timeline(period: Period, rows: pd.DataFrame, window: pd.Timedelta) -> _Variables:
    """Returns the JSON object that ``timeline.js`` reads."""
    rate_title = f"Site rate, kg/h, average over {format_duration(window / _MINUTE)}"
    return {
        "bins": build_timeline_bins(rows, period.series.step),
        "startTime": 1000 * rows.index[0].timestamp(),
        "stepTime": period.step / _MILLISECOND,
        "unit": period.series.unit,
        "rateTitle": rate_title if rows.rate.notna().any() else "",
    }


def _build_map(period: Period) -> SiteMap | None:
    if period.site is None:
        return None
    masses = period.events.groupby("source").mass_kg.sum().to_dict()
    return build_site_map(period.site.geometry, masses)


def _render_static_timeline(period: Period) -> str:
    """Returns the image that replaces the timeline where scripts are off, as in a mail preview."""
    series = period.series
    table = pd.DataFrame({"persistence": period.peak}).iloc[series.times.argsort(kind="stable")]
    evaluation = EvaluationTable(table, classes=(), sizes=(), step=series.step)
    return encode_image(plot_timeline(series, evaluation, use_timestamps=True))


def _render_wind_rose(period: Period) -> str | None:
    if not period.has_wind.any():
        return None
    speed, direction = period.wind[period.has_wind].T
    return encode_image(plot_wind_rose(direction, speed))
