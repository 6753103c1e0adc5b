"""``search.json``: the identity of a search and its finished trials. The keys are the format."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from glt_jax import migrations
from glt_jax.errors import InputError
from glt_jax.files import acquire_write_lock, write_json
from glt_jax.hashing import compute_sha256
from glt_jax.workflows import run_directory
from glt_jax.workflows.run_directory import RunDescription
from glt_jax.workflows.search_space import SearchSpace, encode_search_space
from glt_jax.workflows.trial_sampling import Trial

FILE_NAME = "search.json"


class SearchFile:
    """Reads and writes the trials of one search.

    Args:
        workdir: The search's directory, or None for ``runs/tuning-<hash>``.
        base_run: Describes the data, and the settings before a trial changes any.
        space: The searched settings.
    """

    def __init__(self, workdir: Path | None, base_run: RunDescription, space: SearchSpace) -> None:
        self._base_run = base_run
        self._space = encode_search_space(space)
        identity = json.dumps([run_directory.compute_digest(base_run), self._space])
        digest = compute_sha256([identity.encode()])[:10]
        self.directory = workdir or run_directory.RUNS / f"tuning-{digest}"
        self._path = self.directory / FILE_NAME

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Creates and locks the directory, unless its ``search.json`` is not of this search."""
        self.read_trials()
        self.directory.mkdir(parents=True, exist_ok=True)
        busy_message = (
            f"Another process is tuning in {self.directory}. Wait for it, or choose another "
            "--workdir."
        )
        with acquire_write_lock(self.directory / f".{FILE_NAME}.lock", busy_message, FILE_NAME):
            yield

    def read_trials(self) -> list[Trial]:
        """Returns the finished trials. A file of another search or program is an `InputError`."""
        if not self._path.exists():
            return []
        try:
            saved = json.loads(self._path.read_bytes())
            saved_run, saved_space = saved["base_run"], saved["space"]
            migrations.check_version(self._path, saved["format_version"], migrations.SEARCH_VERSION)
            saved_run = run_directory.upgrade_description(saved_run, self._path)
            trials = [_decode_trial(entry) for entry in saved["trials"]]
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError):
            raise InputError(
                f"{self._path} is damaged or is not an output of glt tune, so it was not "
                f"overwritten. {run_directory.REMEDY}"
            ) from None
        difference = run_directory.find_difference(saved_run, self._base_run)
        if saved_space != self._space:
            difference = f"the space is {json.dumps(saved_space)} there"
        if difference:
            raise InputError(
                f"{self.directory} holds a different search: {difference}. {run_directory.REMEDY}"
            )
        return trials

    def write_trials(self, trials: Sequence[Trial]) -> None:
        """Replaces the file atomically. The caller holds the lock."""
        content = {
            "format_version": migrations.SEARCH_VERSION,
            "base_run": self._base_run,
            "space": self._space,
            "trials": [_encode_trial(trial) for trial in trials],
        }
        write_json(self._path, content)


def _encode_trial(trial: Trial) -> dict[str, Any]:
    return {
        "number": trial.number,
        "settings": trial.settings,
        "directory": trial.directory,
        "best_epoch": trial.best_epoch,
    }


def _decode_trial(entry: dict[str, Any]) -> Trial:
    return Trial(
        number=entry["number"],
        settings=entry["settings"],
        directory=entry["directory"],
        best_epoch=entry["best_epoch"],
    )
