"""A run's results as sentences and tables of text, for the terminal and the HTML report."""

import statistics
from typing import NamedTuple

from tabulate import tabulate

from glt_jax.config import MODELS
from glt_jax.evaluation.results import (
    AlarmCalibration,
    CalibrationResults,
    EvaluationScores,
    MethodScores,
    RunMetrics,
)
from glt_jax.reporting.columns import (
    CLASS_COLUMNS,
    EVENT_COLUMNS,
    FORECAST_COLUMNS,
    format_number,
    select_scores,
)

_DAYS_PER_MONTH = 30
# With no event in a duration T, the 95% upper confidence bound on a Poisson rate is about 3 / T.
_ZERO_EVENT_BOUND = 3


class TextTable(NamedTuple):
    """Formatted cells. The first cell of each row is its title."""

    header: list[str]
    rows: list[list[str]]


class ScoreSection(NamedTuple):
    """The formatted scores on one test set.

    Attributes:
        heading: States the window count, the data source and the selected epoch.
        method_tables: The scores by row and any scores by event, with a row for each method, and
            any scores by step.
        leak_size_table: The model's detections by leak size, or None if there is no leak.
        notes: Sentences that qualify the tables.
    """

    heading: str
    method_tables: list[TextTable]
    leak_size_table: TextTable | None
    notes: list[str]


def format_summary(metrics: RunMetrics) -> str:
    """Formats the content of ``metrics.json`` for the terminal."""
    lines = []
    for section in build_score_sections(metrics):
        lines.append(section.heading)
        lines.extend(_format_plain_table(table) for table in section.method_tables)
        lines.extend(section.notes)
    lines.extend(format_calibration_summary(metrics["calibration"]))
    return "\n".join(lines)


def build_score_sections(metrics: RunMetrics) -> list[ScoreSection]:
    """Returns a section for the test set, and one for the synthetic test set if there is one."""

    def build_section(scores: EvaluationScores, source: str) -> ScoreSection:
        return ScoreSection(
            heading=f"Test scores on {scores['windows']:,} windows ({source}), "
            f"at epoch {metrics['best_epoch']}",
            method_tables=_build_method_tables(
                scores, MODELS.get(metrics["model"], metrics["model"])
            ),
            leak_size_table=_build_leak_size_table(scores["model"]),
            notes=_format_score_notes(scores),
        )

    sections = [build_section(metrics["test"], metrics["data"])]
    if "synthetic_test" in metrics:
        source = "synthetic: leaks injected into it"
        sections.append(build_section(metrics["synthetic_test"], source))
    if "refit_windows" in metrics:
        sections[-1].notes.append(
            "These scores are held out: they are from a model of the training part alone. The "
            f"delivered model repeats that training on all {metrics['refit_windows']:,} windows, "
            "and is calibrated on the first model's validation and test predictions."
        )
    return sections


def format_calibration_summary(calibration: CalibrationResults) -> list[str]:
    """Returns sentences on the alarm rule and its validation results, if there is an alarm."""
    alarm = calibration.get("alarm")
    if not alarm:
        return []
    rule = alarm["rule"]
    return [
        f"The alarm turns on after {rule['on_delay']} step(s) with p_leak over {rule['high']}, "
        f"and turns off after {rule['off_delay']} under {rule['low']}.",
        *_format_level_rule(alarm),
        _format_detection_result(alarm),
        *_format_false_alarm_results(alarm),
    ]


def _format_plain_table(table: TextTable) -> str:
    # The header is passed as a row, because tabulate pads a header's columns by two more spaces.
    return tabulate(
        [table.header, *table.rows],
        tablefmt="plain",
        disable_numparse=True,
        colglobalalign="right",
        colalign=["left"],
    )


def _build_method_tables(scores: EvaluationScores, model_title: str) -> list[TextTable]:
    methods = {
        model_title: scores["model"],
        "threshold": scores.get("threshold", {}),
        "persistence": scores["persistence"],
    }
    if "baseline" in scores and scores["baseline"]["name"] != "persistence":
        methods[scores["baseline"]["name"]] = scores["baseline"]
    tables = []
    for columns in (CLASS_COLUMNS | FORECAST_COLUMNS, EVENT_COLUMNS):
        headings = list(select_scores(scores["model"], columns))
        if not headings:
            continue
        rows = []
        for title, method_scores in methods.items():
            if row := select_scores(method_scores, columns):
                rows.append([title, *(format_number(row.get(heading)) for heading in headings)])
        tables.append(TextTable(["", *headings], rows))
    if "by_step" in scores["model"]:
        tables.append(_build_step_table(scores))
    return tables


