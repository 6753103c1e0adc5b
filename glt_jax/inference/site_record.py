"""A `Site` as the JSON object in a model file. The strings in this module are the format."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from glt_jax.attribution.calibration import Calibration
from glt_jax.attribution.likelihood import Errors
from glt_jax.attribution.site import Site
from glt_jax.data.geometry import Geometry
from glt_jax.physics.dispersion import Dispersion

# In the order of the fields of `Dispersion` and `Errors`.
_DISPERSION_KEYS = (
    *("lateral_spread", "meander_speed", "convective_meander_speed", "source_width"),
    *("vertical_spread", "convective_speed", "source_depth", "min_wind_speed", "gain"),
    "mixing_exponent",
)
_ERROR_KEYS = (
    *("lag_weight", "excess_floor", "excess_clean_scale", "excess_plume_scale", "change_floor"),
    *("change_clean_scale", "change_plume_scale", "change_gain", "miss_odds", "miss_gain"),
)


def encode_site(site: Site) -> dict[str, Any]:
    """Returns ``site`` as JSON values."""
    geometry = site.geometry
    return {
        "sensor_names": geometry.sensor_names,
        "sensor_positions": geometry.sensor_positions.tolist(),
        "sensor_channels": geometry.sensor_channels.tolist(),
        "source_names": geometry.source_names,
        "source_positions": geometry.source_positions.tolist(),
        "latitude": geometry.latitude,
        "longitude": geometry.longitude,
        "elevation": geometry.elevation,
        "temperature": geometry.temperature,
        "vane_offset": geometry.vane_offset,
        "stated_class_rates": geometry.class_rates,
        "ppm_per_unit": site.ppm_per_unit,
        "molar_mass": site.molar_mass,
        "noise": site.noise,
        "step_minutes": site.step_minutes,
        "vane_evidence": site.calibration.vane_evidence.tolist(),
        "log_noise_ratios": site.calibration.log_noise_ratios.tolist(),
        "class_rates": site.class_rates,
        "dispersion": dict(zip(_DISPERSION_KEYS, map(float, site.dispersion), strict=True)),
        "errors": dict(zip(_ERROR_KEYS, map(float, site.errors), strict=True)),
    }


def decode_site(saved: Mapping[str, Any]) -> Site:
    """Inverts `encode_site`."""
    return Site(
        geometry=Geometry(
            sensor_names=tuple(saved["sensor_names"]),
            sensor_positions=np.array(saved["sensor_positions"]),
            sensor_channels=np.array(saved["sensor_channels"]),
            source_names=tuple(saved["source_names"]),
            source_positions=np.array(saved["source_positions"]),
            latitude=saved["latitude"],
            longitude=saved["longitude"],
            elevation=saved["elevation"],
            temperature=saved["temperature"],
            vane_offset=saved["vane_offset"],
            class_rates=saved["stated_class_rates"],
        ),
        ppm_per_unit=saved["ppm_per_unit"],
        molar_mass=saved["molar_mass"],
        noise=saved["noise"],
        step_minutes=saved["step_minutes"],
        calibration=Calibration(
            vane_evidence=np.array(saved["vane_evidence"], np.float32),
            log_noise_ratios=np.array(saved["log_noise_ratios"], np.float32),
        ),
        class_rates=tuple(saved["class_rates"]),
        dispersion=Dispersion(*(saved["dispersion"][key] for key in _DISPERSION_KEYS)),
        errors=Errors(*(saved["errors"][key] for key in _ERROR_KEYS)),
    )
