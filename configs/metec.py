"""The full network on a week of real methane releases, downloaded if need be.

    python train.py --config=configs/metec.py

Takes a few minutes on 2 CPU cores, half of them to refit on the whole week.
"""

from ml_collections import ConfigDict

from glt_jax import presets


def get_config() -> ConfigDict:
    return presets.metec()
