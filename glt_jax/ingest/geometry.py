"""Reads the JSON file that ``data.geometry`` names. docs/events.md describes its format."""

__lazy_modules__ = ["glt_jax.datasets"]

import json
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from glt_jax.data.geometry import OFF_SITE, Geometry
from glt_jax.data.names import format_names, normalize_name
from glt_jax.datasets import metec
from glt_jax.errors import InputError
from glt_jax.ingest.units import split_unit

log = logging.getLogger(__name__)

_MAX_SOURCES = 64
_MAX_EXTENT = 20_000.0  # m
# The WGS 84 ellipsoid.
_EQUATORIAL_RADIUS = 6_378_137.0  # m
_SQUARED_ECCENTRICITY = 6.69438e-3
_RANGES = {
    "latitude": (-90, 90),
    "longitude": (-180, 180),
    "east": (-1e8, 1e8),
    "north": (-1e8, 1e8),
    "height": (0, 300),
    "elevation": (-500, 6000),
    "temperature": (-60, 60),
    "vane_offset": (-360, 360),
}
_OPTIONAL_NUMBERS = ("latitude", "longitude", "elevation", "temperature", "vane_offset")
_SITE_KEYS = ("name", "sensors", "sources", "class_rates", *_OPTIONAL_NUMBERS)


class _Point(NamedTuple):
    """A sensor or a source. ``coordinates`` are its two horizontal ones and its height."""

    name: str
    column: str
    coordinates: list[float]


