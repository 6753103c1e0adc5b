import json
import math
import shlex
import shutil
import sys

import filelock
import numpy as np
import pytest

from glt_jax import Config, InputError, cli, commands
from glt_jax.evaluation.history import read_history
from glt_jax.inference.model import Model
from glt_jax.presets import load_config
from glt_jax.training import windows
from glt_jax.training.epoch_runner import EpochRunner
from glt_jax.workflows import tuning
from glt_jax.workflows.search_space import parse_search_space, select_default_space
from glt_jax.workflows.trial_sampling import Trial, TrialSampler
from tests.support import TINY, TINY_FLAGS, make_tiny_config

# The first trial has the settings of the `run` fixture.
SPACE = {"train.learning_rate": [0.0, TINY["train"]["learning_rate"]]}


def run_command(csv, directory, *flags, space=SPACE):
    """Runs glt tune in `directory`/search, and returns its exit status."""
    (directory / "space.json").write_text(json.dumps(space))
    paths = [f"--space={directory}/space.json", f"--workdir={directory}/search"]
    data_flag = f"--config.data.path={csv}"
    return cli.main(["tune", "--config=full", *TINY_FLAGS, data_flag, *paths, *flags])


def read_trials(directory):
    return json.loads((directory / "search" / "search.json").read_text())["trials"]


def record_calls(monkeypatch, owner, name):
    """Returns a list that receives the positional arguments of each call of `owner.name`."""
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.fixture(scope="module")
def finished_search(csv, tmp_path_factory):
    """The directory of a search of `SPACE`, and the rows of each decomposed window."""
    directory = tmp_path_factory.mktemp("tuning")
    with pytest.MonkeyPatch.context() as monkeypatch:
        calls = record_calls(monkeypatch, windows, "decompose_windows")
        monkeypatch.delattr(Model, "predict_steps")  # Calibration and every test score call it.
        assert run_command(csv, directory) == 0
    return directory, np.concatenate([end_indices for _, _, end_indices in calls])


@pytest.fixture
def search_copy(finished_search, tmp_path):
    shutil.copytree(finished_search[0], tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_a_trial_has_the_validation_score_of_glt_train(finished_search, run):
    first, second = read_trials(finished_search[0])
    best_epoch = json.loads((run / "metrics.json").read_text())["best_epoch"]
    assert first["best_epoch"] == read_history(run / "history.jsonl")[best_epoch - 1]
    assert second["settings"] == {"train.learning_rate": 0}


def test_each_window_is_decomposed_once_and_none_is_a_test_window(finished_search):
    _, end_indices = finished_search
    assert len(set(end_indices)) == len(end_indices) > 2000
    assert end_indices.max() < 0.85 * 3000  # The split is 70, 5, 10, 5 and 10%.


def test_the_last_line_trains_the_best_settings(search_copy, csv, capsys, monkeypatch):
    moved_csv = shutil.copy(csv, search_copy / "a site's data.csv")
    monkeypatch.delattr(EpochRunner, "run_epoch")  # No finished trial trains again.
    assert run_command(moved_csv, search_copy, "--config.model.paga=true") == 0
    _, _, *rows, _, _, command = capsys.readouterr().out.splitlines()
    assert [row.split()[0] for row in rows] == ["1", "2"]  # A learning rate of 0 learns nothing.

    calls = []
    monkeypatch.setattr(commands, "run_train", lambda config, **_: calls.append(config))
    assert cli.main(shlex.split(command)[1:]) == 0
    assert calls == [make_tiny_config(data={"path": str(moved_csv)})]


def test_the_command_has_the_searched_value_in_place_of_the_flag(tmp_path):
    record = {"epoch": 1, "validation": {"score": 0.5, "standard_error": 0.1}}
    result = tuning.SearchResult(tmp_path, [Trial(2, {"train.clip": 0.25}, "", record)])
    text = tuning.format_search_result(result, "quick", {"train.clip": 2.0, "seed": 3})
    assert text.endswith("\nglt train --config=quick --config.train.clip=0.25 --config.seed=3")


def test_an_interrupted_search_repeats_no_trial_and_no_epoch(
    finished_search, csv, tmp_path, monkeypatch
):
    run_epoch, completed_epochs = EpochRunner.run_epoch, []

    def interrupt_second_trial(*args):
        if len(completed_epochs) == TINY["train"]["epochs"] + 3:
            raise KeyboardInterrupt
        completed_epochs.append(args)
        return run_epoch(*args)

    monkeypatch.setattr(EpochRunner, "run_epoch", interrupt_second_trial)
    assert run_command(csv, tmp_path) == 130
    assert len(read_trials(tmp_path)) == 1
    completed_epochs.clear()
    assert run_command(csv, tmp_path) == 0
    assert len(completed_epochs) == TINY["train"]["epochs"] - 3
    assert read_trials(tmp_path) == read_trials(finished_search[0])


def test_a_diverged_trial_is_recorded_and_the_search_continues(csv, tmp_path, monkeypatch, capsys):
    run_epoch = EpochRunner.run_epoch

    def return_nan_loss(*args):
        state, losses = run_epoch(*args)
        return state, losses._replace(forecast=math.nan)

    with monkeypatch.context() as patch:
        patch.setattr(EpochRunner, "run_epoch", return_nan_loss)
        assert run_command(csv, tmp_path, "--trials=1") == 1
    assert "All 1 trials failed" in capsys.readouterr().err
    assert run_command(csv, tmp_path, "--trials=2") == 0
    assert capsys.readouterr().out.count("--config.train.learning_rate=0.0 ") == 1
    assert [trial["best_epoch"] is None for trial in read_trials(tmp_path)] == [True, False]


@pytest.mark.parametrize(
    ("flags", "space", "message"),
    [
        (["--config.seed=1"], SPACE, "different search: seed is 0 there and 1 here"),
        ([], {"train.clip": [1, 2]}, 'different search: the space is {"train.learning_rate"'),
    ],
)
def test_the_directory_of_another_search_is_refused(
    search_copy, csv, flags, space, message, capsys
):
    trials = read_trials(search_copy)
    assert run_command(csv, search_copy, *flags, space=space) == 1
    assert message in capsys.readouterr().err
    assert read_trials(search_copy) == trials


@pytest.mark.parametrize("content", ["notes", "[1]", '{"format_version": 7, "trials": []}'])
def test_a_file_of_another_program_is_not_overwritten(csv, tmp_path, content, capsys):
    path = tmp_path / "search" / "search.json"
    path.parent.mkdir()
    path.write_text(content)
    assert run_command(csv, tmp_path) == 1
    assert "is not an output of glt tune" in capsys.readouterr().err
    assert (list(path.parent.iterdir()), path.read_text()) == ([path], content)


def test_a_second_process_is_refused(search_copy, csv, capsys):
    with filelock.FileLock(search_copy / "search" / ".search.json.lock"):
        assert run_command(csv, search_copy) == 1
    assert "Another process is tuning" in capsys.readouterr().err


def test_a_missing_optuna_is_reported_with_the_extra(csv, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "optuna", None)
    assert run_command(csv, tmp_path) == 1
    assert 'pip install "glt_jax[tune]"' in capsys.readouterr().err


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({}, "must map settings to values"),
        ({"train.epoch": [1]}, "Did you mean train.epochs"),
        ({"model.horizon": [1, 2]}, "model.horizon cannot be searched: it changes the targets"),
        ({"model.history": [24, 32]}, "would not be comparable"),
        ({"train.forecast_loss": ["absolute", "squared"]}, "would not be comparable"),
        ({"train.select": ["accuracy"]}, "would not be comparable"),
        ({"seed": [1, 2]}, "only the groups ceemdan, model, train"),
        ({"data.hold": [1, 2]}, "only the groups"),
        ({"model.width": []}, "non-empty list"),
        ({"model.width": [16.5]}, "model.width must be an integer, got 16.5"),
        ({"model.paga": {"low": 0, "high": 1}}, "non-empty list"),
        ({"model.dropout": {"low": 0, "high": 2}}, "from 0 to 0.99, got 2"),
        ({"train.clip": {"min": 0, "max": 1}}, '"low", "high"'),
        ({"train.clip": {"low": 2, "high": 1}}, "low < high, got 2 and 1"),
        ({"train.clip": {"low": 0, "high": 1, "log": True}}, "low > 0"),
        ({"train.clip": {"low": 1, "high": 2, "log": "no"}}, "true or false, got 'no'"),
    ],
)
def test_an_invalid_space_is_rejected_before_any_output(csv, tmp_path, space, message, capsys):
    assert run_command(csv, tmp_path, space=space) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "search").exists()


