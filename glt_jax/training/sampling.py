"""Selects the windows of each epoch."""

import dataclasses

import numpy as np

from glt_jax.config import TrainConfig
from glt_jax.training.step import PADDING, divide_rounding_up


def count_steps_per_epoch(window_count: int, config: TrainConfig) -> int:
    """Returns the number of batches in an epoch, for a training set of ``window_count`` windows."""
    return divide_rounding_up(config.windows_per_epoch or window_count, config.batch_size)


@dataclasses.dataclass(frozen=True, eq=False)
class Sampler:
    """Draws a new class-balanced sample for each epoch.

    Adjacent windows overlap almost entirely, so a sample is nearly as informative as a full pass.

    Attributes:
        labels: Each window's class index, or -1 if it is unlabelled, ``[windows]``.
        class_count: The number of classes, or 0 for a forecast-only model.
        config: If ``windows_per_epoch`` is 0, each epoch takes every window once.
        seed: The run's random seed.
    """

    labels: np.ndarray
    class_count: int
    config: TrainConfig
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in an epoch."""
        return count_steps_per_epoch(len(self.labels), self.config)

    @property
    def oversampling_factors(self) -> np.ndarray:
        """Each class's sampling rate relative to uniform sampling, ``[class_count + 1]``.

        The last entry is for unlabelled windows, so that the label -1 indexes it.
        """
        factors = np.ones(self.class_count + 1)
        if self.config.windows_per_epoch and self.class_count:
            counts = np.bincount(self.labels[self.labels >= 0], minlength=self.class_count)
            present_classes = np.flatnonzero(counts)
            factors[present_classes] = counts.sum() / len(present_classes) / counts[present_classes]
        return factors

    def draw_batches(self, epoch: int) -> np.ndarray:
        """Draws an epoch's batches. The random stream depends only on ``seed`` and ``epoch``.

        Returns:
            Window indices, ``[steps_per_epoch, batch_size]``. `PADDING` fills the last batch.
        """
        rng = np.random.default_rng([self.seed, epoch])
        sample_size = self.config.windows_per_epoch
        if sample_size:
            # Stratified sampling covers the whole training set.
            cumulative_weights = np.cumsum(self.oversampling_factors[self.labels])
            quantiles = (np.arange(sample_size) + rng.random(sample_size)) / sample_size
            indices = np.searchsorted(cumulative_weights, quantiles * cumulative_weights[-1])
        else:
            indices = np.arange(len(self.labels))
        padded_indices = np.full(self.steps_per_epoch * self.config.batch_size, PADDING, np.int32)
        padded_indices[: len(indices)] = rng.permutation(indices)
        return padded_indices.reshape(self.steps_per_epoch, -1)
