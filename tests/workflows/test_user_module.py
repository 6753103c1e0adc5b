"""Training, loading and identifying a user's own Linen module."""

import json
import shutil
from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
import pytest

from glt_jax import InputError, cli, load, train
from glt_jax.reporting.summary import format_summary
from glt_jax.workflows import train as train_workflow
from tests.support import make_tiny_config


class Network(nn.Module):
    units: int = 16
    activation: Callable = nn.relu

    @nn.compact
    def __call__(self, inputs, *, train=False):
        x = self.activation(nn.Dense(self.units)(inputs.pyramid))
        x = nn.Dropout(0.1)(x, deterministic=not train)
        return {"change": nn.Dense(1)(x)[:, 0], "logits": nn.Dense(3)(x)}


class Function(nn.Module):
    """Returns `function` of a `[batch, 3]` projection of the inputs."""

    function: Callable

    @nn.compact
    def __call__(self, inputs, *, train=False):
        return self.function(nn.Dense(3)(inputs.pyramid))


@pytest.fixture(scope="module")
def own_run(frame, tmp_path_factory):
    """The directory of a finished run of `Network`, and the model that was never saved."""
    score_run, models = train_workflow.score_run, []
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(
            train_workflow,
            "score_run",
            lambda run, *args: models.append(run.model) or score_run(run, *args),
        )
        # The example in docs/api.md writes a report, which takes seconds.
        monkeypatch.setattr("glt_jax.reporting.page.write_report", lambda *_: None)
        directory = tmp_path_factory.mktemp("own")
        train(make_tiny_config(), directory, data=frame, module=Network())
    return directory, models[0]


def test_a_module_learns_and_is_named_in_the_results(own_run):
    directory, _ = own_run
    metrics = json.loads((directory / "metrics.json").read_text())
    assert metrics["model"] == "Network"
    assert metrics["test"]["model"]["leak_f1"] > 0.8
    summary = format_summary(metrics)
    assert "Network" in summary and "GL-TransLSTM" not in summary


def test_a_loaded_module_predicts_as_the_trained_one(own_run, frame, caplog):
    directory, trained_model = own_run
    model = load(directory, module=Network())
    assert sorted(model.params) == ["Dense_0", "Dense_1", "Dense_2"] and not caplog.records
    assert model.predict(frame[:200]).equals(trained_model.predict(frame[:200]))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, r"your own module, Network\(units=16\).*load\(path, module=\.\.\.\)"),
        (Network(8), r"needs module=Network\(units=16\), got Network\(units=8\)"),
        (Function(jnp.sin), r"got Function\(\)"),
        (Network(activation=nn.glu), r"'Dense_1/kernel' has the shape \(16, 1\) .* \(8, 1\)"),
        (Network, "must be an instance of flax.linen.Module"),
    ],
)
def test_load_rejects_a_missing_or_different_module(own_run, module, message):
    with pytest.raises(InputError, match=message):
        load(own_run[0], module=module)


def test_load_warns_of_changed_code(own_run, caplog):
    load(own_run[0], module=Network(activation=nn.tanh))
    assert "does not compile to the code that trained" in caplog.text


def test_a_built_in_model_takes_no_module_and_the_commands_need_one(run, own_run, csv, capsys):
    with pytest.raises(InputError, match="module must be None"):
        load(run, module=Network())
    assert cli.main(["predict", f"--model={own_run[0]}", f"--data={csv}"]) == 1
    assert "Pass the module again, in Python" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (None, r"the module is 'Network\(units=16\)' there and None here"),
        (Network(activation=nn.tanh), "the module's compiled code is"),
    ],
)
def test_another_module_is_another_run(own_run, frame, module, message):
    with pytest.raises(InputError, match=f"holds a different run: {message}"):
        train(make_tiny_config(), own_run[0], data=frame, module=module)


def test_a_run_of_a_module_resumes(own_run, frame, tmp_path, monkeypatch):
    shutil.copytree(own_run[0], tmp_path, dirs_exist_ok=True)
    expected = json.loads((tmp_path / "metrics.json").read_text())
    (tmp_path / "metrics.json").unlink()
    monkeypatch.delattr("glt_jax.training.epoch_runner.EpochRunner.run_epoch")
    monkeypatch.setattr("glt_jax.reporting.page.write_report", lambda *_: None)
    assert train(make_tiny_config(), tmp_path, data=frame, module=Network())[1] == expected


def test_a_wrong_class_count_is_rejected_before_the_directory_exists(frame, tmp_path):
    module = Function(lambda x: {"change": x[:, 0], "logits": x[:, :2]})
    with pytest.raises(InputError, match=r"logits of the shape \[batch, 3\], got \[batch, 2\]"):
        train(make_tiny_config(), tmp_path / "run", data=frame, module=module)
    assert not list(tmp_path.iterdir())
