"""The delivered model trains on all of the data, and the scores stay held out."""

import json

import chex
import numpy as np
import pytest

from glt_jax import load
from glt_jax.reporting import page
from glt_jax.reporting.summary import format_summary
from glt_jax.training.epoch_runner import EpochRunner
from glt_jax.workflows.train import train
from tests.support import WARM_UP_STEPS, add_gas, make_tiny_config


@pytest.fixture(scope="module", autouse=True)
def skip_report():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(page, "write_report", lambda *_: None)
        yield


@pytest.fixture(scope="module")
def config(csv):
    return make_tiny_config(data={"path": str(csv)}, train={"refit": True})


@pytest.fixture(scope="module")
def refitted_run(config, tmp_path_factory):
    return train(config, tmp_path_factory.mktemp("refit"))


def test_the_scores_are_those_of_a_run_with_no_refit(refitted_run, run, model):
    directory, metrics = refitted_run
    expected = json.loads((run / "metrics.json").read_text())
    assert metrics["test"] == expected["test"]
    chex.assert_trees_all_equal(load(directory / "scored_model.npz").params, model.params)
    assert metrics["refit_windows"] == 3000 - WARM_UP_STEPS
    assert f"all {3000 - WARM_UP_STEPS:,} windows" in format_summary(metrics)


def test_the_delivered_model_is_calibrated_on_both_held_out_sets(refitted_run, model, frame):
    directory, metrics = refitted_run
    delivered = load(directory)
    assert metrics["calibration"]["interval"]["errors"] == 2 * metrics["test"]["windows"]
    assert metrics["calibration"]["alarm"]["rule"]["high"] == delivered.alarm.high
    assert (delivered.interval != model.interval).all()
    assert 0.85 < delivered.evaluate(frame)["model"]["interval_coverage"] < 0.95


def test_the_delivered_model_knows_a_class_that_only_the_last_rows_have(frame, tmp_path):
    is_burst = (frame.index >= 2750) & (frame.index < 2850)
    data = add_gas(frame, 50_000 * is_burst).assign(label=np.where(is_burst, 7, frame.label))
    directory, metrics = train(make_tiny_config(train={"refit": True}), tmp_path, data=data)
    assert metrics["test"]["model"]["by_class"]["7"]["recall"] == 0
    assert (load(directory).predict(data).label[is_burst] == 7).mean() > 0.9


def test_an_interrupted_refit_resumes_to_the_same_model(
    refitted_run, config, tmp_path, monkeypatch
):
    directory, metrics = refitted_run
    run_epoch, epoch_count = EpochRunner.run_epoch, 0

    def interrupt_second_refit_epoch(*args):
        nonlocal epoch_count
        epoch_count += 1
        if epoch_count == config.train.epochs + 2:
            raise KeyboardInterrupt
        return run_epoch(*args)

    monkeypatch.setattr(EpochRunner, "run_epoch", interrupt_second_refit_epoch)
    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path)
    assert train(config, tmp_path)[1] == metrics
    assert epoch_count == config.train.epochs + metrics["best_epoch"] + 1
    chex.assert_trees_all_equal(load(tmp_path).params, load(directory).params)