def read_geometry(setting: str, columns: Sequence[str]) -> Geometry:
    """Reads a geometry, and converts it to local metres.

    Args:
        setting: ``data.geometry``: the path of a JSON file, or "metec:site".
        columns: The model's concentration columns. Sensors of other columns are omitted.

    Raises:
        InputError: The file is missing or malformed, or lacks one of ``columns``.
    """
    path = metec.fetch_site() if setting == metec.SITE_NAME else Path(setting).expanduser()
    try:
        site = json.loads(path.read_bytes())
        if setting == metec.SITE_NAME and list(columns) == [metec.PEAK_COLUMN]:
            site["sensors"] = [sensor | {"column": metec.PEAK_COLUMN} for sensor in site["sensors"]]
        geometry = _parse_site(site, columns)
    except InputError as error:
        raise InputError(f"data.geometry={setting}: {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read data.geometry={setting}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"data.geometry={setting} is not valid JSON: {error}.") from None
    return geometry


def _parse_site(site: Any, columns: Sequence[str]) -> Geometry:
    if not isinstance(site, dict):
        raise InputError("The file must hold an object with 'sensors' and 'sources'.")
    if unknown_keys := [key for key in site if key not in _SITE_KEYS]:
        raise InputError(
            f"Unknown key {format_names(unknown_keys)}. The keys are {format_names(_SITE_KEYS)}."
        )
    sensor_items, source_items = _get_items(site, "sensors"), _get_items(site, "sources")
    is_local = "east" in sensor_items[0] or "north" in sensor_items[0]
    axes = ("east", "north") if is_local else ("longitude", "latitude")
    sensors, channels = _match_sensors(_parse_points(sensor_items, "sensor", axes), columns)
    sources = _parse_points(source_items, "source", axes)
    if len(sources) > _MAX_SOURCES:
        raise InputError(f"{len(sources)} sources are over the limit of {_MAX_SOURCES}.")
    if any(normalize_name(source.name) == normalize_name(OFF_SITE) for source in sources):
        raise InputError(f"The source name {OFF_SITE!r} is reserved. Rename that source.")

    options = {
        key: _parse_number(site, key, "The site") for key in _OPTIONAL_NUMBERS if key in site
    }
    if ("latitude" in options) != ("longitude" in options):
        raise InputError("The site needs both 'latitude' and 'longitude', or neither.")
    if "elevation" not in options:
        log.info("data.geometry has no 'elevation', so rates assume air at sea level.")
    positions = np.array([point.coordinates for point in sensors + sources])
    if not is_local:
        longitude, latitude = sensors[0].coordinates[:2]
        options |= {"latitude": latitude, "longitude": longitude}
        positions[:, :2] = _project_degrees(positions[:, :2], longitude, latitude)
        positions[:, :2] -= positions[: len(sensors), :2].mean(axis=0)
    distances = np.hypot(*(positions[:, :2] - np.median(positions[:, :2], axis=0)).T)
    if distances.max() > _MAX_EXTENT:
        raise InputError(
            f"{(sensors + sources)[distances.argmax()].name!r} is {distances.max() / 1000:,.0f} km "
            f"from the site's centre. Check its {axes[0]!r} and {axes[1]!r}."
        )
    return Geometry(
        sensor_names=tuple(sensor.name for sensor in sensors),
        sensor_positions=positions[: len(sensors)],
        sensor_channels=np.array(channels),
        source_names=tuple(source.name for source in sources),
        source_positions=positions[len(sensors) :],
        class_rates=_parse_class_rates(site.get("class_rates", {})),
        **options,
    )


def _get_items(site: dict[str, Any], key: str) -> list[dict[str, Any]]:
    items = site.get(key)
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        raise InputError(f"{key!r} must be a non-empty list of objects.")
    return items


def _parse_points(items: list[dict[str, Any]], kind: str, axes: tuple[str, str]) -> list[_Point]:
    points = []
    for number, item in enumerate(items, 1):
        name = item.get("name")
        column = item.get("column", name)
        if not (isinstance(name, str) and name.strip() and isinstance(column, str)):
            raise InputError(f"The 'name' and any 'column' of {kind} {number} must be text.")
        coordinates = [
            _parse_number(item, key, f"The {kind} {name!r}") for key in (*axes, "height")
        ]
        points.append(_Point(name, column, coordinates))
    counts = Counter(normalize_name(point.name) for point in points)
    for point in points:
        if counts[normalize_name(point.name)] > 1:
            raise InputError(f"Two {kind}s have the name {point.name!r}. Rename one.")
    return points


def _parse_number(item: dict[str, Any], key: str, subject: str) -> float:
    value, (low, high) = item.get(key), _RANGES[key]
    if key not in item:
        raise InputError(f"{subject} has no {key!r}.")
    if not (_is_number(value) and low <= item[key] <= high):
        raise InputError(
            f"{subject} needs a number from {low} to {high} as {key!r}, got {value!r}."
        )
    return float(item[key])


def _parse_class_rates(rates: Any) -> dict[str, float]:
    if not (
        isinstance(rates, dict)
        and all(_is_number(rate) and 0 <= rate < 1e9 for rate in rates.values())
    ):
        raise InputError(
            "'class_rates' must map each leak class to its lowest rate in kg/h, as in "
            f'{{"small": 0, "large": 1}}, got {rates!r}.'
        )
    return rates


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _match_sensors(sensors: list[_Point], columns: Sequence[str]) -> tuple[list[_Point], list[int]]:
    """Returns the sensors of ``columns`` in that order, and each one's index in ``columns``."""
    matched_sensors, channels = [], []
    for channel, column in enumerate(columns):
        spellings = (normalize_name(column), normalize_name(split_unit(column)[0]))
        matches = [sensor for sensor in sensors if normalize_name(sensor.column) in spellings]
        if not matches:
            raise InputError(
                f"No sensor has the name of the concentration column {column!r}. The sensors are "
                f"{format_names([sensor.column for sensor in sensors])}."
            )
        matched_sensors += matches
        channels += [channel] * len(matches)
    return matched_sensors, channels


def _project_degrees(degrees: np.ndarray, longitude: float, latitude: float) -> np.ndarray:
    """Converts longitudes and latitudes, ``[points, 2]``, to metres east and north of an origin."""
    angles = np.radians((degrees - [longitude, latitude] + 180) % 360 - 180)
    curvature = 1 - _SQUARED_ECCENTRICITY * np.sin(np.radians(latitude)) ** 2
    parallel_radius = _EQUATORIAL_RADIUS * np.cos(np.radians(latitude)) / curvature**0.5
    meridian_radius = _EQUATORIAL_RADIUS * (1 - _SQUARED_ECCENTRICITY) / curvature**1.5
    return np.asarray(angles * [parallel_radius, meridian_radius])
