"""The paper's scores, Eq. 16 to 22. A score that is undefined is None."""

from collections.abc import Sequence

import numpy as np

from glt_jax.evaluation.results import ClassScores, DetectionScores, ForecastScores

NORMAL_CLASS = slice(0, 1)
LEAK_CLASSES = slice(1, None)


def compute_confusion_matrix(
    true_labels: np.ndarray, predicted_labels: np.ndarray, class_count: int
) -> np.ndarray:
    """Counts the labelled rows by true and predicted class.

    Args:
        true_labels: Class indices, ``[rows]``. Rows with a negative index are excluded.
        predicted_labels: Class indices, ``[rows]``.
        class_count: The number of classes.

    Returns:
        Row counts, ``[true class, predicted class]``.
    """
    is_labelled = true_labels >= 0
    flat_indices = (
        true_labels[is_labelled].astype(np.int64) * class_count + predicted_labels[is_labelled]
    )
    return np.bincount(flat_indices, minlength=class_count**2).reshape(class_count, class_count)


def compute_macro_f1(confusion: np.ndarray) -> np.ndarray:
    """Computes the mean of Eq. 19 over the classes that occur or are predicted.

    Args:
        confusion: Row counts, ``[..., true class, predicted class]``.

    Returns:
        The macro-F1 of each matrix, ``[...]``.
    """
    denominators = confusion.sum(-1) + confusion.sum(-2)
    f1 = 2 * confusion.diagonal(axis1=-2, axis2=-1) / np.maximum(denominators, 1)
    present_class_count = (denominators > 0).sum(-1)
    return np.asarray(f1.sum(-1) / np.maximum(present_class_count, 1))


def compute_detection_scores(confusion: np.ndarray, positive_classes: slice) -> DetectionScores:
    """Computes Eq. 17 to 19, with ``positive_classes`` merged into one class.

    Args:
        confusion: Row counts, ``[true class, predicted class]``.
        positive_classes: A range of class indices.

    Returns:
        The scores. An undefined precision or recall is 0.
    """
    true_positive_count = confusion[positive_classes, positive_classes].sum()
    true_count = confusion[positive_classes, :].sum()
    predicted_count = confusion[:, positive_classes].sum()
    return {
        "precision": _divide_or_none(true_positive_count, predicted_count) or 0.0,
        "recall": _divide_or_none(true_positive_count, true_count) or 0.0,
        "f1": _divide_or_none(2 * true_positive_count, predicted_count + true_count),
        "rows": int(true_count),
    }


def compute_class_scores(
    true_labels: np.ndarray, predicted_labels: np.ndarray, class_names: Sequence[str]
) -> ClassScores:
    """Computes Eq. 16 to 19 as macro averages and by class, and the F1 of leak against normal.

    Args:
        true_labels: Indices into ``class_names``, negative if unlabelled, ``[rows]``.
        predicted_labels: Indices into ``class_names``, ``[rows]``.
        class_names: The normal class, then the leak classes.

    Returns:
        The scores. They exclude any class that neither occurs nor is predicted.
    """
    confusion = compute_confusion_matrix(true_labels, predicted_labels, len(class_names))
    by_class = {}
    for index, name in enumerate(class_names):
        scores = compute_detection_scores(confusion, slice(index, index + 1))
        if scores["f1"] is not None:
            by_class[name] = scores
    return {
        "accuracy": _divide_or_none(confusion.trace(), confusion.sum()),
        "precision": float(np.mean([scores["precision"] for scores in by_class.values()])),
        "recall": float(np.mean([scores["recall"] for scores in by_class.values()])),
        "f1": float(compute_macro_f1(confusion)),
        "leak_f1": compute_detection_scores(confusion, LEAK_CLASSES)["f1"],
        "by_class": by_class,
        "confusion": {"classes": list(class_names), "true_by_predicted": confusion.tolist()},
    }


def compute_forecast_scores(target: np.ndarray, forecast: np.ndarray) -> ForecastScores:
    """Computes Eq. 20 to 22 and R2.

    Args:
        target: Observed concentrations, ``[rows]``. Rows with NaN are excluded.
        forecast: Predicted concentrations in the same unit, ``[rows]``.

    Returns:
        The scores. MAPE is a percentage, and excludes targets of zero.
    """
    has_target = ~np.isnan(target)
    absolute_error = np.abs(forecast - target)[has_target]
    target = target[has_target]
    is_nonzero = target != 0
    relative_error = np.abs(absolute_error[is_nonzero] / target[is_nonzero])
    residual_sum_of_squares = np.square(absolute_error).sum()
    total_sum_of_squares = 0.0
    if len(target) and np.ptp(target):  # A constant target must give exactly 0, despite rounding.
        total_sum_of_squares = np.square(target - target.mean()).sum()
    return {
        "mse": _divide_or_none(residual_sum_of_squares, len(target)),
        "mae": _divide_or_none(absolute_error.sum(), len(target)),
        "mape": _divide_or_none(100 * relative_error.sum(), is_nonzero.sum()),
        "r2": _divide_or_none(total_sum_of_squares - residual_sum_of_squares, total_sum_of_squares),
        "targets": len(target),
        "mape_zeros_left_out": int((~is_nonzero).sum()),
    }


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None
