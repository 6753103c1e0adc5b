"""The code path and the block sizes for each kind of device.

A CPU is fastest when its working set stays in cache. A GPU is fastest with few, wide kernels.
Both paths compute the same function, and either runs on any device.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Backend:
    """The settings of one code path.

    Attributes:
        is_gpu: Selects the formulations that minimise kernel launches.
        microbatch_size: The maximum window count of one gradient pass. None is unlimited.
        windows_per_call: The training windows that one call of the compiled loop consumes.
        inference_block_sizes: The batch sizes that inference compiles, in ascending order.
        inference_chunk_size: The maximum window count of one forward pass. None is unlimited.
        sifting_chunk_samples: The maximum sample count, trials included, of one sifting pass.
    """

    is_gpu: bool
    microbatch_size: int | None
    windows_per_call: int
    inference_block_sizes: tuple[int, ...]
    inference_chunk_size: int | None
    sifting_chunk_samples: int


CPU = Backend(
    is_gpu=False,
    microbatch_size=16,
    windows_per_call=1024,
    inference_block_sizes=(32, 64, 256),
    inference_chunk_size=16,
    sifting_chunk_samples=2**14,
)
GPU = Backend(
    is_gpu=True,
    microbatch_size=None,
    windows_per_call=8192,
    inference_block_sizes=(4096,),
    inference_chunk_size=None,
    sifting_chunk_samples=2**23,
)

# Part of jit's cache key, so a function is traced again for another backend.
_forced_backend = jax.make_user_context(None)


def get_platform() -> str:
    """Returns the platform of the default device, which ``jax.default_device`` may have set."""
    device = jax.default_device.value or jax.default_backend()
    return str(getattr(device, "platform", device))


def get_backend() -> Backend:
    """Returns the backend that `force_backend` set, or else that of the default device."""
    return _forced_backend.value or (CPU if get_platform() == "cpu" else GPU)


def force_backend(backend: Backend) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which ``backend`` is used whatever the device."""
    context: contextlib.AbstractContextManager[Any] = _forced_backend(backend)
    return context


def use_cpu_device() -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which the CPU is the default device, for work too small for a GPU."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        return contextlib.nullcontext()
    context: contextlib.AbstractContextManager[Any] = jax.default_device(
        jax.local_devices(backend="cpu")[0]
    )
    return context


def get_core_count() -> int:
    """Returns the number of CPU cores that this process may run on."""
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1  # Python 3.12 has only the latter.


def bind_contexts[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Returns ``function`` bound to this thread's precision, device and backend contexts.

    JAX's contexts are thread-local, so a worker thread would otherwise use the global defaults.
    """
    contexts: tuple[Any, ...] = (
        jax.enable_x64,
        jax.default_matmul_precision,
        jax.default_device,
        _forced_backend,
    )
    values = [context.value for context in contexts]

    @functools.wraps(function)
    def call_in_contexts(*args: P.args, **kwargs: P.kwargs) -> R:
        with contextlib.ExitStack() as stack:
            for context, value in zip(contexts, values, strict=True):
                stack.enter_context(context(value))
            return function(*args, **kwargs)

    return call_in_contexts
