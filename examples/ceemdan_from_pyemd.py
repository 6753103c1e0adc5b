"""CEEMDAN on a batch of signals, for someone who has used PyEMD.

With PyEMD, one signal at a time, and a number of IMFs that varies by signal:

    [CEEMDAN(trials=50, epsilon=0.2)(signal, max_imf=5) for signal in signals]

Here the batch is one call, the number of IMFs is fixed and the noise comes from a key. PyEMD's
defaults are epsilon=0.005 and sifts=None, which sifts until its stopping rule is met.
"""

import jax
import numpy as np

import glt_jax

times = np.arange(512)
phases = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, 16, 1))
fast = np.sin(times / 2 + phases[0])
slow = 2 * np.sin(times / 12 + phases[1])
signals = fast + slow + times / 200

components = np.asarray(glt_jax.ceemdan(signals, jax.random.key(0), num_imfs=5, trials=50))
imfs, residue = components[:, :-1], components[:, -1]  # As get_imfs_and_residue() gives them.

reconstruction_error = np.abs(imfs.sum(1) + residue - signals).max()
print(
    f"{signals.shape} became {components.shape}, which sum to it within {reconstruction_error:.0e}."
)
best_correlations = {}
for name, tone in (("fast", fast), ("slow", slow)):
    correlations = [np.corrcoef(imf.ravel(), tone.ravel())[0, 1] for imf in imfs.swapaxes(0, 1)]
    best_correlations[name] = max(correlations)
    print(
        f"The {name} tone is IMF {np.argmax(correlations) + 1}: r = {best_correlations[name]:.3f}"
    )
