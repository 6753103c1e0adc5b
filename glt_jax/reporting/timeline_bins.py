"""Reduces a period's rows to the bounded number of bins that ``timeline.js`` draws."""

import math

import numpy as np
import pandas as pd

# The limit applies once to the whole period, and once more to the rows in events.
_MAX_BIN_COUNT = 12_000
_SIGNIFICANT_DIGITS = 4


def build_timeline_bins(rows: pd.DataFrame, step: int) -> dict[str, list[float | None]]:
    """Bins rows to their extremes, so that no peak, event or outage is lost.

    Bins that touch an event are narrower than the others, where the limit allows it.

    Args:
        rows: The columns ``peak``, ``rate``, ``is_event`` and ``is_monitored``, indexed by
            ascending time.
        step: The time step in microseconds.

    Returns:
        Lists with an item for each bin: its ``start`` and ``length`` in steps from the first row,
        the ``low`` and ``high`` peak, the highest ``rate``, and 1 or 0 for whether it has an
        ``event`` or an ``outage``. None is a missing number.
    """
    offsets = ((rows.index - rows.index[0]) // pd.Timedelta(microseconds=step)).to_numpy()
    coarse_length = _choose_bin_length(len(rows))
    coarse_indices = offsets // coarse_length
    is_near_event = np.isin(coarse_indices, coarse_indices[rows.is_event])
    lengths = np.where(is_near_event, _choose_bin_length(is_near_event.sum()), coarse_length)
    columns = rows.assign(offset=offsets, is_outage=~rows.is_monitored)
    bins = columns.groupby(offsets // lengths * lengths).agg(
        start=("offset", "min"),
        last=("offset", "max"),
        low=("peak", "min"),
        high=("peak", "max"),
        rate=("rate", "max"),
        event=("is_event", "max"),
        outage=("is_outage", "max"),
    )
    bins["length"] = bins.pop("last") - bins.start + 1
    integers = {name: bins[name].astype(int).tolist() for name in bins.select_dtypes(exclude=float)}
    return integers | {name: _round_numbers(bins[name]) for name in bins.select_dtypes(float)}


def _choose_bin_length(row_count: int) -> int:
    """Returns a power of two, so that each narrow bin lies inside one wide bin."""
    return 1 << math.ceil(math.log2(max(row_count / _MAX_BIN_COUNT, 1)))


def _round_numbers(values: pd.Series) -> list[float | None]:
    return [
        float(f"{value:.{_SIGNIFICANT_DIGITS}g}") if math.isfinite(value) else None
        for value in values
    ]
