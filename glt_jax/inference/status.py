"""The status of each step."""

import numpy as np

from glt_jax.features.screening import Fault

# A step has the first of these that applies.
STATUSES = (
    "muted",
    "suspect_unit",
    "over_range",
    "implausible_sensor",
    "missing_data",
    "stuck_sensor",
    "noisy_sensor",
    "degraded",
    "warming_up",
    "ok",
)


def compute_statuses(
    faults: np.ndarray,
    sensor_faults: np.ndarray,
    is_degraded: np.ndarray,
    is_warming_up: np.ndarray,
) -> np.ndarray:
    """Returns indices into `STATUSES`, ``[steps]``.

    Args:
        faults: The `Fault` of every channel, ``[steps, channels]``.
        sensor_faults: Those of the concentration sensors, ``[steps, sensors]``.
        is_degraded: Whether any input has a fault or the readings are sparse, ``[steps]``.
        is_warming_up: Whether the history is shorter than the model's or has a gap, ``[steps]``.
    """
    is_muted = sensor_faults == Fault.MUTED
    conditions = [
        is_muted.all(axis=1),
        (faults == Fault.SUSPECT_UNIT).any(axis=1),
        (sensor_faults == Fault.OVER_RANGE).any(axis=1),
        (sensor_faults == Fault.IMPLAUSIBLE).any(axis=1),
        ((sensor_faults == Fault.MISSING) | is_muted).all(axis=1),
        (sensor_faults == Fault.STUCK).any(axis=1),
        (sensor_faults == Fault.NOISY).any(axis=1),
        is_degraded,
        is_warming_up,
        np.ones(len(faults), bool),
    ]
    return np.asarray(np.argmax(conditions, axis=0), np.uint8)
