"""Fits the plume filter's constants to metered releases, by penalised maximum likelihood.

Run as a script, it fits the whole METEC week, which gives the package's defaults.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize

from glt_jax.attribution.calibration import make_initial_calibration
from glt_jax.attribution.likelihood import (
    Errors,
    Observation,
    PlumeModel,
    compute_log_likelihood,
    predict_unit_response,
)
from glt_jax.attribution.observing import PlumeObserver
from glt_jax.attribution.site import Site
from glt_jax.data.series import Series
from glt_jax.datasets import metec
from glt_jax.features.scaling import fit_scaling
from glt_jax.ingest.geometry import read_geometry
from glt_jax.ingest.reading import read_training_data
from glt_jax.physics import gas
from glt_jax.physics.dispersion import Dispersion
from glt_jax.presets import load_config

# Rough values, which are the starting point and the centre of the penalty.
_ROUGH_VALUES, _unravel = ravel_pytree(
    (
        Dispersion(0.2, 0.4, 0.3, 3.0, 0.1, 0.3, 1.5, 0.5, 1.0, 0.3),
        Errors(0.5, 7.0, 0.5, 0.9, 1.0, 0.5, 0.9, 0.5, 0.2, 0.05),
    )
)
_VANE_SCALE = 10.0  # degrees
_PENALTY = 0.002


def _decode_constants(vector: jax.Array) -> tuple[Dispersion, Errors]:
    """All but the last element, the vane offset, are logarithms relative to the rough values."""
    dispersion, errors = _unravel(_ROUGH_VALUES * jnp.exp(vector[:-1]))
    return dispersion, errors._replace(lag_weight=jnp.minimum(errors.lag_weight, 1))


@jax.jit
@jax.value_and_grad
def _compute_loss(
    vector: jax.Array, model: PlumeModel, observations: Observation, rates: Any, weights: Any
) -> jax.Array:
    dispersion, errors = _decode_constants(vector)
    model = model._replace(dispersion=dispersion, errors=errors)

    def compute_step_likelihood(observation: Observation, step_rates: jax.Array) -> jax.Array:
        responses = predict_unit_response(model, observation, _VANE_SCALE * vector[-1])
        response = jnp.tensordot(step_rates, responses[:-1], 1)
        return compute_log_likelihood(model, observation, response[..., None])[0]

    likelihoods = jax.vmap(compute_step_likelihood)(observations, rates)
    return -(weights * likelihoods).sum() + _PENALTY * (vector**2).sum()


def fit_constants(site: Site, series: Series, releases: pd.DataFrame, rows: np.ndarray) -> Site:
    """Returns ``site`` with the constants that best explain the labelled ones of ``rows``."""
    is_used = np.isin(np.arange(len(series)), rows) & (series.labels >= 0)
    observer = PlumeObserver(site)
    channels = [*series.roles.concentration, *series.roles.wind, *series.roles.direction]
    readings = np.where(series.is_observed, series.values, np.nan)
    readings = readings[:, list(map(series.roles.channels.index, channels))]
    observations, _, _ = observer.observe(
        series.times.view(np.int64), True, readings, observer.make_initial_state()
    )
    times = pd.to_datetime(series.times, utc=True)
    rates = np.zeros((len(series), len(site.geometry.source_names)), np.float32)
    for start, end, source, rate in releases.itertuples(index=False):
        rates[(times >= start) & (times <= end), site.geometry.source_names.index(source)] += rate
    noise = np.nanmedian(observations.change[is_used & ~rates.any(axis=1)], axis=0)
    model = site.plume_model._replace(noise=noise)

    def evaluate_loss(vector: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = _compute_loss(vector, model, observations, rates, is_used / is_used.sum())
        return float(loss), np.asarray(gradient, float)

    initial_vector = np.zeros(len(_ROUGH_VALUES) + 1)
    result = minimize(evaluate_loss, initial_vector, jac=True, method="L-BFGS-B", tol=1e-5)
    dispersion, errors = jax.tree.map(float, _decode_constants(jnp.asarray(result.x)))
    return dataclasses.replace(site, dispersion=dispersion, errors=errors)


def main() -> None:
    """Prints the constants for the whole week."""
    config = load_config("metec", {})
    series = read_training_data(config.data)
    rows = np.arange(config.model.history, len(series))
    site = Site(
        read_geometry(metec.SITE_NAME, series.roles.concentration),
        ppm_per_unit=1.0,
        molar_mass=gas.MOLAR_MASS,
        noise=float(fit_scaling(series, rows, config.model.jump_quantile, None).noise),
        step_minutes=1.0,
        calibration=make_initial_calibration(len(series.roles.concentration)),
    )
    site = fit_constants(site, series, metec.read_releases(), rows)
    for name, value in (site.dispersion._asdict() | site.errors._asdict()).items():
        print(f"{name} = {value:.3g}")


if __name__ == "__main__":
    main()
