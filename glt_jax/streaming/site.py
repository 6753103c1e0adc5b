"""One site's stream as a state machine: parsed rows and clock checks in, records out."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable

from glt_jax.config import Config
from glt_jax.inference.model import Model
from glt_jax.streaming.clock_guard import MAX_GAP_STEPS, ClockGuard, Fit
from glt_jax.streaming.records import Record, RecordBuilder
from glt_jax.streaming.row_parser import Row
from glt_jax.streaming.timeline import GridState, Timeline, format_timestamp, start_grid

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TimedRecord:
    """A record's grid time in microseconds, whether that time already had one, and its fields."""

    time: int
    is_revised: bool
    fields: Record


class SiteStream:
    """Routes rows to the timeline, and decides when its steps are published.

    Args:
        model: The trained model.
        config: From `Model.resolve_config`.
        clock: Returns a monotonic wall time in seconds.
        has_timezone: As for `RecordBuilder`.
    """

    def __init__(
        self,
        model: Model,
        config: Config,
        clock: Callable[[], float],
        has_timezone: Callable[[], bool],
    ) -> None:
        self._model, self._config, self._clock = model, config, clock
        self._sensor_count = len(model.roles.concentration)
        self.builder = RecordBuilder(model, config, has_timezone)
        self.guard = ClockGuard(
            self._sensor_count, config.data.hold + 1, config.data.repeats == "last", clock
        )
        self.timeline: Timeline | None = None
        self.reported_time: int | None = None  # The latest time of any record on this grid.
        self._records: list[TimedRecord] = []
        self._last_arrival = clock()
        self._reported_silent_steps = 0

    def set_grid(self, grid: GridState) -> Timeline:
        """Replaces the timeline with one on ``grid``."""
        self.timeline = Timeline(self._model.roles, self._model.step, self._config.data, grid)
        return self.timeline

    def take_records(self) -> list[TimedRecord]:
        """Removes and returns the records that have been published."""
        records, self._records = self._records, []
        return records

    def add_row(self, row: Row) -> None:
        """Processes one row, whatever its timestamp."""
        guard = self.guard
        timeline = self.timeline or self.set_grid(start_grid(row.timestamp, self._model.step))
        fit = guard.classify(row, timeline)
        if fit != Fit.NEW and guard.is_replayed(row, timeline.step):
            guard.take_pending_rows()  # They follow these rows in the file, so they come again.
        elif fit == Fit.NEW:
            if timeline.find_step(row.timestamp) >= timeline.grid.newest_time:
                guard.reject_pending_rows(timeline)
            self._accept(row, timeline)
        elif fit == Fit.REPEATED:
            log.warning("Skipped a repeated row at %s.", format_timestamp(row.timestamp))
        elif fit == Fit.BEHIND:
            guard.hold(row, timeline)
            if guard.is_reset_confirmed():
                self._restart_grid(guard.take_pending_rows(), timeline)
            else:
                self._apply_level_rule_now(row, timeline)
        elif confirmed_rows := guard.take_confirmed_jump(row, timeline):
            self._jump_forward(confirmed_rows, timeline)
            self.add_row(row)
        else:
            guard.hold(row, timeline)
            detector = self.builder.predictor.level_detector
            is_dangerous = any(
                detector.triggers_alone(*item) for item in self._get_maxima(row).items()
            )
            if is_dangerous and not self.builder.newest_state.alarm.trigger:
                self._jump_forward(guard.take_pending_rows(), timeline)

    def publish_revisions(self) -> None:
        """Publishes the closed steps that late rows have changed."""
        changed_time = self.builder.progress.changed_time
        if (
            self.timeline
            and changed_time is not None
            and changed_time <= self.timeline.grid.closed_time
        ):
            self._append(self.builder.publish(self.timeline))

    def finish(self) -> None:
        """Publishes every step that has a reading, as at the end of a file."""
        if self.timeline is None:
            return
        timeline, pending_rows = self.timeline, self.guard.state.pending_rows
        max_timestamp = timeline.grid.newest_time + MAX_GAP_STEPS * timeline.step
        if pending_rows and timeline.grid.newest_time < pending_rows[0].timestamp <= max_timestamp:
            self._jump_forward(self.guard.take_pending_rows(), timeline)
        self.guard.reject_pending_rows(self.timeline)
        self._close_steps(self.timeline)

    def report_silence(self) -> None:
        """Publishes a record once a step while no row has been accepted for ``data.hold`` steps."""
        step = self._model.step
        silent_steps = int((self._clock() - self._last_arrival) * 1e6 // step)
        if silent_steps <= max(self._config.data.hold + 1, self._reported_silent_steps):
            return
        if not self._reported_silent_steps:
            log.warning("No usable row has arrived for %d steps.", silent_steps)
        self._reported_silent_steps = silent_steps
        if self.timeline is None:
            record_time = int(time.time() * 1e6 // step) * step
            self._records.append(
                TimedRecord(record_time, False, self.builder.build_silence_record())
            )
        else:
            self._close_steps(self.timeline)
            record_time = self.timeline.grid.newest_time + silent_steps * step
            self._append([(record_time, self.builder.build_silence_record())])

    def _accept(self, row: Row, timeline: Timeline) -> None:
        self.guard.is_catching_up = False
        self.guard.note_accepted(row.timestamp, timeline.max_delay)
        self._last_arrival, self._reported_silent_steps = self._clock(), 0
        crosses_threshold = self._crosses_threshold(
            row, timeline, timeline.find_step(row.timestamp)
        )
        closed_time = timeline.grid.closed_time
        self.builder.mark_changed(timeline.add(row))
        # A late row waits for the next step, so that a batch of them causes one revision.
        if timeline.grid.closed_time != closed_time:
            self._append(self.builder.publish(timeline))
        if crosses_threshold and not self.builder.newest_state.alarm.trigger:
            self._append(self.builder.publish_alarm(timeline))

    def _apply_level_rule_now(self, row: Row, timeline: Timeline) -> None:
        """Gives the level rule a row that is off the grid, as a reading of the newest step.

        It takes only what is dangerous, or is from a sensor that has no current reading.
        """
        newest_time, detector = timeline.grid.newest_time, self.builder.predictor.level_detector
        for sensor, value in self._get_maxima(row).items():
            is_dangerous = detector.triggers_alone(sensor, value)
            if is_dangerous or timeline.get_maximum(newest_time, sensor) == -math.inf:
                timeline.raise_maximum(newest_time, sensor, value)
                self.builder.mark_changed(newest_time)
            if is_dangerous and not self.builder.newest_state.alarm.trigger:
                self._append(self.builder.publish_alarm(timeline))

    def _crosses_threshold(self, row: Row, timeline: Timeline, step_time: int) -> bool:
        """Returns whether ``row`` exceeds a threshold that the step has not yet exceeded."""
        count_exceeded = self.builder.predictor.level_detector.count_exceeded_thresholds
        for sensor, value in self._get_maxima(row).items():
            count = count_exceeded(sensor, value)
            if count and count > count_exceeded(sensor, timeline.get_maximum(step_time, sensor)):
                return True
        return False

    def _get_maxima(self, row: Row) -> dict[int, float]:
        concentrations = {
            channel: value
            for channel, value in row.readings.items()
            if channel < self._sensor_count and not math.isnan(value)
        }
        return concentrations | dict.fromkeys(row.over_range_channels, math.inf)

    def _jump_forward(self, rows: list[Row], timeline: Timeline) -> None:
        timestamp = rows[0].timestamp
        distance = timestamp - timeline.grid.newest_time
        # The feed returns from an excursion into the past. The steps between have their records.
        is_return = distance > timeline.max_delay and self.guard.has_covered(
            timestamp, timeline.max_delay
        )
        if is_return or distance > MAX_GAP_STEPS * timeline.step:
            self._restart_grid(rows, timeline)
        else:
            for row in rows:
                self._accept(row, timeline)

    def _restart_grid(self, rows: list[Row], timeline: Timeline) -> None:
        """Continues on a new grid from ``rows``, with the alarm in its current state."""
        self._close_steps(timeline)
        previous_time, timestamp = timeline.grid.newest_time, rows[0].timestamp
        log.warning(
            "The timestamps moved from %s to %s. Monitoring continues from there.",
            format_timestamp(previous_time),
            format_timestamp(timestamp),
        )
        history_duration = self._model.config.model.history * timeline.step
        self.builder.restart(keep_history=abs(timestamp - previous_time) < history_duration)
        self.reported_time = None
        timeline = self.set_grid(start_grid(timestamp, timeline.step))
        for row in rows:
            if not timeline.is_too_old(row):
                self._accept(row, timeline)

    def _close_steps(self, timeline: Timeline) -> None:
        timeline.close_all()
        self._append(self.builder.publish(timeline))

    def _append(self, records: list[tuple[int, Record]]) -> None:
        for record_time, fields in records:
            is_revised = self.reported_time is not None and record_time <= self.reported_time
            self._records.append(TimedRecord(record_time, is_revised, fields))
            if not is_revised:
                self.reported_time = record_time
