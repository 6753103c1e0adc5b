"""Runs the filter on a recording's readings, in any number of calls, with equal results."""

from typing import NamedTuple

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glt_jax.attribution.filtering import FilterOutput, FilterState, make_initial_state, run_filter
from glt_jax.attribution.likelihood import WIND_LAG_COUNT, Observation
from glt_jax.attribution.site import Site
from glt_jax.ops.backend import use_cpu_device

BLOCK_STEPS = 128
_BASELINE_MINUTES = 30  # The excess is over the minimum of this trailing period.
_MIN_BASELINE_STEPS, _MAX_BASELINE_STEPS = 6, 360


class ObserverState(NamedTuple):
    """What `PlumeObserver` needs from earlier steps.

    Attributes:
        recent_rows: The newest ``readings`` of `PlumeObserver.observe`.
        belief: The filter's state.
    """

    recent_rows: np.ndarray
    belief: FilterState

    def clear_history(self) -> "ObserverState":
        """Returns the state for steps that do not follow on."""
        return self._replace(recent_rows=np.full(self.recent_rows.shape, np.nan))


class PlumeObserver:
    """Converts readings to observations and filters them, on the CPU: a scan is sequential."""

    def __init__(self, site: Site) -> None:
        self._site = site
        baseline_steps = round(_BASELINE_MINUTES / site.step_minutes)
        self._window_steps = int(np.clip(baseline_steps, _MIN_BASELINE_STEPS, _MAX_BASELINE_STEPS))
        offset = site.geometry.vane_offset
        with use_cpu_device():
            self._model, self._known_offset = jax.device_put(
                (site.plume_model, None if offset is None else np.float32(offset))
            )

    def make_initial_state(self) -> ObserverState:
        """Returns the state before the first step."""
        channel_count = len(self._model.channel_positions)
        return ObserverState(
            np.full((self._window_steps - 1, channel_count + 2), np.nan),
            make_initial_state(len(self._model.source_positions), self._site.calibration),
        )

    def observe(
        self, times: np.ndarray, is_utc: bool, readings: np.ndarray, state: ObserverState
    ) -> tuple[Observation, FilterOutput, ObserverState]:
        """Filters consecutive steps.

        Args:
            times: In microseconds, ``[steps]``.
            is_utc: As for `Site.compute_convection`.
            readings: The concentrations in the model's unit, then the wind's speed and direction,
                ``[steps, channels + 2]``. NaN marks a missing value.
            state: The state after the previous step.

        Returns:
            Each step's observation and output, and the state after the last.
        """
        rows = np.concatenate([state.recent_rows, readings])
        observations = self._build_observations(rows, self._site.compute_convection(times, is_utc))
        block_steps = 1 if len(times) == 1 else BLOCK_STEPS
        belief, blocks = state.belief, []
        with use_cpu_device():
            for start in range(0, len(times), block_steps):
                indices = np.arange(start, start + block_steps).clip(max=len(times) - 1)
                block = select_steps(observations, indices)
                belief, outputs = run_filter(
                    self._model, self._known_offset, belief, block, len(times) - start
                )
                belief = jax.device_get(belief)
                blocks.append(outputs)
        outputs = jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(times)], *blocks)
        return observations, outputs, ObserverState(rows[len(times) :].copy(), belief)

    def _build_observations(self, rows: np.ndarray, convection: np.ndarray) -> Observation:
        windows = sliding_window_view(rows, self._window_steps, axis=0)
        gas, wind = windows[:, :-2], windows[:, -2:, : -WIND_LAG_COUNT - 1 : -1]
        wind = np.where(np.isnan(wind), wind[..., :1], wind)
        ppm_per_unit = self._site.ppm_per_unit
        arrays = (
            ppm_per_unit * (gas[..., -1] - np.fmin.reduce(gas, axis=-1)),
            ppm_per_unit * np.abs(gas[..., -1] - gas[..., -2]),
            wind[:, 0],
            wind[:, 1],
            convection,
        )
        return Observation(*(array.astype(np.float32) for array in arrays))


def select_steps(observations: Observation, indices: np.ndarray | slice) -> Observation:
    """Returns the steps at ``indices``."""
    return Observation(*(array[indices] for array in observations))
