"""Splits a series into training, validation and test sets, chronologically or in blocked folds."""

from typing import NamedTuple

import numpy as np

from glt_jax.config import Config
from glt_jax.data.series import Series
from glt_jax.errors import InputError

_MIN_WINDOW_COUNT = 8
_MIN_FOLD_COUNT = 3


class Split(NamedTuple):
    """For each set, the ascending indices of the rows at which its windows end."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def split_chronologically(series: Series, config: Config) -> Split:
    """Splits the recorded rows 70/10/10, with two gaps of 5%.

    No window contains a row of an earlier set, or a value forward-filled from one.
    """
    history = config.model.history
    min_gap_size = history + config.data.hold
    indices = np.flatnonzero(series.is_recorded)
    gap_size = max(len(indices) // 20, min_gap_size)
    test_size = (len(indices) - 2 * gap_size) // 9  # The validation set has the same size.
    train_size = len(indices) - 2 * (gap_size + test_size)
    if test_size <= _MIN_WINDOW_COUNT or train_size <= history + _MIN_WINDOW_COUNT:
        # Without the gaps, the training set is 7/9 of the rows and each other set is 1/9.
        min_rows_for_train = 9 * (history + _MIN_WINDOW_COUNT + 7) // 7
        min_rows_for_test = 9 * (_MIN_WINDOW_COUNT + 1)
        min_row_count = 2 * min_gap_size + max(min_rows_for_train, min_rows_for_test)
        raise InputError(
            f"There are too few rows: {len(indices):,}. With model.history={history}, training "
            f"needs at least {min_row_count}, and thousands for an accurate model."
        )
    train = indices[:train_size]
    validation = indices[train_size + gap_size :][:test_size]
    test = indices[-test_size:]
    # The targets of a set's last rows are outside the set.
    max_lead = config.model.max_lead
    if test_size - max_lead < _MIN_WINDOW_COUNT:
        name = "horizon" if max_lead == config.model.horizon else "forecast_steps"
        raise InputError(
            f"model.{name}={max_lead} is too long for validation and test sets of {test_size} "
            f"rows. Use at most {test_size - _MIN_WINDOW_COUNT}, or provide more data."
        )
    candidates = Split(train[:-max_lead], validation[:-max_lead], test[:-max_lead])
    return _select_complete_windows(series, config, candidates)


def make_refit_split(series: Series, config: Config, split: Split) -> Split:
    """Trains on every complete window, and validates on both held-out sets of ``split``."""
    is_complete = series.is_recorded & (series.contiguous_row_count >= config.model.history)
    return Split(np.flatnonzero(is_complete), np.union1d(split.validation, split.test), split.test)


def make_blocked_folds(series: Series, config: Config, fold_count: int) -> list[Split]:
    """Divides the recorded rows into equal, contiguous blocks for cross-validation.

    Args:
        series: The data set.
        config: Supplies ``model.history``, ``model.max_lead`` and ``data.hold``.
        fold_count: The number of blocks, at least 3.

    Returns:
        One split per block. It tests on that block, and validates on the block that is
        ``fold_count // 2`` later, cyclically.
    """
    if fold_count < _MIN_FOLD_COUNT:
        raise InputError(f"folds must be at least {_MIN_FOLD_COUNT}, got {fold_count}.")
    indices = np.flatnonzero(series.is_recorded)
    if len(indices) < fold_count * _MIN_WINDOW_COUNT:
        raise InputError(f"There are too few rows, {len(indices):,}, for {fold_count} folds.")
    blocks = np.array_split(indices, fold_count)
    splits = []
    for fold_index, test in enumerate(blocks):
        validation = blocks[(fold_index + fold_count // 2) % fold_count]
        splits.append(_make_purged_split(series, config, indices, validation, test))
    return splits


def make_holdout_split(series: Series, config: Config, test_fraction: float) -> Split:
    """Holds out the last recorded rows for the test.

    Args:
        series: The data set.
        config: Supplies ``model.history``, ``model.max_lead`` and ``data.hold``.
        test_fraction: The fraction of the rows to test on, between 0 and 1.

    Returns:
        A split that validates on the last seventh of the rows before the test set.
    """
    indices = np.flatnonzero(series.is_recorded)
    test_start = round(len(indices) * (1 - test_fraction))
    if not 7 <= test_start < len(indices):
        raise InputError(f"holdout must be between 0 and 1, got {test_fraction}.")
    validation = indices[test_start - test_start // 7 : test_start]
    return _make_purged_split(series, config, indices, validation, indices[test_start:])


def _make_purged_split(
    series: Series, config: Config, indices: np.ndarray, validation: np.ndarray, test: np.ndarray
) -> Split:
    """Keeps all of ``test``, and trains on the ``indices`` that are far from both blocks.

    Windows of different sets share no row, forward-filled value or target.
    """
    margin = config.model.history + config.data.hold + config.model.max_lead

    def exclude_block(candidates: np.ndarray, block: np.ndarray) -> np.ndarray:
        return candidates[(candidates < block[0] - margin) | (candidates > block[-1] + margin)]

    train = exclude_block(exclude_block(indices, test), validation)
    candidates = Split(train, exclude_block(validation, test), test)
    return _select_complete_windows(series, config, candidates)


def _has_simultaneous_recordings(series: Series) -> bool:
    start_indices = series.start_indices[1:]
    return bool((series.times[start_indices] <= series.times[start_indices - 1]).any())


def _purge_shared_times(series: Series, config: Config, candidates: Split) -> Split:
    """Removes the windows that have a timestamp of the test set, or of the validation set."""
    times = series.times.view("i8")
    margin = (config.model.history + config.model.max_lead - 1) * series.step

    def exclude_times(end_indices: np.ndarray, reserved_indices: np.ndarray) -> np.ndarray:
        reserved_times = np.sort(times[reserved_indices])
        start = np.searchsorted(reserved_times, times[end_indices] - margin)
        stop = np.searchsorted(reserved_times, times[end_indices] + margin, side="right")
        return end_indices[start == stop]

    validation = exclude_times(candidates.validation, candidates.test)
    train = exclude_times(exclude_times(candidates.train, candidates.test), validation)
    if min(len(train), len(validation)) < _MIN_WINDOW_COUNT:
        raise InputError(
            "The files cover the same period, so too few windows remain once no timestamp is in "
            "two sets. If they are independent recordings, set --config.data.recordings=separate."
        )
    return Split(train, validation, candidates.test)


def _select_complete_windows(series: Series, config: Config, candidates: Split) -> Split:
    """Keeps the end indices whose windows have ``model.history`` contiguous rows."""
    history = config.model.history
    if config.data.recordings == "join" and _has_simultaneous_recordings(series):
        candidates = _purge_shared_times(series, config, candidates)
    selected = {}
    for set_name, end_indices in candidates._asdict().items():
        selected[set_name] = end_indices[series.contiguous_row_count[end_indices] >= history]
        if len(selected[set_name]) < _MIN_WINDOW_COUNT:
            raise InputError(
                f"The {set_name} set has too few rows that follow model.history={history} steps "
                "without a long gap. If values are written only on change, raise data.hold (now "
                f"{config.data.hold} steps). Otherwise check data.step, or provide more data."
            )
    return Split(**selected)