def simulate_search(space, compute_score, trial_count):
    """Returns the trials of a search whose score is a formula, with a new sampler for each."""
    trials = []
    for number in range(1, trial_count + 1):
        settings = TrialSampler(Config(), parse_search_space(space)).propose_settings(trials)
        if settings is None:
            break
        score = compute_score(settings)
        record = None if score is None else {"validation": {"score": score}}
        trials.append(Trial(number, settings, "", record))
    return trials


def test_proposals_are_reproducible_and_approach_the_maximum():
    space = {"train.learning_rate": {"low": 1e-8, "high": 1, "log": True}}

    def compute_score(settings):
        exponent = math.log10(settings["train.learning_rate"])
        return None if exponent > -2 else -abs(exponent + 6)

    trials = simulate_search(space, compute_score, 30)
    assert trials[:12] == simulate_search(space, compute_score, 12)
    # The median distance of uniform draws from the maximum is 2 decades.
    assert np.median([trial.score for trial in trials[15:]]) > -1


def test_a_finite_space_ends_after_each_valid_combination():
    space = {"model.heads": {"low": 2, "high": 4}, "model.width": [6, 8]}
    trials = simulate_search(space, lambda _: 0.0, 20)
    combinations = sorted(tuple(trial.settings.values()) for trial in trials)
    assert combinations == [(2, 6), (2, 8), (3, 6), (4, 8)]
    with pytest.raises(InputError, match=r"no valid combination.*must divide"):
        simulate_search({"model.heads": [5]}, lambda _: 0.0, 1)


@pytest.mark.parametrize("preset", ["full", "quick", "metec"])
def test_the_default_space_starts_with_the_presets_values(preset):
    config = load_config(preset, {})
    settings = TrialSampler(config, select_default_space({"train.batch_size"})).propose_settings([])
    assert settings == {
        "model.dropout": config.model.dropout,
        "train.input_noise": config.train.input_noise,
        "train.learning_rate": config.train.learning_rate,
        "train.weight_decay": config.train.weight_decay,
    }
