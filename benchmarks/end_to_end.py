"""The glt commands as a user runs them, start-up included, on simulated CSV files.

Training uses the preset `full` with one epoch. An epoch has the same cost on any file, so the
remaining time is what grows with the row count.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import harness

COMMANDS = ("train", "predict", "evaluate")
SMALL_ROW_COUNT = 200
LARGE_ROW_COUNT = 100_000  # Files of this size or more are timed once.
MODEL_DIRECTORY = "model"


class Case(NamedTuple):
    """A row of the table.

    Attributes:
        name: The row's label.
        row_count: The number of rows in the input file.
        arguments: The arguments of ``glt``. ``{run_id}`` becomes a different string in each call.
        round_count: The number of timed calls.
        cache_name: The subdirectory that holds the compilation cache.
    """

    name: str
    row_count: int
    arguments: str
    round_count: int
    cache_name: str = "cache"


class Usage(NamedTuple):
    """The wall time and peak resident memory of one command."""

    seconds: float
    peak_megabytes: float


def run_command(arguments: str, directory: Path, cache_name: str = "cache") -> Usage:
    """Runs ``glt``, and exits with its output if it fails.

    Args:
        arguments: The arguments, separated by spaces.
        directory: The working directory.
        cache_name: The subdirectory of ``directory`` that holds the compilation cache.

    Returns:
        The command's time and memory.
    """
    print(f"glt {arguments}", file=sys.stderr)
    log_path = directory / "log.txt"
    start = time.perf_counter()
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-m", "glt_jax", *arguments.split()],
            cwd=directory,
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(directory / cache_name)},
            stdout=log_file,
            stderr=log_file,
        )
        _, process.returncode, resource_usage = os.wait4(process.pid, 0)
    if process.returncode:
        sys.exit(log_path.read_text())
    return Usage(time.perf_counter() - start, harness.get_peak_megabytes(resource_usage))


def format_arguments(command: str, row_count: int, run_directory: str = "run-{run_id}") -> str:
    """Builds a command line.

    Args:
        command: One of `COMMANDS`.
        row_count: Selects the input file.
        run_directory: The output directory of ``train``.

    Returns:
        The arguments of ``glt``, separated by spaces.
    """
    data_path = f"{row_count}.csv"
    arguments = {
        "train": (
            f"train --config=full --config.train.epochs=1 --config.data.path={data_path} "
            f"--workdir={run_directory}"
        ),
        "predict": f"predict --model={MODEL_DIRECTORY} --data={data_path} --out=out.csv",
        "evaluate": f"evaluate --model={MODEL_DIRECTORY} --data={data_path}",
    }
    return arguments[command]


def build_cases(row_counts: list[int], round_count: int) -> list[Case]:
    """Returns the cases in execution order. The first training run writes `MODEL_DIRECTORY`."""
    first_training = format_arguments("train", row_counts[0], MODEL_DIRECTORY)
    small_prediction = format_arguments("predict", SMALL_ROW_COUNT)
    cases = [
        Case("--help", 0, "--help", round_count),
        Case("train, first run", row_counts[0], first_training, 1),
        Case("predict, first run", SMALL_ROW_COUNT, small_prediction, 1, cache_name="empty"),
        Case("predict", SMALL_ROW_COUNT, small_prediction, round_count),
    ]
    for row_count, command in itertools.product(row_counts, COMMANDS):
        case_rounds = round_count if row_count < LARGE_ROW_COUNT else 1
        cases.append(Case(command, row_count, format_arguments(command, row_count), case_rounds))
    return cases


def main() -> None:
    """Runs the benchmark."""
    parser = harness.make_parser(__doc__, default_rounds=3)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 120_000, 1_200_000])
    args = parser.parse_args()
    rows: list[harness.Row] = []
    median_seconds: dict[tuple[str, int], float] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for row_count in (SMALL_ROW_COUNT, *args.rows):
            run_command(f"simulate --samples={row_count} --out={row_count}.csv", directory)
        for case_index, case in enumerate(build_cases(args.rows, args.rounds)):
            usages = []
            for round_index in range(case.round_count):
                arguments = case.arguments.format(run_id=f"{case_index}-{round_index}")
                usages.append(run_command(arguments, directory, case.cache_name))
            timing = harness.Timing.from_durations([usage.seconds for usage in usages])
            median_seconds[case.name, case.row_count] = timing.median
            rows.append(
                {
                    "command": case.name,
                    "rows": case.row_count,
                    "median": timing.median,
                    "min": timing.minimum,
                    "max": timing.maximum,
                    "calls": timing.call_count,
                    "peak MB": max(usage.peak_megabytes for usage in usages),
                }
            )

    time_ratios = {}
    for command in COMMANDS:
        for smaller, larger in itertools.pairwise(args.rows):
            ratio = median_seconds[command, larger] / median_seconds[command, smaller]
            time_ratios[f"{command}, {smaller:,} to {larger:,} rows"] = ratio
    harness.print_results(rows, {"time_ratio": time_ratios}, args.json)


if __name__ == "__main__":
    main()
