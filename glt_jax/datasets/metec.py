"""Controlled methane releases at Colorado State University's METEC site, spring 2022.

Published by Daniels, Jia and Hammerling (2024), doi:10.1525/elementa.2023.00110,
in MIT-licensed repositories. The centre metered the releases.
"""

__lazy_modules__ = ["pooch", "rdata"]

import os
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pooch
import rdata

from glt_jax.data.writing import write_csv
from glt_jax.errors import InputError
from glt_jax.files import open_atomic, write_json


class _UpstreamFile(NamedTuple):
    """A published file, pinned to a commit and to its contents."""

    relative_url: str
    sha256: str


DATASET_NAMES = ("week", "month")
SITE_NAME = "metec:site"
PEAK_COLUMN = "ch4"  # The month's maximum over the sensors.
_BASE_URL = "https://raw.githubusercontent.com/wsdaniels/"
_DURATIONS_DIRECTORY = "CMS-durations/d53c35a28ca80ed8a4550e52b1072c1dfca2cb3e/input_data/"
_DLQ_DIRECTORY = "DLQ/9024cc18a9e7dc49c9eff6bc268493ca931e7d0c/"
_UPSTREAM_FILES = {
    "week": _UpstreamFile(
        _DURATIONS_DIRECTORY + "ADED2022_forward_model_output_SAMPLE.RData",
        "6001bd99acdca2ed66eba5da4da1c259c63df0a921019d77b3611101f6d37b9f",
    ),
    "month": _UpstreamFile(
        _DLQ_DIRECTORY + "output_data/DLQ_output.RData",
        "c96ee8ecf86a673f9fb3b8743ff89aeaf11aecd24b74bc79dea778edff43e8a6",
    ),
    "releases": _UpstreamFile(
        _DURATIONS_DIRECTORY + "ADED2022_leak_data.csv",
        "20792a9b8c318ff3490c47f8e071b2dd22c69caeb5ce3356a4a6f6298e048b6a",
    ),
    "sensors": _UpstreamFile(
        _DLQ_DIRECTORY + "input_data/sensor_locations.csv",
        "4f0582aefb3a511f9c8386d4ec3cc9b62ac249e06521c0723ea218cecc732812",
    ),
    "sources": _UpstreamFile(
        _DLQ_DIRECTORY + "input_data/source_locations.csv",
        "0188acddc8de1a988ccd297e8b7077cbf42d20d75c616d9db6cf69109bfc42cf",
    ),
}
_ELEVATION = 1550  # m, approximate. The published files do not state it.
_SOURCES_BY_GROUP = {
    "4T": "Tank",
    "4W": "Wellhead.West",
    "4S": "Separator.West",
    "5W": "Wellhead.East",
    "5S": "Separator.East",
}
_DOWNLOAD_RETRY_COUNT = 3  # pooch waits 1, 2 and 3 s before them.
_LARGE_LEAK_RATE = 1.0  # kg/h
# An interval with strong plumes and no logged release. It was chosen after seeing the data.
_UNLABELLED_START = pd.Timestamp("2022-05-11 03:00Z")
_UNLABELLED_END = pd.Timestamp("2022-05-11 15:00Z")


def fetch_dataset(name: str) -> Path:
    """Returns the path of a dataset's CSV file, from ``GLT_DATA_DIR``, the cache or a download.

    Args:
        name: "week" or "month".

    Raises:
        InputError: ``name`` is unknown, a download fails, or a file has the wrong hash.
    """
    if name not in DATASET_NAMES:
        raise InputError(f"Unknown METEC dataset {name!r}. Use metec:week or metec:month.")
    path = _resolve_path(f"{name}.csv")
    if not path.exists():
        table = _build_table(name)
        with open_atomic(path) as file:
            write_csv(table, file)
    return path


def fetch_site() -> Path:
    """Returns the path of the site's geometry, which is built from the published coordinates."""
    path = _resolve_path("geometry.json")
    if not path.exists():
        sensors, sources = (
            pd.read_csv(_retrieve_upstream_file(name)).rename(
                columns={"lat": "latitude", "lon": "longitude"}
            )
            for name in ("sensors", "sources")
        )
        sensors["name"] = "ch4_" + sensors["name"].str.lower()
        points = {"sensors": sensors.to_dict("records"), "sources": sources.to_dict("records")}
        write_json(path, {"elevation": _ELEVATION} | points)
    return path


