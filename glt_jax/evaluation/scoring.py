"""A table of predictions and true values, and the scores that are computed from it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import pandas as pd

from glt_jax.alarms.voting import vote_alarm_classes
from glt_jax.data.classes import UNLABELLED
from glt_jax.data.series import Series
from glt_jax.evaluation.events import compute_event_scores
from glt_jax.evaluation.metrics import compute_class_scores, compute_forecast_scores
from glt_jax.evaluation.results import (
    EvaluationScores,
    ForecastScores,
    MethodScores,
    list_forecast_columns,
)


@dataclasses.dataclass(frozen=True)
class EvaluationTable:
    """Predictions and true values, with a row for each time step.

    Experiments cache ``table`` on disk, so its column names never change:

    - ``scored``: a window of the evaluated set ends at this row, and has a prediction.
    - ``unjudged``: a window of the evaluated set ends at this row, and has no prediction.
    - ``first``: the row starts a segment: it is not contiguous with the previous row.
    - ``target``, ``persistence``, ``forecast``, ``forecast_low``, ``forecast_high``:
      concentrations in the data's unit. ``persistence`` is the row's peak concentration.
    - ``baseline``, if the model has one: the simple forecast that was selected in validation.
    - ``target_1``, ``baseline_1``, ``forecast_1``, ``forecast_1_low``, ``forecast_1_high`` and so
      on: the same for each lead of a multi-step forecast.

    A classifier's table also has:

    - ``truth``, ``size``: the true class and the true leak size, or `UNLABELLED`.
    - ``p_leak``, ``label``, ``alarm``, ``alarm_class``: the model's outputs.
    - ``threshold``, ``threshold_alarm``: the threshold baseline's class and alarm.

    Attributes:
        table: The columns above, indexed by row of the series.
        classes: The names that every integer column but ``size`` indexes. Normal is first.
        sizes: The names that ``size`` indexes. A model of injected leaks has one leak class, so
            it can have fewer classes than sizes.
        step: The time step in microseconds.
        unit: The concentration's unit, or empty if it is unknown.
        baseline_titles: The title of the simple forecast in each ``baseline`` column, if known.
    """

    table: pd.DataFrame
    classes: Sequence[str]
    sizes: Sequence[str]
    step: int
    unit: str = ""
    baseline_titles: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_blocks(cls, blocks: Sequence[Self], series: Series) -> Self:
        """Concatenates consecutive blocks of ``series``, in the first block's class order."""
        reference = blocks[0]
        tables = []
        for block in blocks:
            table = block.table.copy()
            for column in table.select_dtypes("integer"):
                if column == "size":
                    table[column] = _remap_labels(table[column], block.sizes, reference.sizes)
                else:
                    table[column] = _remap_labels(table[column], block.classes, reference.classes)
            tables.append(table)
        table = pd.concat(tables)
        follows_gap = np.diff(table.index, prepend=-2) > 1  # Also True for the first row.
        table["first"] = table.index.isin(series.start_indices) | follows_gap
        return dataclasses.replace(reference, table=table, baseline_titles={})

    def join_predictions(self, predictions: pd.DataFrame) -> Self:
        """Returns a copy with the columns of ``predictions``, which must cover the scored rows."""
        columns = predictions.reindex(self.table.index, fill_value=0)
        return dataclasses.replace(self, table=self.table.join(columns.astype(predictions.dtypes)))

    @property
    def scored_rows(self) -> pd.DataFrame:
        """The rows of ``table`` that count in the scores."""
        return self.table[self.table.scored]

    @property
    def has_labels(self) -> bool:
        """Whether any scored row has a true class."""
        return "truth" in self.table and bool((self.table.truth[self.table.scored] >= 0).any())

    @property
    def has_baseline(self) -> bool:
        """Whether every scored row has a ``baseline``. A cached block of format 1 has none."""
        return "baseline" in self.table and bool(
            self.table.baseline[self.table.scored].notna().all()
        )

    def compute_scores(self) -> EvaluationScores:
        """Scores the model, the simple forecasts and, if there are labels, the threshold."""
        scores: EvaluationScores = {
            "windows": int(self.table.scored.sum()),
            "windows_without_prediction": int(self.table.unjudged.sum()),
            "model": self.score_method_forecasts("forecast"),
            "persistence": self.score_method_forecasts("persistence"),
        }
        if self.has_baseline:
            scores["baseline"] = self.score_method_forecasts("baseline")
        if self.unit:
            scores["unit"] = self.unit
        if self.has_labels:
            scores["model"] |= self.score_model_classes()
            scores["threshold"] = self.score_baseline_classes("threshold")
        return scores

    def score_forecasts(self, column: str, target_column: str = "target") -> ForecastScores:
        """Scores the forecasts in ``column`` against ``target_column``."""
        is_scored = self.table.scored.to_numpy()
        target, forecast = self.table[target_column].to_numpy(), self.table[column].to_numpy()
        return compute_forecast_scores(target[is_scored], forecast[is_scored])

    def score_method_forecasts(self, method: str) -> MethodScores:
        """Scores the column ``method`` at the horizon, and at each lead that it forecasts."""
        scores = self._score_lead(method, None)
        by_step: list[MethodScores] = []
        if method in ("forecast", "persistence", "baseline"):
            while f"target_{len(by_step) + 1}" in self.table:
                by_step.append(self._score_lead(method, len(by_step) + 1))
        if by_step:
            scores["by_step"] = by_step
        return scores

    def score_model_classes(self) -> MethodScores:
        """Scores the model's predicted classes and its calibrated alarm."""
        return self._score_classes(
            predicted_labels=self.table.label.to_numpy(),
            alarm=self.table.alarm.to_numpy(),
            alarm_classes=self.table.alarm_class.to_numpy(),
        )

    def score_baseline_classes(self, column: str) -> MethodScores:
        """Scores the classes in ``column``, and any alarm in ``<column>_alarm``."""
        predicted_labels = self.table[column].to_numpy()
        is_scored = self.table.scored.to_numpy()
        if f"{column}_alarm" not in self.table:
            true_labels = self.table.truth.to_numpy()[is_scored]
            return {**compute_class_scores(true_labels, predicted_labels[is_scored], self.classes)}
        alarm = self.table[f"{column}_alarm"].to_numpy(bool)
        alarm_classes, _ = vote_alarm_classes(np.where(is_scored, predicted_labels, 0), alarm, [])
        return self._score_classes(predicted_labels, alarm, alarm_classes)

    def _score_lead(self, method: str, lead: int | None) -> MethodScores:
        """A ``lead`` of None is the horizon."""
        suffix = "" if lead is None else f"_{lead}"
        column = method if method == "persistence" else method + suffix
        target_column = f"target{suffix}"
        scores: MethodScores = {**self.score_forecasts(column, target_column)}
        if method == "forecast":
            _, low_column, high_column = list_forecast_columns(lead)
            scores |= self._score_interval(target_column, low_column, high_column)
        if column in self.baseline_titles:
            scores["name"] = self.baseline_titles[column]
        return scores

    def _score_interval(self, target: str, low: str, high: str) -> MethodScores:
        """The arguments are column names."""
        rows = self.table[[target, low, high]][self.table.scored].dropna(subset=[target, low])
        if rows.empty:
            return {"interval_coverage": None, "interval_median_width": None}
        is_covered = rows[target].between(rows[low], rows[high])
        return {
            "interval_coverage": float(is_covered.mean()),
            "interval_median_width": float((rows[high] - rows[low]).median()),
        }

    def _score_classes(
        self, predicted_labels: np.ndarray, alarm: np.ndarray, alarm_classes: np.ndarray
    ) -> MethodScores:
        """Each argument has an element for each row of ``table``."""
        is_scored = self.table.scored.to_numpy()
        true_labels = self.table.truth.to_numpy()[is_scored]
        # During an alarm, the voted class replaces each step's predicted leak class.
        is_replaced = (predicted_labels > 0) & (alarm_classes > 0)
        voted_labels = np.where(is_replaced, alarm_classes, predicted_labels)
        voted_scores = compute_class_scores(true_labels, voted_labels[is_scored], self.classes)
        return {
            **compute_class_scores(true_labels, predicted_labels[is_scored], self.classes),
            "f1_with_alarm_class": voted_scores["f1"],
            "events": compute_event_scores(
                alarm,
                labels=self.table["size"].to_numpy(),
                is_segment_start=self.table["first"].to_numpy(),
                has_prediction=is_scored,
                class_names=self.sizes,
                step=self.step,
            ),
        }


def _remap_labels(
    labels: pd.Series, old_names: Sequence[str], new_names: Sequence[str]
) -> np.ndarray:
    """Converts indices into ``old_names`` to indices into ``new_names``."""
    new_indices = [new_names.index(name) for name in old_names]
    return np.array([*new_indices, UNLABELLED])[labels]  # UNLABELLED, -1, maps to itself.
