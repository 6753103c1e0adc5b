"""The cases and inputs of the throughput benchmark. It imports neither JAX nor PyTorch."""

from typing import Any, NamedTuple

import numpy as np


class Case(NamedTuple):
    """One timed call: ``window_count`` windows, ``batch_size`` at a time."""

    is_training: bool
    batch_size: int
    window_count: int

    @property
    def kind(self) -> str:
        """One of "train", "inference" and "latency"."""
        if self.is_training:
            return "train"
        return "latency" if self.batch_size == 1 else "inference"

    @property
    def name(self) -> str:
        """The case's label in the results."""
        return f"{self.kind} {self.batch_size}"


class Plan(NamedTuple):
    """The cases for PyTorch's ``device``."""

    device: str
    cases: list[Case]


class TwinData(NamedTuple):
    """The product's windows and parameters, as the twin receives them.

    Attributes:
        inputs: The fields of `glt_jax.Inputs` by name, each with a row for each window.
        change: The forecast's target, ``[windows]``.
        labels: Class indices, ``[windows]``.
        params: The Flax parameter tree.
        device: "cpu" or "cuda".
        matmul_flops_per_second: The device's measured rate on one large float32 matrix product.
    """

    inputs: dict[str, np.ndarray]
    change: np.ndarray
    labels: np.ndarray
    params: dict[str, Any]
    device: str
    matmul_flops_per_second: float


class TwinVariant(NamedTuple):
    """One way to run the twin.

    Attributes:
        is_compiled: Everything but the LSTMs goes through ``torch.compile``.
        microbatch_size: A batch is split into micro-batches of this size, to fit a CPU's cache.
        has_graph: The whole step or forward pass is one CUDA graph.
        has_streams: Each component's LSTM runs on a separate CUDA stream.
        is_layerwise: The LSTMs run a layer at a time, with dropout outside cuDNN.
    """

    is_compiled: bool = False
    microbatch_size: int | None = None
    has_graph: bool = False
    has_streams: bool = False
    is_layerwise: bool = False


TWIN_VARIANTS = {
    "eager": TwinVariant(),
    "eager in 32s": TwinVariant(microbatch_size=32),
    "compiled": TwinVariant(is_compiled=True),
    "graph": TwinVariant(has_graph=True),
    "graph, streams": TwinVariant(has_graph=True, has_streams=True),
    "graph, streams, compiled": TwinVariant(has_graph=True, has_streams=True, is_compiled=True),
    "graph, streams, compiled, layerwise": TwinVariant(
        has_graph=True, has_streams=True, is_compiled=True, is_layerwise=True
    ),
}
DEFAULT_VARIANTS = {
    "cpu": ["eager", "eager in 32s", "compiled"],
    "cuda": ["eager", *(name for name, variant in TWIN_VARIANTS.items() if variant.has_graph)],
}
WINDOW_COUNTS = {"cpu": 1024, "cuda": 8192}
_TRAINING_BATCH_SIZES = {"cpu": [64, 128, 256], "cuda": [128, 1024]}
_GPU_INFERENCE_BATCH_SIZE = 4096
_LATENCY_WINDOW_COUNT = 200


def make_plan(device: str, batch_sizes: list[int] | None) -> Plan:
    """Returns the cases for ``device``.

    ``batch_sizes`` apply to training, and on a CPU to inference too. None selects the defaults.
    """
    window_count = WINDOW_COUNTS[device]
    training_sizes = batch_sizes or _TRAINING_BATCH_SIZES[device]
    inference_sizes = training_sizes if device == "cpu" else [_GPU_INFERENCE_BATCH_SIZE]
    cases = [
        Case(is_training=True, batch_size=size, window_count=window_count)
        for size in training_sizes
    ]
    cases += [
        Case(is_training=False, batch_size=size, window_count=window_count)
        for size in inference_sizes
    ]
    cases.append(Case(is_training=False, batch_size=1, window_count=_LATENCY_WINDOW_COUNT))
    return Plan(device, cases)
