"""The columns of score tables. Each constant maps column headings to score keys."""

from collections.abc import Mapping
from typing import cast

from glt_jax.evaluation.results import MethodScores

ScoreRow = dict[str, float | None]  # One method's scores, by column heading.

CLASS_COLUMNS = {
    "accuracy": "accuracy",
    "precision": "precision",
    "recall": "recall",
    "F1": "f1",
    "leak F1": "leak_f1",
}
ALARM_CLASS_COLUMNS = {"F1 with alarm class": "f1_with_alarm_class"}
FORECAST_COLUMNS = {"MSE": "mse", "MAE": "mae", "MAPE %": "mape", "R2": "r2"}
INTERVAL_COLUMNS = {"interval coverage": "interval_coverage"}
EVENT_COLUMNS = {
    "leaks": "leaks",
    "detected": "detected",
    "mean delay, min": "mean_delay_minutes",
    "false alarms": "false_alarms",
    "a month": "false_alarms_per_month",
    "normal time in alarm": "normal_time_in_alarm",
}


def select_scores(scores: MethodScores, columns: Mapping[str, str]) -> ScoreRow:
    """Returns those of ``columns`` that are present in ``scores`` or in its event scores."""
    values: dict[str, object] = {**scores, **scores.get("events", {})}
    row = {heading: values[key] for heading, key in columns.items() if key in values}
    return cast(ScoreRow, row)  # Columns name only scalar scores.


def format_number(value: float | None) -> str:
    """Formats a score to about three or four significant digits, or None as a dash."""
    if value is None:
        return "-"
    if value == int(value) or abs(value) >= 1000:
        return f"{value:,.0f}"
    if 0.001 <= abs(value) < 0.01 or 0.99 < value < 1:
        return f"{value:.4f}"
    if 0.01 <= abs(value) < 10:
        return f"{value:.3f}"
    return f"{value:#.4g}"
