"""PyEMD as a slow reference backend for `ops.ceemdan.decomposition.decompose_signals`."""

__lazy_modules__ = ["PyEMD"]

import jax
import numpy as np
from PyEMD import CEEMDAN


def compute_pyemd_components(
    x: np.ndarray, modes: np.ndarray, *, sifts: int, epsilon: float
) -> np.ndarray:
    """Runs PyEMD's CEEMDAN on each signal, in float64 and with the given noise.

    Args:
        x: ``[signals, n]``.
        modes: The noise modes, ``[num_imfs, trials, n]``.
        sifts: The number of sifting iterations for each IMF.
        epsilon: The noise amplitude, relative to the residue's standard deviation.

    Returns:
        ``[signals, num_imfs + 1, n]``: the IMFs, with zeros for absent ones, then the residue.
    """
    x = np.asarray(x, float)
    modes = np.asarray(modes, float)
    num_imfs, trials, length = modes.shape
    pyemd = CEEMDAN(trials=trials, epsilon=epsilon, parallel=False, FIXE=sifts)
    pyemd._decompose_noise = lambda: list(modes.swapaxes(0, 1))
    components = np.zeros((len(x), num_imfs + 1, length))
    for index, signal in enumerate(x):
        # PyEMD divides by the standard deviation, so a constant signal bypasses it.
        decomposition = pyemd(signal, max_imf=num_imfs) if np.ptp(signal) > 0 else signal[None]
        imfs = decomposition[:-1]
        components[index, : len(imfs)] = imfs
        components[index, -1] = decomposition[-1]
    return components


def decompose_with_pyemd(
    x: jax.Array, modes: jax.Array, *, sifts: int, epsilon: float
) -> jax.Array:
    """Calls `compute_pyemd_components` on the host, so that it can run under ``jit``.

    Args:
        x: ``[signals, n]``.
        modes: The noise modes, ``[num_imfs, trials, n]``.
        sifts: The number of sifting iterations for each IMF.
        epsilon: The noise amplitude, relative to the residue's standard deviation.

    Returns:
        ``[signals, num_imfs + 1, n]``, in the dtype of ``x``.
    """
    result_type = jax.ShapeDtypeStruct((len(x), len(modes) + 1, x.shape[1]), x.dtype)

    def decompose_on_host(signals: np.ndarray, noise_modes: np.ndarray) -> np.ndarray:
        components = compute_pyemd_components(signals, noise_modes, sifts=sifts, epsilon=epsilon)
        return components.astype(result_type.dtype)

    return jax.pure_callback(decompose_on_host, result_type, x, modes)
