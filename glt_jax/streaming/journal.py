"""A monitor's state file, and the count of delivered records that is kept beside it.

Records are saved with the state that follows from them before they are delivered, and counted
just after. A restart delivers those that were saved but not counted.
"""

import contextlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from glt_jax import migrations
from glt_jax.errors import InputError
from glt_jax.files import acquire_write_lock, open_atomic
from glt_jax.inference.model import Model
from glt_jax.inference.model_file import compute_model_hash

log = logging.getLogger(__name__)

_REMEDY = "Choose another --state, or delete it to start again with the alarm off."


class Journal:
    """Locks the state file ``path`` for one monitor of ``model``.

    A write that fails, as on a full disk, is logged and never raised: monitoring must go on.

    Attributes:
        saved: The file's content in the current format, or None if there is no file.
        delivered_count: The number of records that were delivered before this start.
    """

    def __init__(self, path: Path, model: Model) -> None:
        self._path = path = path.resolve()  # A link must not give a second monitor its own lock.
        self._model_hash = compute_model_hash(model)
        self._failed_writes: set[str] = set()
        counter_path = Path(f"{path}.sent")
        busy_message = f"Another monitor is using {path}. Stop it first."
        with contextlib.ExitStack() as stack:
            stack.enter_context(acquire_write_lock(Path(f"{path}.lock"), busy_message, path.name))
            self.saved = self._load(len(model.roles.concentration)) if path.exists() else None
            counter_path.touch()
            self._counter_file = stack.enter_context(counter_path.open("r+b", buffering=0))
            self.close = stack.pop_all().close
        text = self._counter_file.read().strip()
        self.delivered_count = int(text) if self.saved and text.isdigit() else 0
        self.save_delivered_count(self.delivered_count)

    def save_state(self, state: dict[str, Any]) -> None:
        """Replaces the state file."""
        header = {
            "format_version": migrations.MONITOR_STATE_VERSION,
            "model_sha256": self._model_hash,
        }
        text = json.dumps(header | state, allow_nan=False)
        with self._log_write_errors("state"), open_atomic(self._path) as file:
            file.write(text.encode())

    def save_delivered_count(self, delivered_count: int) -> None:
        """Stores the total number of delivered records, in one small write."""
        with self._log_write_errors("count of delivered records"):
            self._counter_file.seek(0)
            self._counter_file.write(b"%20d" % delivered_count)

    @contextlib.contextmanager
    def report_damage(self) -> Iterator[None]:
        """Converts an error in decoding the file to an `InputError`."""
        try:
            yield
        except InputError:
            raise
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{self._path} is damaged or is not a state. {_REMEDY}") from None

    def _load(self, sensor_count: int) -> dict[str, Any]:
        with self.report_damage():
            saved = json.loads(self._path.read_bytes())
            current_version = migrations.MONITOR_STATE_VERSION
            migrations.check_version(self._path, saved["format_version"], current_version)
            if saved["model_sha256"] != self._model_hash:
                raise InputError(f"{self._path} is the state of another model. {_REMEDY}")
            return migrations.upgrade_monitor_state(saved, sensor_count)

    @contextlib.contextmanager
    def _log_write_errors(self, subject: str) -> Iterator[None]:
        """Logs the first of a series of failures, and the next success."""
        try:
            yield
        except OSError as error:
            if subject not in self._failed_writes:
                log.error(
                    "Cannot save the %s for %s: %s. Monitoring continues, but a restart would "
                    "resume from the last save.",
                    subject,
                    self._path,
                    error,
                )
            self._failed_writes.add(subject)
        else:
            if subject in self._failed_writes:
                log.warning("The %s for %s is saved again.", subject, self._path)
            self._failed_writes.discard(subject)
