"""The readings of a period, with the results of one pass of the model over them."""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd

from glt_jax.attribution.site import Site
from glt_jax.config import Config
from glt_jax.data.series import Series, WindowSet
from glt_jax.features.screening import Fault
from glt_jax.inference.event_table import build_event_table
from glt_jax.inference.model import Model
from glt_jax.inference.predictor import StepPredictions
from glt_jax.ingest.reading import Source, read_series


@dataclasses.dataclass(frozen=True, eq=False)
class Period:
    """Everything that the report of a period is computed from.

    Attributes:
        model: The trained model.
        config: Its settings for these readings.
        series: The readings.
        predictions: A prediction for each row of ``series``.
        events: The table of `Model.events`.
        site: The geometry and the plume model, or None without a geometry.
    """

    model: Model
    config: Config
    series: Series
    predictions: StepPredictions
    events: pd.DataFrame
    site: Site | None

    @property
    def step(self) -> pd.Timedelta:
        """The time step."""
        return pd.Timedelta(microseconds=self.series.step)

    @property
    def has_alarm(self) -> bool:
        """Whether the model can raise an alarm. A forecast-only model needs setpoints."""
        return bool(self.model.classes or self.config.alarm.setpoints)

    @property
    def sensor_faults(self) -> np.ndarray:
        """The `Fault` of each concentration sensor, ``[rows, sensors]``."""
        return self.predictions.faults[:, : len(self.series.roles.concentration)]

    @functools.cached_property
    def peak(self) -> np.ndarray:
        """The highest reading in each step that is neither muted nor implausible, ``[rows]``."""
        maxima = self.series.maxima
        held_values = self.series.values[:, : maxima.shape[1]]
        readings = np.where(np.isfinite(maxima), maxima, held_values)
        readings[np.isin(self.sensor_faults, (Fault.MUTED, Fault.IMPLAUSIBLE))] = np.nan
        return np.asarray(np.fmax.reduce(readings, axis=1))

    @functools.cached_property
    def wind(self) -> np.ndarray:
        """The wind's speed and direction, NaN where either has a fault, ``[rows, 2]``."""
        roles = self.series.roles
        if not (roles.wind and roles.direction):
            return np.full((len(self.series), 2), np.nan)
        channels = [roles.channels.index(name) for name in (roles.wind[0], roles.direction[0])]
        has_fault = self.predictions.faults[:, channels].any(axis=1, keepdims=True)
        return np.where(has_fault, np.nan, self.series.values[:, channels])

    @property
    def has_wind(self) -> np.ndarray:
        """Whether a step has a usable wind speed and direction, ``[rows]``."""
        return np.asarray(self.wind[:, 0] >= 0)

    @property
    def rate_obstacle(self) -> str:
        """A sentence on why no reading can be related to a rate in kg/h, or an empty string."""
        if self.site is None:
            return "A rate needs the positions of the sensors and sources (data.geometry)."
        if not self.has_wind.any():
            return "A rate needs usable wind speed and direction (data.wind, data.direction)."
        return ""


def analyse_period(model: Model, data: Source, settings: dict[str, Any]) -> Period:
    """Reads ``data`` and runs ``model`` over it once. The arguments are as in `Model.events`."""
    config = model.resolve_config(settings | {"label": "", "events": ""})
    site = model.select_site(config)
    # The model now holds the site, so that prediction does not read the geometry again.
    model, config = (
        dataclasses.replace(model, site=site),
        config.changed({"data": {"geometry": ""}}),
    )
    series = read_series(data, config.data, model.roles, model.step, model.unit)
    predictions = model.predict_steps(WindowSet(series, np.arange(len(series))), config)
    events = build_event_table(series, predictions, site)
    return Period(model, config, series, predictions, events, site)
