"""Converts NumPy or JAX arrays to a data frame, which the reader then parses like any other."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from glt_jax.config import DataConfig
from glt_jax.data.grid import format_step
from glt_jax.data.names import format_names
from glt_jax.data.roles import Roles
from glt_jax.errors import InputError
from glt_jax.ingest.columns import find_columns

log = logging.getLogger(__name__)

type Arrays = np.ndarray | Mapping[str, Any]


def is_array_source(source: object) -> bool:
    """Returns whether ``source`` is an array, or a mapping from column names to arrays."""
    return isinstance(source, Mapping) or hasattr(source, "__array_namespace__")


def convert_arrays(
    arrays: Arrays, config: DataConfig, roles: Roles | None, step: int | None
) -> pd.DataFrame:
    """Builds a data frame with a time column.

    Args:
        arrays: Named columns, as a mapping or a structured array, each ``[rows]``. Or one array
            without names: ``[rows, channels]`` in the order of ``roles.channels``, or ``[rows]``
            if the concentration is the only channel.
        config: The data settings.
        roles: A trained model's input columns, or None.
        step: The time step in microseconds, if it is known. Rows without timestamps are
            consecutive steps from 1970-01-01 UTC.
    """
    columns = _split_columns(arrays, config, roles)
    shapes = {name: column.shape for name, column in columns.items()}
    if len(set(shapes.values())) != 1 or any(len(shape) != 1 for shape in shapes.values()):
        raise InputError(f"The columns of data must all have one shape, [rows], got {shapes}.")
    frame = pd.DataFrame({name: _convert_byte_order(array) for name, array in columns.items()})
    time_name = config.get_columns("time")
    # The reader reports timestamps that are under another name than data.time.
    has_datetimes = any(pd.api.types.is_datetime64_any_dtype(dtype) for dtype in frame.dtypes)
    if has_datetimes or find_columns(time_name, list(columns)):
        return frame
    if not step:
        raise InputError(
            f"data has no column {time_name!r} for data.time. Add it, or set data.step, such as "
            "'1min', if the rows are consecutive time steps."
        )
    log.info("No column %r, so the rows are taken to be %s apart.", time_name, format_step(step))
    frame[time_name] = pd.to_datetime(np.arange(len(frame)) * step, unit="us", utc=True)
    return frame


def _convert_byte_order(array: np.ndarray) -> np.ndarray:
    """pandas needs the native byte order, and NetCDF files, for example, are big-endian."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())


def _split_columns(
    arrays: Arrays, config: DataConfig, roles: Roles | None
) -> dict[str, np.ndarray]:
    if isinstance(arrays, Mapping):
        return {str(name): np.asanyarray(column) for name, column in arrays.items()}
    array = np.asanyarray(arrays)  # A masked array keeps its mask.
    if array.dtype.names:
        return {name: array[name] for name in array.dtype.names}
    names = roles.channels if roles else (config.get_columns("concentration"),)
    table = array[:, None] if array.ndim == 1 else array
    if table.shape[1:] != (len(names),):
        raise InputError(
            f"An array without column names must have the shape [rows, {len(names)}], for "
            f"{format_names(names)}, got {array.shape}. Name the columns, as in "
            "dict(zip(names, array.T))."
        )
    return dict(zip(names, table.T, strict=True))
