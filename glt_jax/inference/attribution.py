"""Connects the plume filter to a model's columns, settings and alarm."""

import dataclasses
import logging
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from glt_jax.attribution.calibration import make_initial_calibration
from glt_jax.attribution.filtering import FilterOutput
from glt_jax.attribution.likelihood import Observation
from glt_jax.attribution.observing import ObserverState, PlumeObserver
from glt_jax.attribution.site import Site
from glt_jax.attribution.tracking import LiveEstimates, TrackerState, classify_rates, track_leak
from glt_jax.config import DataConfig
from glt_jax.data.geometry import Geometry
from glt_jax.data.names import format_names, normalize_name
from glt_jax.data.roles import Roles
from glt_jax.errors import InputError
from glt_jax.features.screening import IS_USABLE, ScreenedSteps
from glt_jax.hashing import compute_sha256
from glt_jax.ingest.geometry import read_geometry
from glt_jax.ingest.units import compute_conversion_factor
from glt_jax.physics import gas

if TYPE_CHECKING:
    from glt_jax.inference.model import Model

log = logging.getLogger(__name__)


class AttributionState(NamedTuple):
    """The states of the filter and the tracker, and a hash of the positions that they are for."""

    geometry_sha256: str
    observer: ObserverState
    tracker: TrackerState


class FilteredSteps(NamedTuple):
    """The filter's inputs and results, with a row for each step."""

    observations: Observation
    outputs: FilterOutput


class StepAttribution(NamedTuple):
    """The live estimates, and what an event's summary needs, with a row for each step."""

    estimates: LiveEstimates
    observations: Observation
    vane_offset: np.ndarray
    noise: np.ndarray


def build_site(model: "Model", config: DataConfig) -> Site:
    """Reads ``config.geometry``, and adds what ``model`` has fitted that still applies to it."""
    geometry = read_geometry(config.geometry, model.roles.concentration)
    if not (model.roles.wind and model.roles.direction):
        log.warning("The model lacks data.wind or data.direction, so it gives no source or rate.")
    ppm_per_unit = compute_conversion_factor(model.unit, "ppm", config)
    site = Site(
        geometry=geometry,
        ppm_per_unit=ppm_per_unit,
        molar_mass=config.molar_mass or gas.MOLAR_MASS,
        noise=ppm_per_unit * float(model.fitted.scaling.noise),
        step_minutes=model.step_minutes,
        calibration=make_initial_calibration(len(model.roles.concentration)),
        class_rates=_order_class_rates(geometry, model.classes[1:]),
    )
    if model.site is None:
        return site
    is_same_network = np.array_equal(
        geometry.sensor_positions, model.site.geometry.sensor_positions
    )
    return dataclasses.replace(
        site,
        calibration=(model.site if is_same_network else site).calibration,
        class_rates=site.class_rates or model.site.class_rates,
        dispersion=model.site.dispersion,
        errors=model.site.errors,
    )


def _order_class_rates(geometry: Geometry, leak_classes: tuple[str, ...]) -> tuple[float, ...]:
    rates = {normalize_name(name): rate for name, rate in geometry.class_rates.items()}
    if not rates or len(leak_classes) < 2:
        return ()
    if rates.keys() != set(map(normalize_name, leak_classes)):
        raise InputError(
            f"'class_rates' in data.geometry must name the leak classes "
            f"{format_names(leak_classes)}, got {format_names(list(geometry.class_rates))}."
        )
    return tuple(rates[normalize_name(name)] for name in leak_classes)


class Attributor:
    """Estimates source and rate for the steps of one recording, in any number of calls."""

    def __init__(self, site: Site, roles: Roles) -> None:
        self._site, self._observer = site, PlumeObserver(site)
        self._sensors = slice(len(roles.concentration))
        self._wind_channels = []
        if roles.wind and roles.direction:
            self._wind_channels = list(map(roles.channels.index, (*roles.wind, roles.direction[0])))

    def make_initial_state(self) -> AttributionState:
        """Returns the state before the first step."""
        geometry, observer = self._site.geometry, self._observer.make_initial_state()
        return AttributionState(
            compute_sha256([geometry.sensor_positions, b"/", geometry.source_positions]),
            observer,
            TrackerState(0, np.zeros(observer.belief.leak.shape)),
        )

    def filter_steps(
        self,
        times: np.ndarray,
        is_utc: bool,
        readings: np.ndarray,
        screened: ScreenedSteps,
        state: AttributionState,
    ) -> tuple[FilteredSteps, AttributionState]:
        """Runs the filter on the concentrations that were measured in each step and have no fault.

        ``times``, ``is_utc`` and ``readings`` are as in `StepReadings`.
        """
        is_measured = IS_USABLE[screened.faults] & ~np.isnan(readings)
        rows = np.full((len(times), self._sensors.stop + 2), np.nan)
        rows[:, :-2] = np.where(is_measured, screened.values, np.nan)[:, self._sensors]
        if self._wind_channels:
            rows[:, -2:] = screened.values[:, self._wind_channels]
        observations, outputs, observer = self._observer.observe(
            times, is_utc, rows, state.observer
        )
        return FilteredSteps(observations, outputs), state._replace(observer=observer)

    def track_events(
        self,
        filtered: FilteredSteps,
        event_ids: np.ndarray,
        alarm: np.ndarray,
        state: AttributionState,
    ) -> tuple[StepAttribution, AttributionState]:
        """Applies `track_leak` to the result of `filter_steps`."""
        observations, outputs = filtered
        estimates, tracker = track_leak(
            self._site, outputs.log_ratios, event_ids, alarm, state.tracker
        )
        attribution = StepAttribution(estimates, observations, outputs.vane_offset, outputs.noise)
        return attribution, state._replace(tracker=tracker)

    def classify_alarms(self, estimates: LiveEstimates, voted_classes: np.ndarray) -> np.ndarray:
        """Returns the class of each step's rate, or ``voted_classes`` where that is unknown."""
        if not self._site.class_rates:
            return voted_classes
        rates = estimates.likeliest_rate
        return np.where(
            np.isnan(rates), voted_classes, classify_rates(rates, self._site.class_rates)
        )
