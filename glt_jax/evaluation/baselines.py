"""The baseline classifier: thresholds on a rolling statistic of the peak concentration."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from glt_jax.data.series import Series
from glt_jax.evaluation.metrics import compute_confusion_matrix, compute_macro_f1

# The candidate values of `Threshold.kind` and `Threshold.steps`.
_STATISTICS = (("mean", 1), ("mean", 5), ("mean", 20), ("range", 20))
_QUANTILES_PER_CLASS = 512
_SEARCH_ROUNDS = 4


class Threshold(NamedTuple):
    """Classifies a row by the interval that contains its statistic.

    Attributes:
        kind: The rolling statistic of the peak concentration: "mean" or "range".
        steps: The length of the rolling window.
        cuts: The ascending boundaries between intervals, in the data's unit.
        order: The class index of each interval. It has one more element than ``cuts``.
    """

    kind: str
    steps: int
    cuts: list[float]
    order: list[int]

    def __call__(self, series: Series, end_indices: np.ndarray) -> np.ndarray:
        """Returns the predicted class index at each of ``end_indices``."""
        statistic = self.compute_statistic(series, end_indices)
        return np.array(self.order)[np.searchsorted(self.cuts, statistic)]

    def compute_statistic(self, series: Series, end_indices: np.ndarray) -> np.ndarray:
        """Returns the rolling statistic at each of ``end_indices``, in the data's unit."""
        return _compute_rolling_statistic(series, self.kind, self.steps)[end_indices]


def fit_threshold(
    series: Series,
    labels: np.ndarray,
    train_indices: np.ndarray,
    class_count: int,
    history: int,
) -> Threshold:
    """Fits the statistic and the cuts that maximise macro-F1 on the labelled training rows.

    Args:
        series: The sensor readings.
        labels: The class index of each row of ``series``, negative if unlabelled, ``[rows]``.
        train_indices: The rows to fit to, ``[windows]``.
        class_count: The number of classes.
        history: The network's history in steps. No rolling window is longer.

    Returns:
        The threshold with the highest macro-F1.
    """
    labelled_indices = train_indices[labels[train_indices] >= 0]
    true_labels = labels[labelled_indices]
    candidates = []
    for kind, steps in _STATISTICS:
        if steps <= history:
            statistic = _compute_rolling_statistic(series, kind, steps)[labelled_indices]
            cuts, order = _fit_cuts(statistic, true_labels)
            candidates.append(Threshold(kind, steps, cuts, order))

    def compute_f1(threshold: Threshold) -> float:
        predicted_labels = threshold(series, labelled_indices)
        return float(
            compute_macro_f1(compute_confusion_matrix(true_labels, predicted_labels, class_count))
        )

    return max(candidates, key=compute_f1)


def _compute_rolling_statistic(series: Series, kind: str, steps: int) -> np.ndarray:
    rolling = pd.Series(series.peak).rolling(steps, min_periods=1)
    if kind == "mean":
        return rolling.mean().to_numpy()
    return (rolling.max() - rolling.min()).to_numpy()


def _fit_cuts(statistic: np.ndarray, labels: np.ndarray) -> tuple[list[float], list[int]]:
    """Returns a `Threshold`'s ``cuts`` and ``order``, by coordinate ascent on macro-F1."""
    values_by_class = {
        int(label): np.sort(statistic[labels == label]) for label in np.unique(labels)
    }
    medians = {label: np.median(values) for label, values in values_by_class.items()}
    order = sorted(medians, key=lambda label: float(medians[label]))

    # The candidate cuts are the midpoints between the classes' quantiles, and one at either end.
    levels = np.linspace(0, 1, _QUANTILES_PER_CLASS)
    quantiles = np.unique([np.quantile(values, levels) for values in values_by_class.values()])
    midpoints = (quantiles[1:] + quantiles[:-1]) / 2
    candidates = np.concatenate([quantiles[:1] - 1, midpoints, quantiles[-1:]])
    # The number of rows at or below each candidate, [candidates, classes].
    cumulative_counts = np.column_stack(
        [np.searchsorted(values_by_class[label], candidates, "right") for label in order]
    )
    class_totals = np.broadcast_to(cumulative_counts[-1], (len(candidates), 1, len(order)))

    cut_indices = np.searchsorted(candidates, [medians[label] for label in order[:-1]])
    for _ in range(_SEARCH_ROUNDS):
        for coordinate in range(len(cut_indices)):
            proposals = np.repeat(cut_indices[None], len(candidates), axis=0)
            proposals[:, coordinate] = np.arange(len(candidates))
            proposals.sort(axis=1)
            confusions = np.diff(
                cumulative_counts[proposals], axis=1, prepend=0, append=class_totals
            )
            cut_indices = proposals[compute_macro_f1(confusions).argmax()]
    return candidates[cut_indices].tolist(), order
