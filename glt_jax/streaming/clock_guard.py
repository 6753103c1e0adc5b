"""Decides what to do with rows whose timestamps do not continue the timeline.

Such a row is a single wrong date, the first after an outage, a replay of an old file, or the first
after the logger's clock was changed. The rows that follow it show which.
"""

import dataclasses
import enum
import logging
from collections.abc import Callable

from glt_jax.streaming.row_parser import Row
from glt_jax.streaming.timeline import Timeline, format_timestamp

log = logging.getLogger(__name__)

MAX_GAP_STEPS = 100_000  # A longer gap starts a new grid, and its steps get no records.
_MAX_PENDING_ROWS = 4096
_MAX_SPANS = 64
_RESET_TIMESTAMP_COUNT = 3  # The distinct timestamps that confirm a clock that went back.
_MIN_REPLAY_CHECK_SECONDS = 10.0


class Fit(enum.Enum):
    """How a row relates to the timeline."""

    NEW = enum.auto()
    REPEATED = enum.auto()
    AHEAD = enum.auto()
    BEHIND = enum.auto()  # Too old to revise, or in conflict with a stored reading.


@dataclasses.dataclass
class GuardState:
    """What a `ClockGuard` stores across restarts.

    Attributes:
        pending_rows: Consecutive rows that are all ahead or all behind, awaiting confirmation.
        spans: The first and last timestamp of each recent period in which rows were accepted.
    """

    pending_rows: list[Row] = dataclasses.field(default_factory=list)
    spans: list[list[int]] = dataclasses.field(default_factory=list)


class ClockGuard:
    """Holds back rows with doubtful timestamps until later rows confirm or refute them.

    Args:
        sensor_count: The number of concentration sensors.
        max_jump_steps: A row further ahead than this is doubtful.
        allows_corrections: Whether a second value for a timestamp replaces the first.
        clock: Returns the wall time in seconds.
    """

    def __init__(
        self,
        sensor_count: int,
        max_jump_steps: int,
        allows_corrections: bool,
        clock: Callable[[], float],
    ) -> None:
        self.state = GuardState()
        self.is_catching_up = False  # Whether rows from before a restart are being sent again.
        self._sensor_count, self._max_jump_steps = sensor_count, max_jump_steps
        self._allows_corrections, self._clock = allows_corrections, clock
        self._replay_start: tuple[float, int] | None = None

    def classify(self, row: Row, timeline: Timeline) -> Fit:
        """Returns how ``row`` relates to ``timeline``."""
        distance = timeline.find_step(row.timestamp) - timeline.grid.closed_time
        if distance > (self._max_jump_steps + 1) * timeline.step:
            return Fit.AHEAD
        if timeline.is_too_old(row):
            return Fit.BEHIND
        if timeline.is_repeated(row):
            return Fit.REPEATED
        if timeline.has_conflict(row) and not self._allows_corrections:
            return Fit.BEHIND
        return Fit.NEW

    def is_replayed(self, row: Row, step: int) -> bool:
        """Returns whether ``row`` was accepted before a restart, and is being sent again.

        Old rows that arrive no faster than real time are a live feed whose clock has gone back.
        """
        if not (self.is_catching_up and self.has_covered(row.timestamp, margin=0)):
            return False
        now, step_seconds = self._clock(), step / 1e6
        start_time, start_timestamp = self._replay_start or (now, row.timestamp)
        wall_seconds, data_seconds = now - start_time, (row.timestamp - start_timestamp) / 1e6
        if self._replay_start is None or abs(data_seconds) > 2 * wall_seconds + step_seconds:
            self._replay_start = (now, row.timestamp)
        elif wall_seconds > max(2 * step_seconds, _MIN_REPLAY_CHECK_SECONDS):
            self.is_catching_up = False
        return self.is_catching_up

    def has_covered(self, timestamp: int, margin: int) -> bool:
        """Returns whether ``timestamp`` is within ``margin`` of a period with accepted rows."""
        return any(first - margin <= timestamp <= last + margin for first, last in self.state.spans)

    def note_accepted(self, timestamp: int, max_gap: int) -> None:
        """Adds ``timestamp`` to the newest span, or to a new one if over ``max_gap`` away."""
        spans = self.state.spans
        if spans and spans[-1][0] - max_gap <= timestamp <= spans[-1][1] + max_gap:
            spans[-1] = [min(spans[-1][0], timestamp), max(spans[-1][1], timestamp)]
        else:
            spans.append([timestamp, timestamp])
            del spans[:-_MAX_SPANS]

    def take_confirmed_jump(self, row: Row, timeline: Timeline) -> list[Row]:
        """Removes and returns the pending rows if they are ahead and ``row`` continues them."""
        pending = self.state.pending_rows
        if not pending or self.classify(pending[0], timeline) != Fit.AHEAD:
            return []
        distance = row.timestamp - pending[0].timestamp
        if distance != 0 and -timeline.max_delay <= distance <= MAX_GAP_STEPS * timeline.step:
            return self.take_pending_rows()
        return []

    def hold(self, row: Row, timeline: Timeline) -> None:
        """Adds ``row`` to the pending rows. Those that it does not continue are rejected."""
        pending = self.state.pending_rows
        if pending:
            is_near = abs(row.timestamp - pending[-1].timestamp) <= timeline.max_delay
            if not is_near or self.classify(row, timeline) != self.classify(pending[0], timeline):
                self.reject_pending_rows(timeline)
        self.state.pending_rows = [*self.state.pending_rows, row][-_MAX_PENDING_ROWS:]

    def is_reset_confirmed(self) -> bool:
        """Returns whether the pending rows are a whole feed, and not one device's backlog."""
        pending = self.state.pending_rows
        sensors = {channel for row in pending for channel in row.readings}
        sensors &= set(range(self._sensor_count))
        timestamps = {row.timestamp for row in pending}
        return len(timestamps) >= _RESET_TIMESTAMP_COUNT and 2 * len(sensors) > self._sensor_count

    def take_pending_rows(self) -> list[Row]:
        """Removes and returns the pending rows."""
        rows, self.state.pending_rows = self.state.pending_rows, []
        return rows

    def reject_pending_rows(self, timeline: Timeline) -> None:
        """Drops the pending rows, but stores any that only overtook others, for their own step."""
        rejected = []
        for row in self.take_pending_rows():
            distance = row.timestamp - timeline.grid.newest_time
            if 0 < distance <= timeline.max_delay and not timeline.has_conflict(row):
                timeline.store(row)
            else:
                rejected.append(row)
        if not rejected:
            return
        if self.classify(rejected[0], timeline) == Fit.AHEAD:
            reason = f"unconfirmed time jump of over {self._max_jump_steps} steps"
        elif timeline.is_too_old(rejected[0]):
            reason = "late rows, whose steps are final"
        else:
            reason = "a second value for one timestamp (see data.repeats)"
        first_time = format_timestamp(rejected[0].timestamp)
        log.warning("Skipped %d row(s) from %s: %s.", len(rejected), first_time, reason)
