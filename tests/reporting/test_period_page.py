"""The report of a period, as Chromium shows it."""

import json

import numpy as np
import pandas as pd
import pytest

from glt_jax import cli, load
from glt_jax.datasets.simulator import simulate
from glt_jax.inference.predictor import SequencePredictor
from glt_jax.reporting.period_page import write_period_page, write_period_report
from glt_jax.workflows.train import train
from tests.support import add_gas, make_tiny_config

MARKUP = "</script><script>throw 1</script>$\\x$"
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True}


@pytest.fixture(scope="module")
def site_report(frame, analyse_in_north_wind, write_geometry, tmp_path_factory):
    """A report on 2 days from 2024-01-01, with a spike at 20:00 on the second and given events."""
    concentration = np.random.default_rng(0).normal(3, 0.2, 576).round(3)
    concentration[528] = 900
    geometry = write_geometry({MARKUP: (0, 20), "tank": (30, 0)}, sensor_name="<b>&amp;")
    starts = pd.to_datetime(["2024-01-02 06:00Z", "2024-01-02 12:00Z", "2024-01-02 20:00Z"])
    events = pd.DataFrame(
        {
            "event_id": [1, 2, 3],
            "start": starts,
            "end": starts + pd.Timedelta(hours=2),
            "duration_minutes": 120.0,
            "peak": [3.5, 3.5, 900],
            "peak_sensor": MARKUP,
            "source": [MARKUP, "tank", "off-site"],
            "source_probability": 0.8,
            "rate_kg_h": [9, 3, np.nan],
            "rate_low": [4, 1, np.nan],
            "rate_high": [20, 9, np.nan],
            "mass_kg": [18, 6, np.nan],
            "rate_note": [None, None, "the gas is from outside the site"],
        }
    )
    path = tmp_path_factory.mktemp("report") / "report.html"
    readings = frame[:576].assign(concentration=concentration)
    write_period_page(path, analyse_in_north_wind(readings, events, geometry=geometry), MARKUP)
    return path


def read_text(page, selector):
    return " ".join(page.locator(selector).inner_text().split())


def test_summary_states_the_totals(site_report, open_page):
    page = open_page(site_report)
    summary = read_text(page, "#summary")
    for sentence in (
        "3 leak events, covering 6 h of the period. The longest lasted 2 h.",
        "In 1 event, the gas appears to have come from outside the site.",
        "24 kg of gas was released, with a plausible range of 10 to 58 kg.",
        "This excludes 1 event with no rate (2 h).",
        "average rate was 0.5 kg/h",
        "Its highest average over 1 h was 9 kg/h",
        "The highest reading was 900, at 2024-01-02 20:00.",
        "In a simulation",
    ):
        assert sentence in summary
    assert "no rate the gas is from outside the site" in read_text(page, "#events")
    assert "Simulated. These leaks did not happen." in read_text(page, "#detection")
    image_widths = page.locator("img").evaluate_all("all => all.map(image => image.naturalWidth)")
    assert len(image_widths) == 2 and min(image_widths) > 500


def test_names_stay_text(site_report, open_page):
    page = open_page(site_report)
    for selector in ("h1 + p", "#summary", "#sources", "#events"):
        assert MARKUP in read_text(page, selector)
    assert page.locator("#map title").all_text_contents() == [MARKUP, "tank", "<b>&amp;"]
    assert page.locator("script").count() == 2


def test_timeline_zooms_and_pans(site_report, open_page):
    page = open_page(site_report)
    whole_period = "2024-01-01 00:00 to 2024-01-03 00:00"
    assert read_text(page, "#timeline-range") == whole_period
    for control, expected in [
        ("text=Zoom in", "2024-01-01 12:00 to 2024-01-02 12:00"),
        ("text=Earlier", "2024-01-01 00:00 to 2024-01-02 00:00"),
        ("text=Earlier", "2024-01-01 00:00 to 2024-01-02 00:00"),
        ("#timeline-later", "2024-01-01 12:00 to 2024-01-02 12:00"),
        ("text=Zoom out", whole_period),
        ("#events a >> nth=0", "2024-01-02 05:10 to 2024-01-02 08:50"),
        ("text=Whole period", whole_period),
    ]:
        page.click(control)
        assert read_text(page, "#timeline-range") == expected

    assert "log scale" in page.locator("#timeline .title").first.text_content()
    page.locator("#timeline").scroll_into_view_if_needed()
    box = page.locator("#timeline .grid").nth(1).bounding_box()
    page.mouse.move(box["x"] + 0.25 * box["width"], box["y"])
    page.mouse.down()
    page.mouse.move(box["x"] + 0.5 * box["width"], box["y"])
    page.mouse.up()
    assert read_text(page, "#timeline-range") == "2024-01-01 12:00 to 2024-01-02 00:00"
    assert "log scale" not in page.locator("#timeline .title").first.text_content()


