"""Converts a period's summed log likelihood ratios to a source, and a rate with its interval."""

import enum
from typing import NamedTuple

import numpy as np

from glt_jax.attribution.likelihood import RATES

_LOG_RATES = np.log(RATES)
_LOG_RATE_STEP = _LOG_RATES[1] - _LOG_RATES[0]
_INTERVAL_Z_SCORE = 1.645  # For 90%.
# The plume model's error in the log rate, which more readings do not reduce.
_MODEL_LOG_STD = 0.43
_MIN_EVIDENCE = 1e-3  # Above the rounding error of steps that are no evidence.
_MAX_LOG_STD = np.log(3)  # Of the posterior. Above it, the readings do not determine a rate.


class RateNote(enum.IntEnum):
    """The reason for an empty rate."""

    NONE = 0
    NO_GEOMETRY = 1
    NO_WIND = 2
    UNEXPLAINED = 3
    OFF_SITE = 4
    TOO_HIGH = 5
    TOO_LOW = 6
    UNCERTAIN = 7
    OVER_RANGE = 8


RATE_NOTE_TEXTS = {
    RateNote.NONE: None,
    RateNote.NO_GEOMETRY: "no geometry",
    RateNote.NO_WIND: "no wind readings",
    RateNote.UNEXPLAINED: "no source explains the readings",
    RateNote.OFF_SITE: "the gas is from outside the site",
    RateNote.TOO_HIGH: f"above {RATES[-1]:g} kg/h",
    RateNote.TOO_LOW: f"below {RATES[0]:g} kg/h",
    RateNote.UNCERTAIN: "too few readings in the plume",
    RateNote.OVER_RANGE: "a sensor was over its range",
}


class Estimates(NamedTuple):
    """Arrays with an element for each period.

    Attributes:
        source: An index into the geometry's sources, their count for off-site gas, or -1 for none.
        source_probability: NaN with no source.
        likeliest_rate: In kg/h, even where ``note`` withholds it. NaN with no on-site source.
        interval_factor: The 90% interval is the rate divided and multiplied by it.
        note: A `RateNote`.
    """

    source: np.ndarray
    source_probability: np.ndarray
    likeliest_rate: np.ndarray
    interval_factor: np.ndarray
    note: np.ndarray

    @property
    def rate(self) -> np.ndarray:
        """In kg/h, or NaN where the readings do not support one."""
        return np.where(self.note == RateNote.NONE, self.likeliest_rate, np.nan)


def estimate_leaks(evidence: np.ndarray, source_prior: np.ndarray) -> Estimates:
    """Finds each period's most probable source, and that source's maximum-likelihood rate.

    Args:
        evidence: The weighted sums of `compute_log_ratios`, ``[periods, sources + 1, rates]``.
        source_prior: From `compute_source_prior`.
    """
    periods = np.arange(len(evidence))
    evidence = np.where(source_prior[:, None] > 0, evidence, -np.inf)
    posterior = np.exp(evidence - evidence.max(axis=(1, 2), keepdims=True)) * source_prior[:, None]
    posterior /= posterior.sum(axis=(1, 2), keepdims=True)
    source = posterior.sum(axis=2).argmax(axis=1)
    curves = evidence[periods, source]
    peak_index = curves.argmax(axis=1)
    log_rate = _interpolate_peak(curves, peak_index)
    by_rate = posterior[:, :-1].sum(axis=1)
    squared_errors = by_rate * (_LOG_RATES - log_rate[:, None]) ** 2
    variance = squared_errors.sum(axis=1) / by_rate.sum(axis=1).clip(min=1e-30)

    is_unexplained, is_off_site = (
        curves.max(axis=1) < _MIN_EVIDENCE,
        source == len(source_prior) - 1,
    )
    conditions = {
        RateNote.UNEXPLAINED: is_unexplained,
        RateNote.OFF_SITE: is_off_site,
        RateNote.UNCERTAIN: variance > _MAX_LOG_STD**2,
        RateNote.TOO_HIGH: peak_index == len(RATES) - 1,
        RateNote.TOO_LOW: peak_index == 0,
    }
    return Estimates(
        source=np.where(is_unexplained, -1, source),
        source_probability=np.where(is_unexplained, np.nan, posterior[periods, source].sum(axis=1)),
        likeliest_rate=np.where(is_unexplained | is_off_site, np.nan, np.exp(log_rate)),
        interval_factor=np.exp(_INTERVAL_Z_SCORE * np.sqrt(variance + _MODEL_LOG_STD**2)),
        note=np.select(list(conditions.values()), list(conditions), RateNote.NONE),
    )


def _interpolate_peak(curves: np.ndarray, peak_index: np.ndarray) -> np.ndarray:
    """Returns the log rate at the vertex of a parabola through each peak and its neighbours."""
    inner_index = peak_index.clip(1, len(RATES) - 2)
    lower, centre, upper = np.take_along_axis(curves, inner_index[:, None] + [-1, 0, 1], axis=1).T
    shift = 0.5 * (lower - upper) / np.minimum(lower - 2 * centre + upper, -1e-12)
    return _LOG_RATES[peak_index] + np.where(inner_index == peak_index, shift, 0) * _LOG_RATE_STEP
