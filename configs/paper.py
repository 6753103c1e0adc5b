"""The equations and protocol as printed: every window in each of 100 epochs, simulated data.

    python train.py --config=configs/paper.py

Would take about 2.5 hours on 2 CPU cores. Shorten it with --config.train.epochs=N.
"""

from ml_collections import ConfigDict

from glt_jax import presets


def get_config() -> ConfigDict:
    return presets.paper()
