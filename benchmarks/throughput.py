"""Training, batch inference and one-window latency, against the PyTorch twin's fastest variant.

Both sides start from decomposed windows on the device, since the twin has no CEEMDAN, and end
with their results on the host. The product's timing also includes gathering each window and
building its features, while the twin receives precomputed tensors.
"""

import functools
import os

import harness
from throughput_plan import DEFAULT_VARIANTS, TWIN_VARIANTS, Case, TwinData, make_plan

from glt_jax.config import ModelConfig

# PyTorch's CPU threads take this long to reach full speed after another process has run.
_WARMUP_SECONDS = {"cpu": 1.5, "cuda": 0.2}
# By default glibc returns large blocks to the kernel, and the page faults slow PyTorch on a CPU.
_ALLOCATOR_SETTINGS = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}
_HEADLINE_BATCH_SIZE = 128


def count_matmul_flops(data: TwinData, is_training: bool) -> int:
    """Counts one window's FLOPs in the matrix products of every time step. Others add under 2%."""
    config = ModelConfig()
    _, component_count, step_count = data.inputs["components"].shape
    feature_count = 1 + data.inputs["covariates"].shape[-1]
    # Multiply-accumulate operations (MACs) for one time step of one component.
    lstm_input_size = feature_count + (2 * config.lstm_layers - 1) * config.lstm_units
    lstm_macs = config.lstm_units * (4 * lstm_input_size + config.width)
    encoder_macs = config.width * (4 * config.width + 2 * config.dense_units + 2 * step_count)
    macs = lstm_macs + (config.encoder_layers - 1) * encoder_macs
    if is_training:
        # The physics loss needs the last layer's attention weights at every time step.
        macs += config.width * (2 * config.width + step_count)
        macs *= 3  # The backward pass costs twice as much as the forward pass.
    return int(2 * component_count * step_count * macs)


def select_headline_cases(cases: list[Case]) -> dict[str, Case]:
    """Returns, for each kind of case, the one with the headline batch size or else the first."""
    headline_cases: dict[str, Case] = {}
    for case in cases:
        if case.kind not in headline_cases or case.batch_size == _HEADLINE_BATCH_SIZE:
            headline_cases[case.kind] = case
    return headline_cases


def main() -> None:
    """Runs the benchmark."""
    parser = harness.make_parser(__doc__)
    parser.add_argument("--batch", type=int, nargs="+", choices=[64, 128, 256, 512, 1024])
    parser.add_argument("--twins", nargs="+", choices=TWIN_VARIANTS)
    args = parser.parse_args()
    os.environ.update(_ALLOCATOR_SETTINGS)  # The workers inherit them.
    data: TwinData = harness.call_in_subprocess("product_cases", "build_twin_data")
    plan = make_plan(data.device, args.batch)
    product = functools.partial(harness.call_by_name, "product_cases", "build_product_cases", plan)
    peers = {
        f"PyTorch {variant}": functools.partial(
            harness.call_by_name, "twin_cases", "build_twin_cases", variant, plan, data
        )
        for variant in args.twins or DEFAULT_VARIANTS[plan.device]
    }
    contenders = {harness.PRODUCT: product, **peers}
    results = harness.run_benchmarks(
        contenders,
        args.rounds,
        compiling_contenders=list(contenders),
        warmup_seconds=_WARMUP_SECONDS[plan.device],
    )

    headline_cases = select_headline_cases(plan.cases)
    utilisation = {}
    for kind, case in headline_cases.items():
        if kind != "latency":
            flops = case.window_count * count_matmul_flops(data, case.is_training)
            seconds = results[harness.PRODUCT].timings[case.name].median
            utilisation[kind] = flops / seconds / data.matmul_flops_per_second
    speedups = {
        case.name: harness.compute_speedup(results, case.name, peers) for case in plan.cases
    }
    summaries = {
        "speedup": {kind: speedups[case.name] for kind, case in headline_cases.items()},
        "speedup_by_case": speedups,
        "share_of_matrix_rate": utilisation | {"GFLOP/s": data.matmul_flops_per_second / 1e9},
    }
    window_counts = {case.name: case.window_count for case in plan.cases}
    harness.print_results(harness.build_timing_rows(results, window_counts), summaries, args.json)


if __name__ == "__main__":
    main()
