"""The types of scores and epoch records. Their keys are those of the JSON files and never change.

A score that is undefined on its data is None.
"""

from typing import NotRequired, TypedDict


def list_forecast_columns(lead: int | None = None) -> list[str]:
    """Returns the names of a forecast and its two bounds. A ``lead`` of None is the horizon."""
    name = "forecast" if lead is None else f"forecast_{lead}"
    return [name, f"{name}_low", f"{name}_high"]


class ForecastScores(TypedDict):
    """Eq. 20 to 22 and R2, in the data's unit. ``mape`` is a percentage."""

    mse: float | None
    mae: float | None
    mape: float | None
    r2: float | None
    targets: int
    mape_zeros_left_out: int


class DetectionScores(TypedDict):
    """Eq. 17 to 19 for one class, which has ``rows`` true rows."""

    precision: float
    recall: float
    f1: float | None
    rows: int


class ConfusionMatrix(TypedDict):
    """Row counts, ``[true class][predicted class]``."""

    classes: list[str]
    true_by_predicted: list[list[int]]


class ClassScores(TypedDict):
    """Eq. 16 to 19 as macro averages and by class. ``leak_f1`` merges all leak classes."""

    accuracy: float | None
    precision: float
    recall: float
    f1: float
    leak_f1: float | None
    by_class: dict[str, DetectionScores]
    confusion: ConfusionMatrix


class LeakScores(TypedDict):
    """The leaks that an alarm detected, with a 95% Clopper-Pearson interval of their share."""

    leaks: int
    detected: int
    detected_share_95: list[float]
    mean_delay_minutes: float | None
    longest_delay_minutes: float | None


class EventScores(LeakScores):
    """An alarm's detections and false alarms."""

    false_alarms: int
    normal_months: float
    false_alarms_per_month: float | None
    false_alarms_per_month_at_most: float | None
    normal_time_in_alarm: float | None
    by_size: dict[str, LeakScores]


class MethodScores(TypedDict, total=False):
    """One method's scores: the keys of `ForecastScores`, of `ClassScores`, or of both.

    ``by_step`` has the forecast scores for 1 to ``model.forecast_steps`` steps ahead. ``name`` is
    the title of the simple forecast that was selected.
    """

    name: str
    by_step: list["MethodScores"]
    mse: float | None
    mae: float | None
    mape: float | None
    r2: float | None
    targets: int
    mape_zeros_left_out: int
    interval_coverage: float | None
    interval_median_width: float | None
    accuracy: float | None
    precision: float
    recall: float
    f1: float
    leak_f1: float | None
    by_class: dict[str, DetectionScores]
    confusion: ConfusionMatrix
    f1_with_alarm_class: float
    events: EventScores


class EvaluationScores(TypedDict):
    """The model's scores beside the baselines'. ``threshold`` needs labels.

    ``unit`` is that of the concentration, and is absent if the data stated none. ``baseline``
    is the simple forecast with the least validation error, which a model of format 1 lacks.
    """

    unit: NotRequired[str]
    windows: int
    windows_without_prediction: int
    model: MethodScores
    persistence: MethodScores
    baseline: NotRequired[MethodScores]
    threshold: NotRequired[MethodScores]


class IntervalCalibration(TypedDict):
    """The target coverage, and the number of validation errors that the interval was fitted to."""

    coverage: float
    errors: int


class AlarmRuleSettings(TypedDict):
    """The calibrated thresholds on ``p_leak``, delays in steps and latch margin."""

    high: float
    on_delay: int
    low: float
    off_delay: int
    margin: float


class LevelRuleSettings(TypedDict):
    """Each tier's number of consecutive readings, and its threshold in the data's unit."""

    durations: list[int]
    thresholds: list[float]


class AlarmCalibration(TypedDict):
    """The calibrated rules and their results on the validation data.

    ``budget_met`` is true only if the 95% upper bound on the false alarm rate is within the budget.
    """

    rule: AlarmRuleSettings
    level_rule: NotRequired[LevelRuleSettings]
    leaks: int
    detected: int
    leaks_injected: bool
    budget_per_month: float
    normal_months: float
    false_alarms: int
    budget_met: bool
    false_alarms_per_month_at_most: float | None


class CalibrationResults(TypedDict):
    """A forecast-only model has no ``alarm``."""

    interval: IntervalCalibration
    alarm: NotRequired[AlarmCalibration]


class DataSource(TypedDict):
    """The path or description of the data, and whether the simulator generated it."""

    data: str
    simulated: bool


class RunMetrics(DataSource):
    """The content of ``metrics.json``. ``synthetic_test`` scores injected leaks.

    ``refit_windows`` is the number of windows on which a refitted run's delivered model trained.
    """

    model: str
    best_epoch: int
    calibration: CalibrationResults
    test: EvaluationScores
    synthetic_test: NotRequired[EvaluationScores]
    refit_windows: NotRequired[int]


class TrainingLosses(TypedDict):
    """An epoch's mean of each term of the joint loss."""

    forecast: float
    classification: float
    physics: float


class ValidationScores(TypedDict):
    """An epoch's validation results. ``score`` is higher for a better model."""

    forecast_loss: float
    loss: float
    score: float
    standard_error: float
    accuracy: NotRequired[float]
    f1: NotRequired[float]


class EpochRecord(TypedDict):
    """One line of ``history.jsonl``. Epochs count from 1."""

    epoch: int
    train: TrainingLosses
    validation: ValidationScores
