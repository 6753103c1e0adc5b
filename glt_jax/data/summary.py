"""A text summary of a data set and its split."""

import dataclasses
from collections import Counter

import numpy as np

from glt_jax.data.grid import format_step
from glt_jax.data.series import Series
from glt_jax.data.splits import Split

_MAX_CAUSE_COUNT = 5
_MAX_CAUSE_LENGTH = 30


def format_missing_counts(causes: Counter[str]) -> str:
    """Formats the total number of missing values, and the counts of the most common causes."""
    counts_text = ", ".join(
        f"{count:,} {cause[:_MAX_CAUSE_LENGTH]}"
        for cause, count in causes.most_common(_MAX_CAUSE_COUNT)
    )
    return f"{causes.total():,} missing: {counts_text}"


def format_dataset_summary(series: Series, split: Split) -> str:
    """Describes the time range, each column's roles and missing values, and each set's events."""
    lines = [format_time_range(series), *format_columns(series), *_format_split(series, split)]
    return "\n".join(lines)


def format_time_range(series: Series) -> str:
    """Describes the number of rows, their span and their step."""
    first_time, last_time = series.times[[0, -1]].astype("M8[s]")
    suffix = "Z" if series.has_timezone else ""
    text = (
        f"Read {len(series):,} rows, {first_time}{suffix} to {last_time}{suffix}, "
        f"every {format_step(series.step)}"
    )
    segment_count = int((series.contiguous_row_count == 1).sum())
    if segment_count > 1:
        text += f", in {segment_count:,} contiguous segments"
    return f"{text}."


def format_columns(series: Series) -> list[str]:
    """Returns one line for each channel: its roles, its unit and its missing values."""
    columns_by_role = dataclasses.asdict(series.roles)
    name_width = max(map(len, series.roles.channels))
    lines = []
    for name in series.roles.channels:
        role_names = [role for role, columns in columns_by_role.items() if name in columns]
        line = f"  {name:<{name_width}}  {', '.join(role_names)}"
        if series.unit and name in series.roles.concentration:
            line += f" in {series.unit}"
        if series.missing_counts[name]:
            line += f"; {format_missing_counts(series.missing_counts[name])}"
        lines.append(line)
    return lines


def _format_split(series: Series, split: Split) -> list[str]:
    """Returns one line for each set, then one for each class that some set lacks."""
    lines = []
    event_counts_by_set = {}
    for set_name, end_indices in split._asdict().items():
        event_counts = _count_events(series, end_indices)
        event_counts_by_set[set_name] = event_counts
        line = f"  {set_name:<10} {len(end_indices):>9,} windows"
        if event_counts:
            items = [f"{name}: {count}" for name, count in sorted(event_counts.items())]
            line += f"; events by class {', '.join(items)}"
        lines.append(line)

    for class_name in series.classes:
        set_names = [name for name, counts in event_counts_by_set.items() if not counts[class_name]]
        if not set_names:
            continue
        if "train" in set_names:
            consequence = "The model cannot learn it, and any test row of it counts as an error."
        else:
            consequence = "The scores there do not measure it."
        lines.append(
            f"Class {class_name!r} is absent from {' and '.join(set_names)}. {consequence}"
        )
    return lines


def _count_events(series: Series, end_indices: np.ndarray) -> dict[str, int]:
    """Counts the runs of equal labels of each class, ignoring unlabelled rows."""
    labels = series.labels[end_indices]
    labels = labels[labels >= 0]
    event_labels = labels[np.diff(labels, prepend=-1) != 0]
    return {name: int((event_labels == index).sum()) for index, name in enumerate(series.classes)}
