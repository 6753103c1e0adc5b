"""The model and the simulated windows that the network benchmarks share."""

import numpy as np

from glt_jax.config import Config, DataConfig
from glt_jax.data.series import WindowSet
from glt_jax.inference.model import Model
from glt_jax.ingest.reading import read_training_data
from glt_jax.training.preparation import build_untrained_model, find_training_classes
from glt_jax.training.step import Windows
from glt_jax.training.windows import build_windows


def build_workload(window_count: int) -> tuple[Model, Windows[np.ndarray]]:
    """Returns the untrained model of `full`, and ``window_count`` decomposed windows."""
    config = Config(data=DataConfig(samples=window_count + 4000))
    series = read_training_data(config.data)
    window_set = WindowSet(series, config.model.history + np.arange(window_count))
    classes = find_training_classes(window_set, config)
    model = build_untrained_model(window_set, window_set, classes, config)
    return model, build_windows(model, series, window_set.end_indices)
