"""The flags of ``glt``. Results go to standard output, and everything else to standard error."""

__lazy_modules__ = ["glt_jax.inference", "glt_jax.presets", "glt_jax.runtime"]

import argparse
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from glt_jax import __version__, commands
from glt_jax.errors import InputError
from glt_jax.inference import model_file
from glt_jax.presets import OVERRIDE_PREFIX, load_config, parse_overrides
from glt_jax.runtime import configure_jax

type Arguments = dict[str, Any]
# Converts a command's parsed flags and its setting overrides to its function's arguments.
type ArgumentLoader = Callable[[Arguments, Arguments], Arguments]

_SETTINGS_HELP = "Change a setting with --config.GROUP.NAME=VALUE: see docs/configuration.md."
_DIALECT_HELP = "Say how the data is written with --config.data.NAME=VALUE: see docs/data.md."


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")


def _parse_count(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def _reject_overrides(flags: Arguments, overrides: Arguments) -> Arguments:
    if overrides:
        raise InputError(f"This command takes no --config settings, got {', '.join(overrides)}.")
    return flags


def _load_config(flags: Arguments, overrides: Arguments) -> Arguments:
    config = load_config(flags["config"], overrides)
    configure_jax()
    return flags | {"config": config}


def _load_named_config(flags: Arguments, overrides: Arguments) -> Arguments:
    return _load_config(flags, overrides) | {"name": Path(flags["config"]).stem}


def _load_config_with_flags(flags: Arguments, overrides: Arguments) -> Arguments:
    sources = {"config_source": flags["config"], "overrides": overrides}
    return _load_config(flags, overrides) | sources


def _load_model(flags: Arguments, overrides: Arguments) -> Arguments:
    _reject_overrides(flags, overrides)
    configure_jax()
    return flags | {"model": model_file.load(flags["model"])}


def _load_model_and_settings(flags: Arguments, overrides: Arguments) -> Arguments:
    for name in overrides:
        if not name.startswith(("data.", "alarm.")):
            raise InputError(f"{name} cannot be set for a trained model.")
    settings = {name.partition(".")[2]: value for name, value in overrides.items()}
    return _load_model(flags, {}) | {"settings": settings}


def _load_data_settings(flags: Arguments, overrides: Arguments) -> Arguments:
    for name in overrides:
        if not name.startswith("data."):
            raise InputError(f"This command takes only --config.data settings, got {name}.")
    settings = {name.removeprefix("data."): value for name, value in overrides.items()}
    return flags | {"settings": settings}


def _add_command(
    subparsers: Any,
    name: str,
    function: Callable[..., None],
    load_arguments: ArgumentLoader = _reject_overrides,
    epilog: str | None = None,
) -> argparse.ArgumentParser:
    summary = function.__doc__
    parser: argparse.ArgumentParser = subparsers.add_parser(
        name, help=summary, description=summary, epilog=epilog, allow_abbrev=False
    )
    parser.set_defaults(function=function, load_arguments=load_arguments)
    return parser


def _add_training_commands(subparsers: Any) -> None:
    train = _add_command(
        subparsers, "train", commands.run_train, _load_named_config, _SETTINGS_HELP
    )
    crossvalidate = _add_command(
        subparsers, "crossvalidate", commands.run_crossvalidate, _load_config, _SETTINGS_HELP
    )
    reproduce = _add_command(
        subparsers, "reproduce", commands.run_reproduce, _load_config, _SETTINGS_HELP
    )
    tune = _add_command(
        subparsers, "tune", commands.run_tune, _load_config_with_flags, _SETTINGS_HELP
    )
    for parser in (train, crossvalidate, reproduce, tune):
        parser.add_argument(
            "--config", required=True, help="full, quick, paper, metec or a FILE.py"
        )
        parser.add_argument(
            "--workdir", type=Path, help="default: in runs/, named by the settings and the data"
        )

    hosts = train.add_argument_group("on several hosts, each running this command")
    hosts.add_argument("--coordinator", default="", metavar="HOST:PORT", help="of process 0")
    hosts.add_argument("--processes", type=_parse_count, default=1, help="the process count")
    hosts.add_argument("--process", type=int, default=0, help="this process's index, from 0")

    crossvalidate.add_argument(
        "--seeds", type=_parse_count, default=3, help="runs for each fold (default: 3)"
    )
    splitting = crossvalidate.add_mutually_exclusive_group()
    splitting.add_argument(
        "--folds", type=_parse_count, default=7, help="equal blocks of time (default: 7)"
    )
    splitting.add_argument(
        "--holdout", type=float, metavar="SHARE", help="test only on this last share, such as 0.3"
    )

    reproduce.add_argument(
        "--tables",
        default="",
        help="some of models,5,6,7,8,9,10,interventions,figures (default: all)",
    )
    reproduce.add_argument(
        "--seeds", type=_parse_count, default=3, help="for the models and the ablation (default: 3)"
    )
    reproduce.add_argument(
        "--other-seeds",
        type=_parse_count,
        default=1,
        help="for other batch sizes and the sensitivity table (default: 1)",
    )
    reproduce.add_argument("--plan", action="store_true", help="list the runs without training")

    tune.add_argument(
        "--trials", type=_parse_count, default=20, help="in total, with finished ones (default: 20)"
    )
    tune.add_argument(
        "--space", type=Path, help="a JSON file of the settings to search: see docs/experiments.md"
    )


def _add_data_commands(subparsers: Any) -> None:
    simulate = _add_command(subparsers, "simulate", commands.run_simulate)
    simulate.add_argument("--out", type=Path, required=True, help="the CSV file to write")
    simulate.add_argument("--site", default="enclosed", help="enclosed (default) or outdoor")
    simulate.add_argument("--samples", type=int, default=120_000, help="rows (default: 120000)")
    simulate.add_argument("--seed", type=int, default=0, help="default: 0")

    fetch = _add_command(subparsers, "fetch", commands.run_fetch)
    fetch.add_argument("dataset", choices=["metec"])

    inspect = _add_command(
        subparsers, "inspect", commands.run_inspect, _load_data_settings, _DIALECT_HELP
    )
    inspect.add_argument("--data", required=True, help="a text, Parquet or xlsx file, or a glob")


def _add_model_commands(subparsers: Any) -> None:
    predict = _add_command(
        subparsers, "predict", commands.run_predict, _load_model_and_settings, _DIALECT_HELP
    )
    evaluate = _add_command(
        subparsers, "evaluate", commands.run_evaluate, _load_model_and_settings, _DIALECT_HELP
    )
    events = _add_command(
        subparsers, "events", commands.run_events, _load_model_and_settings, _DIALECT_HELP
    )
    report = _add_command(
        subparsers, "report", commands.run_report, _load_model_and_settings, _DIALECT_HELP
    )
    monitor = _add_command(
        subparsers, "monitor", commands.run_monitor, _load_model_and_settings, _DIALECT_HELP
    )
    export = _add_command(subparsers, "export", commands.run_export, _load_model)
    for parser in (predict, evaluate, events, report, monitor, export):
        parser.add_argument("--model", required=True, help="a run directory, or its model file")
    for parser in (predict, evaluate, events, report):
        parser.add_argument("--data", required=True, help="a CSV, Parquet or xlsx file, or a glob")
    for parser in (predict, events):
        parser.add_argument("--out", type=Path, help="the CSV file (default: standard output)")
    report.add_argument("--out", type=Path, required=True, help="the HTML file to write")
    monitor.add_argument("--state", type=Path, help="the file from which a restart resumes")
    export.add_argument("--out", type=Path, required=True, help="the file to write")


def _build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="glt", description="Forecast gas concentration and classify leaks.")
    parser.add_argument("--version", action="version", version=f"glt_jax {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    _add_training_commands(subparsers)
    _add_data_commands(subparsers)
    _add_model_commands(subparsers)
    return parser


def _run_command(argv: Sequence[str] | None) -> None:
    namespace, remaining = _build_parser().parse_known_args(argv)
    if remaining and not remaining[0].startswith(OVERRIDE_PREFIX):
        raise InputError(f"unrecognized arguments: {' '.join(remaining)}. See glt --help.")
    overrides = parse_overrides(remaining) if remaining else {}
    flags = vars(namespace)
    function, load_arguments = flags.pop("function"), flags.pop("load_arguments")
    function(**load_arguments(flags, overrides))


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    logger = logging.getLogger("glt_jax")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)
    logging.getLogger("absl").setLevel(logging.CRITICAL)  # Orbax logs each save.
    try:
        _run_command(argv)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes a run or a saved state.", file=sys.stderr)
        return 130
    return 0
