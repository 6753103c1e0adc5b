"""Ends training on SIGTERM, within a time limit."""

import contextlib
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

log = logging.getLogger(__name__)

SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM
_EXIT_TIMEOUT_SECONDS = 5
_MESSAGE = "\nTerminated. The same command resumes from the last saved epoch."


class Termination(SystemExit):
    """Raised in the main thread when the process receives SIGTERM."""


@contextlib.contextmanager
def exit_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM raise `Termination`, so that the pending checkpoint is saved before the exit.

    Python runs no signal handler while the main thread waits in a compilation or a collective. A
    watchdog thread therefore ends the process if it still runs after a timeout.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    receiver, sender = socket.socketpair()
    sender.setblocking(False)
    threading.Thread(target=_run_watchdog, args=(receiver,), daemon=True).start()
    previous_descriptor = signal.set_wakeup_fd(sender.fileno())
    previous_handler = signal.signal(signal.SIGTERM, _raise_termination)
    try:
        yield
    except Termination:
        log.error(_MESSAGE)
        raise
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        signal.set_wakeup_fd(previous_descriptor)
        sender.close()


def _raise_termination(*_: object) -> NoReturn:
    raise Termination(SIGTERM_EXIT_STATUS)


def _run_watchdog(receiver: socket.socket) -> None:
    """Reads signal numbers until the sender closes, and enforces the timeout after SIGTERM."""
    with receiver:
        while signal_numbers := receiver.recv(64):
            if signal.SIGTERM in signal_numbers:
                time.sleep(_EXIT_TIMEOUT_SECONDS)
                log.error(_MESSAGE)
                os._exit(SIGTERM_EXIT_STATUS)
