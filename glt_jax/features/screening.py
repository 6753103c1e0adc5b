"""Finds the faults of each channel, and keeps faulty readings from the network.

The same code screens a whole recording or one row at a time, with equal results.
"""

import enum
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glt_jax.data.grid import count_steps_since
from glt_jax.data.roles import Roles
from glt_jax.features.limits import MIN_STUCK_STEPS, Limits, TrainingRange
from glt_jax.features.plausibility import compute_bounds, find_positive_backgrounds
from glt_jax.features.scaling import Scaling

NEVER = 2**40  # The age, in steps, of an event that has not occurred.
# A sensor that fails within this many steps of an elevated reading was measuring a leak.
SOURCE_STEPS = 10
_WINDOW_STEPS = 32  # Units and coverage are judged over this many trailing steps.
_NOISE_WINDOW_STEPS = 64  # Over fewer steps, a plume often looks like noise.
_ELEVATED_LEVELS = 5  # An elevated reading's excess, in multiples of ``Scaling.level``.
# A noisy channel's step changes, in multiples of the median in training.
_GAS_NOISE_FACTOR, _OTHER_NOISE_FACTOR = 8, 20
_PPB_PER_PPM = 1000
_DAY_MICROSECONDS = 86_400_000_000


class Fault(enum.IntEnum):
    """The fault of a channel at one step. The ``faults`` column gives its name in lower case."""

    NONE = 0
    MISSING = 1
    STUCK = 2
    IMPLAUSIBLE = 3
    OVER_RANGE = 4
    NOISY = 5
    SUSPECT_UNIT = 6
    MUTED = 7


# Indexed by `Fault`: whether a sensor's value is a measurement of the gas.
IS_USABLE = np.array([fault in (Fault.NONE, Fault.OVER_RANGE, Fault.NOISY) for fault in Fault])


class ScreeningState(NamedTuple):
    """What screening needs from earlier steps. Ages are in steps, and ``[channels]``.

    Attributes:
        last_values: The last plausible reading, ``[channels]``.
        reading_ages: The age of that reading.
        change_ages: The age of the last plausible reading that differed from the one before.
        elevation_ages: The age of the last concentration well above the background.
        unit_fault_ages: The age of the last evidence of another unit.
        unit_match_ages: The age of the last evidence of the training unit.
        recent_readings: The newest raw readings, for the trailing windows, ``[steps, channels]``.
    """

    last_values: np.ndarray
    reading_ages: np.ndarray
    change_ages: np.ndarray
    elevation_ages: np.ndarray
    unit_fault_ages: np.ndarray
    unit_match_ages: np.ndarray
    recent_readings: np.ndarray


class ScreenedSteps(NamedTuple):
    """The results of `Screener.screen`.

    Attributes:
        values: What the network may read, forward-filled and else NaN, ``[steps, channels]``.
        maxima: What the level rule reads: every plausible step maximum, ``[steps, sensors]``.
        faults: A `Fault` for each channel, ``[steps, channels]``.
        is_sparse: Whether under half of the recent steps had a concentration, ``[steps]``.
        lost_source_ages: The age of the last elevated reading of a sensor that then failed, or
            infinity if there is none, ``[steps]``.
    """

    values: np.ndarray
    maxima: np.ndarray
    faults: np.ndarray
    is_sparse: np.ndarray
    lost_source_ages: np.ndarray


