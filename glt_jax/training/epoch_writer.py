"""Writes each epoch's files in a background thread, while the next epoch trains."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from glt_jax.evaluation.history import History, select_best_epoch
from glt_jax.ops.backend import bind_contexts


class EpochWriter:
    """Runs writes in epoch order, and never blocks training on disk I/O.

    When epochs end faster than they are written, it skips those that are by then neither the
    latest nor the best. A resumed run reads only those two, and the best is always written
    before any later epoch. Leaving the context waits for the pending writes.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1)
        self._required_epochs: set[int] = set()
        self._error: Exception | None = None

    def submit(self, history: History, write: Callable[[], None]) -> None:
        """Queues ``write`` for the last epoch of ``history``. Raises any earlier write's error."""
        self._raise_error()
        self._required_epochs = {select_best_epoch(history), len(history)}
        self._executor.submit(bind_contexts(self._run_write), len(history), write)

    def _run_write(self, epoch: int, write: Callable[[], None]) -> None:
        # After a failure, a later checkpoint could name a best epoch that is not on disk.
        if self._error is None and epoch in self._required_epochs:
            try:
                write()
            except Exception as error:
                self._error = error

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()
        self._raise_error()