def read_releases() -> pd.DataFrame:
    """Returns each metered emission point's ``start``, ``end``, ``source`` and ``rate_kg_h``."""
    log = pd.read_csv(_retrieve_upstream_file("releases"))
    releases = {
        "start": pd.to_datetime(log["tc_ExpStartDatetime"]),
        "end": pd.to_datetime(log["tc_ExpEndDatetime"]),
        "source": log["tc_EquipmentGroupID"].map(_SOURCES_BY_GROUP),
        "rate_kg_h": log["tc_C1MassFlow"] / 1000,
    }
    return pd.DataFrame(releases).sort_values("start", ignore_index=True)


def _resolve_path(relative_path: str) -> Path:
    """Returns the file's path in ``GLT_DATA_DIR`` if it exists there, else its cache path."""
    data_directory = os.environ.get("GLT_DATA_DIR")
    if data_directory:
        path = Path(data_directory, "metec", relative_path)
        if path.exists():
            return path
    return Path(pooch.os_cache("glt_jax"), "metec", relative_path)


def _retrieve_upstream_file(name: str) -> str:
    """Returns the path of a verified copy of a published file, and downloads it if necessary."""
    upstream = _UPSTREAM_FILES[name]
    url = _BASE_URL + upstream.relative_url
    path = _resolve_path(f"upstream/{Path(upstream.relative_url).name}")
    if path.exists():
        if pooch.file_hash(str(path)) != upstream.sha256:
            raise InputError(
                f"{path} does not have the expected SHA-256 hash {upstream.sha256}, and was left "
                "unchanged. Move or delete it to download the published file."
            )
        return str(path)
    downloads = pooch.create(
        path.parent,
        base_url="",
        registry={path.name: upstream.sha256},
        urls={path.name: url},
        retry_if_failed=_DOWNLOAD_RETRY_COUNT,
    )
    try:
        return str(downloads.fetch(path.name))
    except OSError as error:
        raise InputError(
            f"Could not download {url} ({type(error).__name__}). Check the connection, "
            "or put the file in $GLT_DATA_DIR/metec/upstream/."
        ) from None
    except ValueError:  # pooch's error for a hash mismatch.
        raise InputError(
            f"The file downloaded from {url} does not have the expected SHA-256 hash "
            f"{upstream.sha256}, and was discarded. Try again, "
            "or put the original file in $GLT_DATA_DIR/metec/upstream/."
        ) from None


def _build_table(name: str) -> pd.DataFrame:
    """Builds the table of "week" or "month" from the published files."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # R's time classes load as plain seconds.
        published: Any = rdata.read_rds(_retrieve_upstream_file(name))
    if name == "week":
        unix_seconds = published["times"]
        columns = {f"ch4_{sensor.lower()}": values for sensor, values in published["obs"].items()}
    else:
        unix_seconds = published["event.mask"]["time"]
        columns = {PEAK_COLUMN: published["max.obs"]}
    columns["wind_speed"] = published["WS"]
    # The published direction is the downwind one, in radians anticlockwise from east.
    columns["wind_direction"] = (270 - np.degrees(published["WD"])) % 360
    with np.errstate(invalid="ignore"):  # R's NA is a signalling NaN.
        table = pd.DataFrame(
            {column: np.asarray(values, float).round(4) for column, values in columns.items()}
        )
    times = pd.to_datetime(np.asarray(unix_seconds), unit="s", utc=True)
    table.insert(0, "time", times)
    return table.assign(label=_compute_labels(times))


def _compute_labels(times: pd.DatetimeIndex) -> pd.Series:
    """Labels each time by the total metered rate: 0 for no release, 1 for small, 2 for large."""
    total_rate = np.zeros(len(times))
    for start, end, _, rate in read_releases().itertuples(index=False):
        total_rate[(times >= start) & (times <= end)] += rate
    labels = np.select([total_rate >= _LARGE_LEAK_RATE, total_rate > 0], [2, 1], default=0)
    is_unlabelled = (times >= _UNLABELLED_START) & (times < _UNLABELLED_END)
    return pd.Series(labels, dtype="Int64").mask(is_unlabelled)
