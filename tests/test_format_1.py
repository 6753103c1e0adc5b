"""Files saved in format version 1 must open, whole, in every later version.

`format_1/` holds simulated rows, a tiny run on them, its predictions, and a monitor's state after
the first 100 rows. `killed_run/` was killed in epoch 3 of 4, and `killed_run_final.npz` is the
model of the same run left to finish. `pending.state` has an open alarm, a half-filled step and an
unconfirmed time jump, and `pending_records.csv` is what the release gave when it resumed. Never
regenerate them: a new format gets a migration and a new directory.
"""

import dataclasses
import json
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import pandas as pd
import pytest

from glt_jax import Monitor, load, migrations, train
from glt_jax.config import MODELS, flatten_settings
from glt_jax.inference.model_file import flatten_params
from glt_jax.inference.pipeline import Pipeline
from glt_jax.reporting.summary import format_summary
from tests.support import FORMAT_1_DIRECTORY, make_tiny_config

# What the command that started `run` set. Every other setting had its default.
CONFIG = make_tiny_config(data={"path": "site.csv"}, train={"refit": True})


@pytest.fixture(autouse=True)
def copy_fixtures(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "copy"))


def assert_saved_predictions(table, rows):
    """The release had no prediction while warming up, and a fixed interval."""
    saved = pd.read_csv("predictions.csv").loc[rows].reset_index(drop=True)
    assert table.status.tolist() == saved.status.tolist()
    has_prediction = saved.forecast.notna()
    for name in saved.select_dtypes("number").columns.drop(["forecast_low", "forecast_high"]):
        assert table[name][has_prediction].astype(float).tolist() == pytest.approx(
            saved[name][has_prediction].tolist(), rel=1e-3, abs=1e-3, nan_ok=True
        )


def test_the_model_gives_its_saved_predictions():
    assert_saved_predictions(load("run").predict(pd.read_csv("site.csv")[:150]), slice(None))


def test_a_monitor_state_resumes():
    with Monitor(load("run"), "monitor.state") as monitor:
        rows = pd.read_csv("site.csv")[:150].to_dict("records")
        records = [record for row in rows for record in monitor.push(row)]
    assert_saved_predictions(pd.DataFrame(records), slice(100, None))


def test_a_monitor_state_with_pending_rows_and_an_open_alarm_resumes():
    model = load("run")
    with Monitor(model, "pending.state") as monitor:
        records = [
            record
            for row in pd.read_csv("site.csv")[145:200].to_dict("records")
            for tag in model.roles.channels
            for record in monitor.push({"time": row["time"], "tag": tag, "value": row[tag]})
        ]
    actual, expected = pd.DataFrame(records), pd.read_csv("pending_records.csv")
    assert actual.time.tolist() == expected.time.tolist()
    has_prediction = expected.forecast.notna()
    np.testing.assert_allclose(
        actual.forecast[has_prediction].astype(float), expected.forecast[has_prediction], rtol=1e-3
    )
    # The alarm stays on through the gap, and is off at the end.
    is_compared = (expected.time <= "2024-01-01T12:00:00Z") | (expected.index >= len(expected) - 3)
    assert actual.alarm[is_compared].tolist() == expected.alarm[is_compared].tolist()


def test_the_run_is_reread_and_resumes_from_its_checkpoint():
    saved = json.loads(Path("run/metrics.json").read_text())
    assert train(CONFIG, "run")[1] == saved
    assert "GL-TransLSTM" in format_summary(saved)
    for name in ("metrics.json", "model.npz"):
        Path("run", name).unlink()
    scores = train(CONFIG, "run")[1]["test"]["model"]
    assert scores["mae"] == pytest.approx(saved["test"]["model"]["mae"], rel=1e-3)


def test_a_killed_run_resumes_in_its_default_directory_to_the_uninterrupted_weights():
    Path("runs").mkdir()
    directory = Path("killed_run").rename(
        "runs/run-90ce31fc84"
    )  # The name that the release gives it.
    workdir, metrics = train(CONFIG.changed({"train": {"windows_per_epoch": 256}}))
    assert (workdir, metrics["best_epoch"]) == (directory, 4)
    chex.assert_trees_all_close(
        load(directory).params, load("killed_run_final.npz").params, atol=1e-4
    )


def test_a_run_is_still_recognised_after_a_default_changes(monkeypatch):
    saved = json.loads(Path("run/config.json").read_text())
    saved["config"]["train"]["clip"] = 2.0
    del saved["config"]["train"]["weight_decay"]
    Path("run/config.json").write_text(json.dumps(saved))
    monkeypatch.setitem(migrations.CHANGED_DEFAULTS, "train.clip", 2.0)
    monkeypatch.setitem(migrations.ADDED_SETTINGS, "train.weight_decay", 0.0)
    assert train(CONFIG, "run")[1] == json.loads(Path("run/metrics.json").read_text())


def test_every_new_setting_and_changed_default_has_a_migration():
    saved = flatten_settings(json.loads(Path("run/config.json").read_text())["config"])
    current = flatten_settings(dataclasses.asdict(migrations.apply_format_1_defaults(CONFIG)))
    assert set(current) - set(saved) == set(migrations.ADDED_SETTINGS)
    assert [name for name in saved if current[name] not in (saved[name], None)] == []


def test_a_run_of_the_paper_preset_is_recognised_although_it_had_the_shortcut():
    saved = json.loads(Path("run/config.json").read_text())
    saved["config"]["model"]["normalise_prior"] = False
    Path("run/config.json").write_text(json.dumps(saved))
    config = CONFIG.changed({"model": {"normalise_prior": False, "pyramid": False}})
    assert train(config, "run")[1] == json.loads(Path("run/metrics.json").read_text())


def test_a_run_of_the_metec_preset_is_recognised_although_it_had_no_geometry():
    config = CONFIG.changed({"data": {"geometry": "metec:site"}})
    assert train(config, "run")[1] == json.loads(Path("run/metrics.json").read_text())


@pytest.mark.parametrize("name", sorted(MODELS.keys() - {"shortcut"}))
def test_the_parameter_paths_of_every_model_are_those_of_format_1(name):
    model = load("run")
    pipeline = Pipeline.from_config(CONFIG.changed({"model": {"name": name}}), model.roles, 3)
    params = jax.eval_shape(pipeline.init_params, jax.random.key(0), model.fitted)
    shapes = {path: value.shape for path, value in flatten_params(params).items()}
    vector = np.arange(3 * sum(map(np.prod, shapes.values())) + 2)
    _, layout = migrations.upgrade_checkpoint(vector, shapes)
    assert {entry["path"] for entry in layout} == set(shapes)
