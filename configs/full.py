"""Every module at the paper's sizes, on 120,000 simulated rows of the enclosed site.

    python train.py --config=configs/full.py

Takes 12 to 17 minutes on 2 CPU cores. Add --config.data.path=FILE for your own data.
"""

from ml_collections import ConfigDict

from glt_jax import presets


def get_config() -> ConfigDict:
    return presets.full()
