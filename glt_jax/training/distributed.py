"""Multi-process training. The primary process (index 0) alone validates and writes files."""

import contextlib
import logging
import os
import traceback
from collections.abc import Iterator
from typing import cast

import jax
import numpy as np
from jax.experimental import multihost_utils

from glt_jax.errors import InputError

log = logging.getLogger(__name__)

# The workers wait at shutdown while the primary process scores the model.
_SHUTDOWN_TIMEOUT_SECONDS = 86_400


@contextlib.contextmanager
def initialize_distributed(
    coordinator: str, process_count: int, process_index: int
) -> Iterator[None]:
    """Connects this process to the others.

    An exception inside the context exits the process immediately, because a normal shutdown would
    block on the other processes.

    Args:
        coordinator: The ``HOST:PORT`` at which the primary process listens.
        process_count: The total number of processes.
        process_index: This process's index, from 0 to ``process_count - 1``.
    """
    _, _, port = coordinator.rpartition(":")
    if not port.isdecimal():
        raise InputError(f"--coordinator must be HOST:PORT, got {coordinator!r}.")
    if process_count < 1:
        raise InputError(f"--processes must be at least 1, got {process_count}.")
    if not 0 <= process_index < process_count:
        raise InputError(
            f"--process must be between 0 and {process_count - 1} with "
            f"--processes={process_count}, got {process_index}."
        )
    log.info("Waiting for all %d processes at %s.", process_count, coordinator)
    jax.distributed.initialize(
        coordinator,
        process_count,
        process_index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=coordinator,
        shutdown_timeout_seconds=_SHUTDOWN_TIMEOUT_SECONDS,
    )
    try:
        yield
    except BaseException as error:
        is_expected = isinstance(error, InputError | OSError | KeyboardInterrupt | ValueError)
        cause = str(error).partition("\n")[0] if is_expected else traceback.format_exc()
        log.error("error: %s\nEvery process stops. The same commands resume the run.", cause)
        os._exit(1)


def broadcast_from_primary[Tree](tree: Tree) -> Tree:
    """Returns the primary process's value of ``tree``. Every process must call it."""
    if jax.process_count() == 1:
        return tree
    return cast(Tree, multihost_utils.broadcast_one_to_all(tree))


def check_same_configuration(digest: str) -> None:
    """Raises InputError unless all processes have the same run ``digest`` and device count."""
    if jax.process_count() == 1:
        return
    local_signature = np.array([*digest.encode(), jax.local_device_count()], np.int32)
    if (multihost_utils.process_allgather(local_signature) != local_signature).any():
        raise InputError("The processes differ in their settings, data or number of devices.")
