"""The whole model on a series that is not gas: a simulated room's temperature, with no labels.

The heater and the sunshine are the control signals, whose changes drive the gate.
"""

import tempfile

import numpy as np
import pandas as pd

import glt_jax

ROW_COUNT = 6000
rng = np.random.default_rng(0)
heater = np.cumsum(rng.random(ROW_COUNT) < 0.08) % 2 * 2.0  # kW
sunshine = np.maximum(np.sin(2 * np.pi * np.arange(ROW_COUNT) / 144), 0) * rng.uniform(
    300, 600, ROW_COUNT
)
steady_state = pd.Series(15 + 3 * heater + sunshine / 200).shift(fill_value=15)
room = pd.DataFrame(
    {
        "time": pd.date_range("2026-01-01", periods=ROW_COUNT, freq="10min", tz="UTC"),
        "indoors": steady_state.ewm(alpha=0.15).mean() + rng.normal(0, 0.03, ROW_COUNT),
        "heater": heater,
        "sunshine": sunshine,
    }
)

config = glt_jax.Config.from_dict(
    {
        "data": {"concentration": "indoors", "controls": "heater,sunshine", "label": ""},
        "model": {"lstm_units": 16, "width": 16, "dense_units": 32},  # Small, to be quick.
        "train": {"epochs": 3, "batch_size": 32, "learning_rate": 0.005},
    }
)
with tempfile.TemporaryDirectory() as run_directory:
    workdir, metrics = glt_jax.train(config, run_directory, data=room)
    print(glt_jax.load(workdir).predict(room).tail(3))
scores = metrics["test"]
errors = {"model": scores["model"]["mae"], "persistence": scores["persistence"]["mae"]}
print(f"Test MAE in degrees: {errors['model']:.3f}, and {errors['persistence']:.3f} by persistence")
