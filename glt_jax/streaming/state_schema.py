"""The content of a monitor's state file, as strict JSON.

The strings in this module are the format. They do not change when a Python name does.
"""

__lazy_modules__ = [
    "glt_jax.attribution.calibration",
    "glt_jax.attribution.filtering",
    "glt_jax.attribution.observing",
    "glt_jax.attribution.tracking",
    "glt_jax.inference.attribution",
]

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from glt_jax.alarms.grouping import EventState
from glt_jax.alarms.rule import AlarmState
from glt_jax.attribution.calibration import Calibration
from glt_jax.attribution.filtering import FilterState
from glt_jax.attribution.observing import ObserverState
from glt_jax.attribution.tracking import TrackerState
from glt_jax.features.screening import ScreeningState
from glt_jax.inference.attribution import AttributionState
from glt_jax.inference.interval import IntervalState
from glt_jax.inference.predictor import PredictorState
from glt_jax.streaming.clock_guard import GuardState
from glt_jax.streaming.records import Progress
from glt_jax.streaming.row_parser import Row
from glt_jax.streaming.site import SiteStream
from glt_jax.streaming.timeline import Bin, GridState


def encode_stream(stream: SiteStream) -> dict[str, Any]:
    """Returns the state of ``stream``, which is empty before its first row."""
    if stream.timeline is None:
        return {}
    grid, progress, guard = stream.timeline.grid, stream.builder.progress, stream.guard.state
    return {
        "first_time": grid.first_time,
        "newest_time": grid.newest_time,
        "closed_time": grid.closed_time,
        "newest_timestamp": grid.newest_timestamp,
        "interval": grid.interval,
        "has_final_steps": grid.has_final_steps,
        "bins": {time: _encode_bin(step_bin) for time, step_bin in grid.bins.items()},
        "published_time": progress.published_time,
        "changed_time": progress.changed_time,
        "reported_time": stream.reported_time,
        "pending_rows": [
            {
                "timestamp": row.timestamp,
                "readings": _encode_values(row.readings),
                "over_range": sorted(row.over_range_channels),
            }
            for row in guard.pending_rows
        ],
        "spans": guard.spans,
        "predictor": _encode_predictor(progress.base_state),
    }


def restore_stream(stream: SiteStream, saved: Mapping[str, Any]) -> None:
    """Gives a new ``stream`` a state from `encode_stream`."""
    if not saved:
        return
    grid = GridState(
        first_time=saved["first_time"],
        newest_time=saved["newest_time"],
        closed_time=saved["closed_time"],
        newest_timestamp=saved["newest_timestamp"],
        interval=saved["interval"],
        has_final_steps=saved["has_final_steps"],
        bins={int(time): _decode_bin(text) for time, text in saved["bins"].items()},
    )
    pending_rows = [
        Row(row["timestamp"], _decode_values(row["readings"]), frozenset(row["over_range"]))
        for row in saved["pending_rows"]
    ]
    stream.guard.state = GuardState(pending_rows, saved["spans"])
    stream.guard.is_catching_up = True
    stream.reported_time = saved["reported_time"]
    # A migrated state lacks what its release did not track, which then has its initial value.
    initial = _encode_predictor(stream.builder.progress.base_state)
    predictor = initial | saved["predictor"]
    if predictor["geometry_sha256"] != initial["geometry_sha256"]:  # The filter starts again.
        predictor |= {key: initial[key] for key in ("geometry_sha256", "attribution")}
    base_state = _decode_predictor(predictor)
    progress = Progress(base_state, saved["published_time"], saved["changed_time"])
    stream.builder.restore(progress, stream.set_grid(grid))


def _encode_values(values: Mapping[int, float]) -> dict[int, float | str]:
    return {key: value if math.isfinite(value) else str(value) for key, value in values.items()}


def _decode_values(saved: Mapping[str, float | str]) -> dict[int, float]:
    return {int(key): float(value) for key, value in saved.items()}


def _encode_bin(step_bin: Bin) -> str:
    """Returns JSON text, which is cached because most bins do not change between two saves."""
    if step_bin.encoded is None:
        readings = {time: _encode_values(values) for time, values in step_bin.readings.items()}
        maxima = _encode_values(step_bin.extra_maxima)
        step_bin.encoded = json.dumps({"readings": readings, "extra_maxima": maxima})
    return step_bin.encoded


def _decode_bin(text: str) -> Bin:
    saved = json.loads(text)
    readings = {int(time): _decode_values(values) for time, values in saved["readings"].items()}
    return Bin(readings, _decode_values(saved["extra_maxima"]))


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    data = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.str, "shape": array.shape, "base64": data}


