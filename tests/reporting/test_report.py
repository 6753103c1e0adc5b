import base64
import io
import json
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from tensorboardX.proto.event_pb2 import Event

from glt_jax.config import DataConfig
from glt_jax.data.series import WindowSet
from glt_jax.evaluation.scoring import EvaluationTable
from glt_jax.ingest.reading import read_series
from glt_jax.reporting import plots
from glt_jax.reporting.event_figures import plot_events
from glt_jax.reporting.run_figures import plot_timeline, plot_training_curves
from glt_jax.workflows.train import train
from tests.support import make_tiny_config


@pytest.fixture(scope="module")
def markup_run(frame, tmp_path_factory):
    """The directory of a run with TensorBoard logs, whose class names contain HTML and TeX."""
    directory = tmp_path_factory.mktemp("markup")
    csv_path = directory / "site.csv"
    class_names = {0: "normal", 1: "<script>$\\x$", 2: "a&b"}
    frame.assign(label=frame.label.map(class_names)).to_csv(csv_path)
    config = make_tiny_config(data={"path": str(csv_path)}, train={"tensorboard": True})
    train(config, directory / "run")
    return directory / "run"


def read_tensorboard_scalars(directory):
    """Returns the logged values by tag and step."""
    scalars = {}
    for path in directory.iterdir():
        with path.open("rb") as file:
            # A record is an 8-byte length, a 4-byte checksum, the event and another checksum.
            while header := file.read(12):
                event = Event.FromString(file.read(int.from_bytes(header[:8], "little")))
                file.read(4)
                for value in event.summary.value:
                    scalars[value.tag, event.step] = value.simple_value
    return scalars


def test_report_has_the_scores_and_every_section(run):
    html = (run / "report.html").read_text()
    scores = json.loads((run / "metrics.json").read_text())["test"]
    for method, title in {"model": "GL-TransLSTM", "threshold": "threshold"}.items():
        fourth_cell = re.search(rf"<td>{title}</td>(?:<td>([^<]*)</td>){{4}}", html)[1]
        assert float(fourth_cell) == pytest.approx(scores[method]["f1"], abs=5e-4)
    for text in ("Read 3,000 rows", "Timeline", "Confusion", "A leak of class 2", "false alarm"):
        assert text in html


def test_report_embeds_every_image(run):
    urls = re.findall(r'(?:src|href)="([^"]*)"', (run / "report.html").read_text())
    assert len(urls) >= 5
    for url in urls:
        png = base64.b64decode(url.removeprefix("data:image/png;base64,"), validate=True)
        assert imread(io.BytesIO(png)).std() > 0.01


def test_timeline_of_a_million_rows_is_small_and_shows_a_single_spike(frame):
    concentration = np.random.default_rng(0).normal(5, 1, 1_000_000)
    concentration[654_321] = 900
    table = pd.DataFrame(
        {
            "persistence": concentration,
            "p_leak": 0.0,
            "alarm": concentration > 99,
            "truth": 0,
            "scored": True,
        }
    )
    evaluation = EvaluationTable(table, classes=["0"], sizes=["0"], step=1)
    figure = plot_timeline(read_series(frame, DataConfig()), evaluation, use_timestamps=False)
    concentration_axes, _, band_axes = figure.axes
    assert concentration_axes.lines[0].get_ydata().max() == 900
    assert len(band_axes.collections[0].get_paths()) == 1
    assert len(plots.render_png(figure)) < 100_000


def test_no_legend_overlaps_a_panel_or_leaves_the_figure(run, model, frame):
    history = [json.loads(line) for line in (run / "history.jsonl").read_text().splitlines()]
    series = read_series(frame, model.config.data, model.roles)
    evaluation = model.build_evaluation_table(WindowSet(series, np.arange(100, len(series))))
    legend_count = 0
    with plots.use_style():
        _, event_figure = next(plot_events(model, series, evaluation))
        for figure in (plot_training_curves(history, best_epoch=1), event_figure):
            figure.draw_without_rendering()
            obstacles = [
                artist.get_window_extent()
                for axes in figure.axes
                for artist in (axes, axes.title, axes.xaxis.label)
            ]
            for legend in filter(None, (axes.get_legend() for axes in figure.axes)):
                box = legend.get_window_extent()
                assert box.count_overlaps(obstacles) == 0
                assert all(figure.bbox.contains(x, y) for x, y in box.corners())
                obstacles.append(box)
                legend_count += 1
    assert legend_count == 5


def test_report_escapes_class_names(markup_run):
    html = (markup_run / "report.html").read_text()
    assert "<script" not in html
    assert "<td>&lt;script&gt;$\\x$</td>" in html
    assert '<img alt="A leak of class a&amp;b, at ' in html


def test_tensorboard_logs_each_epoch(markup_run):
    scalars = read_tensorboard_scalars(markup_run / "tensorboard")
    lines = (markup_run / "history.jsonl").read_text().splitlines()
    assert len(lines) == make_tiny_config().train.epochs
    for record in map(json.loads, lines):
        assert scalars["validation/f1", record["epoch"]] == np.float32(record["validation"]["f1"])
