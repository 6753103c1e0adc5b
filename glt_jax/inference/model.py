"""A trained model: prediction and evaluation in the user's own units."""

__lazy_modules__ = ["glt_jax.inference.attribution", "glt_jax.inference.event_table"]

import dataclasses
import functools
import itertools
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import pandas as pd
from tqdm import tqdm

from glt_jax.alarms.grouping import EventState
from glt_jax.alarms.level import LevelRule
from glt_jax.alarms.rule import AlarmRule
from glt_jax.config import Config, DataConfig
from glt_jax.data.classes import find_normal_class
from glt_jax.data.roles import Roles
from glt_jax.data.series import Series, WindowSet
from glt_jax.data.summary import format_missing_counts
from glt_jax.errors import InputError
from glt_jax.evaluation.baselines import Threshold
from glt_jax.evaluation.events import MICROSECONDS_PER_MINUTE
from glt_jax.evaluation.results import EvaluationScores, list_forecast_columns
from glt_jax.evaluation.scoring import EvaluationTable
from glt_jax.evaluation.simple_forecasts import SimpleForecast, SimpleForecaster
from glt_jax.features.inputs import count_plume_channels
from glt_jax.features.leads import compute_lead_units
from glt_jax.features.limits import Limits, TrainingRange
from glt_jax.inference.attribution import build_site
from glt_jax.inference.event_table import build_event_table
from glt_jax.inference.interval import limit_interval_width
from glt_jax.inference.output import build_output_columns, warn_of_suspect_units
from glt_jax.inference.pipeline import FittedConstants, Params, Pipeline
from glt_jax.inference.predictor import (
    LeadForecasts,
    SequencePredictor,
    StepPredictions,
    StepReadings,
)
from glt_jax.ingest.reading import Source, read_series
from glt_jax.models.user_module import UserModule

if TYPE_CHECKING:
    from glt_jax.attribution.calibration import Calibration
    from glt_jax.attribution.filtering import FilterOutput
    from glt_jax.attribution.site import Site

log = logging.getLogger(__name__)

