"""The product's cases of the throughput benchmark, and the data that the twin receives."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import harness
import jax
import numpy as np
from throughput_plan import WINDOW_COUNTS, Case, Plan, TwinData
from workload import build_workload

from glt_jax.inference.model import Model
from glt_jax.ops.backend import get_backend
from glt_jax.runtime import configure_jax
from glt_jax.training.epoch_runner import EpochRunner
from glt_jax.training.step import Windows

_MATMUL_SIZES = {"cpu": 2048, "cuda": 8192}
_MATMUL_CALL_COUNT = 20


def build_product_cases(plan: Plan) -> harness.Cases:
    """Returns the product's cases of ``plan``. Their first calls compile with no cache."""
    _, model, windows = _load_workload()
    jax.config.update("jax_enable_compilation_cache", False)
    cases: harness.Cases = {}
    for case in plan.cases:
        build_case = _build_training_case if case.is_training else _build_inference_case
        cases[case.name] = build_case(case, model, windows)
    return cases


def build_twin_data() -> TwinData:
    """Returns the product's windows and parameters, and the device's matrix product rate."""
    device, model, windows = _load_workload()
    inputs = model.pipeline.map_windows(
        jax.jit(functools.partial(model.pipeline.build_inputs, model.fitted)),
        windows.values,
        windows.end_indices,
        windows.components,
    )
    return TwinData(
        inputs=inputs._asdict(),
        change=windows.change,
        labels=windows.labels,
        params=model.params,
        device=device,
        matmul_flops_per_second=_measure_matmul_rate(device),
    )


def _load_workload() -> tuple[str, Model, Windows[np.ndarray]]:
    configure_jax()
    device = "cuda" if get_backend().is_gpu else "cpu"
    model, windows = build_workload(WINDOW_COUNTS[device])
    return device, model, windows


def _build_training_case(
    case: Case, model: Model, windows: Windows[np.ndarray]
) -> Callable[[], object]:
    config = model.config.changed({"train": {"batch_size": case.batch_size}})
    batches = np.arange(case.window_count, dtype=np.int32).reshape(-1, case.batch_size)
    runner = EpochRunner(dataclasses.replace(model, config=config), len(batches))
    runner.load_windows(windows)
    state = runner.trainer.init_state(model.params)

    def train_epoch() -> None:
        nonlocal state
        state, _ = runner.run_epoch(state, batches)

    return train_epoch


def _build_inference_case(
    case: Case, model: Model, windows: Windows[np.ndarray]
) -> Callable[[], object]:
    pipeline = model.pipeline
    history = model.config.model.history
    params, fitted = jax.device_put((model.params, model.fitted))
    predict = functools.partial(pipeline.predict_from_components, params, fitted)
    call_arguments: list[tuple[np.ndarray, ...]] = []
    for start in range(0, case.window_count, case.batch_size):
        block = slice(start, start + case.batch_size)
        components = windows.components[block]
        if case.batch_size == 1:
            stop = windows.end_indices[start] + 1
            call_arguments.append((windows.values[None, stop - history : stop], components))
        else:
            call_arguments.append((windows.values, windows.end_indices[block], components))
    if get_backend().is_gpu:
        call_arguments = jax.device_put(call_arguments)
    if case.batch_size == 1:
        return lambda: [jax.device_get(predict(*arguments)) for arguments in call_arguments]
    return lambda: [pipeline.map_windows(predict, *arguments) for arguments in call_arguments]


def _measure_matmul_rate(device: str) -> float:
    """Returns the highest FLOP/s of a square float32 product: NumPy's on a CPU, JAX's on a GPU."""
    size = _MATMUL_SIZES[device]
    matrix = np.random.default_rng(0).standard_normal((size, size), np.float32)
    operand: Any = matrix if device == "cpu" else jax.device_put(matrix)
    durations = []
    for _ in range(_MATMUL_CALL_COUNT):
        start = time.perf_counter()
        jax.block_until_ready(operand @ operand)
        durations.append(time.perf_counter() - start)
    return 2 * size**3 / min(durations)
