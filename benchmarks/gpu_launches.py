"""Counts the product's kernel launches for an RTX 4060, on a machine that needs no GPU.

It compiles the training step, one-window inference and CEEMDAN, and runs none of them. It needs
JAX's CUDA plugin (the extra cuda13). A count is a proxy, never a timing: with no GPU, XLA cannot
autotune, and on a GPU it may choose other kernels.
"""

import argparse
import importlib.util
import math
import os
import re
import sys
import time
from typing import Any, NamedTuple

import harness
import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from workload import build_workload

from glt_jax.ops.backend import GPU, force_backend
from glt_jax.training.epoch_runner import choose_steps_per_call
from glt_jax.training.sampling import count_steps_per_epoch
from glt_jax.training.step import Trainer, compute_shard_indices, map_trainer

CEEMDAN_WINDOW_COUNT = 4096
RTX_4060 = """
gpu_device_info {
  cuda_compute_capability { major: 8 minor: 9 }
  core_count: 24 fpus_per_core: 128 clock_rate_ghz: 2.46
  device_memory_size: 8589934592 memory_bandwidth: 272000000000 l2_cache_size: 25165824
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 1536
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 101376
  shared_memory_per_core: 102400
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
}
platform_name: "CUDA"
device_description_str: "NVIDIA GeForce RTX 4060"
"""


class Cost(NamedTuple):
    """The kernel launches, temporary memory and compilation time of one function."""

    launches: int
    temporary_megabytes: float
    compile_seconds: float


def count_launches(hlo_text: str) -> int:
    """Counts the kernels, library calls and copies that one call of an optimised module launches.

    Raises:
        ValueError: If the count depends on the data, through a branch or a loop's trip count.
    """
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) [^\n]*\{\n(.*?)^\}", hlo_text, re.M | re.S))

    def count_instruction(line: str) -> int:
        trip_count = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
        if " while(" in line and trip_count:
            return int(trip_count[1]) * count_computation(re.findall(r"body=(%[\w.-]+)", line)[0])
        if " while(" in line or " conditional(" in line:
            raise ValueError(f"The launches of {line.split()[0]} depend on the data.")
        if " call(" in line:
            return count_computation(re.findall(r"to_apply=(%[\w.-]+)", line)[0])
        return 1 if re.search(r" (fusion|custom-call|copy|sort|scatter)\(", line) else 0

    def count_computation(name: str) -> int:
        return sum(map(count_instruction, bodies[name].splitlines()))

    return count_computation(re.findall(r"^ENTRY (%\S+)", hlo_text, re.M)[0])


def measure_compilation(lowered: jax.stages.Lowered) -> Cost:
    """Compiles ``lowered``, and returns its cost."""
    start = time.perf_counter()
    compiled: Any = lowered.compile()
    seconds = time.perf_counter() - start
    megabytes = compiled.memory_analysis().temp_size_in_bytes / 2**20
    return Cost(count_launches(compiled.as_text()), megabytes, seconds)


def measure_product() -> dict[str, Cost]:
    """Returns the cost of `full`'s training step, of one window and of CEEMDAN."""
    model, windows = build_workload(CEEMDAN_WINDOW_COUNT)
    pipeline = model.pipeline
    config = model.config
    topology = topologies.get_topology_desc("rtx", "cuda", target_config=RTX_4060, topology="1x1x1")
    sharding = NamedSharding(Mesh(topology.devices, "devices"), PartitionSpec())

    def make_abstract_arrays(*arrays: Any) -> Any:
        return jax.tree.map(
            lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding),
            jax.eval_shape(lambda: arrays),
        )

    buffers = windows.values[windows.end_indices[:, None] + np.arange(1 - config.model.history, 1)]
    steps_per_epoch = count_steps_per_epoch(len(windows.end_indices), config.train)
    trainer = Trainer(pipeline, config.train, config.train.epochs * steps_per_epoch)
    with force_backend(GPU):
        step_count = choose_steps_per_call(steps_per_epoch, config.train.batch_size)
        gather_steps, run_steps = map_trainer(trainer, tuple(topology.devices))
        lowered_gather = gather_steps.lower(
            model.fitted,
            windows,
            np.zeros((step_count, config.train.batch_size), np.int32),
            np.int32(0),
            jax.eval_shape(jax.random.key, 0),
            compute_shard_indices(config.train.batch_size, 1),
        )
        lowered_steps = run_steps.lower(
            trainer.init_state(model.params),
            trainer.hyperparameters,
            np.int32(0),
            lowered_gather.out_info,
        )
        one_window = make_abstract_arrays(
            model.params, model.fitted, buffers[:1], windows.components[:1]
        )
        inference = jax.jit(pipeline.predict_from_components).lower(*one_window)
        ceemdan = jax.jit(pipeline.compute_components).lower(
            *make_abstract_arrays(model.fitted, buffers)
        )

    # A step's count includes its share of the launches that are made once for each call.
    calls = [measure_compilation(lowered_gather), measure_compilation(lowered_steps)]
    train = Cost(
        math.ceil(sum(call.launches for call in calls) / step_count),
        max(call.temporary_megabytes for call in calls),
        sum(call.compile_seconds for call in calls),
    )
    return {
        "train": train,
        "inference": measure_compilation(inference),
        "ceemdan": measure_compilation(ceemdan),
    }


def main() -> None:
    """Runs the benchmark."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    args = parser.parse_args()
    if importlib.util.find_spec("jax_plugins") is None:
        sys.exit('error: This needs JAX\'s CUDA plugin: pip install -e ".[cuda13]"')
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"  # That check needs a driver.
    os.environ["JAX_PLATFORMS"] = "cpu"
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)

    costs = measure_product()
    rows: list[harness.Row] = [
        {
            "function": name,
            "launches": cost.launches,
            "temporary_megabytes": cost.temporary_megabytes,
            "compile_seconds": cost.compile_seconds,
        }
        for name, cost in costs.items()
    ]
    summaries = {}
    if args.json:  # The JSON output also has each column by function name.
        for column in ("launches", "temporary_megabytes", "compile_seconds"):
            summaries[column] = {name: row[column] for name, row in zip(costs, rows, strict=True)}
    harness.print_results(rows, summaries, args.json)


if __name__ == "__main__":
    main()
