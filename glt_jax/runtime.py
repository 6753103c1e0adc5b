"""Process-wide JAX settings. The commands apply them, and the library never does."""

import os

import jax
import platformdirs

from glt_jax.ops.backend import get_core_count

_MAX_CPU_DEVICES = 32


def configure_jax() -> None:
    """Sets one CPU device a core, a compilation cache and no preallocation, where unset."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    has_device_count = "device_count" in os.environ.get("XLA_FLAGS", "")
    if jax.config.values["jax_num_cpu_devices"] < 0 and not has_device_count:
        jax.config.update("jax_num_cpu_devices", min(get_core_count(), _MAX_CPU_DEVICES))
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache_directory = platformdirs.user_cache_path("glt_jax") / "xla"
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def disable_accelerators() -> None:
    """Keeps JAX from reserving memory on a GPU, unless the platforms are already chosen."""
    if not jax.config.values["jax_platforms"]:
        jax.config.update("jax_platforms", "cpu")
