"""Live use: rows in, and a record out for each time step."""

import contextlib
import errno
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO, Self

from glt_jax.errors import InputError
from glt_jax.inference.model import Model
from glt_jax.ops.backend import bind_contexts
from glt_jax.streaming.journal import Journal
from glt_jax.streaming.records import Record
from glt_jax.streaming.row_parser import RowParser
from glt_jax.streaming.site import SiteStream
from glt_jax.streaming.state_schema import encode_stream, restore_stream
from glt_jax.streaming.timeline import format_timestamp

log = logging.getLogger(__name__)

_CLOCK_CHECK_SECONDS = 1.0
_FULL_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Monitor:
    """Gives the rows of `Model.predict` as dictionaries, each as soon as its step is complete.

    When a late row changes a step, that step and those after it are given again, with ``revised``
    true. The last record for each time is what `Model.predict` gives for the same rows.

    Args:
        model: What `glt_jax.load` returns.
        state: A file that is kept up to date, and from which a later monitor resumes.
        deliver: Is called with each record. One that it did not receive before a crash or a full
            disk is given again.
        settings: As for `Model.predict`.
    """

    def __init__(
        self,
        model: Model,
        state: str | Path | None = None,
        deliver: Callable[[Record], Any] | None = None,
        **settings: Any,
    ) -> None:
        config = model.resolve_config(settings)
        self._deliver = deliver
        self._parser = RowParser(config.data, model.roles, model.step, unit=model.unit)
        self._stream = SiteStream(
            model, config, time.monotonic, lambda: bool(self._parser.has_timezone)
        )
        self._outbox: deque[Record] = deque()
        self._record_count = 0
        self._has_unsaved_rows = False
        self._is_output_blocked = False
        self._lock = threading.RLock()
        self._journal = None if state is None else Journal(Path(state), model)
        with contextlib.ExitStack() as stack:
            stack.callback(self.close)
            if self._journal and self._journal.saved:
                with self._journal.report_damage():
                    self._restore(self._journal.saved, self._journal.delivered_count)
            if deliver:
                self._deliver_records()
            stack.pop_all()

    def push(self, row: Mapping[str, Any]) -> list[Record]:
        """Takes one row, by column name, and returns the records that it completes or revises.

        A malformed or repeated row is logged as a warning, and changes nothing.
        """
        with self._lock:
            self._add_row(row)
            return self._flush(saves_rows=True)

    def check_clock(self) -> list[Record]:
        """Returns the revisions that are waiting, and a record if the feed has gone silent.

        `follow` calls it every second. A program that uses `push` should too, from any thread.
        """
        with self._lock:
            self._stream.publish_revisions()
            self._stream.report_silence()
            return self._flush(saves_rows=True)

    def finish(self) -> list[Record]:
        """Closes a step that is still waiting for rows, as the end of a file does."""
        with self._lock:
            self._stream.finish()
            return self._flush(saves_rows=True)

    def follow(self, stream: BinaryIO) -> None:
        """Reads delimited text or JSON Lines to its end, and gives its records to ``deliver``.

        With a state file, the last step may stay open for the rows after a restart.
        """
        with self._run_clock():
            for cells in self._parser.read_cells(stream):
                with self._lock:
                    self._add_row(cells)
                    # The clock saves the other rows, or a fast feed would wait for the disk.
                    self._flush(saves_rows=False)
        if self._journal:
            self.check_clock()
        else:
            self.finish()
        if self._stream.timeline is None:
            raise InputError("No row of the input could be read.")
        if self._outbox:
            raise OSError(errno.ENOSPC, f"{len(self._outbox)} record(s) could not be written")

    def close(self) -> None:
        """Saves any rows that are not yet saved, and releases the state file."""
        with self._lock:
            if self._journal:
                if self._has_unsaved_rows:
                    self._save()
                self._journal.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add_row(self, cells: Mapping[str, Any]) -> None:
        row = self._parser.parse_row(cells)
        if row is not None:
            self._stream.add_row(row)
            # Rows that are sent again after a restart change nothing, and can be very many.
            guard = self._stream.guard
            self._has_unsaved_rows |= not guard.is_catching_up or bool(guard.state.pending_rows)

    def _flush(self, saves_rows: bool) -> list[Record]:
        """Saves and delivers the new records. ``saves_rows`` saves the state even with none."""
        timed_records = self._stream.take_records()
        suffix = "Z" if self._parser.has_timezone else ""
        for record in timed_records:
            time_text = format_timestamp(record.time) + suffix
            self._outbox.append({"time": time_text, **record.fields, "revised": record.is_revised})
        self._record_count += len(timed_records)
        if timed_records or (saves_rows and self._has_unsaved_rows):
            self._save()
        return self._deliver_records()

    def _deliver_records(self) -> list[Record]:
        records = []
        while self._outbox:
            try:
                if self._deliver:
                    self._deliver(self._outbox[0])
            except OSError as error:
                if error.errno not in _FULL_DISK_ERRORS:
                    raise
                if not self._is_output_blocked:
                    log.error("Cannot write records: %s. They are kept until that succeeds.", error)
                self._is_output_blocked = True
                break
            self._is_output_blocked = False
            records.append(self._outbox.popleft())
            if self._journal:
                self._journal.save_delivered_count(self._record_count - len(self._outbox))
        return records

    @contextlib.contextmanager
    def _run_clock(self) -> Iterator[None]:
        """Calls `check_clock` in a thread, while this one waits for input."""
        is_stopped = threading.Event()

        def check_periodically() -> None:
            while not is_stopped.wait(_CLOCK_CHECK_SECONDS):
                try:
                    self.check_clock()
                except Exception as error:  # The record stays queued, and the next row raises.
                    log.error("Cannot deliver a record: %s", error)

        thread = threading.Thread(target=bind_contexts(check_periodically), name="glt-clock")
        thread.start()
        try:
            yield
        finally:
            is_stopped.set()
            thread.join()

    def _save(self) -> None:
        self._has_unsaved_rows = False
        if self._journal:
            self._journal.save_state(
                {
                    "record_count": self._record_count,
                    "outbox": list(self._outbox),
                    "dialect": self._parser.get_state(),
                    "stream": encode_stream(self._stream),
                }
            )

    def _restore(self, saved: Mapping[str, Any], delivered_count: int) -> None:
        self._record_count = saved["record_count"]
        count_before_outbox = self._record_count - len(saved["outbox"])
        self._outbox.extend(saved["outbox"][max(delivered_count - count_before_outbox, 0) :])
        self._parser.set_state(saved["dialect"])
        restore_stream(self._stream, saved["stream"])
        if self._stream.timeline is not None:
            newest_time = format_timestamp(self._stream.timeline.grid.newest_timestamp)
            log.info("Resuming after %s. Rows that were read before are skipped.", newest_time)
