"""A geometry with all that the filter needs to run on a model's readings."""

import dataclasses
import functools

import jax
import numpy as np

from glt_jax.attribution.calibration import Calibration, estimate_vane_offset
from glt_jax.attribution.likelihood import Errors, PlumeModel, compute_channel_sensitivity
from glt_jax.data.geometry import Geometry
from glt_jax.ops.backend import use_cpu_device
from glt_jax.physics import gas
from glt_jax.physics.dispersion import Dispersion
from glt_jax.physics.sun import compute_elevation_sine

_MEAN_CONVECTION = 0.4  # Over a day and night at mid-latitudes.
_compute_sensitivities = jax.jit(jax.vmap(compute_channel_sensitivity, (None, 0, 0, 0)))


@dataclasses.dataclass(frozen=True, eq=False)
class Site:
    """The inputs of source and rate estimation that do not change from step to step.

    Attributes:
        geometry: The sensors and sources.
        ppm_per_unit: Converts the model's concentrations to ppm.
        molar_mass: Of the gas, in g/mol.
        noise: The median absolute step change of a sensor in training, in ppm.
        step_minutes: The model's time step.
        calibration: The one with which a recording starts.
        class_rates: The lowest rate in kg/h of each of the model's leak classes, in their order.
            It is empty if they are unknown.
    """

    geometry: Geometry
    ppm_per_unit: float
    molar_mass: float
    noise: float
    step_minutes: float
    calibration: Calibration
    class_rates: tuple[float, ...] = ()
    dispersion: Dispersion = dataclasses.field(default_factory=Dispersion)
    errors: Errors = dataclasses.field(default_factory=Errors)

    @functools.cached_property
    def plume_model(self) -> PlumeModel:
        """The constants of the JAX functions, in float32, with the sensors' mean as the origin."""
        geometry = self.geometry
        origin = geometry.sensor_positions.mean(axis=0) * [1, 1, 0]
        pressure = gas.compute_air_pressure(geometry.elevation)
        density = gas.compute_density(pressure, geometry.temperature)
        constants = (
            self.dispersion,
            self.errors,
            geometry.source_positions - origin,
            geometry.channel_positions - origin,
            1e6 / (density * self.molar_mass / gas.MOLAR_MASS),
            np.full(len(geometry.channel_positions), self.noise),
            self.step_minutes,
        )
        return PlumeModel(*jax.tree.map(lambda x: np.asarray(x, np.float32), constants))

    @property
    def vane_offset(self) -> float:
        """The degrees to add to the wind direction: the geometry's, or those from training."""
        if self.geometry.vane_offset is not None:
            return self.geometry.vane_offset
        with use_cpu_device():
            return float(estimate_vane_offset(self.calibration))

    def compute_convection(self, times: np.ndarray, is_utc: bool) -> np.ndarray:
        """Returns the cube root of the sine of the solar elevation, or 0 at night, ``[steps]``.

        Args:
            times: In microseconds, ``[steps]``.
            is_utc: If false, ``times`` are taken as local solar time.
        """
        latitude, longitude = self.geometry.latitude, self.geometry.longitude
        if latitude is None or longitude is None:
            return np.full(len(times), _MEAN_CONVECTION)
        sine = compute_elevation_sine(times, latitude, longitude if is_utc else 0.0)
        return np.asarray(np.cbrt(np.maximum(sine, 0)))

    def compute_sensitivity(
        self,
        times: np.ndarray,
        wind_speed: np.ndarray,
        wind_direction: np.ndarray,
        is_utc: bool = True,
    ) -> np.ndarray:
        """Computes the mean excess in ppm that 1 kg/h from each source gives in each column.

        Args:
            times: ``datetime64``, ``[steps]``.
            wind_speed: In m/s, ``[steps]``.
            wind_direction: As the vane reads it, in compass degrees, blowing from, ``[steps]``.
            is_utc: As for `compute_convection`.

        Returns:
            ``[steps, sources, channels]``, which is NaN where the wind is.
        """
        microseconds = np.asarray(times, "datetime64[us]").view(np.int64)
        convection = self.compute_convection(microseconds, is_utc)
        direction = np.asarray(wind_direction) + self.vane_offset
        with use_cpu_device():
            return np.asarray(
                _compute_sensitivities(
                    self.plume_model, np.asarray(wind_speed), direction, convection
                )
            )