def _decode_array(saved: Mapping[str, Any] | np.ndarray) -> np.ndarray:
    if isinstance(saved, np.ndarray):  # From a migration.
        return saved
    return np.frombuffer(base64.b64decode(saved["base64"]), saved["dtype"]).reshape(saved["shape"])


def _encode_predictor(state: PredictorState) -> dict[str, Any]:
    screening, alarm = state.screening, state.alarm
    return {
        "last_values": _encode_array(screening.last_values),
        "reading_ages": _encode_array(screening.reading_ages),
        "change_ages": _encode_array(screening.change_ages),
        "elevation_ages": _encode_array(screening.elevation_ages),
        "unit_fault_ages": _encode_array(screening.unit_fault_ages),
        "unit_match_ages": _encode_array(screening.unit_match_ages),
        "recent_readings": _encode_array(screening.recent_readings),
        "history": _encode_array(state.history),
        "gap_steps": state.gap_steps,
        "contiguous_steps": state.contiguous_steps,
        "level_counts": _encode_array(state.level_counts),
        "alarm_trigger": alarm.trigger,
        "alarm_pending_steps": alarm.pending_steps,
        "alarm_duration": alarm.duration,
        "alarm_background": alarm.background,
        "alarm_mean_excess": alarm.mean_excess,
        "votes": state.votes,
        "interval_widths": _encode_array(state.interval.widths),
        "interval_pending": _encode_array(state.interval.pending),
        "lead_intervals": [
            {"widths": _encode_array(widths), "pending": _encode_array(pending)}
            for widths, pending in state.lead_intervals
        ],
        "event_count": state.events.event_count,
        "event_is_open": state.events.is_open,
        "event_gap_steps": state.events.gap_steps,
        "event_clear_steps": state.events.clear_steps,
        "geometry_sha256": state.attribution and state.attribution.geometry_sha256,
        "attribution": state.attribution and _encode_attribution(state.attribution),
    }


def _encode_attribution(state: "AttributionState") -> dict[str, Any]:
    belief = state.observer.belief
    return {
        "recent_rows": _encode_array(state.observer.recent_rows),
        "no_leak": _encode_array(belief.no_leak),
        "leak": _encode_array(belief.leak),
        "vane_evidence": _encode_array(belief.calibration.vane_evidence),
        "log_noise_ratios": _encode_array(belief.calibration.log_noise_ratios),
        "event_id": state.tracker.event_id,
        "event_evidence": _encode_array(state.tracker.evidence),
    }


def _decode_attribution(saved: Mapping[str, Any], geometry_sha256: str) -> "AttributionState":
    belief = FilterState(
        no_leak=_decode_array(saved["no_leak"]),
        leak=_decode_array(saved["leak"]),
        calibration=Calibration(
            vane_evidence=_decode_array(saved["vane_evidence"]),
            log_noise_ratios=_decode_array(saved["log_noise_ratios"]),
        ),
    )
    return AttributionState(
        geometry_sha256=geometry_sha256,
        observer=ObserverState(_decode_array(saved["recent_rows"]), belief),
        tracker=TrackerState(saved["event_id"], _decode_array(saved["event_evidence"])),
    )


def _decode_predictor(saved: Mapping[str, Any]) -> PredictorState:
    return PredictorState(
        screening=ScreeningState(
            last_values=_decode_array(saved["last_values"]),
            reading_ages=_decode_array(saved["reading_ages"]),
            change_ages=_decode_array(saved["change_ages"]),
            elevation_ages=_decode_array(saved["elevation_ages"]),
            unit_fault_ages=_decode_array(saved["unit_fault_ages"]),
            unit_match_ages=_decode_array(saved["unit_match_ages"]),
            recent_readings=_decode_array(saved["recent_readings"]),
        ),
        history=_decode_array(saved["history"]),
        gap_steps=saved["gap_steps"],
        contiguous_steps=saved["contiguous_steps"],
        level_counts=_decode_array(saved["level_counts"]),
        alarm=AlarmState(
            trigger=saved["alarm_trigger"],
            pending_steps=saved["alarm_pending_steps"],
            duration=saved["alarm_duration"],
            background=saved["alarm_background"],
            mean_excess=saved["alarm_mean_excess"],
        ),
        votes=saved["votes"],
        interval=IntervalState(
            widths=_decode_array(saved["interval_widths"]),
            pending=_decode_array(saved["interval_pending"]),
        ),
        lead_intervals=tuple(
            IntervalState(_decode_array(interval["widths"]), _decode_array(interval["pending"]))
            for interval in saved["lead_intervals"]
        ),
        events=EventState(
            event_count=saved["event_count"],
            is_open=saved["event_is_open"],
            gap_steps=saved["event_gap_steps"],
            clear_steps=saved["event_clear_steps"],
        ),
        attribution=saved["attribution"]
        and _decode_attribution(saved["attribution"], saved["geometry_sha256"]),
    )
