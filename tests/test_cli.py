import dataclasses
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from flax.traverse_util import flatten_dict

from glt_jax import InputError, cli, load
from glt_jax.config import DEFAULT_COLUMNS, Config
from glt_jax.datasets.simulator import simulate
from glt_jax.presets import load_config, parse_overrides
from tests.support import TINY_FLAGS

ROOT = Path(__file__).parents[1]


def flatten_config(config):
    return flatten_dict(dataclasses.asdict(config), sep=".")


def test_simulate_writes_the_librarys_data_frame(tmp_path, frame):
    assert cli.main(["simulate", f"--out={tmp_path}/a.csv", "--samples=3000"]) == 0
    written = pd.read_csv(tmp_path / "a.csv")
    assert written.time[1] == "2024-01-01T00:05:00Z"
    pd.testing.assert_frame_equal(written.iloc[:, 1:], frame.iloc[:, 1:], check_dtype=False)


def test_train_prints_scores_beside_the_baselines(run, csv, capsys):
    arguments = ["train", *TINY_FLAGS, "--config.data.path", str(csv), f"--workdir={run}"]
    assert cli.main([*arguments, f"--config={ROOT}/configs/full.py"]) == 0
    _, header, *rows = capsys.readouterr().out.splitlines()
    assert " ".join(header.split()) == "accuracy precision recall F1 leak F1 MSE MAE MAPE % R2"
    assert [row.split()[0] for row in rows[:3]] == ["GL-TransLSTM", "threshold", "persistence"]
    f1 = json.loads((run / "metrics.json").read_text())["test"]["model"]["f1"]
    assert float(rows[0].split()[4]) == pytest.approx(f1, abs=5e-4)


def test_the_model_file_alone_predicts_the_same_in_a_new_process(run, model, frame, tmp_path):
    shutil.copy(run / "model.npz", tmp_path / "copy.npz")
    frame.drop(columns="label").to_csv(tmp_path / "new.csv", sep=";", decimal=",")
    process = subprocess.run(
        [sys.executable, "-m", "glt_jax", "predict", "--model=copy.npz", "--data=new.csv"],
        cwd=tmp_path,
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "3", "PYTHONPATH": str(ROOT)},
        capture_output=True,
        check=True,
    )
    assert process.stderr == b""
    output = pd.read_csv(
        io.BytesIO(process.stdout),
        parse_dates=["time"],
        dtype={
            "label": "Int64",
            "alarm": "Int64",
            "alarm_class": "Int64",
            "faults": "str",
            "alarm_rule": "str",
            "event_id": "Int64",
        },
    )
    pd.testing.assert_frame_equal(output, model.predict(frame), check_dtype=False, rtol=1e-6)


def test_evaluate_prints_json(run, model, csv, capsys):
    assert cli.main(["evaluate", f"--model={run}", f"--data={csv}"]) == 0
    assert json.loads(capsys.readouterr().out) == model.evaluate(csv)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("train --config=full --config.data.path=absent.csv", "absent.csv: No such file"),
        (
            "train --config=full --config.data.path={csv} --config.data.controls=wind",
            "no column 'wind'",
        ),
        ("train --config=full --config.train.epoch=3", "Did you mean train.epochs"),
        (
            "train --config=full --config.train.epochs=many",
            "train.epochs must be an integer, got 'many'",
        ),
        ("train --config=full --config.train.epochs=0", "1 or more"),
        ("train --config=full --config.model.paga=maybe", "true or false"),
        ("train --config=full --config.model.heads=5", "must divide"),
        ("train --config=full --config.data.site=moon", "'enclosed', 'outdoor'"),
        ("train --config=full --config.data.samples=200", "too few rows: 200"),
        ("train --config=ful", "no config ful"),
        ("train --config={csv}", "get_config"),
        ("train", "--config"),
        ("train --config=full --config.data.path --config.seed=1", "data.path needs a value"),
        ("train --config=full --config.data.path", "config.data.path"),
        ("train --config=full --seeds=2", "unrecognized arguments: --seeds=2"),
        ("train --config=full --config.seed=1 --seeds=2", "seeds"),
        ("simulate --out=a.csv --config.seed=1", "takes no --config"),
        ("predict --model={run} --data={csv} --config.seed=1", "cannot be set"),
        ("predict --model=absent --data={csv}", "no model at absent"),
        ("predict --model={csv} --data={csv}", "not a glt_jax model"),
        ("predict --model={run} --data={csv} --out={csv}", "same file"),
        ("predict --model={run} --data={csv} --config.data.controls=flow", "cannot be set"),
        ("simulate --out={csv}/below.csv --samples=9", "site.csv"),
    ],
)
def test_invalid_input_gets_a_one_line_error_that_names_it(
    command, cause, run, csv, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert cli.main(command.format(csv=csv, run=run).split()) == 1
    output = capsys.readouterr()
    assert output.out == ""
    assert output.err.splitlines()[-1].startswith("error: ")
    assert cause in output.err.splitlines()[-1]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("full", {"data.samples": 120_000, "train.epochs": 100, "train.schedule": "cosine"}),
        ("quick", {"data.samples": 20_000, "train.epochs": 8}),
        ("metec", {"data.path": "metec:week", "train.epochs": 8}),
        ("paper", {"model.sigma": 3, "train.windows_per_epoch": 0, "train.select": "accuracy"}),
    ],
)
def test_a_preset_and_its_config_file_have_the_documented_values(name, expected):
    for source in (name, f"{ROOT}/configs/{name}.py"):
        actual = flatten_config(load_config(source, {}))
        assert {key: actual[key] for key in expected} == expected


