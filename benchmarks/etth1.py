"""Forecasts ETTh1's oil temperature 1 to 96 hours ahead, beside persistence and ridge regression.

The first 8,640 rows train, the next 2,880 validate and the next 2,880 test. Errors are z-scored by
the training rows and averaged over all steps. Each method's settings are those of its candidates
with the least validation MSE. The same command resumes unfinished runs, and reuses finished ones.
"""

import argparse
import itertools
import logging
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge

from glt_jax.config import MODELS, Config, nest_settings
from glt_jax.data.splits import Split
from glt_jax.ingest.reading import read_series
from glt_jax.runtime import configure_jax
from glt_jax.workflows.study import Run, Study, SubsetName

log = logging.getLogger(__name__)

_TRAIN_STOP, _VALIDATION_STOP, _TEST_STOP = 8640, 11_520, 14_400
_LEADS = np.arange(1, 97)
_HISTORY = 128
_LONG_HISTORY = 512
_RIDGE_LAG_COUNTS = (24, 48, 96, _HISTORY, 336, _LONG_HISTORY)
_RIDGE_PENALTIES = np.logspace(-1, 5, 7)
_SETTINGS = {
    "data.path": "ETTh1",
    "data.time": "date",
    "data.concentration": "OT",
    "data.covariates": "hour_sine,hour_cosine",
    "data.label": "",
    "model.forecast_steps": len(_LEADS),
    "model.history": _HISTORY,
    "model.lstm_layers": 1,
    "model.lstm_units": 16,
    "model.encoder_layers": 1,
    "model.heads": 2,
    "model.width": 32,
    "train.forecast_loss": "squared",
    "train.epochs": 16,
    "train.learning_rate": 0.003,
    "train.weight_decay": 2.0,
    "train.gap_rate": 0.0,
    "train.validation_windows": 1024,
}
_CANDIDATES: tuple[dict[str, Any], ...] = (
    {},
    {
        "model.name": "bpnn",
        "model.window": 120,
        "model.window_max": 121,
        "model.pyramid": False,
        "ceemdan.buffer": _HISTORY,
    },
)


class RidgeSettings(NamedTuple):
    """If ``is_relative``, the newest value is subtracted from the lags and the targets."""

    lag_count: int
    is_relative: bool
    has_hour: bool
    penalty: float


def make_split(history: int) -> Split:
    """Returns the windows whose targets are all in their own set. Histories may precede it."""
    starts = (history - 1, _TRAIN_STOP - 1, _VALIDATION_STOP - 1)
    stops = (_TRAIN_STOP, _VALIDATION_STOP, _TEST_STOP)
    return Split._make(
        np.arange(start, stop - len(_LEADS)) for start, stop in zip(starts, stops, strict=True)
    )


def score_forecast(forecast: np.ndarray, values: np.ndarray, subset: SubsetName) -> harness.Row:
    """Scores ``[windows, leads]`` against ``values``, in units of their training deviation."""
    end_indices = getattr(make_split(_HISTORY), subset)
    errors = (forecast - values[end_indices[:, None] + _LEADS]) / values[:_TRAIN_STOP].std()
    return {"MSE": float(np.mean(errors**2)), "MAE": float(np.abs(errors).mean())}


def forecast_with_ridge(
    values: np.ndarray, settings: RidgeSettings, subset: SubsetName
) -> np.ndarray:
    """Fits the training windows, and returns ``[windows, leads]`` for ``subset``."""
    split, deviation = make_split(settings.lag_count), values[:_TRAIN_STOP].std()

    def get_origins(end_indices: np.ndarray) -> np.ndarray | float:
        return values[end_indices, None] if settings.is_relative else 0.0

    def build_features(end_indices: np.ndarray) -> np.ndarray:
        lags = values[end_indices[:, None] - np.arange(settings.lag_count)]
        features = (lags - get_origins(end_indices)) / deviation
        return np.c_[features, np.eye(24)[end_indices % 24]] if settings.has_hour else features

    targets = values[split.train[:, None] + _LEADS] - get_origins(split.train)
    ridge = Ridge(settings.penalty).fit(build_features(split.train), targets)
    end_indices = getattr(split, subset)
    return np.asarray(ridge.predict(build_features(end_indices)) + get_origins(end_indices))


