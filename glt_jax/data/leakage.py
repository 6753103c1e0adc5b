"""Detects target leakage: inputs from which the label can be read directly."""

import numpy as np

from glt_jax.data.series import Series
from glt_jax.errors import InputError

_MIN_BALANCED_ACCURACY = 0.995


def check_target_leakage(series: Series, train_indices: np.ndarray) -> list[str]:
    """Finds the inputs, other than gas sensors, on which one threshold separates a class.

    Args:
        series: The data set.
        train_indices: The indices of the training rows, ``[rows]``.

    Returns:
        A warning message for each such input.

    Raises:
        InputError: Such an input has no more distinct values than there are classes. It is then a
            copy of the label, such as the leak valve's state, and the model would use nothing else.
    """
    labelled_indices = train_indices[series.labels[train_indices] >= 0]
    labels = series.labels[labelled_indices]
    class_indices = np.unique(labels)
    if len(class_indices) < 2:
        return []

    roles = series.roles
    messages = []
    for channel_index in range(len(roles.concentration), len(roles.channels)):
        values = series.values[labelled_indices, channel_index]
        is_valid = ~np.isnan(values)
        distinct_values, ranks = np.unique(values[is_valid], return_inverse=True)
        if not any(
            _is_separable(ranks, labels[is_valid] == class_index, len(distinct_values))
            for class_index in class_indices
        ):
            continue
        name = roles.channels[channel_index]
        problem = f"The input {name!r} reproduces the label on the training rows."
        if len(distinct_values) <= len(class_indices):
            raise InputError(
                f"{problem} A model trained on it would not detect real leaks. Remove it from its "
                "role, as in --config.data.valve= or --config.data.covariates=OTHERS."
            )
        messages.append(f"{problem} Unless it is measured in real time, remove it from its role.")
    return messages


def _is_separable(ranks: np.ndarray, is_in_class: np.ndarray, rank_count: int) -> bool:
    """Whether some threshold on ``ranks`` predicts the class with `_MIN_BALANCED_ACCURACY`."""
    if is_in_class.all() or not is_in_class.any():
        return False

    def compute_cdf(mask: np.ndarray) -> np.ndarray:
        return np.asarray(np.bincount(ranks[mask], minlength=rank_count).cumsum() / mask.sum())

    # The Kolmogorov-Smirnov statistic is twice the best balanced accuracy, minus 1.
    ks_statistic = np.abs(compute_cdf(is_in_class) - compute_cdf(~is_in_class)).max()
    return bool(ks_statistic > 2 * _MIN_BALANCED_ACCURACY - 1)
