import dataclasses
import json
import os
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from glt_jax.reporting.period import analyse_period


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium")
    if executable is None:
        report_absence = pytest.fail if os.environ.get("CI") else pytest.skip
        report_absence("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable, args=["--disable-gpu", "--disable-quic"]
        )


@pytest.fixture
def open_page(browser):
    """Opens a file. The test fails if it logs anything, throws or requests another resource."""
    problems, contexts = [], []

    def open_file(path, **options):
        # The page must not convert its times to the reader's zone.
        contexts.append(browser.new_context(timezone_id="Asia/Tokyo", offline=True, **options))
        page = contexts[-1].new_page()
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request))
        page.goto(path.as_uri())
        return page

    yield open_file
    for context in contexts:
        context.close()
    assert problems == []


@pytest.fixture(scope="session")
def write_geometry(tmp_path_factory):
    """Writes a site with one sensor at the origin, and sources at metres east and north."""

    def write(sources, sensor_name="sensor"):
        def describe_point(name, east, north):
            return {"name": name, "east": east, "north": north, "height": 2}

        site = {
            "sensors": [describe_point(sensor_name, 0, 0) | {"column": "concentration"}],
            "sources": [describe_point(name, *position) for name, position in sources.items()],
        }
        path = tmp_path_factory.mktemp("geometry") / "site.json"
        path.write_text(json.dumps(site))
        return str(path)

    return write


@pytest.fixture(scope="session")
def analyse_in_north_wind(model):
    """Analyses readings, then adds a steady wind of 2 m/s that the shared model does not read."""

    def analyse(readings, events=None, **settings):
        period = analyse_period(model, readings, settings)
        if events is not None:
            period = dataclasses.replace(period, events=events)
        vars(period)["wind"] = np.tile([2.0, 0.0], (len(readings), 1))  # A cached property.
        return period

    return analyse
