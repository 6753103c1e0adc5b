"""``python -m glt_jax`` is the same as ``glt``."""

import sys

from glt_jax.cli import main

sys.exit(main())
