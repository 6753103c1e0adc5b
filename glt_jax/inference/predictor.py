"""Turns consecutive readings into statuses, predictions and alarms. Files and streams share it."""

__lazy_modules__ = ["glt_jax.inference.attribution"]  # Only a model with a geometry needs it.

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from glt_jax.alarms.grouping import EventState, group_alarms
from glt_jax.alarms.level import LevelDetector
from glt_jax.alarms.rule import AlarmInputs, AlarmState
from glt_jax.alarms.voting import vote_alarm_classes
from glt_jax.config import Config, DataConfig
from glt_jax.data.grid import count_steps_since
from glt_jax.data.roles import Roles
from glt_jax.data.series import Series
from glt_jax.evaluation.results import list_forecast_columns
from glt_jax.features.inputs import count_plume_channels
from glt_jax.features.padding import append_buffers, compute_reflected_ages
from glt_jax.features.screening import (
    IS_USABLE,
    SOURCE_STEPS,
    Fault,
    ScreenedSteps,
    Screener,
    ScreeningState,
)
from glt_jax.inference.alarm_settings import MuteSchedule, parse_setpoints
from glt_jax.inference.attribution import (
    AttributionState,
    Attributor,
    FilteredSteps,
    StepAttribution,
)
from glt_jax.inference.interval import IntervalState, adapt_interval, make_initial_interval
from glt_jax.inference.pipeline import Prediction, compute_leak_probability
from glt_jax.inference.status import compute_statuses

if TYPE_CHECKING:
    from glt_jax.attribution.site import Site
    from glt_jax.inference.model import Model

# Maps centred readings, [rows, channels], and the rows at which windows end, to their predictions.
type _Network = Callable[[np.ndarray, np.ndarray], Prediction]


class StepReadings(NamedTuple):
    """Consecutive steps of a grid.

    Attributes:
        times: In microseconds, ``[steps]``.
        readings: NaN where a step has no reading, ``[steps, channels]``.
        maxima: As `Series.maxima`, ``[steps, sensors]``.
        is_utc: Whether ``times`` are in UTC, and not as a source with no time zone gave them.
    """

    times: np.ndarray
    readings: np.ndarray
    maxima: np.ndarray
    is_utc: bool = True

    @classmethod
    def from_series(cls, series: Series, rows: slice) -> "StepReadings":
        """Returns ``rows`` of ``series``, without its forward-filled values."""
        return cls(
            times=series.times[rows].view(np.int64),
            readings=np.where(series.is_observed[rows], series.values[rows], np.nan),
            maxima=series.maxima[rows],
            is_utc=series.has_timezone,
        )

    @classmethod
    def make_empty(cls, times: np.ndarray, roles: Roles) -> "StepReadings":
        """Returns steps at ``times`` with no readings."""
        readings = np.full((len(times), len(roles.channels)), np.nan)
        return cls(times, readings, np.full((len(times), len(roles.concentration)), np.nan))


class LeadForecasts(NamedTuple):
    """The forecasts for 1 to ``model.forecast_steps`` steps ahead, each ``[steps, leads]``.

    Attributes:
        forecast: In the data's unit, as are its bounds ``low`` and ``high``.
        unit: The unit of the forecast's compressed change.
    """

    forecast: Any
    low: Any
    high: Any
    unit: Any

    def build_columns(self) -> dict[str, Any]:
        """Returns ``forecast_1``, ``forecast_1_low``, ``forecast_1_high`` and so on."""
        columns: dict[str, Any] = {}
        for index in range(self.forecast.shape[1]):
            arrays = (self.forecast[:, index], self.low[:, index], self.high[:, index])
            columns.update(zip(list_forecast_columns(index + 1), arrays, strict=True))
        return columns


