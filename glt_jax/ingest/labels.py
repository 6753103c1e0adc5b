"""Parses class labels from a column of numbers or names, or from a file of events."""

from pathlib import Path

import numpy as np
import pandas as pd

from glt_jax.config import DataConfig
from glt_jax.data.names import format_names, normalize_name
from glt_jax.errors import InputError
from glt_jax.ingest.clock_changes import resolve_local_times
from glt_jax.ingest.columns import match_columns
from glt_jax.ingest.dialect import CellDialect, round_to_float32
from glt_jax.ingest.headers import HeaderQuery
from glt_jax.ingest.numbers import convert_to_text
from glt_jax.ingest.sources import read_document
from glt_jax.ingest.text import EXTRA_CELLS, TRUNCATED
from glt_jax.ingest.timestamps import parse_timestamps

MAX_CLASSES = 32
# In the form that normalize_name returns, in which a hyphen is "_".
_MISSING_LABEL_NAMES = {
    *("", "_", "?", "na", "n/a", "nan", "null", "unknown"),
    *("#n/a", "#value!", "#ref!", "#div/0!", "#name?", "#num!", "#null!"),
    *("formula_with_no_stored_value", "fill_value"),
    # The system states that a PI historian writes in place of any tag's value.
    *("bad_input", "i/o_timeout", "no_data", "shutdown", "comm_fail", "scan_off", "intf_shut"),
    *("pt_created", "configure", "calc_failed", "calc_off", "arc_off_line", "not_connect"),
    *("no_sample", "no_result", "bad_output", "set_to_bad", "out_of_serv", "invalid_data"),
    *("access_denied", "over_range", "under_range"),
}
_BOOLEAN_LABELS = {"true": "1", "false": "0"}


class LabelEncoder:
    """Numbers classes in order of first appearance, across files, ignoring case and spacing."""

    def __init__(self) -> None:
        self.class_names: list[str] = []

    def encode_name(self, name: str) -> int:
        """Returns the index of the class ``name``, and adds the class if it is new."""
        for index, class_name in enumerate(self.class_names):
            if normalize_name(class_name) == normalize_name(name):
                return index
        if len(self.class_names) == MAX_CLASSES:
            raise InputError(
                f"The labels have over {MAX_CLASSES} classes: "
                f"{format_names(self.class_names, max_count=5)}. Check that data.label names the "
                "correct column."
            )
        self.class_names.append(name)
        return len(self.class_names) - 1

    def encode_column(self, cells: pd.Series, sentinels: frozenset[float]) -> np.ndarray:
        """Returns each cell's class index as a float, with NaN for a missing label, ``[rows]``."""
        text_indices, distinct_texts = pd.factorize(convert_to_text(cells))
        class_indices = np.full(len(distinct_texts), np.nan)
        for text_index, text in enumerate(distinct_texts):
            name = _parse_class_name(text.strip('"'), sentinels)
            if name is not None:
                class_indices[text_index] = self.encode_name(name)
        return class_indices[text_indices]


def _parse_class_name(text: str, sentinels: frozenset[float]) -> str | None:
    """Returns None for a missing label. ``1``, ``1.0``, ``1,0`` and ``true`` all become "1"."""
    if normalize_name(text) in _MISSING_LABEL_NAMES:
        return None
    try:
        number = float(_BOOLEAN_LABELS.get(text.lower(), text).replace(",", "."))
    except ValueError:
        return text
    return None if round_to_float32(number) in sentinels else f"{number:.15g}"


def read_event_labels(
    times: np.ndarray, has_timezone: bool, encoder: LabelEncoder, config: DataConfig
) -> np.ndarray:
    """Labels timestamps from the file ``data.events``. An event includes its start and its end.

    Args:
        times: Ascending timestamps as ``datetime64[us]``, ``[steps]``.
        has_timezone: Whether ``times`` are in UTC. The events must then have a time zone too.
        encoder: Assigns the class indices, and gains any new classes.
        config: The data settings.

    Returns:
        Class indices as floats, ``[steps]``. Timestamps outside every event have the normal class,
        and those in an event whose label is missing are NaN.
    """
    try:
        events = _read_events(config)
        start_times, end_times = _parse_event_times(events, has_timezone, config)
    except InputError as error:
        raise InputError(f"data.events, {config.events}: {error}") from None

    label_columns = match_columns(config.get_columns("label") or "label", list(events.columns))
    label_cells = events[label_columns[0]] if label_columns else pd.Series("1", events.index)
    event_labels = encoder.encode_column(label_cells, CellDialect.from_config(config).sentinels)
    labels = np.full(len(times), float(encoder.encode_name(config.normal or "0")))
    for start_time, end_time, label in zip(start_times, end_times, event_labels, strict=True):
        start_index = np.searchsorted(times, start_time)
        stop_index = np.searchsorted(times, end_time, side="right")
        labels[start_index:stop_index] = label
    return labels


def _read_events(config: DataConfig) -> pd.DataFrame:
    """Returns the rows of ``data.events`` that have content. No event may be skipped."""
    document = read_document(Path(config.events).expanduser(), config, HeaderQuery("start,end"))
    malformed_causes = set(document.skipped.counts) & {EXTRA_CELLS, TRUNCATED}
    if malformed_causes:
        raise InputError(f"Some lines are malformed: {document.skipped.format(malformed_causes)}.")
    events = pd.concat([table.cells for table in document.tables])
    has_content = (events.apply(convert_to_text) != "").any(axis=1)
    return events[has_content].reset_index(drop=True)


def _parse_event_times(
    events: pd.DataFrame, has_timezone: bool, config: DataConfig
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the start times and the end times as ``datetime64[us]``, each ``[events]``."""
    columns = list(events.columns)
    start_cells = events[match_columns("start", columns)[0]]
    end_cells = events[match_columns("end", columns)[0]]
    # Interleaved, the timestamps ascend as a recording's do, which resolves clock changes.
    interleaved = pd.concat([start_cells, end_cells]).sort_index(kind="stable")
    timestamps = parse_timestamps(
        interleaved.reset_index(drop=True), CellDialect.from_config(config)
    )
    integer_times, is_utc = resolve_local_times(timestamps)
    times = integer_times.view("M8[us]")
    if np.isnat(times).any():
        cell = interleaved.iloc[np.argmax(np.isnat(times))]
        raise InputError(f"{cell!r} is not a date and time. Correct it, or set data.time_format.")
    if len(times) and is_utc != has_timezone:
        raise InputError("Only one of this file and the data has a time zone. Set data.timezone.")
    start_times = times[0::2]
    end_times = times[1::2]
    is_ordered = start_times <= end_times
    if not is_ordered.all():
        raise InputError(f"Event {np.argmin(is_ordered) + 1} must have an end after its start.")
    return start_times, end_times
