"""Times implementations in interleaved rounds, each in a separate process, and prints results."""

__lazy_modules__ = ["tabulate"]

import argparse
import contextlib
import importlib
import json
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import tabulate

PRODUCT = "glt_jax"  # The contender that the others are compared with.
_MAX_REPEATED_CALL_SECONDS = 20.0

type Cases = dict[str, Callable[[], object]]
type Row = dict[str, str | float | None]

_worker_cases: Cases = {}  # In a worker process, the cases of its contender.


class Elapsed(float):
    """The seconds that a case measured itself, which replace the harness's measurement."""


class Timing(NamedTuple):
    """The statistics of ``call_count`` durations, in seconds."""

    median: float
    minimum: float
    maximum: float
    call_count: int

    @classmethod
    def from_durations(cls, seconds: Sequence[float]) -> "Timing":
        """Summarises the duration of each call."""
        return cls(statistics.median(seconds), min(seconds), max(seconds), len(seconds))


class ContenderResult(NamedTuple):
    """One contender's measurements by case name, and its process's peak resident memory."""

    timings: dict[str, Timing]
    first_call_seconds: dict[str, float]
    peak_megabytes: float | None


type Results = dict[str, ContenderResult]


def make_parser(description: str | None, default_rounds: int = 7) -> argparse.ArgumentParser:
    """Returns a parser with ``--json`` and ``--rounds``."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.add_argument(
        "--rounds", type=int, default=default_rounds, help="timed calls of each case"
    )
    return parser


def call_by_name(module_name: str, function_name: str, *arguments: object) -> Any:
    """Imports a module in the calling process, so that a worker loads only the framework it uses.

    Args:
        module_name: The module to import.
        function_name: The function of that module to call.
        *arguments: The function's arguments.

    Returns:
        The function's result.
    """
    return getattr(importlib.import_module(module_name), function_name)(*arguments)


def call_in_subprocess(module_name: str, function_name: str) -> Any:
    """Runs `call_by_name` in a new process, so that this one never initialises a device."""
    with _create_worker() as worker:
        return worker.submit(call_by_name, module_name, function_name).result()


def get_peak_megabytes(usage: resource.struct_rusage) -> float:
    """Returns the peak resident memory, which macOS reports in bytes and Linux in kilobytes."""
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def run_benchmarks(
    contenders: Mapping[str, Callable[[], Cases]],
    round_count: int,
    compiling_contenders: Collection[str] = (),
    warmup_seconds: float = 1.5,
) -> Results:
    """Times every case of every contender.

    A case's first call is reported separately. If it takes 20 s or more, it is the only timing.

    Args:
        contenders: For each name, a picklable function that builds the contender's cases.
        round_count: The number of timed calls of each case, after the first call.
        compiling_contenders: The names of the contenders whose first call includes compilation.
            Their cases are repeated however long that call takes.
        warmup_seconds: The time for which a case runs in each round before a timing is accepted.

    Returns:
        The result of each contender.
    """
    timings: dict[str, dict[str, Timing]] = {name: {} for name in contenders}
    first_call_seconds: dict[str, dict[str, float]] = {name: {} for name in contenders}
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(_create_worker()) for name in contenders}
        for case, names in _build_all_cases(contenders, workers).items():
            print(f"Timing {case}", file=sys.stderr)
            durations: dict[str, list[float]] = {}
            for name in names:
                seconds = workers[name].submit(_time_case, case).result()
                first_call_seconds[name][case] = seconds
                if name in compiling_contenders or seconds < _MAX_REPEATED_CALL_SECONDS:
                    durations[name] = []
                else:
                    timings[name][case] = Timing.from_durations([seconds])
            for _ in range(round_count):
                for name in durations:
                    future = workers[name].submit(_time_case_after_warmup, case, warmup_seconds)
                    durations[name].append(future.result())
            for name in durations:
                timings[name][case] = Timing.from_durations(durations[name])
        return {
            name: ContenderResult(
                timings=timings[name],
                first_call_seconds=first_call_seconds[name],
                peak_megabytes=worker.submit(_finish_worker).result(),
            )
            for name, worker in workers.items()
        }


def compute_speedup(results: Results, case: str, peers: Iterable[str]) -> float:
    """Compares the product with its fastest peer on one case.

    Args:
        results: The result of `run_benchmarks`.
        case: The name of the case.
        peers: The contenders to compare with. Those that lack ``case`` are ignored.

    Returns:
        The fastest peer's median time divided by the product's.
    """
    peer_seconds = min(
        results[peer].timings[case].median for peer in peers if case in results[peer].timings
    )
    return peer_seconds / results[PRODUCT].timings[case].median


def build_timing_rows(results: Results, item_counts: Mapping[str, int]) -> list[Row]:
    """Returns a row for each case and contender. A call processes ``item_counts[case]`` items."""
    rows: list[Row] = []
    for case in results[PRODUCT].timings:
        for name, result in results.items():
            if case not in result.timings:
                continue
            timing = result.timings[case]
            rows.append(
                {
                    "case": case,
                    "contender": name,
                    "per second": item_counts[case] / timing.median,
                    "slowest": item_counts[case] / timing.maximum,
                    "fastest": item_counts[case] / timing.minimum,
                    "calls": timing.call_count,
                    "first call, s": result.first_call_seconds[case],
                    "process peak, MB": result.peak_megabytes,
                }
            )
    return rows


def print_results(
    rows: Sequence[Mapping[str, object]],
    summaries: Mapping[str, Mapping[str, object]],
    is_json: bool,
) -> None:
    """Prints the hardware and versions, the table and the summaries.

    Args:
        rows: The table's rows, which all have the same keys.
        summaries: Values derived from the table, by title and then by name.
        is_json: Whether to print one JSON object instead of text.
    """
    environment = call_in_subprocess("machine_info", "describe_environment")
    if is_json:
        print(json.dumps({"environment": environment, **summaries, "rows": rows}, indent=2))
        return
    print(", ".join(f"{name} {value}" for name, value in environment.items()), end="\n\n")
    cells = [[_format_value(value) for value in row.values()] for row in rows]
    print(tabulate.tabulate(cells, list(rows[0]), tablefmt="plain", disable_numparse=True))
    for title, values in summaries.items():
        print(f"\n{title}:")
        for name, value in values.items():
            print(f"  {name}: {_format_value(value)}")


def _format_value(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return str(value)


def _create_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _build_all_cases(
    contenders: Mapping[str, Callable[[], Cases]], workers: Mapping[str, ProcessPoolExecutor]
) -> dict[str, list[str]]:
    """Builds the cases in all workers concurrently. Returns the contenders that have each case."""
    futures = {name: workers[name].submit(_register_cases, contenders[name]) for name in contenders}
    contenders_by_case: dict[str, list[str]] = {}
    for name, future in futures.items():
        for case in future.result():
            contenders_by_case.setdefault(case, []).append(name)
    return contenders_by_case


# The remaining functions run in a worker process.


def _register_cases(build_cases: Callable[[], Cases]) -> list[str]:
    _worker_cases.update(build_cases())
    return list(_worker_cases)


def _time_case(case: str) -> float:
    start = time.perf_counter()
    result = _worker_cases[case]()
    return float(result) if isinstance(result, Elapsed) else time.perf_counter() - start


def _time_case_after_warmup(case: str, warmup_seconds: float) -> float:
    """Times the first call to end after the warm-up. PyTorch is slow after another process runs."""
    warmup_end = time.perf_counter() + warmup_seconds
    while True:
        seconds = _time_case(case)
        if time.perf_counter() > warmup_end:
            return seconds


def _finish_worker() -> float:
    """Terminates the worker's child processes, and returns its peak memory in megabytes."""
    for child in multiprocessing.active_children():
        child.terminate()
    return get_peak_megabytes(resource.getrusage(resource.RUSAGE_SELF))