def test_phone_shows_a_single_spike_and_needs_no_sideways_scrolling(site_report, open_page):
    page = open_page(site_report, **PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator(".scroll").evaluate_all("all => all.every(e => e.scrollWidth <= 330)")
    page.locator("#timeline").scroll_into_view_if_needed()
    box = page.locator("#timeline .grid").nth(1).bounding_box()
    assert page.locator("#timeline .reading").bounding_box()["height"] > 150
    page.touchscreen.tap(box["x"] + int(box["width"] * 528 / 576), box["y"])
    assert "up to 900" in read_text(page, "#timeline-readout")


def test_print_has_the_chart_without_its_controls(site_report, open_page):
    page = open_page(site_report)
    page.emulate_media(media="print")
    assert page.locator("#timeline .reading").is_visible()
    assert not page.locator("#timeline-zoom-in").is_visible()
    # A chart whose height changed with the paper's width would push the last page out of a PDF.
    height = page.locator("#timeline").bounding_box()["height"]
    page.evaluate("document.body.style.width = '600px'")
    assert page.locator("#timeline").bounding_box()["height"] == height


def test_an_image_replaces_the_timeline_without_scripts(site_report, open_page):
    page = open_page(site_report, java_script_enabled=False)
    assert page.locator("#timeline-section img").is_visible()
    assert not page.locator("#timeline-zoom-in").is_visible()


def test_report_without_geometry_lists_the_events_and_predicts_each_row_once(
    model, clean_frame, open_page, tmp_path, monkeypatch
):
    step_counts, predict_batch = [], SequencePredictor.predict_batch

    def count_steps(predictor, steps, *arguments):
        step_counts.append(len(steps.times))
        return predict_batch(predictor, steps, *arguments)

    monkeypatch.setattr(SequencePredictor, "predict_batch", count_steps)
    readings = add_gas(clean_frame, 5000 * (clean_frame.index >= 188))
    write_period_report(tmp_path / "report.html", model, readings)
    assert sum(step_counts) == 200
    page = open_page(tmp_path / "report.html")
    assert "1 2024-01-01 15:40 1 h 5,003" in read_text(page, "#events")
    summary = read_text(page, "#summary")
    assert "still in progress" in summary
    assert "The mass released is unknown" in summary and " kg" not in summary
    assert "Not simulated" in read_text(page, "#detection")


@pytest.mark.parametrize(
    ("row_count", "settings", "expected"),
    [
        (200, {}, "No leak was detected."),
        (1, {}, "shorter than the 2 h of history"),
        (200, {"mute": "concentration"}, "Leaks could not be detected."),
    ],
    ids=["no events", "one row", "no working sensor"],
)
def test_report_with_a_geometry_but_no_wind(
    row_count, settings, expected, model, clean_frame, write_geometry, open_page, tmp_path
):
    geometry = write_geometry({"tank": (0, 20)})
    readings = clean_frame[:row_count]
    readings = readings.assign(time=readings.time.dt.tz_localize(None))
    write_period_report(tmp_path / "report.html", model, readings, geometry=geometry, **settings)
    page = open_page(tmp_path / "report.html")
    assert expected in read_text(page, "#summary")
    assert "UTC" not in read_text(page, "h1 + p")
    assert read_text(page, "#timeline-range").startswith("2024-01-01 00:00 to")
    assert page.locator("#map circle").count() == 1
    assert "A rate needs usable wind" in read_text(page, "#detection")


def test_overlapping_recordings_are_flagged(model, clean_frame, tmp_path):
    clean_frame[:30].to_csv(tmp_path / "a.csv", index=False)
    clean_frame[18:40].to_csv(tmp_path / "b.csv", index=False)
    write_period_report(tmp_path / "report.html", model, tmp_path / "*.csv", recordings="separate")
    assert "The recordings overlap for 1 h." in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_forecast_only_model_does_not_claim_that_there_was_no_leak(csv, open_page, tmp_path):
    run, _ = train(make_tiny_config(data={"path": str(csv), "label": ""}), tmp_path / "run")
    path = tmp_path / "report.html"
    assert cli.main(["report", f"--model={run}", f"--data={csv}", f"--out={path}"]) == 0
    summary = read_text(open_page(path), "#summary")
    assert "Leaks were not looked for." in summary and "No leak" not in summary
    write_period_report(path, load(run), csv, setpoints="50")
    assert "The sensors detected" in read_text(open_page(path), "#summary")


@pytest.mark.slow
def test_command_on_an_outdoor_site_agrees_with_the_event_table(open_page, tmp_path):
    data, geometry, path = (tmp_path / name for name in ("site.csv", "site.json", "report.html"))
    simulate("outdoor", samples=4000).to_csv(data, index=False)
    ring = [
        {"name": f"s{index}", "column": "concentration", "east": east, "north": north, "height": 0}
        for index, angle in enumerate(np.arange(8) * np.pi / 4)
        for east, north in [(20 * np.sin(angle), 20 * np.cos(angle))]
    ]
    source = {"name": "valve", "east": 0, "north": 0, "height": 0}
    geometry.write_text(json.dumps({"sensors": ring, "sources": [source]}))
    run, _ = train(make_tiny_config(data={"path": str(data)}), tmp_path / "run")
    flags = [f"--model={run}", f"--data={data}", f"--config.data.geometry={geometry}"]
    assert cli.main(["report", *flags, f"--out={path}"]) == 0

    events = load(run).events(data, geometry=str(geometry))
    page = open_page(path)
    assert page.locator("#events a").count() == len(events) > 0
    shown_mass = read_text(page, ".tiles div:has-text('emissions') dd").removesuffix(" kg")
    assert float(shown_mass.replace(",", "")) == pytest.approx(events.mass_kg.sum(), rel=0.05)
    assert page.locator("#map .sensor").count() == 8
    assert page.locator("#detection tbody tr").count() == 9