def score_ridge(values: np.ndarray, subset: SubsetName) -> list[harness.Row]:
    """Returns a row for the best ridge on the network's history, and one for a longer history."""
    grid = itertools.product(_RIDGE_LAG_COUNTS, (False, True), (False, True), _RIDGE_PENALTIES)
    losses: dict[RidgeSettings, Any] = {}
    for settings in map(RidgeSettings._make, grid):
        forecast = forecast_with_ridge(values, settings, "validation")
        losses[settings] = score_forecast(forecast, values, "validation")["MSE"]
    rows: list[harness.Row] = []
    for history in (_HISTORY, _LONG_HISTORY):
        allowed = [settings for settings in losses if settings.lag_count <= history]
        best = min(allowed, key=losses.__getitem__)
        log.info("Selected for a history of %d: %s", history, best)
        scores = score_forecast(forecast_with_ridge(values, best, subset), values, subset)
        rows.append({"method": f"ridge, at most {history} lags", **scores})
    return rows


def score_run(study: Study, run: Run, subset: SubsetName, column: str = "forecast") -> harness.Row:
    """Scores ``<column>_1`` to ``<column>_96`` of a run, and for the network its intervals."""
    evaluation = study.evaluate_run(run, subset)
    forecast = evaluation.table[[f"{column}_{lead}" for lead in _LEADS]].to_numpy()
    scores = score_forecast(forecast, study.series.peak, subset)
    if column == "forecast":
        by_step = pd.DataFrame(evaluation.score_method_forecasts(column)["by_step"])
        scores["coverage"] = by_step.interval_coverage.mean()
        scores["median width at 96, °C"] = by_step.interval_median_width.iloc[-1]
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="ETTh1.csv, from zhouhaoyi/ETDataset on GitHub.")
    parser.add_argument("--workdir", type=Path, default=Path("runs/etth1"))
    parser.add_argument("--subset", choices=("validation", "test"), default="test")
    parser.add_argument("--seeds", type=int, default=3, help="Runs of the selected settings.")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    configure_jax()
    logging.basicConfig(format="%(message)s")
    for name in ("glt_jax", __name__):
        logging.getLogger(name).setLevel(logging.INFO)

    table = pd.read_csv(args.data, parse_dates=["date"])[:_TEST_STOP]
    angles = 2 * np.pi * table.date.dt.hour / 24
    table = table.assign(hour_sine=np.sin(angles), hour_cosine=np.cos(angles))
    config = Config.from_dict(nest_settings(_SETTINGS))
    series, split = read_series(table, config.data), make_split(_HISTORY)
    study = Study(config, series, split, args.workdir, "etth1", len(_CANDIDATES) + args.seeds - 1)

    runs: list[Run] = []
    losses: list[Any] = []
    for changes in _CANDIDATES:
        runs.append(study.train_run("etth1", config.changed(nest_settings(changes)), split))
        losses.append(score_run(study, runs[-1], "validation")["MSE"])
        log.info("Validation MSE %.4f with %s", losses[-1], changes)
    selected_run = runs[np.argmin(losses)]
    for seed in range(1, args.seeds):
        runs.append(study.train_run("etth1", selected_run.config.changed({"seed": seed}), split))

    def format_title(run: Run) -> str:
        is_selected = run.config.changed({"seed": 0}) == selected_run.config
        title = f"{MODELS[run.config.model.name]}, seed {run.config.seed}"
        return f"{title} (selected)" if is_selected else title

    values = series.peak
    persistence = values[getattr(split, args.subset), None]
    rows: list[harness.Row] = [
        *({"method": format_title(run), **score_run(study, run, args.subset)} for run in runs),
        {"method": "persistence", **score_forecast(persistence, values, args.subset)},
        {
            "method": "best simple forecast",
            **score_run(study, selected_run, args.subset, "baseline"),
        },
        *score_ridge(values, args.subset),
    ]
    harness.print_results([dict.fromkeys(rows[0], "") | row for row in rows], {}, args.json)


if __name__ == "__main__":
    main()