class StepPredictions(NamedTuple):
    """Arrays with a row for each step. Numbers are NaN where a step has no prediction.

    Attributes:
        status: Indices into ``STATUSES``.
        faults: A `Fault` for each channel, ``[steps, channels]``.
        has_prediction: Whether the network ran.
        forecast: In the data's unit, as are its bounds ``forecast_low`` and ``forecast_high``.
        volatility: The unit of the forecast's compressed change.
        probabilities: ``[steps, classes]``.
        label: The most probable class, or -1.
        alarm_inputs: What the alarm rule read.
        trigger: The `Trigger` of the alarm, or 0 while it is off.
        alarm_class: The leak class of the estimated rate or else the voted one, or 0.
        event_id: The number of the alarm's event, or 0 while the alarm is off.
        leads: The multi-step forecast, or None if ``model.forecast_steps`` is 0.
        attribution: The source and rate, or None without a geometry.
    """

    status: np.ndarray
    faults: np.ndarray
    has_prediction: np.ndarray
    forecast: np.ndarray
    forecast_low: np.ndarray
    forecast_high: np.ndarray
    volatility: np.ndarray
    probabilities: np.ndarray
    label: np.ndarray
    alarm_inputs: AlarmInputs
    trigger: np.ndarray
    alarm_class: np.ndarray
    event_id: np.ndarray
    leads: LeadForecasts | None = None
    attribution: "StepAttribution | None" = None


class PredictorState(NamedTuple):
    """All that the next step needs from earlier ones. It is never modified in place.

    Attributes:
        screening: See `Screener`.
        history: The newest screened steps that have a concentration, at most ``model.history - 1``,
            ``[steps, channels]``. Gaps are left out.
        gap_steps: The steps since the last that had a concentration.
        contiguous_steps: The steps since the last that had none.
        level_counts: See `LevelDetector.detect`.
        alarm: See `AlarmRule`.
        votes: See `vote_alarm_classes`.
        interval: See `adapt_interval`.
        lead_intervals: The same for each lead of the multi-step forecast.
        events: See `group_alarms`.
        attribution: See `Attributor`. None without a geometry.
    """

    screening: ScreeningState
    history: np.ndarray
    gap_steps: int
    contiguous_steps: int
    level_counts: np.ndarray
    alarm: AlarmState
    votes: list[float]
    interval: IntervalState
    lead_intervals: tuple[IntervalState, ...]
    events: EventState
    attribution: "AttributionState | None"

    def clear_history(self) -> "PredictorState":
        """Returns the state for steps that do not follow on. An alarm that is on stays on."""
        attribution = self.attribution
        if attribution is not None:
            attribution = attribution._replace(observer=attribution.observer.clear_history())
        return self._replace(history=self.history[:0], contiguous_steps=0, attribution=attribution)


class _PreparedSteps(NamedTuple):
    """The results of the stages that need no network.

    Attributes:
        rows: ``PredictorState.history`` and the new steps that have a concentration.
        end_indices: Each step's newest row in ``rows``, ``[steps]``.
        history_lengths: The rows that each step's window may read, ``[steps]``.
        filtered: The plume filter's results, or None without a geometry.
    """

    screened: ScreenedSteps
    level_triggers: np.ndarray
    contiguous_steps: np.ndarray
    rows: np.ndarray
    end_indices: np.ndarray
    history_lengths: np.ndarray
    filtered: "FilteredSteps | None"


