"""The examples, and the Python and the commands in the docs."""

import inspect
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

import glt_jax
from glt_jax import cli, commands
from glt_jax.presets import load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def test_paga_in_another_model_removes_noise():
    assert run_example("paga_in_your_model")["error"] < 0.25 * 0.7


def test_paga_in_an_nnx_layer_removes_noise_and_trains_the_gate():
    variables = run_example("paga_in_nnx")
    assert variables["error"] < 0.25 * 0.8
    assert variables["model"].gate.bias[...].all()  # It starts at zero.


def test_ceemdan_separates_two_tones():
    variables = run_example("ceemdan_from_pyemd")
    assert (
        variables["reconstruction_error"] < 1e-5
        and min(variables["best_correlations"].values()) > 0.9
    )


@pytest.mark.slow
def test_another_fields_forecast_beats_persistence():
    errors = run_example("another_field")["errors"]
    assert errors["model"] < 0.7 * errors["persistence"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_a_pages_python_runs_and_prints_what_it_says(
    page, run, frame, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "runs/site")
    frame.to_csv("site.csv", index=False)
    code = "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "site.jax" in code:
        assert cli.main(["export", "--model=runs/site", "--out=site.jax"]) == 0
    exec(compile(code, page, "exec"), {})
    printed = capsys.readouterr().out.splitlines()
    assert set(re.findall(r"print\(.*\)  # (.*)", code)) <= set(printed)


def test_the_documented_config_file_loads(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/configuration.md").read_text(), re.S)
    (tmp_path / "own.py").write_text(code)
    config = load_config(str(tmp_path / "own.py"), {"train.epochs": 3})
    assert (config.data.path, config.model.horizon, config.train.epochs) == ("site.csv", 6, 3)


def find_documented_commands():
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", "")
    text = text.replace("$MONTH", re.search('MONTH="(.*)"', text)[1])
    shell = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    return re.findall(r"\bglt ([^<#\n]*)", shell.replace("python train.py", "glt train"))


@pytest.mark.parametrize("command", find_documented_commands())
def test_a_documented_commands_flags_and_settings_are_accepted(command, model, monkeypatch):
    arguments, calls = shlex.split(command), []
    signature = inspect.signature(getattr(commands, f"run_{arguments[0]}"))
    monkeypatch.setattr(
        commands,
        f"run_{arguments[0]}",
        lambda **arguments: calls.append(signature.bind(**arguments)),
    )
    monkeypatch.setattr("glt_jax.inference.model_file.load", lambda _: model)
    monkeypatch.chdir(ROOT)
    assert cli.main(arguments) == 0
    assert len(calls) == 1


def test_every_public_name_is_documented():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in glt_jax.__all__ if not re.search(rf"`{name}\b", text)] == []
