"""The alarm's results on the METEC week's test days when the feed is faulty.

It needs the runs of `glt crossvalidate --config=metec --workdir=DIRECTORY`, and uses their first
seed. Each fold's model reads its test day, after the hours before it.
"""

import logging
from collections.abc import Callable
from pathlib import Path

import harness
import numpy as np
import pandas as pd

import glt_jax
from glt_jax.data.splits import make_blocked_folds
from glt_jax.datasets.metec import fetch_dataset
from glt_jax.evaluation.events import compute_event_scores
from glt_jax.inference.model import Model
from glt_jax.ingest.reading import read_training_data
from glt_jax.presets import load_config

type Predictor = Callable[[Model, pd.DataFrame], pd.DataFrame]

_FOLD_COUNT = 7
_LEAD_ROWS = 256
_UPLOAD_MINUTES = 15


def predict_with(corrupt: Callable[[pd.DataFrame], pd.DataFrame]) -> Predictor:
    """Returns a function that predicts on corrupted rows."""
    return lambda model, rows: model.predict(corrupt(rows))


def add_sensor_noise(rows: pd.DataFrame) -> pd.DataFrame:
    """Adds 0.3 ppm of noise to one sensor."""
    noise = np.random.default_rng(0).normal(0, 0.3, len(rows))
    return rows.assign(ch4_w=rows.ch4_w + noise)


def monitor_uploads(model: Model, rows: pd.DataFrame) -> pd.DataFrame:
    """Each channel uploads its rows in batches, at its own offset. Returns the last records."""
    feed = rows.drop(columns="label").reset_index().melt(["index", "time"], var_name="tag")
    offsets = feed.tag.map({name: index for index, name in enumerate(model.roles.channels)})
    feed["arrival"] = feed["index"] + (offsets - feed["index"]) % _UPLOAD_MINUTES
    feed = feed.sort_values(["arrival", "tag", "time"])[["time", "tag", "value"]]
    monitor = glt_jax.Monitor(model)
    records = [record for row in feed.to_dict("records") for record in monitor.push(row)]
    table = pd.DataFrame(records + monitor.finish()).drop_duplicates("time", keep="last")
    return table.assign(time=pd.to_datetime(table.time))


CONDITIONS: dict[str, Predictor] = {
    "as recorded": predict_with(lambda rows: rows),
    "11-minute gaps every two hours": predict_with(lambda rows: rows[rows.index % 120 < 109]),
    "anemometer stalled": predict_with(lambda rows: rows.assign(wind_speed=0.0)),
    "wind in km/h": predict_with(lambda rows: rows.assign(wind_speed=3.6 * rows.wind_speed)),
    "one sensor with 0.3 ppm of noise": predict_with(add_sensor_noise),
    "15-minute uploads, through the monitor": monitor_uploads,
}


def main() -> None:
    """Runs the benchmark."""
    parser = harness.make_parser(__doc__, default_rounds=1)
    parser.add_argument("directory", type=Path, help="the cross-validation's --workdir")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    config = load_config("metec", {})
    series = read_training_data(config.data)
    week = pd.read_csv(fetch_dataset("week"), parse_dates=["time"])
    folds = []
    for number, split in enumerate(make_blocked_folds(series, config, _FOLD_COUNT), 1):
        (run_directory,) = args.directory.glob(f"runs/fold{number}-seed0-*")
        folds.append((glt_jax.load(run_directory), int(split.test[0]), int(split.test[-1]) + 1))

    results: list[harness.Row] = []
    for name, predict in CONDITIONS.items():
        alarms = []
        for model, start, stop in folds:
            table = predict(model, week[max(start - _LEAD_ROWS, 0) : stop])
            alarms.append(table.set_index("time").alarm.reindex(week.time[start:stop]))
        alarm = pd.concat(alarms).astype(float)
        scores = compute_event_scores(
            alarm.eq(1).to_numpy(),
            labels=model.get_labels(series)[0][-len(alarm) :],
            is_segment_start=np.arange(len(alarm)) == 0,
            has_prediction=alarm.notna().to_numpy(),
            class_names=model.classes,
            step=series.step,
        )
        results.append(
            {
                "condition": name,
                "detected": f"{scores['detected']} of {scores['leaks']}",
                "mean delay, min": scores["mean_delay_minutes"],
                "false alarms": scores["false_alarms"],
                "normal time in alarm": scores["normal_time_in_alarm"],
            }
        )
    harness.print_results(results, {}, args.json)


if __name__ == "__main__":
    main()
