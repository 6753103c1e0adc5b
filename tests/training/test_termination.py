import signal
import subprocess
import sys

from glt_jax.training.termination import exit_on_sigterm

# The key derivation stands for a collective: it takes minutes, and runs no signal handler.
BLOCKED_PROGRAM = """
import hashlib, os, signal, threading
from glt_jax.training import termination

termination._EXIT_TIMEOUT_SECONDS = 0.1
with termination.exit_on_sigterm():
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGTERM)).start()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
"""


def test_sigterm_ends_a_process_that_is_blocked_in_native_code():
    command = [sys.executable, "-c", BLOCKED_PROGRAM]
    process = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert process.returncode == 143
    assert "Terminated" in process.stderr


def test_the_previous_handler_is_restored():
    previous_handler = signal.getsignal(signal.SIGTERM)
    with exit_on_sigterm():
        assert signal.getsignal(signal.SIGTERM) != previous_handler
    assert signal.getsignal(signal.SIGTERM) == previous_handler
