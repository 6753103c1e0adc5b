"""Lays out the site's sensors and sources for the SVG map of ``period.html.jinja``."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.transforms import Bbox

from glt_jax.data.geometry import Geometry

# Lengths are in the SVG's units, where the font size is 12.
_WIDTH = 400
_MAX_HEIGHT = 400
_MARGIN = 48
_SENSOR_RADIUS = 4
_MIN_SOURCE_RADIUS, _MAX_SOURCE_RADIUS = 5, 16
_CHARACTER_WIDTH, _LINE_HEIGHT = 7, 14
_MAX_LABEL_LENGTH = 18
_MIN_EXTENT_METRES = 10


class Marker(NamedTuple):
    """A sensor or a source. ``label`` is empty if there is no free space for it."""

    name: str
    is_source: bool
    x: float
    y: float
    radius: float
    label: str = ""
    label_x: float = 0
    label_y: float = 0


class SiteMap(NamedTuple):
    """The map's size and markers, and its scale bar's length in metres and in the SVG's units."""

    width: int
    height: int
    markers: list[Marker]
    scale_metres: float
    scale_length: float


def build_site_map(geometry: Geometry, masses: Mapping[str, float]) -> SiteMap:
    """Projects the site with north up, and with one scale for both axes.

    Args:
        geometry: The sensors and sources.
        masses: The kg that some of the sources emitted. A marker's area grows with it.
    """
    sources = dict(zip(geometry.source_names, geometry.source_positions[:, :2], strict=True))
    sensors = list(zip(geometry.sensor_names, geometry.sensor_positions[:, :2], strict=True))
    positions = np.concatenate([geometry.source_positions, geometry.sensor_positions])[:, :2]
    centre = (positions.min(axis=0) + positions.max(axis=0)) / 2
    extent = np.maximum(np.ptp(positions, axis=0), _MIN_EXTENT_METRES)
    scale = float(((np.array([_WIDTH, _MAX_HEIGHT]) - 2 * _MARGIN) / extent).min())
    height = round(extent[1] * scale) + 2 * _MARGIN

    def project(position: np.ndarray) -> tuple[float, float]:
        east, north = (position - centre) * scale
        return round(_WIDTH / 2 + east, 1), round(height / 2 - north, 1)

    max_mass = max(masses.values(), default=0) or 1
    markers = []
    for name in sorted(sources, key=lambda name: -masses.get(name, 0)):
        radius = _MAX_SOURCE_RADIUS * math.sqrt(masses.get(name, 0) / max_mass)
        radius = max(radius, _MIN_SOURCE_RADIUS)
        markers.append(Marker(name, True, *project(sources[name]), round(radius, 1)))
    for name, position in sensors:
        markers.append(Marker(name, False, *project(position), _SENSOR_RADIUS))
    scale_metres = 10.0 ** math.floor(math.log10(_WIDTH / 2 / scale))
    return SiteMap(_WIDTH, height, _add_labels(markers), scale_metres, scale_metres * scale)


def _add_labels(markers: list[Marker]) -> list[Marker]:
    """Puts each label on the first side of its marker where it covers no marker or label."""
    occupied = [_make_box(marker.x, marker.y, marker.radius, marker.radius) for marker in markers]
    labelled_markers = []
    for marker in markers:
        label = marker.name
        if len(label) > _MAX_LABEL_LENGTH:
            label = f"{label[: _MAX_LABEL_LENGTH - 1]}\N{HORIZONTAL ELLIPSIS}"
        half_width, half_height = len(label) * _CHARACTER_WIDTH / 2, _LINE_HEIGHT / 2
        x_offset, y_offset = marker.radius + half_width + 2, marker.radius + half_height + 2
        for x_shift, y_shift in [(0, -y_offset), (0, y_offset), (x_offset, 0), (-x_offset, 0)]:
            x = min(max(marker.x + x_shift, half_width), _WIDTH - half_width)
            y = marker.y + y_shift
            box = _make_box(x, y, half_width, half_height)
            if not box.count_overlaps(occupied):
                occupied.append(box)
                marker = marker._replace(label=label, label_x=round(x, 1), label_y=round(y, 1))
                break
        labelled_markers.append(marker)
    return labelled_markers


def _make_box(x: float, y: float, half_width: float, half_height: float) -> Bbox:
    return Bbox.from_extents(x - half_width, y - half_height, x + half_width, y + half_height)
