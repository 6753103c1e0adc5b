import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from glt_jax.config import DataConfig
from glt_jax.data.classes import UNLABELLED
from glt_jax.evaluation.baselines import fit_threshold
from glt_jax.evaluation.metrics import compute_class_scores, compute_forecast_scores
from glt_jax.evaluation.scoring import EvaluationTable
from glt_jax.ingest.reading import read_series


def test_class_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    true_labels = rng.choice([UNLABELLED, 0, 1, 2], 500)
    predicted_labels = rng.choice([0, 1, 3], 500)
    scores = compute_class_scores(true_labels, predicted_labels, list("abcde"))

    is_labelled = true_labels != UNLABELLED
    true_labels = true_labels[is_labelled]
    predicted_labels = predicted_labels[is_labelled]
    precision, recall, f1, _ = metrics.precision_recall_fscore_support(
        true_labels, predicted_labels, average="macro", zero_division=0
    )
    expected = {
        "precision": precision,
        "recall": recall,
        "f1": f1,
        "accuracy": metrics.accuracy_score(true_labels, predicted_labels),
        "leak_f1": metrics.f1_score(true_labels > 0, predicted_labels > 0),
    }
    assert {key: scores[key] for key in expected} == pytest.approx(expected)


def test_forecast_scores_match_scikit_learn():
    target, forecast = np.random.default_rng(0).normal(5, 2, (2, 100))
    scores = compute_forecast_scores(np.append(target, np.nan), np.append(forecast, 1.0))
    expected = {
        "mse": metrics.mean_squared_error(target, forecast),
        "mae": metrics.mean_absolute_error(target, forecast),
        "mape": 100 * metrics.mean_absolute_percentage_error(target, forecast),
        "r2": metrics.r2_score(target, forecast),
    }
    assert {key: scores[key] for key in expected} == pytest.approx(expected)


def test_mape_excludes_and_counts_zero_targets():
    scores = compute_forecast_scores(np.array([0.0, 0.0, 4.0]), np.array([1.0, 1.0, 5.0]))
    assert scores["mape"] == 25
    assert scores["mape_zeros_left_out"] == 2


def test_mape_and_r2_are_undefined_if_every_target_is_zero():
    scores = compute_forecast_scores(np.zeros(3), np.ones(3))
    assert scores["mape"] is None
    assert scores["r2"] is None
    assert scores["mse"] == 1


def test_the_model_and_a_baseline_are_each_scored_with_their_own_alarm():
    labels = np.repeat([0, 1], 5)
    table = pd.DataFrame(
        {
            "scored": True,
            "first": np.arange(10) == 0,
            "truth": labels,
            "size": labels,
            "label": labels,
            "alarm": labels > 0,
            "alarm_class": labels,
            "threshold": labels,
            "threshold_alarm": np.arange(10) >= 7,
        }
    )
    evaluation = EvaluationTable(table, ["normal", "leak"], ["normal", "leak"], step=60_000_000)
    assert evaluation.score_model_classes()["events"]["mean_delay_minutes"] == 0
    assert evaluation.score_baseline_classes("threshold")["events"]["mean_delay_minutes"] == 2


def test_threshold_separates_classes_whose_levels_are_not_in_index_order():
    labels = np.repeat([0, 1, 0, 2, 0], 100)
    noise = np.random.default_rng(0).uniform(-1, 1, len(labels))
    frame = pd.DataFrame(
        {
            "time": pd.date_range("2024-01-01", periods=len(labels), freq="min"),
            "concentration": np.array([2.0, 90.0, 30.0])[labels] + noise,
        }
    )
    series = read_series(frame, DataConfig())
    indices = np.arange(len(labels))
    threshold = fit_threshold(series, labels, indices, class_count=3, history=32)
    np.testing.assert_array_equal(threshold(series, indices), labels)
