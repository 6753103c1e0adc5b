"""The latency of `glt monitor`, from writing a row to reading its record, on simulated data.

The network is that of the preset `full`, CEEMDAN included. Memory is read from /proc, so this
needs Linux.
"""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import numpy as np

GLT_COMMAND = [sys.executable, "-m", "glt_jax"]
WARMUP_ROW_COUNT = 200


def read_resident_megabytes(pid: int) -> float:
    """Returns the current resident memory of the process ``pid``."""
    status = Path(f"/proc/{pid}/status").read_text()
    kilobytes = int(re.findall(r"VmRSS:\s*(\d+)", status)[0])
    return kilobytes / 2**10


def measure_monitor(arguments: list[str], lines: list[bytes], directory: str) -> harness.Row:
    """Sends each row to a new monitor after reading the previous row's record.

    Args:
        arguments: The arguments of ``glt monitor``.
        lines: The CSV header and rows, with their line endings.
        directory: The monitor's working directory.

    Returns:
        The latency after the warm-up, and the memory after a tenth of the rows and at the end.
    """
    header, *rows = lines
    memory_sample_rows = (max(len(lines) // 10, WARMUP_ROW_COUNT), len(rows))
    durations = []
    megabytes = []
    with subprocess.Popen(
        [*GLT_COMMAND, "monitor", *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=directory,
    ) as process:
        assert process.stdin and process.stdout
        process.stdin.write(header)
        for row_number, row in enumerate(rows, 1):
            start = time.perf_counter()
            process.stdin.write(row)
            process.stdin.flush()
            if not process.stdout.readline():
                sys.exit(f"The monitor exited at row {row_number}.")
            durations.append(time.perf_counter() - start)
            if row_number in memory_sample_rows:
                megabytes.append(read_resident_megabytes(process.pid))
    median_ms, p99_ms = 1000 * np.quantile(durations[WARMUP_ROW_COUNT:], [0.5, 0.99])
    return {
        "rows": len(durations),
        "median, ms": median_ms,
        "99th percentile, ms": p99_ms,
        "MB after a tenth": megabytes[0],
        "MB at the end": megabytes[-1],
    }


def run_command(arguments: str, directory: str) -> None:
    """Runs ``glt`` in ``directory``, with ``arguments`` separated by spaces."""
    command = [*GLT_COMMAND, *arguments.split()]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)


def main() -> None:
    """Runs the benchmark."""
    parser = harness.make_parser(__doc__, default_rounds=1)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--state-rows", type=int, default=5000, help="rows with --state")
    parser.add_argument("--model", type=Path, help="of the enclosed site (default: train one)")
    args = parser.parse_args()
    rows: list[harness.Row] = []
    with tempfile.TemporaryDirectory() as directory:
        sample_count = max(args.rows, args.state_rows)
        run_command(f"simulate --out=data.csv --seed=1 --samples={sample_count}", directory)
        lines = Path(directory, "data.csv").read_bytes().splitlines(keepends=True)
        if args.model:
            model_flag = f"--model={args.model.resolve()}"
        else:
            run_command("train --config=quick --config.train.epochs=1 --workdir=model", directory)
            model_flag = "--model=model"
        for round_index in range(args.rounds):
            for case, arguments, row_count in (
                ("no state", [model_flag], args.rows),
                ("--state", [model_flag, f"--state={round_index}.json"], args.state_rows),
            ):
                measurements = measure_monitor(arguments, lines[: row_count + 1], directory)
                rows.append({"case": case, **measurements})
    harness.print_results(rows, {}, args.json)


if __name__ == "__main__":
    main()
