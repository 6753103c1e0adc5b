import json
import shutil

import chex
import jax
import numpy as np
import pandas as pd
import pytest

from glt_jax import Config, InputError, Monitor, load
from glt_jax.datasets.simulator import simulate
from glt_jax.reporting import page
from glt_jax.training import loop
from glt_jax.training.epoch_runner import EpochRunner
from glt_jax.workflows.train import train
from tests.support import WARM_UP_STEPS, make_tiny_config


@pytest.fixture(autouse=True)
def skip_report(request, monkeypatch):
    """Drawing takes longer than these runs do. Degenerate data must be drawn too."""
    if "corrupt" not in request.fixturenames:
        monkeypatch.setattr(page, "write_report", lambda *_: None)


@pytest.fixture
def train_on_frame(tmp_path):
    def run(table, **groups):
        table.to_csv(tmp_path / "data.csv", index=False)
        groups["data"] = {"path": str(tmp_path / "data.csv")} | groups.get("data", {})
        directory, metrics = train(make_tiny_config(**groups), tmp_path / "run")
        return load(directory), metrics["test"]

    return run


def read_epochs(directory):
    return [json.loads(line) for line in (directory / "history.jsonl").read_text().splitlines()]


def test_it_learns_and_keeps_the_best_and_latest_epochs(run):
    metrics, epochs = json.loads((run / "metrics.json").read_text()), read_epochs(run)
    assert metrics["test"]["model"]["f1"] > 0.8
    assert epochs[-1]["train"]["classification"] < epochs[0]["train"]["classification"] / 2
    best, scores = metrics["best_epoch"], [e["validation"] for e in epochs]
    highest = max(s["f1"] - s["loss"] for s in scores)
    is_near_best = [s["f1"] - s["loss"] + s["standard_error"] > highest for s in scores]
    assert is_near_best[best - 1] and not any(is_near_best[best:])
    assert {path.name for path in (run / "checkpoints").iterdir()} == {str(best), "4"}


def test_the_test_partition_changes_nothing_that_is_fitted(model, frame, train_on_frame):
    changed = frame.copy()
    changed.loc[2700:, ["concentration", "pressure", "temperature"]] *= [40, -40, -40]
    changed.loc[2700:, "label"] = 7
    changed.loc[2950:2955, "concentration"] = np.nan
    other, scores = train_on_frame(changed)
    for name in ("params", "fitted", "training_range", "limits", "level_rule", "alarm", "interval"):
        chex.assert_trees_all_equal(getattr(other, name), getattr(model, name))
    assert (other.threshold, other.classes) == (model.threshold, model.classes)
    assert scores["model"]["accuracy"] == 0  # The class was never seen.


def test_a_new_learning_rate_weight_decay_and_seed_compile_nothing(model, tmp_path):
    """A hit in the persistent compilation cache also emits the event."""
    train(model.config, tmp_path / "first")  # An earlier test may have cleared JAX's caches.
    changes = {"seed": 1, "train": {"learning_rate": 0.003, "weight_decay": 0}}
    compiled_names = []

    def record_compilation(event, duration, fun_name=None, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            compiled_names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    try:
        directory, _ = train(model.config.changed(changes), tmp_path / "second")
        jax.jit(lambda: 0)()  # Shows that the listener works.
    finally:
        jax.monitoring.unregister_event_duration_listener(record_compilation)
    assert compiled_names == ["jit(<lambda>)"]
    assert (load(directory).params["fusion"]["kernel"] != model.params["fusion"]["kernel"]).any()


def test_an_earlier_best_epoch_survives_a_resume(csv, tmp_path, monkeypatch):
    scores, validated_params = iter([0.1, 0.9, 0.2, None, 0.3]), []

    def compute_validation_scores(model, _):
        if (score := next(scores)) is None:
            raise KeyboardInterrupt
        validated_params.append(model.params)
        return {"score": score, "loss": 1.0, "standard_error": 0.05}

    monkeypatch.setattr(loop, "compute_validation_scores", compute_validation_scores)
    config = make_tiny_config(data={"path": str(csv)})
    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path)
    (tmp_path / "model.npz").unlink()
    assert train(config, tmp_path)[1]["best_epoch"] == 2
    chex.assert_trees_all_equal(load(tmp_path).params, validated_params[1])
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == {"2", "4"}


def test_a_loss_that_stops_being_finite_keeps_the_best_model(csv, tmp_path, monkeypatch):
    original, results = EpochRunner.run_epoch, []

    def step(self, state, *args):
        if results:
            state.params["forecast_bias"] = state.params["forecast_bias"] * np.nan
        results.append(original(self, state._replace(params=dict(state.params)), *args))
        return results[-1]

    monkeypatch.setattr(EpochRunner, "run_epoch", step)
    with pytest.raises(
        InputError, match=r"forecast loss stopped being finite in epoch 2.*epoch 1 is kept"
    ):
        train(make_tiny_config(data={"path": str(csv)}), tmp_path)
    assert np.isfinite(load(tmp_path).params["forecast_bias"]).all()
    assert len(read_epochs(tmp_path)) == 1


def test_a_directory_with_another_run_is_rejected_unchanged(run, csv, frame, tmp_path):
    before = {path: path.read_bytes() for path in run.glob("*.*")}
    with pytest.raises(InputError, match=r"train\.epochs is 4 there and 5 here"):
        train(make_tiny_config(data={"path": str(csv)}, train={"epochs": 5}), run)
    frame.assign(pressure=frame.pressure + 10).to_csv(tmp_path / "other.csv")
    with pytest.raises(InputError, match="different run: the data"):
        train(make_tiny_config(data={"path": str(tmp_path / "other.csv")}), run)
    assert before == {path: path.read_bytes() for path in run.glob("*.*")}

    shutil.copy(run / "model.npz", tmp_path)
    with pytest.raises(InputError, match=r"holds results but no config\.json"):
        train(make_tiny_config(data={"path": str(csv)}), tmp_path)


