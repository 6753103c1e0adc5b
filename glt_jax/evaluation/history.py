"""Reads and writes a run's epoch records, and selects its best epoch."""

import json
import math
from pathlib import Path

from glt_jax.evaluation.results import EpochRecord
from glt_jax.files import open_atomic

History = list[EpochRecord]


def select_best_epoch(history: History) -> int:
    """Returns the last epoch whose score plus standard error exceeds every earlier score.

    With few validation leaks the score is noisy, and its maximum is often an undertrained epoch.
    """
    best_epoch = 0
    highest_score = -math.inf
    for record in history:
        validation = record["validation"]
        if validation["score"] + validation["standard_error"] > highest_score:
            best_epoch = record["epoch"]
        highest_score = max(highest_score, validation["score"])
    return best_epoch


def write_history(path: Path, history: History) -> None:
    """Replaces ``path`` with a JSON line for each epoch."""
    with open_atomic(path) as file:
        file.writelines(json.dumps(record).encode() + b"\n" for record in history)


def read_history(path: Path) -> History:
    """Reads a file that `write_history` wrote."""
    return [json.loads(line) for line in path.read_bytes().splitlines()]
