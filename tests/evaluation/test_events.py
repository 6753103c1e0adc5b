import numpy as np
import pytest
from scipy import stats

from glt_jax.data.classes import UNLABELLED
from glt_jax.evaluation.events import MICROSECONDS_PER_MINUTE, compute_event_scores


def score_timeline(labels, alarm, segment_starts=(0,)):
    """Each character is a 5-minute step. "?" is an unlabelled row, and "#" an active alarm."""
    return compute_event_scores(
        alarm=np.array([character == "#" for character in alarm]),
        labels=np.array([UNLABELLED if label == "?" else int(label) for label in labels]),
        is_segment_start=np.isin(np.arange(len(labels)), segment_starts),
        has_prediction=np.ones(len(labels), bool),
        class_names=["none", "small", "large"],
        step=5 * MICROSECONDS_PER_MINUTE,
    )


def test_event_scores_match_a_worked_example():
    scores = score_timeline(
        "0011100022220000??000110",
        "#...##...####.#..##.....",
    )
    assert scores["leaks"] == 3
    assert scores["detected"] == 2
    assert scores["detected_share_95"] == pytest.approx(stats.binomtest(2, 3).proportion_ci())
    assert scores["mean_delay_minutes"] == 7.5
    assert scores["longest_delay_minutes"] == 10

    normal_months = 13 * 5 / (30 * 24 * 60)
    assert scores["false_alarms"] == 2
    assert scores["false_alarms_per_month"] == pytest.approx(2 / normal_months)
    assert scores["normal_time_in_alarm"] == pytest.approx(5 / 13)

    by_size = scores["by_size"]
    assert {size: by_size[size]["leaks"] for size in by_size} == {"small": 2, "large": 1}
    assert {size: by_size[size]["detected"] for size in by_size} == {"small": 1, "large": 1}


def test_events_are_split_at_segment_starts():
    scores = score_timeline(
        "0111100",
        "..#####",
        segment_starts=[0, 3, 5],
    )
    assert scores["leaks"] == 2
    assert scores["false_alarms"] == 1