class SequencePredictor:
    """Predicts the steps of one recording, in any number of calls, with equal results.

    Args:
        model: The trained model.
        config: The model's settings, with the data and alarm settings of this recording.
        site: From `Model.resolve_site`, or None to estimate no source or rate.
    """

    def __init__(self, model: "Model", config: Config, site: "Site | None") -> None:
        self._model = model
        self._attributor = None if site is None else Attributor(site, model.roles)
        self._sensors = slice(len(model.roles.concentration))
        self._pipeline = model.pipeline
        params, fitted = jax.device_put((model.params, model.fitted))
        self._run_network = functools.partial(self._pipeline, params, fitted)
        self._screener = Screener(
            model.roles,
            model.fitted.scaling,
            model.training_range,
            model.limits,
            step=model.step,
            hold_steps=config.data.hold,
            is_gas=bool(model.classes),
        )
        self._mute_schedule = MuteSchedule(config.alarm.mute, model.roles, config.data.timezone)
        setpoints = parse_setpoints(config.alarm.setpoints, model.roles)
        ceilings = model.limits.ceiling[self._sensors]
        self.level_detector = LevelDetector(model.level_rule, ceilings, setpoints)
        # A longer data.hold declares that the readings are written only on change.
        self._expects_every_step = config.data.hold <= DataConfig.hold
        self._is_expected_channel = ~np.isnan(model.training_range.low)

    def make_initial_state(self) -> PredictorState:
        """Returns the state before the first step."""
        model = self._model
        return PredictorState(
            screening=self._screener.make_initial_state(),
            history=np.empty((0, self._pipeline.channel_count)),
            gap_steps=0,
            contiguous_steps=0,
            level_counts=self.level_detector.make_initial_counts(),
            alarm=AlarmState(),
            votes=[],
            interval=make_initial_interval(model.interval, model.config.model.horizon),
            lead_intervals=tuple(
                make_initial_interval(bounds, lead)
                for lead, bounds in enumerate(model.lead_intervals, 1)
            ),
            events=EventState(),
            attribution=self._attributor.make_initial_state() if self._attributor else None,
        )

    def skip(self, steps: StepReadings, state: PredictorState) -> PredictorState:
        """Adds ``steps`` to the history without predicting them."""
        return self._prepare(steps, state)[1]

    def filter_steps(
        self, steps: StepReadings, state: PredictorState
    ) -> tuple["FilteredSteps | None", PredictorState]:
        """As `skip`, but also returns the plume filter's results."""
        prepared, state = self._prepare(steps, state)
        return prepared.filtered, state

    def predict_batch(
        self, steps: StepReadings, state: PredictorState, on_progress: Callable[[int], object]
    ) -> tuple[StepPredictions, PredictorState]:
        """Predicts many steps on every core.

        Args:
            steps: The steps that follow ``state``.
            state: The state after the previous step.
            on_progress: Receives the number of windows in each block.

        Returns:
            The predictions, and the state after the last step.
        """

        def predict_block(buffers: np.ndarray) -> Prediction:
            on_progress(len(buffers))
            return self._run_network(buffers)

        network = functools.partial(self._pipeline.map_windows, predict_block)
        return self._predict(steps, state, network)

    def predict_live(
        self, steps: StepReadings, state: PredictorState
    ) -> tuple[StepPredictions, PredictorState]:
        """As `predict_batch`, but one window at a time, which has the lowest latency."""
        history = self._model.config.model.history

        def predict_windows(values: np.ndarray, end_indices: np.ndarray) -> Prediction:
            results = [
                self._run_network(values[None, end + 1 - history : end + 1]) for end in end_indices
            ]
            joined: Prediction = jax.tree.map(lambda *arrays: np.concatenate(arrays), *results)
            return joined

        return self._predict(steps, state, predict_windows)

    def _prepare(
        self, steps: StepReadings, state: PredictorState
    ) -> tuple[_PreparedSteps, PredictorState]:
        history = self._model.config.model.history
        is_muted = self._mute_schedule.compute_mask(steps.times)
        screened, screening_state = self._screener.screen(
            steps.readings, steps.maxima, is_muted, state.screening
        )
        level_triggers, level_counts = self.level_detector.detect(
            screened.maxima, is_muted[:, self._sensors], state.level_counts
        )
        filtered, attribution_state = None, state.attribution
        if self._attributor and attribution_state:
            filtered, attribution_state = self._attributor.filter_steps(
                steps.times, steps.is_utc, steps.readings, screened, attribution_state
            )
        has_gas = ~np.isnan(screened.values[:, self._sensors]).all(axis=1)
        gap_steps = count_steps_since(has_gas, state.gap_steps)
        contiguous_steps = count_steps_since(~has_gas, state.contiguous_steps)

        values = screened.values
        if filtered and count_plume_channels(self._model.config.model):
            values = np.hstack([values, filtered.outputs.features])
        rows = np.concatenate([state.history, values[has_gas]])
        row_counts = len(state.history) + has_gas.cumsum()
        # The rows before a gap as long as the whole history are too old to read.
        stale_counts = np.maximum.accumulate(np.where(gap_steps >= history, row_counts, 0))
        prepared = _PreparedSteps(
            screened=screened,
            level_triggers=level_triggers,
            contiguous_steps=contiguous_steps,
            rows=rows,
            end_indices=row_counts - 1,
            history_lengths=row_counts - stale_counts,
            filtered=filtered,
        )
        return prepared, state._replace(
            screening=screening_state,
            history=rows[stale_counts[-1] :][1 - history :].copy(),
            gap_steps=int(gap_steps[-1]),
            contiguous_steps=int(contiguous_steps[-1]),
            level_counts=level_counts,
            attribution=attribution_state,
        )

    def _predict_windows(
        self, prepared: _PreparedSteps, has_prediction: np.ndarray, network: _Network
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the fields of `Prediction`, which are NaN where a step has no prediction.

        Returns:
            The probabilities, the four numbers of each step as ``[4, steps]``, and the lead
            forecasts and units as ``[2, steps, leads]``.
        """
        model, history = self._model, self._model.config.model.history
        probabilities = np.full((len(has_prediction), max(len(model.classes), 1)), np.nan, "f4")
        numbers = np.full((4, len(has_prediction)), np.nan)
        lead_numbers = np.full((2, len(has_prediction), len(model.lead_intervals)), np.nan)
        if not has_prediction.any():
            return probabilities, numbers, lead_numbers
        values = model.fitted.scaling.centre(prepared.rows)
        end_indices = prepared.end_indices[has_prediction]
        lengths = prepared.history_lengths[has_prediction]
        is_short = lengths < history
        if is_short.any():
            ages = compute_reflected_ages(lengths[is_short], history)
            padded_buffers = values[end_indices[is_short, None] - ages]
            values, end_indices[is_short] = append_buffers(values, padded_buffers)
        result = network(values, end_indices)
        probabilities[has_prediction] = result.probabilities
        numbers[:, has_prediction] = (
            result.forecast,
            result.volatility,
            result.recent_low,
            result.background,
        )
        if result.lead_forecasts is not None:
            lead_numbers[:, has_prediction] = (result.lead_forecasts, result.lead_units)
        return probabilities, numbers, lead_numbers

    def _adapt_interval(
        self,
        observed_peak: np.ndarray,
        centred_forecast: np.ndarray,
        unit: np.ndarray,
        state: IntervalState,
    ) -> tuple[np.ndarray, IntervalState]:
        """Applies `adapt_interval` to the compressed ``observed_peak`` and one lead's forecasts."""
        scaling = self._model.fitted.scaling
        forecast = scaling.compress(centred_forecast + scaling.offset[0])
        coverage = self._model.config.calibration.coverage
        return adapt_interval(observed_peak, forecast, unit, coverage, state)

    def _predict_leads(
        self,
        observed_peak: np.ndarray,
        lead_numbers: np.ndarray,
        background: np.ndarray,
        states: tuple[IntervalState, ...],
    ) -> tuple[LeadForecasts | None, tuple[IntervalState, ...]]:
        """Returns the multi-step forecast with its intervals, and their new states."""
        if not states:
            return None, states
        centred_forecasts, units = lead_numbers
        bounds, new_states = np.empty(lead_numbers.shape), []
        for index, state in enumerate(states):
            bounds[..., index], new_state = self._adapt_interval(
                observed_peak, centred_forecasts[:, index], units[:, index], state
            )
            new_states.append(new_state)
        leads = self._model.compute_lead_forecasts(centred_forecasts, units, background, bounds)
        return leads, tuple(new_states)

    def _track_events(
        self,
        filtered: "FilteredSteps | None",
        alarm: np.ndarray,
        voted_classes: np.ndarray,
        state: PredictorState,
    ) -> tuple[dict[str, Any], PredictorState]:
        """Returns the fields of `StepPredictions` that describe the alarm's event."""
        is_suspected = filtered.outputs.p_leak > 0.5 if filtered else np.zeros(len(alarm), bool)
        open_ids, events = group_alarms(alarm, is_suspected, self._model.step_minutes, state.events)
        fields: dict[str, Any] = {"event_id": np.where(alarm, open_ids, 0)}
        state = state._replace(events=events)
        if not (self._attributor and filtered and state.attribution):
            return fields | {"alarm_class": voted_classes}, state
        attribution, attribution_state = self._attributor.track_events(
            filtered, open_ids, alarm, state.attribution
        )
        alarm_class = self._attributor.classify_alarms(attribution.estimates, voted_classes)
        fields |= {"alarm_class": alarm_class, "attribution": attribution}
        return fields, state._replace(attribution=attribution_state)

    def _predict(
        self, steps: StepReadings, state: PredictorState, network: _Network
    ) -> tuple[StepPredictions, PredictorState]:
        model, scaling = self._model, self._model.fitted.scaling
        prepared, state = self._prepare(steps, state)
        screened = prepared.screened
        sensor_faults = screened.faults[:, self._sensors]
        is_working = IS_USABLE[sensor_faults]
        is_working &= ~np.isnan(screened.values[:, self._sensors])
        has_prediction = is_working.any(axis=1)
        probabilities, numbers, lead_numbers = self._predict_windows(
            prepared, has_prediction, network
        )
        centred_forecast, volatility, recent_low, background = numbers

        is_observed = is_working & ~np.isnan(steps.readings[:, self._sensors])
        observed = np.where(is_observed, screened.values[:, self._sensors], np.nan)
        observed_peak = scaling.compress(np.fmax.reduce(observed, axis=1))
        bounds, interval_state = self._adapt_interval(
            observed_peak, centred_forecast, model.compute_interval_unit(volatility), state.interval
        )
        leads, lead_intervals = self._predict_leads(
            observed_peak, lead_numbers, background, state.lead_intervals
        )
        alarm_inputs = AlarmInputs(
            p_leak=np.where(has_prediction, compute_leak_probability(probabilities), np.nan),
            recent_low=recent_low,
            background=background,
            level_triggers=prepared.level_triggers,
            lost_source_ages=screened.lost_source_ages - SOURCE_STEPS,
            is_muted=(sensor_faults == Fault.MUTED).all(axis=1),
        )
        trigger, alarm_state = model.alarm(alarm_inputs, state.alarm)
        label = np.where(has_prediction, probabilities.argmax(1), -1)
        voted_classes, votes = vote_alarm_classes(label, trigger > 0, state.votes)
        event_fields, state = self._track_events(
            prepared.filtered, trigger > 0, voted_classes, state
        )

        is_degraded = screened.faults[:, self._is_expected_channel].any(axis=1)
        is_warming_up = prepared.contiguous_steps < model.config.model.history
        if self._expects_every_step:
            is_degraded |= screened.is_sparse & ~is_warming_up
        predictions = StepPredictions(
            status=compute_statuses(screened.faults, sensor_faults, is_degraded, is_warming_up),
            faults=screened.faults,
            has_prediction=has_prediction,
            **model.compute_forecast_columns(centred_forecast, volatility, background, bounds),
            volatility=volatility,
            probabilities=probabilities,
            label=label,
            alarm_inputs=alarm_inputs,
            trigger=trigger,
            leads=leads,
            **event_fields,
        )
        return predictions, state._replace(
            alarm=alarm_state, votes=votes, interval=interval_state, lead_intervals=lead_intervals
        )