def test_overrides_take_the_type_of_their_setting_in_either_spelling():
    arguments = "--config.model.paga False --config.data.missing -999 --config.data.label= "
    arguments += "--config.data.time=007 --config.train.clip=1e-1 --config.seed=3 --config.seed 4"
    assert parse_overrides(arguments.split()) == {
        "model.paga": False,
        "data.missing": "-999",
        "data.label": "",
        "data.time": "007",
        "train.clip": 0.1,
        "seed": 4,
    }


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model": {"paga": "false"}}, "model.paga must be true or false, got 'false'"),
        ({"train": {"epochs": 2.5}}, "train.epochs must be an integer, got 2.5"),
        ({"train": {"epochs": True}}, "train.epochs must be an integer, got True"),
        ({"train": {"clip": "1"}}, "train.clip must be a number, got '1'"),
        ({"model": {"cold_threshold": float("nan")}}, "cold_threshold must be a number, got nan"),
        ({"data": {"controls": ["a", "b"]}}, "data.controls must be one string"),
        ({"train": 5}, "train must be a dictionary of settings, got 5"),
    ],
)
def test_a_setting_of_the_wrong_type_is_rejected(values, message):
    with pytest.raises(InputError, match=message):
        Config.from_dict(values)


def test_numpy_scalars_are_accepted_as_settings():
    config = Config.from_dict({"seed": np.int64(3), "model": {"paga": np.False_}})
    saved = json.loads(json.dumps(dataclasses.asdict(config)))
    assert (saved["seed"], saved["model"]["paga"]) == (3, False)


def test_metec_differs_from_full_only_in_data_and_length():
    full, metec = (flatten_config(load_config(name, {})) for name in ("full", "metec"))
    assert {n for n in full if full[n] != metec[n] and not n.startswith("data.")} == {
        "train.epochs"
    }


def test_every_setting_is_documented():
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/configuration.md").read_text()))
    assert set(flatten_config(Config())) - documented == set()


def test_the_documented_defaults_are_the_defaults():
    defaults, checked_count = flatten_config(Config()), 0
    defaults |= {f"data.{role}": columns for role, columns in DEFAULT_COLUMNS.items()}
    text = (ROOT / "docs/configuration.md").read_text()
    for names, cell in re.findall(r"^\| (`\w+\.[^|]*) \|([^|]*)\|", text, re.MULTILINE):
        names = re.findall("`(.*?)`", names)
        for name, documented_value in zip(names, re.split("[,;] ", cell.strip()), strict=True):
            value, checked_count = defaults[name], checked_count + 1
            if isinstance(value, str):  # An empty one is described in words.
                assert documented_value == value or (
                    not value and (not documented_value or " " in documented_value)
                ), name
            else:
                assert json.loads(documented_value) == value, name
    assert checked_count == len(defaults) - 1  # The seed is in the text.


def test_the_model_and_ops_import_nothing_heavy_and_change_no_setting():
    code = """
import sys, jax
before = dict(jax.config.values)
import glt_jax
glt_jax.GLTransLSTM, glt_jax.ceemdan, glt_jax.paga_attention, glt_jax.soft_window
assert {name: jax.config.values[name] for name in before} == before
print(sorted({"pandas", "matplotlib", "orbax", "PyEMD", "ml_collections"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.slow
def test_the_real_week_trains_and_predicts(metec, tmp_path, capsys):
    assert (
        cli.main(["train", "--config=metec", "--config.train.epochs=3", f"--workdir={tmp_path}"])
        == 0
    )
    assert json.loads((tmp_path / "metrics.json").read_text())["test"]["model"]["leak_f1"] > 0.6
    out = tmp_path / "out.csv"
    assert (
        cli.main(["predict", f"--model={tmp_path}", f"--data={metec}/week.csv", f"--out={out}"])
        == 0
    )
    table = pd.read_csv(out)[128:]
    assert len(table) == 10_080 - 128 and table.p_leak.notna().all()
    # One sensor has long gaps. No other fault is named on more than a few steps.
    assert table.status.isin(["ok", "degraded"]).mean() > 0.995
    assert table.faults[table.status == "degraded"].eq("ch4_se: missing").all()


@pytest.mark.slow
def test_a_two_day_leak_is_still_recognised_at_its_end(tmp_path):
    assert cli.main(["train", "--config=quick", f"--workdir={tmp_path}"]) == 0
    data = simulate(samples=61_000, seed=5)[:20_000]
    age = data.groupby(data.label.diff().ne(0).cumsum()).cumcount()
    late = (data.label > 0) & (age >= 560)
    assert late.sum() > 200
    assert (load(tmp_path).predict(data).label[late] == data.label[late]).mean() > 0.97
