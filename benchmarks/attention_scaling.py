"""How the cost of PAGA, forward and backward, grows with sequence length.

The form with weights includes its physics loss. Exits with status 1 if any cost grows faster than
quadratically, or the blockwise form's memory faster than linearly.
"""

__lazy_modules__ = ["matplotlib.figure"]

import functools
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import harness
import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.figure import Figure

from glt_jax import blockwise_paga_attention, paga_attention, physics_loss, physics_prior

HEAD_COUNT = 4
HEAD_SIZE = 16
MAX_EXPONENTS = {
    "with weights": {"seconds": 2.2, "flops": 2.05, "bytes": 2.05},
    # XLA counts the FLOPs of a loop's body only once, so this form has no count.
    "blockwise": {"seconds": 2.2, "bytes": 1.1},
}


def _compute_loss(
    query: jax.Array, key: jax.Array, value: jax.Array, gate: jax.Array, times: jax.Array
) -> jax.Array:
    output, weights = paga_attention(query, key, value, gate)
    return jnp.square(output).mean() + physics_loss(weights, physics_prior(times, 4.0))


def _compute_blockwise_loss(
    query: jax.Array, key: jax.Array, value: jax.Array, gate: jax.Array, _: jax.Array
) -> jax.Array:
    return jnp.square(blockwise_paga_attention(query, key, value, gate)).mean()


def compile_attention(
    length: int, form: str = "with weights"
) -> tuple[Callable[[], object], dict[str, Any]]:
    """Returns the compiled call of ``form`` on ``length`` steps, and XLA's FLOPs and bytes."""
    compute_loss = _compute_blockwise_loss if form == "blockwise" else _compute_loss
    rng = np.random.default_rng(0)
    query, key, value = rng.normal(size=(3, length, HEAD_COUNT, HEAD_SIZE))
    gate = rng.random((length, HEAD_COUNT))
    times = np.arange(length)
    arguments = [jnp.asarray(array, jnp.float32) for array in (query, key, value, gate, times)]
    lowered = jax.jit(jax.value_and_grad(compute_loss, argnums=(0, 1, 2, 3))).lower(*arguments)
    start = time.perf_counter()
    compiled: Any = lowered.compile()
    memory = compiled.memory_analysis()
    return functools.partial(compiled, *arguments), {
        "flops": float(compiled.cost_analysis()["flops"])
        if "flops" in MAX_EXPONENTS[form]
        else None,
        "bytes": float(
            memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
        ),
        "compile, s": time.perf_counter() - start,
    }


def fit_exponent(lengths: Sequence[float], costs: Sequence[float]) -> float:
    """Returns the slope of the least-squares line through log cost against log length."""
    slope, _ = np.polyfit(np.log(lengths), np.log(costs), 1)
    return float(slope)


def _measure_attention(form: str, length: int, round_count: int) -> dict[str, Any]:
    run_attention, costs = compile_attention(length, form)
    jax.block_until_ready(run_attention())  # Warm-up.
    durations = []
    for _ in range(round_count):
        start = time.perf_counter()
        jax.block_until_ready(run_attention())
        durations.append(time.perf_counter() - start)
    timing = harness.Timing.from_durations(durations)
    return {
        "form": form,
        "n": length,
        "seconds": timing.median,
        "min": timing.minimum,
        "max": timing.maximum,
        **costs,
    }


def _fit_exponents(rows: list[dict[str, Any]], form: str) -> dict[str, float]:
    lengths = [row["n"] for row in rows]
    return {
        metric: fit_exponent(lengths, [row[metric] for row in rows])
        for metric in MAX_EXPONENTS[form]
    }


def _plot_costs(rows_by_form: dict[str, list[dict[str, Any]]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    titles = {"seconds": "Time (s)", "flops": "FLOPs", "bytes": "Memory (bytes)"}
    panels = dict(zip(titles, figure.subplots(1, 3), strict=True))
    for form, rows in rows_by_form.items():
        lengths = [row["n"] for row in rows]
        for metric, exponent in _fit_exponents(rows, form).items():
            values = [row[metric] for row in rows]
            panels[metric].loglog(lengths, values, "o-", label=f"{form}: $n^{{{exponent:.2f}}}$")
    for metric, axes in panels.items():
        axes.set(title=titles[metric], xlabel="sequence length n")
        axes.legend(loc="upper left")
    figure.savefig(path, dpi=100)


def main() -> int:
    """Runs the benchmark, and returns the exit status."""
    parser = harness.make_parser(__doc__, default_rounds=15)
    parser.add_argument("--longest", type=int, default=4096)
    parser.add_argument("--plot", type=Path, default=Path("attention_scaling.png"))
    args = parser.parse_args()
    lengths = [2**power for power in range(6, args.longest.bit_length())]
    rows_by_form = {
        form: [_measure_attention(form, length, args.rounds) for length in lengths]
        for form in MAX_EXPONENTS
    }
    _plot_costs(rows_by_form, args.plot)
    exponents, limits = {}, {}
    for form, rows in rows_by_form.items():
        prefix = "blockwise " if form == "blockwise" else ""
        for metric, exponent in _fit_exponents(rows, form).items():
            exponents[prefix + metric] = exponent
            limits[prefix + metric] = MAX_EXPONENTS[form][metric]
    all_rows = [row for rows in rows_by_form.values() for row in rows]
    harness.print_results(all_rows, {"exponents": exponents, "limits": limits}, args.json)
    is_too_steep = any(exponents[name] > limit for name, limit in limits.items())
    return 1 if is_too_steep else 0


if __name__ == "__main__":
    sys.exit(main())