# The data settings that describe a file and not the model, so that another file may differ.
FILE_SETTINGS = (
    *(
        "time",
        "label",
        "events",
        "step",
        "hold",
        "aggregate",
        "time_format",
        "date_order",
        "timezone",
    ),
    *("repeats", "decimal", "missing", "encoding", "sheet", "tag", "value", "quality", "good"),
    *("recordings", "unit", "lel", "molar_mass", "geometry"),
)
ALARM_SETTINGS = ("setpoints", "mute")
_CHUNK_STEPS = 2**16
_FILTER_CHUNK_STEPS = 2**14  # The plume filter's outputs have a value for each source and rate.
# The error of a reading that was compressed in float32, in multiples of `Scaling.level`.
_ROUNDING_TOLERANCE = 1e-3


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Everything that prediction needs. `glt_jax.load` returns one.

    Attributes:
        config: The settings of its run.
        roles: Its input columns.
        step: The time step in microseconds.
        unit: The concentration's unit, or empty if the training data stated none.
        classes: The class names, the normal class first. Empty for a forecast-only model.
        params: The network's weights.
        fitted: The scaling and the other arrays that were fixed before training.
        training_range: Statistics of each channel, for screening.
        limits: The concentration sensors' limits, for screening.
        threshold: The baseline classifier, fitted on the same rows.
        level_rule: The thresholds that raise the alarm without the network.
        alarm: The alarm rule, calibrated on the network's probabilities.
        threshold_alarm: The alarm rule, calibrated in the same way on the baseline's classes.
        interval: The lower and upper quantile of the validation errors, in multiples of
            `compute_interval_unit`. NaN until the run has finished.
        lead_intervals: The same for each lead of the multi-step forecast, in multiples of the
            lead's unit, ``[forecast_steps, 2]``.
        simple_forecasts: For each forecast's lead, the baseline with the least validation error.
            It is empty until the run has finished, and in a model of format 1.
        user_module: The user's own network, or None for the one that ``model.name`` selects.
        site: The geometry that it was trained with and what was fitted to that, or None.
    """

    config: Config
    roles: Roles
    step: int
    unit: str
    classes: tuple[str, ...]
    params: Params
    fitted: FittedConstants
    training_range: TrainingRange
    limits: Limits
    threshold: Threshold | None
    level_rule: LevelRule
    alarm: AlarmRule
    threshold_alarm: AlarmRule
    interval: np.ndarray
    lead_intervals: np.ndarray
    simple_forecasts: dict[int, SimpleForecast]
    user_module: UserModule | None = None
    site: "Site | None" = None

    @property
    def pipeline(self) -> Pipeline:
        """The pure function: ``pipeline(params, fitted, fitted.scaling.centre(buffers))``."""
        pipeline = Pipeline.from_config(self.config, self.roles, len(self.classes))
        return dataclasses.replace(pipeline, user_module=self.user_module)

    @property
    def step_minutes(self) -> float:
        """The time step in minutes."""
        return self.step / MICROSECONDS_PER_MINUTE

    @property
    def has_integer_classes(self) -> bool:
        """Whether the classes are whole numbers, which predictions then give as numbers."""
        return all(name.removeprefix("-").isdecimal() for name in self.classes)

    def predict(self, data: Source, **settings: Any) -> pd.DataFrame:
        """Returns a row for each step of the time grid, computed from the rows up to it alone.

        Args:
            data: A data frame, arrays, a file or a glob of recordings. Labels are not read.
            settings: Any of `FILE_SETTINGS` in which this data differs from the training data,
                and any of `ALARM_SETTINGS`.
        """
        config = self.resolve_config(settings | {"label": "", "events": ""})
        series, predictions, site = self._predict_source(data, config)
        columns = build_output_columns(self, config.alarm, predictions, site)
        table = pd.DataFrame(
            {"time": pd.to_datetime(series.times, utc=series.has_timezone)} | columns
        )
        class_dtype = "Int64" if self.has_integer_classes else "str"
        dtypes = {"label": class_dtype, "alarm_class": class_dtype, "alarm": "Int64"}
        dtypes |= {"faults": "str", "alarm_rule": "str", "event_id": "Int64", "source": "str"}
        return table.astype({name: dtype for name, dtype in dtypes.items() if name in table})

    def events(self, data: Source, **settings: Any) -> pd.DataFrame:
        """Returns a row for each leak, with its source, rate and mass. Arguments as `predict`.

        docs/events.md describes the columns. Source and rate need a geometry, from training or
        as the setting ``geometry``.
        """
        config = self.resolve_config(settings | {"label": "", "events": ""})
        if not (self.classes or config.alarm.setpoints):
            raise InputError(
                "A forecast-only model has no alarm, and so no events. Give it one with "
                "--config.alarm.setpoints=VALUE."
            )
        return build_event_table(*self._predict_source(data, config))

    def resolve_site(self, **settings: Any) -> "Site | None":
        """Returns the site that `predict` uses with ``settings``, or None without a geometry.

        Its ``geometry`` has the sensors and sources in local metres.
        """
        return self.select_site(self.resolve_config(settings))

    def evaluate(self, data: Source, **settings: Any) -> EvaluationScores:
        """Scores every row that has a prediction, beside the baselines. Arguments as `predict`."""
        config = self.resolve_config(settings)
        series = self._read_series(data, config)
        end_indices = np.flatnonzero(~np.isnan(series.peak))
        if not len(end_indices):
            raise InputError("No row has a concentration, so there is nothing to score.")
        return self.build_evaluation_table(WindowSet(series, end_indices), config).compute_scores()

    def build_evaluation_table(
        self, window_set: WindowSet, config: Config | None = None
    ) -> EvaluationTable:
        """Runs `predict_steps`, and marks the windows that have a prediction as scored."""
        series, row_indices = window_set.series, window_set.row_indices
        predictions = self.predict_steps(window_set, config)
        true_labels, classes = self.get_labels(series)
        size_labels, sizes = self.get_size_labels(series)
        has_window = np.isin(row_indices, window_set.end_indices)
        is_segment_start = window_set.is_segment_start
        comparison_columns, baseline_titles = self._build_comparison_columns(window_set)
        columns = {
            "unjudged": has_window & ~predictions.has_prediction,
            "scored": has_window & predictions.has_prediction,
            "first": is_segment_start,
            "persistence": series.peak[row_indices],
            **comparison_columns,
            "forecast": predictions.forecast,
            "forecast_low": predictions.forecast_low,
            "forecast_high": predictions.forecast_high,
        }
        if predictions.leads is not None:
            columns |= predictions.leads.build_columns()
        if self.threshold is not None:
            threshold_labels = self.threshold(series, row_indices)
            threshold_inputs = predictions.alarm_inputs.replace_scores(threshold_labels > 0)
            columns |= {
                "truth": true_labels[row_indices],
                "size": size_labels[row_indices],
                "p_leak": predictions.alarm_inputs.p_leak,
                "label": predictions.label,
                "alarm": predictions.trigger > 0,
                "alarm_class": predictions.alarm_class,
                "threshold": threshold_labels,
                "threshold_alarm": self.threshold_alarm.apply(threshold_inputs, is_segment_start),
            }
        return EvaluationTable(
            pd.DataFrame(columns, row_indices),
            classes,
            sizes,
            series.step,
            series.unit,
            baseline_titles,
        )

    def predict_steps(self, window_set: WindowSet, config: Config | None = None) -> StepPredictions:
        """Predicts each of ``window_set.row_indices``, with the earlier rows as history.

        The alarm is off at the first of them, and at the start of each recording. ``config``,
        from `resolve_config`, replaces the training run's data and alarm settings.
        """
        site = self.select_site(config) if config else self.site
        return self._predict_windows(window_set, config or self.config, site)

    def build_buffer_rows(self, window_set: WindowSet) -> np.ndarray:
        """Returns what the windows' buffers are cut from, up to the last, ``[rows, channels]``.

        That is the centred readings, then any outputs of the plume filter that the network reads.
        """
        values = window_set.series.values[: window_set.end_indices[-1] + 1]
        if plume_channel_count := count_plume_channels(self.config.model):
            assert self.site is not None
            values = np.pad(values, ((0, 0), (0, plume_channel_count)))
            for rows, outputs, _ in self.filter_windows(window_set, self.site):
                values[rows, -plume_channel_count:] = outputs.features
        return self.fitted.scaling.centre(values)

    def filter_windows(
        self, window_set: WindowSet, site: "Site"
    ) -> Iterator[tuple[slice, "FilterOutput", "Calibration"]]:
        """Runs the plume filter as prediction does, on no rows but those that the windows read.

        It starts again after rows that no window reads, but keeps its calibration.

        Yields:
            Consecutive rows, the filter's outputs for them, and its calibration after them.
        """
        for segment in window_set.find_row_segments(self.config.model.history):
            predictor = SequencePredictor(self, self.config, site)
            state = predictor.make_initial_state()
            for start in range(segment.start, segment.stop, _FILTER_CHUNK_STEPS):
                rows = slice(start, min(start + _FILTER_CHUNK_STEPS, segment.stop))
                steps = StepReadings.from_series(window_set.series, rows)
                filtered, state = predictor.filter_steps(steps, state)
                assert filtered is not None and state.attribution is not None
                calibration = state.attribution.observer.belief.calibration
                yield rows, filtered.outputs, calibration
            site = dataclasses.replace(site, calibration=calibration)

    def select_site(self, config: Config) -> "Site | None":
        """As `resolve_site`, for the result of `resolve_config`."""
        return build_site(self, config.data) if config.data.geometry else self.site

    def _predict_source(
        self, data: Source, config: Config
    ) -> tuple[Series, StepPredictions, "Site | None"]:
        site = self.select_site(config)
        series = self._read_series(data, config)
        window_set = WindowSet(series, np.arange(len(series)))
        return series, self._predict_windows(window_set, config, site), site

    def _predict_windows(
        self, window_set: WindowSet, config: Config, site: "Site | None"
    ) -> StepPredictions:
        series, end_indices = window_set.series, window_set.end_indices
        start, stop = int(end_indices[0]), int(end_indices[-1]) + 1
        predictor = SequencePredictor(self, config, site)
        chunk_steps = _FILTER_CHUNK_STEPS if site else _CHUNK_STEPS
        boundaries = {*range(0, stop, chunk_steps), *series.start_indices.tolist(), start, stop}
        is_visible = log.isEnabledFor(logging.INFO) and sys.stderr.isatty()
        chunks, state = [], predictor.make_initial_state()
        with tqdm(
            total=stop - start, unit="row", delay=3, leave=False, disable=not is_visible
        ) as bar:
            for first, end in itertools.pairwise(sorted(i for i in boundaries if i <= stop)):
                if first in series.start_indices:
                    events = EventState(event_count=state.events.event_count)
                    state = predictor.make_initial_state()._replace(events=events)
                steps = StepReadings.from_series(series, slice(first, end))
                if first < start:
                    state = predictor.skip(steps, state)
                else:
                    chunk, state = predictor.predict_batch(steps, state, bar.update)
                    chunks.append(chunk)
        predictions: StepPredictions = jax.tree.map(lambda *arrays: np.concatenate(arrays), *chunks)
        warn_of_suspect_units(self.roles.channels, predictions.faults)
        return predictions

    def compute_interval_unit(self, volatility: Any) -> Any:
        """Converts ``Prediction.volatility`` to the unit of the horizon's interval, ``[batch]``."""
        lead_scales = self.fitted.lead_scales
        if lead_scales is None:
            return volatility
        return compute_lead_units(volatility, lead_scales, [self.config.model.horizon])[:, 0]

    def compute_forecast_columns(
        self, centred_forecast: Any, volatility: Any, background: Any, bounds: np.ndarray
    ) -> dict[str, Any]:
        """Returns the forecast and its interval in the data's unit, as NumPy or JAX arrays.

        Args:
            centred_forecast: ``Prediction.forecast``, ``[batch]``.
            volatility: ``Prediction.volatility``, ``[batch]``.
            background: ``Prediction.background``, ``[batch]``.
            bounds: The lower and upper error in multiples of `compute_interval_unit`, ``[2]`` or
                ``[2, batch]``.
        """
        horizon = np.array(self.config.model.horizon)
        unit = self.compute_interval_unit(volatility)
        arrays = self._compute_intervals(centred_forecast, unit, bounds, horizon, background)
        return dict(zip(list_forecast_columns(), arrays, strict=True))

    def compute_lead_forecasts(
        self, centred_forecasts: Any, units: Any, background: Any, bounds: np.ndarray
    ) -> LeadForecasts:
        """Returns the multi-step forecast in the data's unit, as NumPy or JAX arrays.

        Args:
            centred_forecasts: ``Prediction.lead_forecasts``, ``[batch, leads]``.
            units: ``Prediction.lead_units``, ``[batch, leads]``.
            background: ``Prediction.background``, ``[batch]``.
            bounds: The lower and upper errors in multiples of ``units``, ``[2, batch, leads]``.
                The batch axis may have size 1.
        """
        leads = np.array(self.config.model.leads)[None]
        arrays = self._compute_intervals(
            centred_forecasts, units, bounds, leads, background[:, None]
        )
        return LeadForecasts(*arrays, unit=units)

    def get_labels(self, series: Series) -> tuple[np.ndarray, list[str]]:
        """Returns each row's true class index, and the model's classes followed by any others."""
        labels, names = self.get_size_labels(series)
        if self.config.data.inject_leaks:
            return np.minimum(labels, 1), list(self.classes)
        return labels, names

    def get_size_labels(self, series: Series) -> tuple[np.ndarray, list[str]]:
        """As `get_labels`, but leaks keep the data's classes even if the model has only one."""
        if self.config.data.inject_leaks and series.classes:
            return series.map_labels([find_normal_class(list(series.classes), self.config.data)])
        return series.map_labels(self.classes)

    def resolve_config(self, settings: dict[str, Any]) -> Config:
        """Returns the model's settings for new data, with `predict`'s ``settings`` applied."""
        # What was particular to the training file must not be applied to another.
        data_settings: dict[str, Any] = {"events": "", "sheet": "", "step": "", "unit": ""}
        data_settings["geometry"] = ""  # The model holds its own.
        data_settings["recordings"] = DataConfig.recordings
        if not self.classes:
            data_settings["label"] = ""
        elif self.config.data.events or not self.config.data.get_columns("label"):
            data_settings["label"] = None
        alarm_settings = {"mute": ""}
        for name, value in settings.items():
            if name in FILE_SETTINGS:
                data_settings[name] = str(value) if isinstance(value, Path) else value
            elif name in ALARM_SETTINGS:
                alarm_settings[name] = value
            else:
                raise InputError(
                    f"{name} cannot be set for a trained model. These can: "
                    f"{', '.join(FILE_SETTINGS + ALARM_SETTINGS)}."
                )
        return self.config.changed({"data": data_settings, "alarm": alarm_settings})

    def _compute_intervals(
        self, centred: Any, unit: Any, bounds: np.ndarray, leads: np.ndarray, background: Any
    ) -> tuple[Any, Any, Any]:
        """Returns forecasts with their lower and upper bounds, in the data's unit.

        The forecast and the lower bound are clipped at `_min_concentration`. Where the history's
        minimum, ``background``, is below that, they are clipped at ``background`` instead, or not
        at all in a forecast-only model. Where ``leads`` is over 1, no interval is wider than the
        range of the training readings and the forecast.
        """
        xp, scaling = centred.__array_namespace__(), self.fitted.scaling
        compressed = xp.asinh(centred / scaling.level)
        forecast = centred + scaling.offset[0]
        low, high = (scaling.decompress(compressed + bound * unit) for bound in bounds)
        if self._min_concentration is not None:
            lowest_peak = background + scaling.offset[0] + _ROUNDING_TOLERANCE * scaling.level
            # A gas sensor reads below zero only by its noise. Another quantity may keep falling.
            out_of_range_floor = lowest_peak if self.classes else -np.inf
            floor = xp.where(
                lowest_peak < self._min_concentration, out_of_range_floor, self._min_concentration
            )
            forecast, low = xp.maximum(forecast, floor), xp.maximum(low, floor)
        low, high = xp.minimum(low, forecast), xp.maximum(high, forecast)
        if leads.max() > 1:
            limited_low, limited_high = limit_interval_width(forecast, low, high, *self._peak_range)
            low, high = (
                xp.where(leads > 1, limited_low, low),
                xp.where(leads > 1, limited_high, high),
            )
        return forecast, low, high

    def _build_comparison_columns(
        self, window_set: WindowSet
    ) -> tuple[dict[str, np.ndarray], dict[str, str]]:
        """Returns each forecast's target and simple baseline by column, and the latter's titles."""
        series, row_indices = window_set.series, window_set.row_indices
        forecaster = SimpleForecaster(WindowSet(series, row_indices))
        leads_by_suffix = {"": self.config.model.horizon}
        for lead in self.config.model.leads:
            leads_by_suffix[f"_{lead}"] = lead
        columns, titles = {}, {}
        for suffix, lead in leads_by_suffix.items():
            columns[f"target{suffix}"] = series.compute_target(lead)[row_indices]
            if rule := self.simple_forecasts.get(lead):
                columns[f"baseline{suffix}"] = forecaster.compute_forecast(rule, lead)
                titles[f"baseline{suffix}"] = rule.title
        return columns, titles

    @functools.cached_property
    def _peak_range(self) -> tuple[float, float]:
        """The highest minimum and the highest maximum of the sensors in training."""
        sensors, training_range = slice(len(self.roles.concentration)), self.training_range
        return (
            float(np.fmax.reduce(training_range.minimum[sensors])),
            float(np.fmax.reduce(training_range.maximum[sensors])),
        )

    @functools.cached_property
    def _min_concentration(self) -> float | None:
        """The interval's lower limit: 0, or the training minimum if the sensors read below 0."""
        lowest = np.fmin.reduce(self.training_range.minimum[: len(self.roles.concentration)])
        if not self.classes and not lowest >= 0:  # The quantity need not be a concentration.
            return None
        return float(np.fmin(lowest, 0))

    def _read_series(self, data: Source, config: Config) -> Series:
        series = read_series(data, config.data, self.roles, self.step, self.unit)
        for name in self.roles.channels:
            if causes := series.missing_counts[name]:
                log.info("%s: %s", name, format_missing_counts(causes))
        return series
