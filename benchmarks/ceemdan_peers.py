"""The CEEMDAN benchmark's cases, and a server that times one peer on them.

The server needs only NumPy and the peer, so another interpreter can run it: pyemd-rs has no
build for Python 3.15. It reads a case name on each input line, and prints the elapsed seconds.
"""

import functools
import importlib
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import numpy as np

NUM_IMFS = 4
EPSILON = 0.2
PEER_MODULES = {"pyemd-rs": "pyemd_rs", "PyEMD": "PyEMD"}


class Case(NamedTuple):
    """A signal length, an ensemble size, and each contender's number of signals in one call."""

    length: int
    trials: int
    signal_counts: dict[str, int]


_ONE_SIGNAL = {"glt_jax": 1, "pyemd-rs": 1, "PyEMD": 1}
CASES = {
    "windows of 64, 20 trials": Case(64, 20, {"glt_jax": 32_768, "pyemd-rs": 512, "PyEMD": 16}),
    "windows of 128, 100 trials": Case(128, 100, {"glt_jax": 4096, "pyemd-rs": 64, "PyEMD": 4}),
    "one window of 64": Case(64, 20, _ONE_SIGNAL),
    "one series of 4,096": Case(4096, 20, _ONE_SIGNAL),
    "one series of 65,536": Case(65_536, 20, _ONE_SIGNAL),
}


def generate_signals(case: Case, contender: str) -> np.ndarray:
    """Returns random walks with added noise, ``[signals, length]``."""
    rng = np.random.default_rng(0)
    shape = (case.signal_counts[contender], case.length)
    return rng.normal(size=shape).cumsum(1) + rng.normal(size=shape)


def decompose_signal(peer: str, trials: int, is_parallel: bool, signal: np.ndarray) -> object:
    """Runs the peer's CEEMDAN with its default stopping criterion.

    Args:
        peer: A key of `PEER_MODULES`.
        trials: The ensemble size.
        is_parallel: The peer's ``parallel`` option.
        signal: The signal, ``[length]``.

    Returns:
        The components, in the peer's layout.
    """
    module = importlib.import_module(PEER_MODULES[peer])
    if peer == "pyemd-rs":
        return module.ceemdan(
            signal, trials=trials, max_imf=NUM_IMFS, epsilon=EPSILON, parallel=is_parallel
        )
    return module.CEEMDAN(trials, EPSILON, parallel=is_parallel)(signal, max_imf=NUM_IMFS)


def serve_timings(peer: str, is_parallel: bool) -> None:
    """Times each case named on standard input.

    A case of many signals uses a process pool. A case of one uses the peer's ``parallel`` option.
    """
    importlib.import_module(PEER_MODULES[peer])
    multiprocessing.set_start_method("fork")
    with ProcessPoolExecutor() as pool:
        for line in sys.stdin:
            case = CASES[line.strip()]
            signals = generate_signals(case, peer)
            start = time.perf_counter()
            if len(signals) == 1:
                decompose_signal(peer, case.trials, is_parallel, signals[0])
            else:
                decompose = functools.partial(decompose_signal, peer, case.trials, False)
                list(pool.map(decompose, signals, chunksize=max(len(signals) // 32, 1)))
            print(time.perf_counter() - start, flush=True)


if __name__ == "__main__":
    serve_timings(sys.argv[1], is_parallel=sys.argv[2] == "parallel")
