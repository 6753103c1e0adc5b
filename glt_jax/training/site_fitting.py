"""Fits a site's calibration, and the rates of its leak classes, to the training rows."""

import dataclasses
import logging

import numpy as np

from glt_jax.attribution.estimation import estimate_leaks
from glt_jax.attribution.filtering import compute_source_prior
from glt_jax.attribution.likelihood import compute_period_weight
from glt_jax.attribution.site import Site
from glt_jax.data.series import WindowSet
from glt_jax.evaluation.events import find_true_intervals
from glt_jax.inference.model import Model

log = logging.getLogger(__name__)

_MIN_CLASS_RATIO = 2.0  # Classes whose typical rates are closer than this are not sizes.


def fit_site(model: Model, site: Site, training_set: WindowSet) -> Site:
    """Returns ``site`` with what the filter finds in the rows that ``training_set`` reads.

    The calibration needs no labels. The class rates do, and the geometry's own take precedence.
    """
    labels, _ = model.get_labels(training_set.series)
    weight = compute_period_weight(site.step_minutes)
    leak_labels, leak_evidence, calibration = [], [], site.calibration
    for rows, outputs, calibration in model.filter_windows(training_set, site):  # noqa: B007
        is_change = np.diff(labels[rows], prepend=0) != 0
        for leak in find_true_intervals(labels[rows] > 0, is_change):
            leak_labels.append(labels[rows][leak.start])
            leak_evidence.append(weight * outputs.log_ratios[leak].sum(axis=0, dtype=float))
    class_rates = site.class_rates
    if not class_rates and len(model.classes) > 2 and leak_labels:
        estimates = estimate_leaks(np.array(leak_evidence), compute_source_prior(site.plume_model))
        class_rates = _fit_class_rates(estimates.likeliest_rate, leak_labels, len(model.classes))
    return dataclasses.replace(site, calibration=calibration, class_rates=class_rates)


def _fit_class_rates(rates: np.ndarray, labels: list[int], class_count: int) -> tuple[float, ...]:
    """Puts each boundary at the geometric mean of two neighbouring classes' median rates."""
    rates_by_class = [
        rates[np.equal(labels, label) & ~np.isnan(rates)] for label in range(1, class_count)
    ]
    if all(map(len, rates_by_class)):
        medians = np.array([np.median(class_rates) for class_rates in rates_by_class])
        ordered = np.sort(medians)
        if (ordered[1:] >= _MIN_CLASS_RATIO * ordered[:-1]).all():
            lowest_rates = np.append(0, np.sqrt(ordered[1:] * ordered[:-1]))
            return tuple(lowest_rates[np.searchsorted(ordered, medians)].tolist())
    log.info("The estimated rates do not separate the leak classes, so alarm_class ignores them.")
    return ()
