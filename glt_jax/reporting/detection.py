"""The probability of detection, from simulated plumes added to a period's alarm-free readings."""

from typing import NamedTuple

import numpy as np

from glt_jax.attribution.site import Site
from glt_jax.evaluation.events import (
    MICROSECONDS_PER_MINUTE,
    compute_event_scores,
    find_true_intervals,
)
from glt_jax.evaluation.results import LeakScores
from glt_jax.inference.predictor import SequencePredictor, StepReadings
from glt_jax.ops.blocks import map_blocks
from glt_jax.reporting.period import Period

RATES_KG_H = (0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0)
_TRIAL_COUNT = 30
_MIN_TRIAL_STEPS = 60
_CHUNK_STEPS = 32  # The smallest batch that is compiled for a CPU.
_MIN_INTERVAL_COUNT = 3
_RELIABLE_SHARE = 0.9


class DetectionCurve(NamedTuple):
    """The results of `simulate_detection`.

    Attributes:
        scores_by_rate: The detections at each of `RATES_KG_H`.
        trial_count: The simulated leaks at each rate.
        interval_count: The distinct intervals of readings that they were added to.
        trial_minutes: The duration of each leak.
    """

    scores_by_rate: dict[float, LeakScores]
    trial_count: int
    interval_count: int
    trial_minutes: float

    @property
    def reliable_rate(self) -> float | None:
        """The lowest rate from which every rate has 90% of its leaks detected, if there is one."""
        lowest_rate = None
        for rate, scores in sorted(self.scores_by_rate.items(), reverse=True):
            if scores["detected"] / scores["leaks"] < _RELIABLE_SHARE:
                break
            lowest_rate = rate
        return lowest_rate


def simulate_detection(period: Period) -> DetectionCurve | None:
    """Runs the model's alarm on simulated leaks. The same period gives the same result.

    A trial is an interval of readings, a source and a draw of the turbulence. Every rate is tried
    on the same trials, so differences between rates are not sampling noise.

    Returns:
        None with no alarm, geometry or wind, or with too few alarm-free intervals.
    """
    if not period.has_alarm or period.rate_obstacle:
        return None
    step_count = max(_MIN_TRIAL_STEPS, 2 * period.model.alarm.on_delay)
    intervals = find_alarm_free_intervals(period, step_count)
    if len(intervals) < _MIN_INTERVAL_COUNT:
        return None
    assert period.site is not None
    site, source_count = period.site, len(period.site.geometry.source_names)
    predictor = SequencePredictor(period.model, period.config, site)
    # The trials are spread evenly over the intervals, and take the sources in turn.
    trial_count = min(_TRIAL_COUNT, len(intervals) * source_count)
    interval_indices = np.arange(trial_count) * len(intervals) // trial_count
    source_order = np.random.default_rng(0).permutation(source_count)

    def run_trial(block: np.ndarray) -> np.ndarray:
        (trial,) = block
        rows, source_index = intervals[interval_indices[trial]], source_order[trial % source_count]
        steps = StepReadings.from_series(period.series, rows)
        rng = np.random.default_rng(trial)
        unit_excess = sample_unit_excess(site, steps, period.wind[rows], source_index, rng)
        return _run_alarm_at_each_rate(period, predictor, rows, unit_excess)[None]

    alarms = map_blocks(run_trial, trial_count, block_size=1).swapaxes(0, 1)
    return DetectionCurve(
        scores_by_rate={
            rate: _score_trials(alarm, period.series.step)
            for rate, alarm in zip(RATES_KG_H, alarms, strict=True)
        },
        trial_count=trial_count,
        interval_count=len(set(interval_indices)),
        trial_minutes=step_count * period.series.step / MICROSECONDS_PER_MINUTE,
    )


def find_alarm_free_intervals(period: Period, step_count: int) -> list[slice]:
    """Returns disjoint intervals of ``step_count`` rows with wind, a prediction and no alarm.

    The model's history before each interval meets the same conditions.
    """
    series, predictions = period.series, period.predictions
    is_usable = predictions.has_prediction & (predictions.trigger == 0) & period.has_wind
    is_recording_start = np.isin(np.arange(len(series)), series.start_indices)
    history = period.config.model.history
    return [
        slice(start, start + step_count)
        for run in find_true_intervals(is_usable, is_recording_start)
        for start in range(run.start + history, run.stop - step_count + 1, step_count)
    ]


def sample_unit_excess(
    site: Site, steps: StepReadings, wind: np.ndarray, source_index: int, rng: np.random.Generator
) -> np.ndarray:
    """Draws the excess that 1 kg/h gives, with the scatter that rate estimation assumes.

    The plume misses a sensor in some steps, and in the others it has a log-normal factor.

    Args:
        site: The plume model.
        steps: Gives the times, which set the convection.
        wind: The speed in m/s and the direction in compass degrees, ``[steps, 2]``.
        source_index: An index into the geometry's sources.
        rng: The source of the turbulence.

    Returns:
        Concentrations in the model's unit, ``[steps, sensors]``.
    """
    times, errors = steps.times.view("datetime64[us]"), site.errors
    sensitivity = site.compute_sensitivity(times, wind[:, 0], wind[:, 1], steps.is_utc)
    excess = sensitivity[:, source_index] / site.ppm_per_unit
    is_missed = rng.random(excess.shape) < errors.miss_odds / (1 + errors.miss_odds)
    turbulence = rng.lognormal(0, errors.excess_plume_scale, excess.shape)
    return np.asarray(excess * turbulence * np.where(is_missed, errors.miss_gain, 1))


def _run_alarm_at_each_rate(
    period: Period, predictor: SequencePredictor, rows: slice, unit_excess: np.ndarray
) -> np.ndarray:
    """Returns the alarm in ``rows``, ``[rates, steps]``. It is not computed far past its onset."""
    series = period.series
    history = StepReadings.from_series(
        series, slice(rows.start - period.config.model.history, rows.start)
    )
    initial_state = predictor.skip(history, predictor.make_initial_state())
    alarms = np.zeros((len(RATES_KG_H), len(unit_excess)), bool)
    for rate, alarm in zip(RATES_KG_H, alarms, strict=True):
        state = initial_state
        for start in range(0, len(alarm), _CHUNK_STEPS):
            stop = min(start + _CHUNK_STEPS, len(alarm))
            steps = StepReadings.from_series(series, slice(rows.start + start, rows.start + stop))
            steps = _add_excess(steps, rate * unit_excess[start:stop])
            predictions, state = predictor.predict_batch(steps, state, on_progress=lambda _: None)
            alarm[start:stop] = predictions.trigger > 0
            if alarm.any():
                break
    return alarms


def _add_excess(steps: StepReadings, excess: np.ndarray) -> StepReadings:
    """Adds ``excess``, ``[steps, sensors]``. A missing reading stays missing."""
    readings = steps.readings.copy()
    readings[:, : excess.shape[1]] += excess
    return steps._replace(readings=readings, maxima=steps.maxima + excess)


def _score_trials(alarm: np.ndarray, step: int) -> LeakScores:
    """Scores each row of ``alarm``, ``[trials, steps]``, as one leak."""
    is_trial_start = np.arange(alarm.size) % alarm.shape[1] == 0
    is_leak = np.ones(alarm.size, bool)
    return compute_event_scores(
        alarm.ravel(), is_leak.astype(int), is_trial_start, is_leak, ("normal", "leak"), step
    )