class Screener:
    """Screens readings against a model's training statistics.

    Args:
        roles: The input columns.
        scaling: Gives the background and the typical step changes.
        training_range: The statistics of every channel.
        limits: The limits of the concentration sensors.
        step: The time step in microseconds.
        hold_steps: ``data.hold``.
        is_gas: False for a forecast-only model, whose sensors may measure any quantity.
    """

    def __init__(
        self,
        roles: Roles,
        scaling: Scaling,
        training_range: TrainingRange,
        limits: Limits,
        *,
        step: int,
        hold_steps: int,
        is_gas: bool,
    ) -> None:
        self._sensors = sensors = slice(len(roles.concentration))
        self._is_sensor = is_sensor = np.isin(roles.channels, roles.concentration)
        self._is_wind = np.isin(roles.channels, roles.wind + roles.direction)
        is_valve = np.isin(roles.channels, roles.valve)
        self._bounds = compute_bounds(roles, training_range, limits, is_gas)
        self._ceilings = limits.ceiling[sensors]
        self._hold_limits = roles.get_hold_limits(hold_steps)
        self._stuck_steps = np.where(is_sensor, limits.stuck_steps, training_range.stuck_steps)
        self._stuck_steps[is_valve] = np.inf
        # One repeated reading is already unusual for a sensor that is not coarsely quantised.
        self._failure_steps = np.where(self._stuck_steps > MIN_STUCK_STEPS, self._stuck_steps, 1)
        self._background = float(scaling.offset[0])
        self._elevated_level = self._background + _ELEVATED_LEVELS * float(scaling.level)

        with np.errstate(divide="ignore"):
            self._noisy_changes = _OTHER_NOISE_FACTOR / (2 * scaling.change_gain)
        self._noisy_changes[is_valve | np.isin(roles.channels, roles.direction)] = np.inf
        self._noisy_changes[sensors] = _GAS_NOISE_FACTOR * scaling.noise if is_gas else np.inf

        has_background = is_sensor & find_positive_backgrounds(training_range) & is_gas
        # NaN turns off the comparisons for a channel with no background.
        self._low_levels = np.where(has_background, training_range.low, np.nan)
        self._typical_changes = training_range.step
        # Wind in km/h is within the plausible range of m/s on every calm night.
        is_speed = np.isin(roles.channels, roles.wind)
        self._min_unit_fault_steps = np.where(is_speed, _DAY_MICROSECONDS // step, 0)

    def make_initial_state(self) -> ScreeningState:
        """Returns the state before the first step."""
        channel_count = len(self._is_sensor)
        never = np.full(channel_count, NEVER)
        return ScreeningState(
            last_values=np.full(channel_count, np.nan),
            reading_ages=never,
            change_ages=np.zeros(channel_count, int),
            elevation_ages=never,
            unit_fault_ages=never,
            unit_match_ages=never,
            recent_readings=np.empty((0, channel_count)),
        )

    def screen(
        self, readings: np.ndarray, maxima: np.ndarray, is_muted: np.ndarray, state: ScreeningState
    ) -> tuple[ScreenedSteps, ScreeningState]:
        """Screens consecutive steps.

        Args:
            readings: NaN where a step has no reading, ``[steps, channels]``.
            maxima: As `Series.maxima`, ``[steps, sensors]``.
            is_muted: The readings to ignore, ``[steps, channels]``.
            state: The state after the previous step.

        Returns:
            The screened steps, and the state after the last.
        """
        sensors, lower, upper = self._sensors, self._bounds.lower, self._bounds.upper
        readings = np.where(is_muted, np.nan, readings)
        maxima = np.where(is_muted[:, sensors] | (maxima < lower[sensors]), np.nan, maxima)
        is_implausible = (readings < lower) | (readings > upper)
        is_valid = ~(np.isnan(readings) | is_implausible)

        reading_ages = count_steps_since(is_valid, state.reading_ages)
        candidates = np.concatenate([state.last_values[None], readings])
        source_rows = np.maximum(np.arange(1, len(candidates))[:, None] - reading_ages, 0)
        last_values = candidates[source_rows, np.arange(readings.shape[1])]
        previous_values = np.concatenate([state.last_values[None], last_values[:-1]])
        change_ages = count_steps_since(is_valid & (readings != previous_values), state.change_ages)
        values = np.where((reading_ages <= self._hold_limits) & ~is_muted, last_values, np.nan)

        window = _TrailingWindow(state.recent_readings, readings)
        is_noisy = self._find_noise(window)
        has_unit_fault, has_unit_match = self._find_unit_evidence(window)
        unit_fault_ages = count_steps_since(has_unit_fault, state.unit_fault_ages)
        has_unit_match &= unit_fault_ages > self._min_unit_fault_steps
        unit_match_ages = count_steps_since(has_unit_match, state.unit_match_ages)
        is_unit_suspect = unit_fault_ages < unit_match_ages
        is_stuck = change_ages >= self._stuck_steps

        faults = np.zeros(readings.shape, np.uint8)
        faults[is_noisy] = Fault.NOISY
        faults[is_stuck] = Fault.STUCK
        faults[np.isnan(values)] = Fault.MISSING
        faults[is_implausible] = Fault.IMPLAUSIBLE
        faults[:, sensors][np.fmax(maxima, values[:, sensors]) > self._ceilings] = Fault.OVER_RANGE
        faults[is_unit_suspect] = Fault.SUSPECT_UNIT
        faults[is_muted] = Fault.MUTED

        is_elevated = np.zeros(readings.shape, bool)
        is_elevated[:, sensors] = maxima > self._elevated_level
        elevation_ages = count_steps_since(is_elevated, state.elevation_ages)
        has_failed = (change_ages >= self._failure_steps) | (~is_valid & (change_ages > 0))
        is_lost = has_failed & (elevation_ages <= change_ages + SOURCE_STEPS) & ~is_muted

        # With no healthy sensor left, the network keeps its input: the sensor may be saturated.
        is_unreliable = is_noisy | is_unit_suspect | (is_stuck & (self._is_sensor | self._is_wind))
        is_healthy = ~(is_unreliable | np.isnan(values))[:, sensors]
        is_unreliable[:, sensors] &= is_healthy.any(axis=1, keepdims=True)
        values[is_unreliable] = np.nan

        has_no_gas = np.isnan(window.readings[:, sensors]).all(axis=1, keepdims=True)
        screened = ScreenedSteps(
            values=values,
            maxima=maxima,
            faults=faults,
            is_sparse=window.count(has_no_gas)[:, 0] > _WINDOW_STEPS // 2,
            lost_source_ages=np.where(is_lost, elevation_ages, np.inf).min(axis=1),
        )
        return screened, ScreeningState(
            last_values=last_values[-1],
            reading_ages=reading_ages[-1],
            change_ages=change_ages[-1],
            elevation_ages=elevation_ages[-1],
            unit_fault_ages=unit_fault_ages[-1],
            unit_match_ages=unit_match_ages[-1],
            recent_readings=window.readings[-_NOISE_WINDOW_STEPS:].copy(),
        )

    def _find_noise(self, window: "_TrailingWindow") -> np.ndarray:
        """Marks the channels whose step changes are mostly far larger than in training.

        A plume also makes a sensor rough, but only upwards. Noise is symmetric about a median
        that is near the background.
        """
        rough_counts = window.count(window.changes > self._noisy_changes, _NOISE_WINDOW_STEPS)
        is_noisy = rough_counts >= _NOISE_WINDOW_STEPS * 5 // 8
        steps, sensors = np.nonzero(is_noisy[:, self._sensors])
        if len(steps):
            lowest, median, highest = window.compute_quantiles(steps, sensors, [0, 0.5, 1])
            depth = median - lowest
            is_symmetric = highest - median < 2.5 * depth
            is_noisy[steps, sensors] = is_symmetric & (median < self._background + depth / 3)
        return is_noisy

    def _find_unit_evidence(self, window: "_TrailingWindow") -> tuple[np.ndarray, np.ndarray]:
        """Marks the steps whose windows indicate another unit, and those that refute it."""
        readings, sensors = window.readings, self._sensors
        is_outside = (readings < self._bounds.lower) | (readings > self._bounds.upper)
        is_outside[:, sensors] = (readings < self._low_levels / 4)[:, sensors]
        # A constant is a failed sensor, and not a measurement in another unit.
        has_fault = window.count(is_outside & (window.changes > 0)) >= _WINDOW_STEPS // 4

        def is_clean_air(values: np.ndarray) -> np.ndarray:
            return (values > self._low_levels / 2) & (values < self._elevated_level)

        # A leak can also be 1,000 times the background, but not with 1,000 times its noise.
        is_rough = window.changes > _PPB_PER_PPM * self._typical_changes
        is_ppb = window.count(is_clean_air(readings / _PPB_PER_PPM) & is_rough) > _WINDOW_STEPS // 2
        is_expected = np.where(self._is_sensor, is_clean_air(readings), ~is_outside)
        has_match = window.count(is_expected) > _WINDOW_STEPS * 3 // 4
        return has_fault | is_ppb, has_match


class _TrailingWindow:
    """Statistics over the trailing windows that end at each of the new readings."""

    def __init__(self, earlier_readings: np.ndarray, new_readings: np.ndarray) -> None:
        self._new_count = len(new_readings)
        self.readings = np.concatenate([earlier_readings, new_readings])
        self.changes = np.zeros(self.readings.shape)
        self.changes[1:] = np.abs(self.readings[1:] - self.readings[:-1])

    def count(self, mask: np.ndarray, length: int = _WINDOW_STEPS) -> np.ndarray:
        """Counts a mask over ``readings`` in each window, ``[new readings, channels]``."""
        totals = mask.cumsum(axis=0, dtype=np.int32)
        totals[length:] -= totals[:-length].copy()
        return totals[-self._new_count :]

    def compute_quantiles(
        self, steps: np.ndarray, channels: np.ndarray, levels: list[float]
    ) -> np.ndarray:
        """Returns quantiles of the noise windows at pairs of indices, ``[levels, pairs]``."""
        padding = np.full((_NOISE_WINDOW_STEPS, self.readings.shape[1]), np.nan)
        windows = sliding_window_view(
            np.concatenate([padding, self.readings]), _NOISE_WINDOW_STEPS, 0
        )
        ordered = np.sort(windows[-self._new_count :][steps, channels])  # NaN sorts last.
        last_indices = (~np.isnan(ordered)).sum(axis=1) - 1
        ranks = np.outer(levels, last_indices).round().astype(int)
        return np.asarray(ordered[np.arange(len(ordered)), ranks])
