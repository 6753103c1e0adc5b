"""Commands replace their own earlier output, and no other file."""

import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from glt_jax import InputError, cli, commands
from glt_jax.reporting import plots
from glt_jax.reporting.tables import SeedTable
from glt_jax.workflows import overwriting
from glt_jax.workflows.train import train
from tests.support import TINY_FLAGS, add_gas, make_tiny_config

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "format_1"


@pytest.fixture(autouse=True)
def enter_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(arguments, message, capsys):
    files_before = read_files()
    assert cli.main(arguments) == 1
    assert message in capsys.readouterr().err
    assert read_files() == files_before


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("predict --model=. --data=*.csv --out=site.csv", "same file"),
        ("predict --model=. --data=**/pre*.csv --out=predictions.csv", "same file"),
        ("predict --model=. --data=site.csv --out=symlink", "same file"),
        ("predict --model=. --data=site.csv --out=hardlink", "same file"),
        ("predict --model=. --data=site.csv --out=model.npz", "not an output of glt predict"),
        ("predict --model=. --data=site.csv --out=events.csv", "not an output of glt predict"),
        ("predict --model=. --data=site.csv --out=annotated.csv", "not an output of glt predict"),
        ("events --model=. --data=*.csv --out=site.csv", "same file"),
        ("events --model=. --data=site.csv --out=events.csv", "not an output of glt events"),
        ("events --model=. --data=site.csv --out=predictions.csv", "not an output of glt events"),
        ("report --model=. --data=site.csv --out=hardlink", "same file"),
        ("report --model=. --data=site.csv --out=model.npz", "not an output of glt report"),
        ("report --model=. --data=site.csv --out=report.html", "not an output of glt report"),
        ("simulate --out=site.csv", "not an output of glt simulate"),
        ("simulate --out=symlink", "not an output of glt simulate"),
        ("simulate --out=model.npz", "not an output of glt simulate"),
        ("simulate --out=predictions.csv", "not an output of glt simulate"),
        ("export --model=. --out=site.csv", "not an output of glt export"),
        ("export --model=model.bin --out=model.bin", "not an output of glt export"),
    ],
)
def test_out_does_not_replace_another_file(command, message, run, frame, capsys):
    shutil.copy(run / "model.npz", "model.npz")
    shutil.copy(run / "model.npz", "model.bin")
    shutil.copy(run / "report.html", "report.html")
    shutil.copy(FORMAT_1_DIRECTORY / "predictions.csv", ".")
    pd.read_csv("predictions.csv").assign(note="checked").to_csv("annotated.csv", index=False)
    frame[100:200].to_csv("site.csv", index=False)  # It has the simulator's columns.
    Path("events.csv").write_text("start,end\n")
    Path("symlink").symlink_to("site.csv")
    Path("hardlink").hardlink_to("site.csv")
    assert_refused(command.split(), message, capsys)


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        lambda table: table.assign(alarm_rule=""),
        lambda table: table.assign(event_id=1, source="tank", source_probability=1, rate_kg_h=2),
        lambda table: table.filter(regex="time|status|forecast|faults"),
    ],
    ids=["released", "with alarm_rule", "with a source", "forecast only"],
)
def test_predict_replaces_earlier_predictions(convert, run, frame):
    convert(pd.read_csv(FORMAT_1_DIRECTORY / "predictions.csv")).to_csv("out.csv", index=False)
    for row_count in (5, 6):
        frame[:row_count].to_csv("site.csv", index=False)
        assert cli.main(["predict", f"--model={run}", "--data=site.csv", "--out=out.csv"]) == 0
        assert len(pd.read_csv("out.csv")) == row_count


@pytest.mark.parametrize("command", ["events", "report"])
def test_events_and_report_replace_their_earlier_output(command, run, clean_frame):
    contents = set()
    for excess in (0, 5000):
        add_gas(clean_frame[:20], excess).to_csv("site.csv", index=False)
        assert cli.main([command, f"--model={run}", "--data=site.csv", "--out=out"]) == 0
        contents.add(Path("out").read_bytes())
    assert len(contents) == 2


def test_events_does_not_replace_a_table_that_a_user_annotated(model, clean_frame):
    model.events(clean_frame[:20]).assign(repaired="").to_csv("out.csv", index=False)
    with pytest.raises(InputError, match="not an output of glt events"):
        overwriting.check_events_path(Path("out.csv"), "site.csv")


def test_simulate_replaces_simulated_data_and_an_empty_file():
    shutil.copy(FORMAT_1_DIRECTORY / "site.csv", "released.csv")
    Path("empty.csv").touch()
    for name in ("released.csv", "empty.csv"):
        for site, row_count in [("outdoor", 50), ("enclosed", 1), ("enclosed", 9)]:
            flags = [f"--out={name}", f"--site={site}", f"--samples={row_count}"]
            assert cli.main(["simulate", *flags]) == 0
            assert len(pd.read_csv(name)) == row_count


def test_export_replaces_its_own_export_but_not_that_of_another_function(run, monkeypatch, capsys):
    def export_function(output_names):
        function = jax.jit(lambda buffers: dict.fromkeys(output_names, buffers))
        return jax.export.export(function)(np.float32(0))

    exported = export_function(["forecast", "forecast_low", "forecast_high"])
    monkeypatch.setattr(commands, "export_model", lambda _: exported)
    arguments = ["export", f"--model={run}", "--out=model.jax"]
    assert [cli.main(arguments), cli.main(arguments)] == [0, 0]
    Path("model.jax").write_bytes(export_function(["logits"]).serialize())
    assert_refused(arguments, "not an output of glt export", capsys)


@pytest.mark.parametrize(
    ("command", "file_name"),
    [
        ("crossvalidate", "events.csv"),
        ("crossvalidate", "classes.md"),
        ("crossvalidate", "scores.json"),
        ("reproduce", "models.csv"),
        ("reproduce", "table10.md"),
        ("reproduce", "forecast.png"),
    ],
)
def test_an_experiment_does_not_replace_a_users_file(command, file_name, capsys):
    Path(file_name).write_text("start,end\n")
    arguments = [command, "--config=full", *TINY_FLAGS, "--workdir=."]
    assert_refused(arguments, f"{file_name} exists and is not an output of glt {command}", capsys)


def test_a_table_and_a_figure_are_recognised_until_a_user_changes_them(tmp_path):
    note = "One seed. Precision, recall and F1 are means over the classes."
    SeedTable("Title", {"model": [{"F1": 0.5}]}).write_files(tmp_path / "table5", note)
    Path("forecast.png").write_bytes(plots.render_png(Figure(figsize=(1, 1))))
    Path("runs/lstm-seed0-0").mkdir(parents=True)
    Path("runs/lstm-seed0-0/config.json").touch()
    overwriting.check_reproduction_directory(tmp_path, ["5", "figures"])
    with Path("table5.md").open("a") as file:
        file.write("A user's remark.\n")
    with pytest.raises(InputError, match=r"table5\.md exists"):
        overwriting.check_reproduction_directory(tmp_path, ["5", "figures"])


@pytest.mark.parametrize("file_name", ["report.html", "tensorboard/events.out.tfevents.1"])
def test_a_new_run_does_not_replace_a_users_file(file_name, csv):
    Path("tensorboard").mkdir()
    Path(file_name).write_text("a user's content")
    with pytest.raises(InputError, match=f"would overwrite {file_name}"):
        train(make_tiny_config(data={"path": str(csv)}, train={"tensorboard": True}), ".")
    assert read_files() == {Path(file_name): b"a user's content"}
