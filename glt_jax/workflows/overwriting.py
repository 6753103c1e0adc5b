"""Checks that a command replaces only its own earlier output.

Earlier releases did not mark their output, so each kind of file is recognised by its content.
"""

__lazy_modules__ = ["glt_jax.inference.event_table", "jax"]

import csv
import glob
import itertools
import json
import mmap
from collections.abc import Callable, Iterable
from pathlib import Path

import jax
import pandas as pd

from glt_jax.datasets import simulator
from glt_jax.errors import InputError
from glt_jax.evaluation.results import list_forecast_columns
from glt_jax.files import is_stream
from glt_jax.inference.event_table import EVENT_DTYPES

_MAX_HEADER_BYTES = 2**20  # Enough for 15,000 steps of a multi-step forecast.
_OPTIONAL_PREDICTION_COLUMNS = {
    *("p_leak", "label", "alarm", "alarm_class", "alarm_rule"),
    *("event_id", "source", "source_probability", "rate_kg_h"),
}
_PERIOD_REPORT_TAG = b'<meta name="generator" content="glt report">'
_CROSSVALIDATION_TABLES = ("classes", "forecasts", "events")
_FIGURE_NAMES = ("convergence", "forecast", "confusion", "tsne")
_TABLE_FOOTNOTE = b"Precision, recall and F1 are means over the classes."


def check_prediction_path(path: Path, data: str) -> None:
    """Raises InputError if ``path`` exists and is an input or is not a file of predictions.

    Args:
        path: The value of ``--out``.
        data: The value of ``--data``, a file or a glob pattern.
    """
    _check_not_input(path, data)
    _check_replaceable(path, _is_prediction_file, "predict", "--out")


def check_events_path(path: Path, data: str) -> None:
    """As `check_prediction_path`, for a table of events."""
    _check_not_input(path, data)
    _check_replaceable(path, _is_event_file, "events", "--out")


def check_report_path(path: Path, data: str) -> None:
    """As `check_prediction_path`, for the report of a period. A run's report is not one."""
    _check_not_input(path, data)
    _check_replaceable(path, _is_period_report, "report", "--out")


def check_simulation_path(path: Path) -> None:
    """Raises InputError if ``path`` exists and is not simulated data."""
    _check_replaceable(path, _is_simulation_file, "simulate", "--out")


def check_export_path(path: Path) -> None:
    """Raises InputError if ``path`` exists and is not an exported model."""
    _check_replaceable(path, _is_exported_model, "export", "--out")


def check_crossvalidation_directory(directory: Path) -> None:
    """Raises InputError if a result of cross-validation would replace another kind of file."""
    _check_replaceable(directory / "scores.json", _is_scores_file, "crossvalidate", "--workdir")
    for name in _CROSSVALIDATION_TABLES:
        _check_table_paths(directory / name, "crossvalidate")


def check_reproduction_directory(directory: Path, table_names: Iterable[str]) -> None:
    """Raises InputError if a result of ``table_names`` would replace another kind of file."""
    for name in table_names:
        if name == "figures":
            for figure_name in _FIGURE_NAMES:
                path = directory / f"{figure_name}.png"
                _check_replaceable(path, _is_figure, "reproduce", "--workdir")
        else:
            stem = f"table{name}" if name.isdecimal() else name
            _check_table_paths(directory / stem, "reproduce")


def _check_not_input(path: Path, data: str) -> None:
    pattern = Path(data).expanduser()
    matches = glob.glob(str(pattern), recursive=True)  # noqa: PTH207
    for input_path in [pattern, *map(Path, matches)]:
        if path.is_file() and input_path.exists() and path.samefile(input_path):
            raise InputError(f"--out={path} is the same file as {input_path} of --data.")


def _check_table_paths(stem: Path, command: str) -> None:
    _check_replaceable(stem.with_suffix(".csv"), _is_csv_table, command, "--workdir")
    _check_replaceable(stem.with_suffix(".md"), _is_markdown_table, command, "--workdir")


def _check_replaceable(
    path: Path, is_earlier_output: Callable[[Path], bool], command: str, flag: str
) -> None:
    """Accepts a new path, a stream, an empty file, or a file that ``is_earlier_output`` accepts."""
    if not path.exists() or is_stream(path) or path.stat().st_size == 0:
        return
    if not is_earlier_output(path):
        raise InputError(
            f"{path} exists and is not an output of glt {command}, so it was not overwritten. "
            f"Choose another {flag}, or move the file."
        )


def _read_header(path: Path) -> list[str]:
    """Returns the first CSV record of ``path``, which may be a binary file."""
    with path.open("rb") as file:
        text = file.read(_MAX_HEADER_BYTES).decode(errors="replace")
    try:
        return next(csv.reader(text.splitlines()))
    except csv.Error:
        return []


def _is_prediction_file(path: Path) -> bool:
    header = _read_header(path)
    leading_columns = ["time", "status", *list_forecast_columns()]
    for lead in itertools.count(1):
        lead_columns = list_forecast_columns(lead)
        if header[len(leading_columns) : len(leading_columns) + len(lead_columns)] != lead_columns:
            break
        leading_columns += lead_columns
    other_columns = {name for name in header if not name.startswith("p_class_")}
    other_columns -= {*leading_columns, *_OPTIONAL_PREDICTION_COLUMNS}
    return header[: len(leading_columns)] == leading_columns and other_columns == {"faults"}


def _is_event_file(path: Path) -> bool:
    return _read_header(path) == list(EVENT_DTYPES)


def _is_period_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _PERIOD_REPORT_TAG in file.read(_MAX_HEADER_BYTES)


def _is_simulation_file(path: Path) -> bool:
    """Real data can have the same columns, so the timestamps and the rounding must match too."""
    header = _read_header(path)
    for site in simulator.SITES:
        example = simulator.simulate(site, samples=2)
        if header != list(example.columns):
            continue
        try:
            table = pd.read_csv(path, engine="pyarrow")
            step = example.time[1] - example.time[0]
            expected_times = pd.date_range(example.time[0], periods=len(table), freq=step)
            return bool(
                (table.time == expected_times).all()
                and table.notna().all(axis=None)
                and (table.pressure % 10 == 0).all()
            )
        except (ValueError, TypeError):
            return False
    return False


def _is_exported_model(path: Path) -> bool:
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    try:
        exported = jax.export.deserialize(content)  # type: ignore[arg-type]
        outputs = jax.tree.unflatten(exported.out_tree, exported.out_avals)
    except Exception:  # FlatBuffers does not validate, so other content raises any type.
        return False
    return isinstance(outputs, dict) and set(list_forecast_columns()) <= set(outputs)


def _is_scores_file(path: Path) -> bool:
    try:
        scores = json.loads(path.read_bytes())
    except ValueError:
        return False
    return isinstance(scores, dict) and {"simulated", "windows", "folds", "methods"} <= set(scores)


def _is_csv_table(path: Path) -> bool:
    header = _read_header(path)
    return header[:1] == ["method"] and header[-1:] == ["seeds"]


def _is_markdown_table(path: Path) -> bool:
    content = path.read_bytes()
    return content.startswith(b"### ") and content.rstrip().endswith(_TABLE_FOOTNOTE)


def _is_figure(path: Path) -> bool:
    """A figure is written after its runs, and has the metadata of Matplotlib."""
    has_runs = any(path.parent.glob("runs/*-seed*/config.json"))
    return has_runs and b"Software\0Matplotlib" in path.read_bytes()
