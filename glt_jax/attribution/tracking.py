"""The current source, rate and size class of the event that is in progress."""

from typing import NamedTuple

import numpy as np

from glt_jax.attribution.estimation import estimate_leaks
from glt_jax.attribution.filtering import compute_source_prior
from glt_jax.attribution.likelihood import compute_period_weight
from glt_jax.attribution.site import Site

_HALF_LIFE_MINUTES = 120  # Evidence decays, so that the estimates follow a leak that changes.


class LiveEstimates(NamedTuple):
    """Arrays with an element for each step. With no alarm they are -1 or NaN.

    The fields are those of `Estimates`.
    """

    source: np.ndarray
    source_probability: np.ndarray
    rate: np.ndarray
    likeliest_rate: np.ndarray


class TrackerState(NamedTuple):
    """The newest event's id, and its decayed sum of log ratios, ``[sources + 1, rates]``."""

    event_id: int
    evidence: np.ndarray


def track_leak(
    site: Site,
    log_ratios: np.ndarray,
    event_ids: np.ndarray,
    alarm: np.ndarray,
    state: TrackerState,
) -> tuple[LiveEstimates, TrackerState]:
    """Estimates each step's leak from its event's steps so far.

    Args:
        site: Gives the time step and the sources.
        log_ratios: `FilterOutput.log_ratios`, ``[steps, sources + 1, rates]``.
        event_ids: From `group_alarms`, ``[steps]``.
        alarm: Whether the alarm is on, ``[steps]``.
        state: The state after the previous step.
    """
    decay = 0.5 ** (site.step_minutes / _HALF_LIFE_MINUTES)
    weight = compute_period_weight(site.step_minutes)
    event_id, evidence = state
    alarm_evidence = []
    for step in np.flatnonzero(event_ids).tolist():
        if event_ids[step] != event_id:
            event_id, evidence = int(event_ids[step]), np.zeros(evidence.shape)
        evidence = decay * evidence + weight * log_ratios[step]
        if alarm[step]:
            alarm_evidence.append(evidence)
    live = LiveEstimates(np.full(len(alarm), -1), *np.full((3, len(alarm)), np.nan))
    if alarm_evidence:
        estimates = estimate_leaks(np.array(alarm_evidence), compute_source_prior(site.plume_model))
        live.source[alarm] = estimates.source
        live.source_probability[alarm] = estimates.source_probability
        live.rate[alarm] = estimates.rate
        live.likeliest_rate[alarm] = estimates.likeliest_rate
    return live, TrackerState(event_id, evidence)


def classify_rates(rates: np.ndarray, class_rates: tuple[float, ...]) -> np.ndarray:
    """Returns each rate's class index, given each leak class's lowest rate. Leaks count from 1."""
    order = np.argsort(class_rates)
    ranks = np.searchsorted(np.array(class_rates)[order], rates, side="right") - 1
    return 1 + order[ranks.clip(min=0)]
