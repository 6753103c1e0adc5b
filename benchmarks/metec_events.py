"""Source, rate and mass against METEC's metered releases.

`week DIRECTORY` needs the runs of `glt crossvalidate --config=metec --workdir=DIRECTORY`, and
uses their first seed. Each fold's model reports the events of its test day, with the filter's
constants, vane offset and class rates fitted on that fold's training days alone.

`time DIRECTORY` times `events` against `predict` with the first of those models.

`month DIRECTORY` trains a model there on the month's rows from 9 May, and scores the earlier
releases with the package's default constants. The month has only the peak over the sensors.
"""

import dataclasses
import logging
import statistics
import time
from pathlib import Path

import harness
import numpy as np
import pandas as pd
from plume_fit import fit_constants

import glt_jax
from glt_jax.attribution.site import Site
from glt_jax.data.series import Series, WindowSet
from glt_jax.data.splits import make_blocked_folds
from glt_jax.datasets import metec
from glt_jax.evaluation.scoring import EvaluationTable
from glt_jax.inference.event_table import build_event_table
from glt_jax.inference.model import Model
from glt_jax.ingest.reading import read_training_data
from glt_jax.presets import load_config
from glt_jax.training.site_fitting import fit_site

_FOLD_COUNT = 7
_WEEK_START = pd.Timestamp("2022-05-09", tz="UTC")
_WEEK_END = _WEEK_START + pd.Timedelta(days=7)
# Scored in the same way from the output that Daniels, Jia and Hammerling (2024) published.
_DLQ_WEEK = {"right source": 17, "within 2x": 12, "within 3x": 15, "mass error": -0.02, "F1": 0.859}
_DLQ_MONTH = {"right source": 57, "within 2x": 49, "within 3x": 55, "mass error": -0.09}
_DLQ = "DLQ's published output (not causal)"
_CLOCK = "day or night, on the same events"


def compute_overlaps(table: pd.DataFrame, start: pd.Timestamp, end: pd.Timestamp) -> pd.Series:
    """Returns the hours that each row of ``table`` shares with a period."""
    overlap = table["end"].clip(upper=end) - table["start"].clip(lower=start)
    return (overlap / pd.Timedelta(hours=1)).clip(lower=0)


def match_releases(events: pd.DataFrame, releases: pd.DataFrame) -> pd.DataFrame:
    """Returns, for each release, the row that overlaps it longest, or else an empty row.

    Of two rows that overlap it equally, the one with the higher rate is taken.
    """
    events = events.sort_values("rate_kg_h", ascending=False, ignore_index=True)
    overlaps = [compute_overlaps(events, row.start, row.end) for row in releases.itertuples()]
    indices = [hours.idxmax() if hours.any() else -1 for hours in overlaps]
    return events.reindex(indices).set_axis(releases.index)


def compute_mass(table: pd.DataFrame, scored_times: pd.DatetimeIndex) -> float:
    """Returns the kg that the rows of ``table`` emit in the minutes ``scored_times``."""
    minutes = scored_times.searchsorted(table["end"]) - scored_times.searchsorted(table["start"])
    return float((table.rate_kg_h * minutes / 60).sum())


def score_events(
    events: pd.DataFrame, releases: pd.DataFrame, scored_times: pd.DatetimeIndex
) -> harness.Row:
    """Scores each release. The mass includes false events, and every metered release."""
    matches = match_releases(events, releases)
    factors = np.exp(np.abs(np.log(matches.rate_kg_h / releases.rate_kg_h)))
    metered_mass = compute_mass(metec.read_releases(), scored_times)
    scores: harness.Row = {
        "within 2x": int((factors <= 2).sum()),
        "within 3x": int((factors <= 3).sum()),
        "mass error": compute_mass(events, scored_times) / metered_mass - 1,
    }
    if "source" not in events:
        return scores
    is_covered = releases.rate_kg_h.between(matches.rate_low, matches.rate_high)
    return {
        "right source": int((matches.source == releases.source).sum()),
        **scores,
        "events": events.event_id.nunique(),
        "rows": len(events),
        "detected": f"{matches.start.count()} of {len(releases)}",
        "in the interval": f"{is_covered.sum()} of {matches.rate_kg_h.count()}",
        "interval factor": float((matches.rate_high / matches.rate_kg_h).median()),
        "source probability": float(matches.source_probability.mean()),
    }


def find_daylight(site: Site, table: pd.DataFrame) -> np.ndarray:
    """Returns whether the sun is up at the middle of each row's period."""
    middle = table["start"] + (table["end"] - table["start"]) / 2
    return site.compute_convection(middle.to_numpy("datetime64[us]").view(np.int64), True) > 0


def apply_clock(site: Site, events: pd.DataFrame, known_releases: pd.DataFrame) -> pd.DataFrame:
    """Gives each event the median rate of the known releases by day, or of those by night."""
    periods = events.groupby("event_id", as_index=False).agg({"start": "min", "end": "max"})
    medians = known_releases.rate_kg_h.groupby(find_daylight(site, known_releases)).median()
    return periods.assign(rate_kg_h=pd.Series(find_daylight(site, periods)).map(medians))


