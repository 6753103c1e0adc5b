import json

import numpy as np
import pytest

from glt_jax import InputError
from glt_jax.datasets import metec as metec_module
from glt_jax.ingest.geometry import read_geometry

SENSOR = {"name": "a", "east": 0, "north": 0, "height": 2}
SOURCE = {"name": "tank", "east": 30, "north": 40, "height": 5}
SITE = {"sensors": [SENSOR], "sources": [SOURCE]}


@pytest.fixture
def read(tmp_path):
    def read_site(site, columns=("a",), encoding="utf-8"):
        path = tmp_path / "site.json"
        path.write_text(site if isinstance(site, str) else json.dumps(site), encoding)
        return read_geometry(str(path), columns)

    return read_site


@pytest.mark.parametrize("longitude", [10, 179.9995])
def test_degrees_become_metres(read, longitude):
    sensor = {"name": "a", "latitude": 45, "longitude": longitude, "height": 2}
    source = sensor | {"latitude": 45.001, "longitude": (longitude + 180.001) % 360 - 180}
    geometry = read({"sensors": [sensor], "sources": [source]})
    # At 45 degrees, a degree is 78,847 m of longitude and 111,132 m of latitude.
    np.testing.assert_allclose(geometry.source_positions, [[78.847, 111.132, 2]], atol=0.001)
    assert (geometry.latitude, geometry.longitude) == (45, longitude)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_sensors_follow_the_columns_whatever_their_case_and_unit(read, encoding):
    sensors = [SENSOR | {"name": name, "east": east} for east, name in enumerate(["a", "b 1", "c"])]
    geometry = read(SITE | {"sensors": sensors}, ["B_1 (ppm)", "a"], encoding)
    assert geometry.sensor_positions.tolist() == [[1, 0, 2], [0, 0, 2]]


def test_a_column_may_hold_the_maximum_of_several_sensors(read):
    peak_sensors = [SENSOR | {"name": f"p{east}", "east": east, "column": "p"} for east in (5, 9)]
    geometry = read(SITE | {"sensors": [SENSOR, *peak_sensors]}, ["a", "p"])
    assert geometry.channel_positions[..., 0].tolist() == [[0, 0], [5, 9]]


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ("{", "not valid JSON.*line 1"),
        ([], "must hold an object"),
        ({"sensors": [SENSOR]}, "'sources' must be a non-empty list"),
        (SITE | {"altitude": 3}, "Unknown key 'altitude'.*'elevation'"),
        (SITE | {"sensors": [SENSOR | {"name": "b"}]}, "No sensor has .* column 'a'"),
        (SITE | {"sensors": [SENSOR | {"name": 1}]}, "'name' .* of sensor 1 must be text"),
        (SITE | {"sources": [SOURCE, SOURCE]}, "Two sources have the name 'tank'"),
        (SITE | {"sources": [SOURCE | {"name": "Off site"}]}, "'off-site' is reserved"),
        (SITE | {"sources": [{"name": "tank", "latitude": 1}]}, "source 'tank' has no 'east'"),
        (SITE | {"sources": [SOURCE | {"height": "5 m"}]}, "as 'height', got '5 m'"),
        (SITE | {"sources": [SOURCE | {"north": np.nan}]}, "as 'north', got nan"),
        (SITE | {"sources": [SOURCE, SOURCE | {"name": "x", "east": 9e4}]}, "'x' is 90 km from"),
        (SITE | {"latitude": 40}, "both 'latitude' and 'longitude'"),
        (SITE | {"temperature": 288}, "from -60 to 60 as 'temperature'"),
        (SITE | {"class_rates": [0, 1]}, "'class_rates' must map"),
    ],
)
def test_a_malformed_file_is_refused_with_its_cause(read, site, message):
    with pytest.raises(InputError, match=rf"data\.geometry=.*{message}"):
        read(site)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"Cannot read data\.geometry=.*absent\.json: No such"):
        read_geometry(str(tmp_path / "absent.json"), ["a"])


def test_the_metec_site_has_the_published_positions(metec, monkeypatch):
    monkeypatch.setattr(metec_module, "_BASE_URL", "no-download:")
    columns = ["ch4_s", "ch4_e", "ch4_nw"]
    geometry = read_geometry("metec:site", columns)
    offsets = geometry.sensor_positions - geometry.sensor_positions[0]
    np.testing.assert_allclose(offsets, [[0, 0, 0], [54, 29, 0], [-39, 74, 0]], atol=0.6)
    assert (geometry.source_names[0], geometry.source_positions[0, 2]) == ("Tank", 4.5)
    assert read_geometry("metec:site", ["ch4"]).sensor_channels.tolist() == [0] * 8
