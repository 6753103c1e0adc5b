"""The concentration in a ventilated, well-mixed room."""

import numpy as np

from glt_jax.physics.gas import convert_to_ppm_flow

_ROOM_VOLUME = 100.0  # m3


def compute_room_excess(
    release_rate: np.ndarray, air_change_rate: np.ndarray, step_hours: float
) -> np.ndarray:
    """Integrates the mass balance of a room that starts at the background concentration.

    Args:
        release_rate: In kg/h, ``[steps]``.
        air_change_rate: In room volumes an hour, ``[steps]``.
        step_hours: The duration of one step, in hours.

    Returns:
        The concentration above background after each step, in ppm, ``[steps]``.
    """
    steady_states = convert_to_ppm_flow(release_rate) / (_ROOM_VOLUME * air_change_rate)
    decay_factors = np.exp(-air_change_rate * step_hours)
    excess = 0.0
    excesses = []
    for steady_state, decay in zip(steady_states.tolist(), decay_factors.tolist(), strict=True):
        excess = steady_state + (excess - steady_state) * decay
        excesses.append(excess)
    return np.array(excesses)
