"""Writes each epoch's losses and scores as TensorBoard events."""

import importlib
from collections.abc import Callable
from pathlib import Path

from flax.traverse_util import flatten_dict

from glt_jax.errors import InputError
from glt_jax.evaluation.history import History


def make_epoch_logger(directory: Path, is_enabled: bool) -> Callable[[History], None]:
    """Returns a function that writes the new epochs of a history to ``directory``.

    Raises:
        InputError: If ``is_enabled`` is true and the tensorboard extra is not installed.
    """
    if not is_enabled:
        return lambda _: None
    try:
        # An import statement would make the extra mandatory on Python 3.12, where none is lazy.
        tensorboardx = importlib.import_module("tensorboardX")
    except ImportError:
        raise InputError('train.tensorboard needs: pip install "glt_jax[tensorboard]"') from None
    # A resumed run rewrites its whole history.
    for event_file in directory.glob("events.out.tfevents.*"):
        event_file.unlink()
    written_epoch_count = 0

    def write_new_epochs(history: History) -> None:
        nonlocal written_epoch_count
        suffix = f".{len(history):06}"
        with tensorboardx.SummaryWriter(str(directory), filename_suffix=suffix) as writer:
            for record in history[written_epoch_count:]:
                scalars = {"train": record["train"], "validation": record["validation"]}
                for tag, value in flatten_dict(scalars, sep="/").items():
                    writer.add_scalar(tag, value, record["epoch"])
        written_epoch_count = len(history)

    return write_new_epochs