def test_a_finished_run_is_reread_even_if_its_data_moved(run, csv, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "fit_model", None)
    moved = shutil.copy(csv, tmp_path)
    assert train(make_tiny_config(data={"path": moved}), run)[1] == json.loads(
        (run / "metrics.json").read_text()
    )


def test_a_runs_own_settings_are_accepted_on_its_own_data(run):
    config = Config.from_dict(json.loads((run / "config.json").read_text())["config"])
    assert train(config, run)[1] == json.loads((run / "metrics.json").read_text())


def test_each_experiment_gets_its_own_default_directory(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    directories = []
    for shift in (0, 10, 0):
        frame.assign(pressure=frame.pressure + shift).to_csv("data.csv")
        directories.append(train(make_tiny_config(data={"path": "data.csv"}), name="full")[0])
    assert directories[0] == directories[2] != directories[1]
    assert str(directories[0]).startswith("runs/full-")


def test_fine_tuning_starts_from_the_saved_weights(run, model, frame, train_on_frame, tmp_path):
    tuned, _ = train_on_frame(
        frame, train={"init_from": str(run), "learning_rate": 0.0, "epochs": 1}
    )
    chex.assert_trees_all_equal(tuned.params, model.params)
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(InputError, match="Fine-tuning needs"):
        train_on_frame(frame, train={"init_from": str(run)}, data={"covariates": "flow"})


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda d: d.assign(pressure=d.pressure.mask(d.index == 500)).drop(index=900),
        lambda d: d.assign(pressure=3e5, temperature=np.nan, valve=0),
        lambda d: d.assign(concentration=np.where(d.index % 2800 == 2799, 5000, 2)),
        lambda d: d.assign(concentration=d.concentration // 100),
        lambda d: d.assign(concentration=0),
        lambda d: d.assign(label=d.label.mask((d.index > 2100) & (d.index < 2600), 0)),
    ],
    ids=[
        "a NaN and a lost row",
        "constants",
        "flat then a spike",
        "whole",
        "zeros",
        "no validation leak",
    ],
)
def test_degenerate_data_gives_finite_results(frame, train_on_frame, corrupt):
    trained, scores = train_on_frame(corrupt(frame))
    assert np.isfinite([scores["model"]["mse"], scores["model"]["f1"]]).all()
    predicted = trained.predict(corrupt(frame))[WARM_UP_STEPS:]
    assert len(predicted) == 3000 - WARM_UP_STEPS
    assert np.isfinite(predicted[["forecast", "p_leak"]]).all(axis=None)


def test_forecast_alone_with_every_module_off(frame, train_on_frame):
    off = dict.fromkeys(["paga", "adaptive_window", "ceemdan"], False)
    trained, scores = train_on_frame(frame[["time", "concentration"]], model=off)
    assert "controller" not in trained.params and "gate_kernel" not in trained.params["encoder_0"]
    assert len(trained.params["lstms"]["kernel_0"]) == 1
    assert list(trained.predict(frame)) == [
        "time",
        "status",
        "forecast",
        "forecast_low",
        "forecast_high",
        "faults",
    ]
    assert scores["model"]["mae"] < scores["persistence"]["mae"]
    assert "threshold" not in scores


def test_several_sensors_with_positions_and_named_classes(train_on_frame):
    data = simulate("outdoor", 3000)
    data["label"] = data.label.map({0: "Normal", 1: "=small", 2: "Large"}).mask(data.index % 7 == 0)
    positions = ",".join(
        f"sensor_{i}={20 * np.sin(i):.0f}:{20 * np.cos(i):.0f}" for i in range(1, 9)
    )
    roles = {"concentration": "sensor_*", "controls": "wind_*", "positions": positions}
    trained, scores = train_on_frame(data, data=roles)
    assert trained.classes == ("Normal", "=small", "Large")
    assert scores["model"]["leak_f1"] > 0.6
    dead = trained.predict(data.assign(sensor_3="Bad Input"))
    assert (dead.status == "degraded").all() and np.isfinite(dead.p_leak[WARM_UP_STEPS:]).all()
    pd.testing.assert_frame_equal(dead, trained.predict(data.assign(sensor_3=np.nan).iloc[:, ::-1]))


def test_one_class_cannot_train_a_classifier(frame, train_on_frame):
    with pytest.raises(InputError, match=r"only the classes \['0'\].*data\.label="):
        train_on_frame(frame.assign(label=0))


def test_a_model_keeps_its_unit_and_converts_to_it(frame, train_on_frame):
    trained, scores = train_on_frame(frame, data={"unit": "ppm"})
    assert trained.unit == scores["unit"] == "ppm"
    in_ppb = frame[:100].assign(concentration=frame.concentration * 1000)
    expected = trained.predict(frame[:100]).forecast
    np.testing.assert_allclose(trained.predict(in_ppb, unit="ppb").forecast, expected, rtol=1e-3)
    (record,) = Monitor(trained, unit="ppb").push(in_ppb.iloc[0])
    assert record["forecast"] == pytest.approx(expected[0], rel=1e-3)


def test_an_invalid_setpoint_is_rejected_before_training(csv, tmp_path):
    config = make_tiny_config(data={"path": str(csv)}).changed({"alarm": {"setpoints": "ch4=5"}})
    with pytest.raises(InputError, match="names 'ch4'"):
        train(config, tmp_path / "run")
    assert not (tmp_path / "run").exists()
