"""A first run: the full network, briefly, on 20,000 simulated rows.

    python train.py --config=configs/quick.py

Takes 1 minute on 2 CPU cores, compilation included.
"""

from ml_collections import ConfigDict

from glt_jax import presets


def get_config() -> ConfigDict:
    return presets.quick()
