"""The first-order lag of a sensor or of a mixing volume."""

import numpy as np
import pandas as pd


def apply_lag(signal: np.ndarray, time_constant: float) -> np.ndarray:
    """Low-pass filters ``signal``, starting from its first value. ``time_constant`` is in steps."""
    smoothing_factor = 1 - np.exp(-1 / time_constant)
    return pd.Series(signal).ewm(alpha=smoothing_factor, adjust=False).mean().to_numpy()
