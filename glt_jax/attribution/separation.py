"""Explains a finished event by one leak or, where that fits much better, by two."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from glt_jax.attribution.estimation import Estimates, estimate_leaks
from glt_jax.attribution.filtering import compute_source_prior
from glt_jax.attribution.likelihood import (
    MIN_LEAK_RATE,
    RATES,
    Observation,
    PlumeModel,
    compute_log_ratios,
    compute_period_weight,
    predict_unit_response,
)
from glt_jax.attribution.observing import BLOCK_STEPS, select_steps
from glt_jax.ops.backend import use_cpu_device

_MAX_STEPS = 2048  # A longer event is subsampled.
_REFIT_COUNT = 3
# The weighted log likelihood that a leak must gain by covering only a part of the event.
_PARTIAL_PERIOD_COST = 3.0
# What a second leak must add to the weighted log likelihood: a constant, and a fraction of the
# single leak's. The fraction allows for the plume model's errors, which grow with the signal.
_SECOND_LEAK_COST, _SECOND_LEAK_FRACTION = 3.0, 0.02


class Leak(NamedTuple):
    """The steps of an event in which one source leaked, and its `Estimates` of length 1."""

    steps: slice
    estimates: Estimates


class _Fit(NamedTuple):
    """A source at a constant rate in ``steps``, and the evidence for it given the other leak."""

    source: int
    rate: float
    steps: slice
    evidence: np.ndarray  # [sources + 1, rates]
    gain: float


@jax.jit
@functools.partial(jax.vmap, in_axes=(None, 0, 0, None, 0))
def _compute_conditional_ratios(
    model: PlumeModel,
    observation: Observation,
    vane_offset: jax.Array,
    other_source: jax.Array,
    other_rate: jax.Array,
) -> jax.Array:
    response = predict_unit_response(model, observation, vane_offset)
    return compute_log_ratios(
        model, observation, response, other_rate * jnp.asarray(response)[other_source]
    )


def separate_leaks(model: PlumeModel, observations: Observation, vane_offset: float) -> list[Leak]:
    """Returns the one or two leaks of an event, in the order of their starts.

    Args:
        model: The site's constants.
        observations: The event's steps.
        vane_offset: The degrees to add to the wind direction.
    """
    step_count = len(observations.excess)
    stride = -(-step_count // _MAX_STEPS)
    fitter = _LeakFitter(
        model, select_steps(observations, slice(None, None, stride)), vane_offset, stride
    )
    fits = fitter.fit_leaks()
    return [
        Leak(
            slice(fit.steps.start * stride, min(fit.steps.stop * stride, step_count)),
            estimate_leaks(fit.evidence[None], compute_source_prior(model)),
        )
        for fit in sorted(fits, key=lambda fit: fit.steps.start)
    ]


class _LeakFitter:
    """Fits leaks to one event by coordinate ascent: each in turn, with the other fixed."""

    def __init__(
        self, model: PlumeModel, observations: Observation, vane_offset: float, stride: int
    ) -> None:
        self._model, self._observations, self._vane_offset = model, observations, vane_offset
        self._step_count = len(observations.excess)
        self._weight = float(compute_period_weight(stride * float(model.step_minutes)))
        self._is_possible = compute_source_prior(model) > 0

    def fit_leaks(self) -> list[_Fit]:
        """Returns the best single leak, or a much better pair."""
        alone = self._compute_cumulative_evidence(None)
        single = self._select_fit(alone, None, slice(0, self._step_count))
        if single.gain <= 0 or self._is_possible.sum() < 2:
            return [single]
        min_gain = _SECOND_LEAK_COST + _SECOND_LEAK_FRACTION * single.gain
        first = self._select_fit(alone, None)
        second = self._select_fit(self._compute_cumulative_evidence(first), first)
        if first.gain + second.gain - single.gain < min_gain / 2:
            return [single]
        for _ in range(_REFIT_COUNT):
            first, second = (
                second,
                self._select_fit(self._compute_cumulative_evidence(second), second),
            )
        first_alone = alone[first.steps.stop] - alone[first.steps.start]
        first_gain = np.interp(np.log(first.rate), np.log(RATES), first_alone[first.source])
        is_better = first_gain + second.gain - single.gain >= min_gain
        is_each_needed = min(first.gain, second.gain) >= _SECOND_LEAK_COST
        if is_better and is_each_needed and min(first.rate, second.rate) >= MIN_LEAK_RATE:
            return [first, second]
        return [single]

    def _compute_cumulative_evidence(self, other: _Fit | None) -> np.ndarray:
        """Sums the log ratios before each step, ``[steps + 1, sources + 1, rates]``."""
        other_rates = np.zeros(self._step_count, np.float32)
        if other is not None:
            other_rates[other.steps] = other.rate
        offsets = np.full(BLOCK_STEPS, self._vane_offset, np.float32)
        blocks = []
        with use_cpu_device():
            for start in range(0, self._step_count, BLOCK_STEPS):
                indices = np.arange(start, start + BLOCK_STEPS).clip(max=self._step_count - 1)
                blocks.append(
                    _compute_conditional_ratios(
                        self._model,
                        select_steps(self._observations, indices),
                        offsets,
                        other.source if other else 0,
                        other_rates[indices],
                    )
                )
        sums = np.concatenate(blocks)[: self._step_count].cumsum(axis=0, dtype=float)
        return self._weight * np.concatenate([np.zeros_like(sums[:1]), sums])

    def _select_fit(
        self, cumulative: np.ndarray, other: _Fit | None, steps: slice | None = None
    ) -> _Fit:
        """Returns the likeliest source that is not ``other``'s, in ``steps`` or its best period."""
        is_allowed = self._is_possible.copy()
        if other is not None:
            is_allowed[other.source] = False
        steps = steps or _find_best_period(cumulative[:, is_allowed].reshape(len(cumulative), -1))
        evidence = cumulative[steps.stop] - cumulative[steps.start]
        evidence[~is_allowed] = -np.inf
        source, rate_index = np.unravel_index(evidence.argmax(), evidence.shape)
        return _Fit(int(source), float(RATES[rate_index]), steps, evidence, evidence.max())


def _find_best_period(cumulative: np.ndarray) -> slice:
    """Finds the steps with the most evidence for any of ``[steps + 1, hypotheses]``."""
    start_scores, stop_scores = -cumulative[:-1], cumulative[1:].copy()
    start_scores[1:] -= _PARTIAL_PERIOD_COST
    stop_scores[:-1] -= _PARTIAL_PERIOD_COST
    scores = np.maximum.accumulate(start_scores) + stop_scores
    last_step, hypothesis = np.unravel_index(scores.argmax(), scores.shape)
    return slice(int(start_scores[: last_step + 1, hypothesis].argmax()), int(last_step) + 1)
