"""CEEMDAN against PyEMD and pyemd-rs, with 4 IMFs and equal trials, on every core.

The product sifts three times. The peers use their default stopping criterion, which averages about
as many iterations.
"""

__lazy_modules__ = ["jax"]

import functools
import subprocess
import sys
from collections.abc import Callable

import ceemdan_peers
import harness
import jax
import numpy as np
from ceemdan_peers import CASES, EPSILON, NUM_IMFS, PEER_MODULES, generate_signals

import glt_jax

PEER_MODES = ("parallel", "serial")


def build_product_cases(names: list[str]) -> harness.Cases:
    """Returns the cases ``names``. Each takes NumPy signals and returns NumPy components."""

    def decompose_signals(signals: np.ndarray, trials: int) -> np.ndarray:
        key = jax.random.key(0)
        return np.asarray(
            glt_jax.ceemdan(signals, key, num_imfs=NUM_IMFS, trials=trials, epsilon=EPSILON)
        )

    return {
        name: functools.partial(
            decompose_signals, generate_signals(CASES[name], harness.PRODUCT), CASES[name].trials
        )
        for name in names
    }


def build_peer_cases(python: str, peer: str, mode: str, names: list[str]) -> harness.Cases:
    """Starts a peer's timing server, which exits when this process closes its input.

    Args:
        python: The path of an interpreter that has the peer.
        peer: A key of `PEER_MODULES`.
        mode: "parallel" or "serial". Serial mode has only the cases of one signal.
        names: The names of the cases to run.

    Returns:
        Cases that each request one timing from the server.
    """
    command = [python, ceemdan_peers.__file__, peer, mode]
    server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def request_timing(name: str) -> harness.Elapsed:
        assert server.stdin and server.stdout
        print(name, file=server.stdin, flush=True)
        return harness.Elapsed(server.stdout.readline())

    return {
        name: functools.partial(request_timing, name)
        for name in names
        if mode == "parallel" or CASES[name].signal_counts[peer] == 1
    }


def read_peer_version(python: str, peer: str) -> str | None:
    """Returns the version of ``peer`` that ``python`` has, or None if it is not installed."""
    distribution = "EMD-signal" if peer == "PyEMD" else peer
    code = f"import importlib.metadata as m; print(m.version({distribution!r}))"
    result = subprocess.run([python, "-c", code], capture_output=True, text=True)
    return result.stdout.strip() or None


def normalise_result(contender: str, result: harness.ContenderResult) -> harness.ContenderResult:
    """Converts timings to seconds per signal, and drops a peer's peak memory."""
    library, _, _ = contender.partition(",")
    timings = {}
    for name, timing in result.timings.items():
        signal_count = CASES[name].signal_counts[library]
        timings[name] = timing._replace(
            median=timing.median / signal_count,
            minimum=timing.minimum / signal_count,
            maximum=timing.maximum / signal_count,
        )
    # A peer runs in its server's process, whose memory is not measured.
    peak_megabytes = result.peak_megabytes if contender == harness.PRODUCT else None
    return result._replace(timings=timings, peak_megabytes=peak_megabytes)


def main() -> None:
    """Runs the benchmark."""
    parser = harness.make_parser(__doc__)
    parser.add_argument("--longest", type=int, default=65_536, help="skip longer signals")
    parser.add_argument(
        "--pyemd-rs-python", default=sys.executable, help="an interpreter that has pyemd-rs"
    )
    args = parser.parse_args()
    names = [name for name, case in CASES.items() if case.length <= args.longest]
    interpreters = {"pyemd-rs": args.pyemd_rs_python, "PyEMD": sys.executable}
    versions = {peer: read_peer_version(interpreters[peer], peer) for peer in PEER_MODULES}
    peers = [peer for peer in PEER_MODULES if versions[peer]]

    contenders: dict[str, Callable[[], harness.Cases]] = {
        harness.PRODUCT: functools.partial(build_product_cases, names)
    }
    for peer in peers:
        for mode in PEER_MODES:
            contenders[f"{peer}, {mode}"] = functools.partial(
                build_peer_cases, interpreters[peer], peer, mode, names
            )
    results = harness.run_benchmarks(
        contenders, args.rounds, compiling_contenders=[harness.PRODUCT]
    )
    results = {name: normalise_result(name, result) for name, result in results.items()}

    summaries: dict[str, dict[str, object]] = {
        "peers": {peer: version or "absent" for peer, version in versions.items()}
    }
    for peer in peers:
        peer_contenders = [f"{peer}, {mode}" for mode in PEER_MODES]
        summaries[f"speedup over {peer}"] = {
            name: harness.compute_speedup(results, name, peer_contenders) for name in names
        }
    rows = harness.build_timing_rows(results, item_counts=dict.fromkeys(names, 1))
    harness.print_results(rows, summaries, args.json)


if __name__ == "__main__":
    main()
