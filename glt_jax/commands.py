"""What each ``glt`` command does and prints. A docstring here is that command's help.

The imports are lazy, so that a command loads only what it uses and ``--help`` starts quickly.
"""

__lazy_modules__ = [
    "glt_jax.data.writing",
    "glt_jax.datasets",
    "glt_jax.export.stablehlo",
    "glt_jax.inference.model",
    "glt_jax.ingest.inspection",
    "glt_jax.ingest.reading",
    "glt_jax.reporting",
    "glt_jax.reporting.summary",
    "glt_jax.runtime",
    "glt_jax.streaming.monitor",
    "glt_jax.training",
    "glt_jax.training.termination",
    "glt_jax.workflows",
    "glt_jax.workflows.paper",
    "glt_jax.workflows.paper.plan",
    "glt_jax.workflows.train",
    "pandas",
]

import contextlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import pandas as pd

from glt_jax.config import Config
from glt_jax.data.writing import write_csv
from glt_jax.datasets import metec, simulator
from glt_jax.errors import InputError
from glt_jax.export.stablehlo import export_model
from glt_jax.files import open_atomic
from glt_jax.inference.model import Model
from glt_jax.ingest.inspection import describe_source
from glt_jax.ingest.reading import read_training_data
from glt_jax.reporting import period_page
from glt_jax.reporting.summary import format_summary
from glt_jax.runtime import disable_accelerators
from glt_jax.streaming.monitor import Monitor
from glt_jax.training import distributed
from glt_jax.training.termination import exit_on_sigterm
from glt_jax.workflows import crossvalidation, overwriting, run_directory, search_space, tuning
from glt_jax.workflows.paper import reproduction
from glt_jax.workflows.paper.plan import Plan
from glt_jax.workflows.train import train

Settings = dict[str, Any]


def run_train(
    config: Config, name: str, workdir: Path | None, coordinator: str, processes: int, process: int
) -> None:
    """Train a model, or resume its training, and print its test scores."""
    with exit_on_sigterm(), contextlib.ExitStack() as stack:
        if coordinator or processes > 1 or process:
            stack.enter_context(distributed.initialize_distributed(coordinator, processes, process))
        workdir, metrics = train(config, workdir, name)
    if metrics:
        print(
            f"{format_summary(metrics)}\nReport: {workdir / run_directory.REPORT}\nModel: {workdir}"
        )


def run_crossvalidate(
    config: Config, workdir: Path | None, folds: int, holdout: float | None, seeds: int
) -> None:
    """Score the model beside simple baselines by blocked, purged cross-validation."""
    if workdir:
        overwriting.check_crossvalidation_directory(workdir)
    config = run_directory.resolve_config(config, workdir, "crossvalidation", read_training_data)
    with exit_on_sigterm():
        print(crossvalidation.crossvalidate(config, workdir, folds, holdout, seeds))


def run_reproduce(
    config: Config, workdir: Path | None, tables: str, seeds: int, other_seeds: int, plan: bool
) -> None:
    """Make the paper's tables and figures, on simulated data or your own."""
    config = run_directory.resolve_config(config, workdir, "reproduction", read_training_data)
    run_plan = Plan.from_config(config, tables, seeds, other_seeds)
    if plan:
        print(run_plan.format_run_counts())
        return
    if workdir:
        overwriting.check_reproduction_directory(workdir, run_plan.tables)
    with exit_on_sigterm():
        print(reproduction.reproduce(run_plan, workdir))


def run_tune(
    config: Config,
    config_source: str,
    overrides: Settings,
    workdir: Path | None,
    trials: int,
    space: Path | None,
) -> None:
    """Search settings by validation score, and print the command that trains the best."""
    if space:
        domains = search_space.read_search_space(space)
    else:
        domains = search_space.select_default_space(fixed_names=overrides)
    with exit_on_sigterm():
        result = tuning.tune(config, domains, trials, workdir)
    print(tuning.format_search_result(result, config_source, overrides))


def run_simulate(out: Path, site: str, samples: int, seed: int) -> None:
    """Write simulated sensor readings, with labels."""
    overwriting.check_simulation_path(out)
    _write_table(simulator.simulate(site, samples, seed), out)


def run_fetch(dataset: str) -> None:
    """Download a public data set, convert it and print its files."""
    source = {"metec": metec}[dataset]
    for name in source.DATASET_NAMES:
        print(source.fetch_dataset(name))
    print(source.fetch_site())


def run_inspect(data: str, settings: Settings) -> None:
    """Print how a file is read, without a model, and suggest the settings for training."""
    print(describe_source(data, settings))


def run_predict(model: Model, settings: Settings, data: str, out: Path | None) -> None:
    """Write a forecast, class probabilities and the alarm for each time step, as CSV."""
    if out:
        overwriting.check_prediction_path(out, data)
    _write_table(model.predict(data, **settings), out)


def run_evaluate(model: Model, settings: Settings, data: str) -> None:
    """Print a model's scores on a file beside the baselines', as JSON."""
    print(json.dumps(model.evaluate(data, **settings), indent=2))


def run_events(model: Model, settings: Settings, data: str, out: Path | None) -> None:
    """Write each leak event with its source, rate and mass, as CSV."""
    if out:
        overwriting.check_events_path(out, data)
    _write_table(model.events(data, **settings), out)


def run_report(model: Model, settings: Settings, data: str, out: Path) -> None:
    """Write one HTML page on the events, emissions and sensor uptime of any period."""
    overwriting.check_report_path(out, data)
    period_page.write_period_report(out, model, data, **settings)


def run_monitor(model: Model, settings: Settings, state: Path | None) -> None:
    """Read CSV or JSON Lines from standard input, and write a JSON line for each time step."""

    disable_accelerators()  # The monitor runs on the CPU.
    with Monitor(model, state, _RecordWriter(), **settings) as monitor:
        monitor.follow(sys.stdin.buffer)


def run_export(model: Model, out: Path) -> None:
    """Write a model as a jax.export function, and print what it takes as JSON."""
    if out.suffix == ".npz":
        raise InputError("--out is named like a model file. Choose another, such as model.jax.")
    overwriting.check_export_path(out)
    with open_atomic(out) as file:
        file.write(export_model(model).serialize())
    signature = {
        "history": model.config.model.history,
        "channels": model.roles.channels,
        "classes": model.classes,
        "unit": model.unit or None,
    }
    print(json.dumps(signature))


class _RecordWriter:
    """Writes JSON lines to standard output. After a failure, it continues the same line."""

    def __init__(self) -> None:
        self._written_bytes = 0

    def __call__(self, record: dict[str, Any]) -> None:
        line = json.dumps(record).encode() + b"\n"
        while self._written_bytes < len(line):
            self._written_bytes += os.write(sys.stdout.fileno(), line[self._written_bytes :])
        self._written_bytes = 0


def _write_table(table: pd.DataFrame, path: Path | None) -> None:
    if path is None:
        write_csv(table, sys.stdout.buffer)
        sys.stdout.flush()
    else:
        with open_atomic(path) as file:
            write_csv(table, file)
