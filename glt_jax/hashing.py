"""The hash by which saved runs and monitor states identify their data and weights."""

import hashlib
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike


def compute_sha256(items: Iterable[ArrayLike | bytes]) -> str:
    """Returns the hexadecimal SHA-256 of the concatenated raw bytes of ``items``."""
    digest = hashlib.sha256()
    for item in items:
        digest.update(np.ascontiguousarray(item).data)
    return digest.hexdigest()
