"""The same as ``glt train``: python train.py --config=configs/full.py"""

import sys

from glt_jax.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