def select_releases(start: pd.Timestamp, end: pd.Timestamp) -> pd.DataFrame:
    """Returns the releases that start in a period, at one emission point, and overlap no other."""
    releases = metec.read_releases()
    overlap_counts = [
        (compute_overlaps(releases, row.start, row.end) > 0).sum() for row in releases.itertuples()
    ]
    return releases[
        np.equal(overlap_counts, 1) & (releases.start >= start) & (releases.start < end)
    ]


def report_test_events(model: Model, test: WindowSet, first_id: int) -> pd.DataFrame:
    """Returns the events of a test day, numbered after ``first_id``."""
    predictions = model.predict_steps(test)
    events = build_event_table(test.series, predictions, model.site, int(test.end_indices[0]))
    return events.assign(event_id=events.event_id + first_id)


def score_classes(tables: list[EvaluationTable], series: Series) -> harness.Row:
    """Returns the pooled macro-F1 with ``alarm_class`` as the size, and the leak F1."""
    scores = EvaluationTable.from_blocks(tables, series).score_model_classes()
    return {"F1": scores["f1_with_alarm_class"], "leak F1": scores["leak_f1"]}


def classify_by_clock(site: Site, table: EvaluationTable, series: Series) -> EvaluationTable:
    """Returns ``table`` with every alarm's class large by day and small by night."""
    is_day = site.compute_convection(series.times[table.table.index].view(np.int64), True) > 0
    alarm_class = np.where(table.table.alarm, np.where(is_day, 2, 1), 0)
    return dataclasses.replace(table, table=table.table.assign(alarm_class=alarm_class))


def score_week(directory: Path) -> list[harness.Row]:
    """Scores the seven folds' pooled test days."""
    config = load_config("metec", {})
    series = read_training_data(config.data)
    times = pd.to_datetime(series.times, utc=True)
    releases = select_releases(_WEEK_START, _WEEK_END)
    events: dict[str, list[pd.DataFrame]] = {"plume filter": [], _CLOCK: []}
    tables: dict[str, list[EvaluationTable]] = {"plume filter": [], _CLOCK: []}
    for number, split in enumerate(make_blocked_folds(series, config, _FOLD_COUNT), 1):
        (run_directory,) = directory.glob(f"runs/fold{number}-seed0-*")
        model = dataclasses.replace(glt_jax.load(run_directory), site=None)
        site = model.resolve_site(geometry=metec.SITE_NAME)
        assert site is not None
        site = fit_constants(site, series, releases, split.train)
        site = fit_site(model, site, WindowSet(series, split.train))
        model, test = dataclasses.replace(model, site=site), WindowSet(series, split.test)
        fold_events = report_test_events(model, test, number * len(series))
        table = model.build_evaluation_table(test)
        known_releases = releases[releases.start.dt.ceil("min").isin(times[split.train])]
        events["plume filter"].append(fold_events)
        events[_CLOCK].append(apply_clock(site, fold_events, known_releases))
        tables["plume filter"].append(table)
        tables[_CLOCK].append(classify_by_clock(site, table, series))
    return [
        {"method": name}
        | score_events(pd.concat(events[name]), releases, times[series.labels >= 0])
        | score_classes(tables[name], series)
        for name in events
    ] + [{"method": _DLQ, **_DLQ_WEEK}]


def score_month(directory: Path) -> list[harness.Row]:
    """Scores the releases before the week, which no constant or setting was fitted to."""
    month = pd.read_csv(metec.fetch_dataset("month"), parse_dates=["time"])
    earlier, later = month[month.time < _WEEK_START], month[month.time >= _WEEK_START]
    settings = {"data.concentration": "ch4", "data.positions": "", "train.refit": False}
    config = load_config("metec", settings)
    model = glt_jax.load(glt_jax.train(config, directory / "run", data=later)[0])
    assert model.site is not None

    events = model.events(earlier)
    clock_events = apply_clock(model.site, events, select_releases(_WEEK_START, _WEEK_END))
    releases = select_releases(earlier.time.min(), _WEEK_START)
    times = pd.DatetimeIndex(earlier.time)
    return [
        {"method": "plume filter"} | score_events(events, releases, times),
        {"method": _CLOCK} | score_events(clock_events, releases, times),
        {"method": _DLQ, **_DLQ_MONTH},
    ]


def time_events(directory: Path, round_count: int) -> harness.Row:
    """Returns the median seconds of each call on the week, in turns, after one to compile."""
    (run_directory,) = directory.glob("runs/fold1-seed0-*")
    model = dataclasses.replace(glt_jax.load(run_directory), site=None)
    calls = {
        "predict, no geometry": lambda: model.predict("metec:week"),
        "predict": lambda: model.predict("metec:week", geometry=metec.SITE_NAME),
        "events": lambda: model.events("metec:week", geometry=metec.SITE_NAME),
    }
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(round_count + 1):
        for name, call in calls.items():
            start_time = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - start_time)
    return {name: statistics.median(values[1:]) for name, values in seconds.items()}


def main() -> None:
    """Runs the benchmark."""
    parser = harness.make_parser(__doc__, default_rounds=3)
    parser.add_argument("part", choices=["week", "month", "time"])
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    if args.part == "time":
        rows = [time_events(args.directory, args.rounds)]
    else:
        rows = {"week": score_week, "month": score_month}[args.part](args.directory)
    rows = [dict.fromkeys(rows[0], "") | row for row in rows]
    harness.print_results(rows, {}, args.json)


if __name__ == "__main__":
    main()