def _build_step_table(scores: EvaluationScores) -> TextTable:
    """Returns a row for each lead of a multi-step forecast, and their mean."""
    model, baseline = scores["model"]["by_step"], scores["baseline"]["by_step"]
    columns = {
        "MSE": [step["mse"] for step in model],
        "MAE": [step["mae"] for step in model],
        "coverage": [step["interval_coverage"] for step in model],
        "width": [step["interval_median_width"] for step in model],
        "baseline MSE": [step["mse"] for step in baseline],
        "baseline MAE": [step["mae"] for step in baseline],
    }
    rows = [
        [
            str(index + 1),
            *(format_number(values[index]) for values in columns.values()),
            step["name"],
        ]
        for index, step in enumerate(baseline)
    ]
    rows.append(
        ["mean", *(format_number(_compute_mean(values)) for values in columns.values()), ""]
    )
    return TextTable(["steps ahead", *columns, "baseline"], rows)


def _compute_mean(values: list[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return statistics.fmean(defined_values) if defined_values else None


def _build_leak_size_table(scores: MethodScores) -> TextTable | None:
    if "events" not in scores or not scores["events"]["by_size"]:
        return None
    header = ["class of leak", "leaks", "detected", "mean delay, min", "longest, min"]
    rows = [
        [
            size,
            format_number(leak_scores["leaks"]),
            format_number(leak_scores["detected"]),
            format_number(leak_scores["mean_delay_minutes"]),
            format_number(leak_scores["longest_delay_minutes"]),
        ]
        for size, leak_scores in scores["events"]["by_size"].items()
    ]
    return TextTable(header, rows)


def _format_score_notes(scores: EvaluationScores) -> list[str]:
    model_scores = scores["model"]
    notes = []
    if window_count := scores["windows_without_prediction"]:
        notes.append(f"{window_count:,} more windows had no working sensor, and were not scored.")
    if "unit" in scores:
        notes.append(f"Concentrations and MAE are in {scores['unit']}, and MSE in its square.")
    if "f1" in model_scores:
        notes.append("Precision, recall and F1 are means over the classes.")
    if "events" in model_scores and model_scores["events"]["leaks"]:
        lower, upper = model_scores["events"]["detected_share_95"]
        notes.append(
            f"With 95% confidence the model detects {lower:.0%} to {upper:.0%} of such leaks."
        )
    if zero_count := model_scores["mape_zeros_left_out"]:
        notes.append(f"MAPE excludes {zero_count:,} targets of zero.")
    if "baseline" in scores:
        notes.append(f"The best simple forecast in validation was: {scores['baseline']['name']}.")
    coverage = model_scores["interval_coverage"]
    if coverage is not None:
        notes.append(f"The forecast interval covered {coverage:.1%} of the targets.")
    return notes


def _format_level_rule(alarm: AlarmCalibration) -> list[str]:
    if "level_rule" not in alarm:
        return []
    tiers = zip(alarm["level_rule"]["durations"], alarm["level_rule"]["thresholds"], strict=True)
    conditions = [f"{count} over {format_number(threshold)}" for count, threshold in tiers]
    return [f"It also turns on after consecutive readings of one sensor: {', '.join(conditions)}."]


def _format_detection_result(alarm: AlarmCalibration) -> str:
    if not alarm["leaks"]:
        return "The validation set has no leak, so detection is untested on it."
    noun = "injected leak(s)" if alarm["leaks_injected"] else "leak(s)"
    sentence = f"In validation it detected {alarm['detected']} of {alarm['leaks']} {noun}."
    if 2 * alarm["detected"] <= alarm["leaks"]:
        sentence += " Do not rely on it: train for longer, or on more leaks."
    return sentence


def _format_false_alarm_results(alarm: AlarmCalibration) -> list[str]:
    upper_bound = alarm["false_alarms_per_month_at_most"]
    if upper_bound is None:
        return ["The validation set has no normal time, so the false alarm rate is unknown."]
    budget = alarm["budget_per_month"]
    normal_days = _DAYS_PER_MONTH * alarm["normal_months"]
    if upper_bound <= budget:
        verdict = f"within the budget of {budget:g} a month"
    elif alarm["false_alarms"] > budget * alarm["normal_months"]:
        verdict = f"over the budget of {budget:g} a month"
    else:
        verdict = f"the budget of {budget:g} a month is not shown by so little data"
    count_sentence = (
        f"It raised {alarm['false_alarms']} false alarm(s) in {normal_days:.3g} normal days of "
        f"validation: {verdict}."
    )
    bound_sentence = (
        f"The 95% upper confidence bound on that rate is {format_number(upper_bound)} a month."
    )
    if budget and upper_bound > budget:
        required_days = _ZERO_EVENT_BOUND * _DAYS_PER_MONTH / budget
        bound_sentence += (
            f" A bound of {budget:g} requires {required_days:,.0f} days without a false alarm."
        )
    return [count_sentence, bound_sentence]
