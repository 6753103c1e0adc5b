"""Turns a timeline's steps into records, and revises them when late rows arrive."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from glt_jax.config import Config
from glt_jax.inference.model import Model
from glt_jax.inference.output import TRIGGER_NAMES, build_output_columns
from glt_jax.inference.predictor import PredictorState, SequencePredictor, StepReadings
from glt_jax.ops.backend import use_cpu_device
from glt_jax.streaming.timeline import Timeline

type Record = dict[str, Any]


@dataclasses.dataclass
class Progress:
    """How far a timeline has been predicted. Times are grid times in microseconds.

    Attributes:
        base_state: The state before the timeline's first step, from which all later ones follow.
        published_time: The newest step that has a record.
        changed_time: The oldest step that has changed since the last records.
    """

    base_state: PredictorState
    published_time: int | None = None
    changed_time: int | None = None


class RecordBuilder:
    """Predicts steps, and keeps the state after each one that can still change.

    It runs on the CPU even where there is a GPU, on which one window is bound by kernel launches.

    Args:
        model: The trained model.
        config: From `Model.resolve_config`.
        has_timezone: Returns whether the feed's times are in UTC, which its first row shows.
    """

    def __init__(self, model: Model, config: Config, has_timezone: Callable[[], bool]) -> None:
        self._model, self._alarm_config, self._has_timezone = model, config.alarm, has_timezone
        self._site = model.select_site(config)
        with use_cpu_device():
            self.predictor = SequencePredictor(model, config, self._site)
        self.progress = Progress(self.predictor.make_initial_state())
        self._states: dict[int, PredictorState] = {}

    @property
    def newest_state(self) -> PredictorState:
        """The state after the newest step that has a record."""
        if self.progress.published_time is None:
            return self.progress.base_state
        return self._states.get(self.progress.published_time, self.progress.base_state)

    def mark_changed(self, time: int) -> None:
        """Notes that the step at ``time`` has new readings."""
        previous = self.progress.changed_time
        self.progress.changed_time = time if previous is None else min(previous, time)

    def restart(self, keep_history: bool) -> None:
        """Continues from the newest state on a new grid."""
        state = self.newest_state
        self.progress = Progress(state if keep_history else state.clear_history())
        self._states = {}

    def restore(self, progress: Progress, timeline: Timeline) -> None:
        """Continues from a saved ``progress``, and recomputes the states that follow from it."""
        self.progress = progress
        if progress.published_time is not None:
            start_time = timeline.grid.first_time
            self._states = self._predict(timeline, start_time, progress.published_time)[1]

    def publish(self, timeline: Timeline) -> list[tuple[int, Record]]:
        """Returns the time and record of each closed step that is new, or follows a change."""
        last_time = timeline.grid.closed_time
        published_time = self.progress.published_time
        # After the grid's phase has moved, the earlier records are on other times.
        if published_time is not None and timeline.find_step(published_time) == published_time:
            last_time = max(last_time, published_time)
        return self._publish(timeline, last_time, requires_alarm=False)

    def publish_alarm(self, timeline: Timeline) -> list[tuple[int, Record]]:
        """As `publish` with the incomplete step included, but only if a record is in alarm."""
        return self._publish(timeline, timeline.grid.newest_time, requires_alarm=True)

    def build_silence_record(self) -> Record:
        """Returns a record with no prediction, whose alarm is 1 if it is on and else empty."""
        state = self.newest_state
        empty_step = StepReadings.make_empty(np.zeros(1, int), self._model.roles)
        (template,), _ = self._predict_steps(empty_step, self.predictor.make_initial_state())
        record: Record = dict.fromkeys(template) | {"status": "silent_feed"}
        if "alarm" in record and state.alarm.trigger:
            record |= {"alarm": 1, "alarm_rule": TRIGGER_NAMES[state.alarm.trigger]}
            record["event_id"] = state.events.event_count or None
        return record

    def _publish(
        self, timeline: Timeline, last_time: int, requires_alarm: bool
    ) -> list[tuple[int, Record]]:
        progress, grid, step = self.progress, timeline.grid, timeline.step
        start_time = grid.first_time
        if progress.published_time is not None:
            start_time = max(start_time, progress.published_time + step)
        if progress.changed_time is not None:
            start_time = min(start_time, progress.changed_time)
        if start_time < grid.first_time or start_time - step not in self._states:
            start_time = grid.first_time
        if start_time > last_time:
            return []
        records, states = self._predict(timeline, start_time, last_time)
        if requires_alarm and not any(record.get("alarm") for record in records):
            return []
        self._states.update(states)
        progress.published_time, progress.changed_time = last_time, None
        final_time = last_time - timeline.max_delay - step
        if final_time >= grid.first_time:
            progress.base_state = self._states[final_time]
            timeline.discard_before(final_time + step)
            self._states = {
                time: state for time, state in self._states.items() if time > final_time
            }
        return list(zip(range(start_time, last_time + step, step), records, strict=True))

    def _predict(
        self, timeline: Timeline, start_time: int, last_time: int
    ) -> tuple[list[Record], dict[int, PredictorState]]:
        """Returns the records of a range of steps, and the states that a revision could need."""
        step, state = timeline.step, self.progress.base_state
        if start_time > timeline.grid.first_time:
            state = self._states[start_time - step]
        records, states = [], {}
        while start_time <= last_time:
            # The steps of a long gap that are already final go through in one call.
            stop_time = max(start_time + step, last_time - timeline.max_delay)
            new_records, state = self._predict_steps(
                timeline.read_steps(start_time, stop_time), state
            )
            records += new_records
            states[stop_time - step], start_time = state, stop_time
        return records, states

    def _predict_steps(
        self, steps: StepReadings, state: PredictorState
    ) -> tuple[list[Record], PredictorState]:
        steps = steps._replace(is_utc=self._has_timezone())
        with use_cpu_device():
            predictions, state = self.predictor.predict_live(steps, state)
        columns = build_output_columns(self._model, self._alarm_config, predictions, self._site)
        rows = zip(*(column.tolist() for column in columns.values()), strict=True)
        return [dict(zip(columns, map(_to_json_value, row), strict=True)) for row in rows], state


def _to_json_value(value: object) -> object:
    return None if isinstance(value, float) and not math.isfinite(value) else value
