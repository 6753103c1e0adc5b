"""The product's reader, checks and time grid included, against pandas.read_csv and date parsing."""

import functools
import tempfile
from pathlib import Path
from typing import NamedTuple

import harness
import pandas as pd

from glt_jax.config import DataConfig
from glt_jax.datasets.simulator import simulate
from glt_jax.ingest.reading import read_series


class CsvFormat(NamedTuple):
    """How a file is written. pandas is given these values, and the product detects them."""

    delimiter: str
    decimal_mark: str
    date_format: str


class CsvFile(NamedTuple):
    """The input of one case."""

    path: Path
    csv_format: CsvFormat
    row_count: int


CSV_FORMATS = {
    "ISO": CsvFormat(",", ".", "%Y-%m-%dT%H:%M:%S"),
    "European": CsvFormat(";", ",", "%d.%m.%Y %H:%M"),
}


def write_files(directory: Path, row_counts: list[int]) -> dict[str, CsvFile]:
    """Writes a simulated file of each size in each format, and returns them by case name."""
    files = {}
    for row_count in row_counts:
        frame = simulate(samples=row_count)
        for format_name, csv_format in CSV_FORMATS.items():
            case = f"{format_name} {row_count}"
            path = directory / f"{case}.csv"
            frame.to_csv(
                path,
                index=False,
                sep=csv_format.delimiter,
                decimal=csv_format.decimal_mark,
                date_format=csv_format.date_format,
            )
            files[case] = CsvFile(path, csv_format, row_count)
    return files


def build_product_cases(files: dict[str, CsvFile]) -> harness.Cases:
    """Returns a case that calls `read_series` for each file."""
    config = DataConfig(covariates="flow")  # Selects every column of the file.
    return {case: functools.partial(read_series, file.path, config) for case, file in files.items()}


def build_pandas_cases(files: dict[str, CsvFile]) -> harness.Cases:
    """Returns a case that calls ``pandas.read_csv`` and parses the timestamps for each file."""
    return {case: functools.partial(_read_with_pandas, file) for case, file in files.items()}


def _read_with_pandas(file: CsvFile) -> pd.Series:
    csv_format = file.csv_format
    frame = pd.read_csv(file.path, sep=csv_format.delimiter, decimal=csv_format.decimal_mark)
    return pd.to_datetime(frame["time"], format=csv_format.date_format)


def main() -> None:
    """Runs the benchmark."""
    parser = harness.make_parser(__doc__, default_rounds=5)
    parser.add_argument("--rows", type=int, nargs="+", default=[120_000, 1_200_000])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        files = write_files(Path(directory), args.rows)
        contenders = {
            harness.PRODUCT: functools.partial(build_product_cases, files),
            "pandas": functools.partial(build_pandas_cases, files),
        }
        results = harness.run_benchmarks(contenders, args.rounds)
    time_ratios = {case: 1 / harness.compute_speedup(results, case, ["pandas"]) for case in files}
    row_counts = {case: file.row_count for case, file in files.items()}
    rows = harness.build_timing_rows(results, row_counts)
    harness.print_results(rows, {"time_over_pandas": time_ratios}, args.json)


if __name__ == "__main__":
    main()
