"""Describes the hardware and package versions that a benchmark ran on.

It is separate from the harness because it imports JAX, which the peers' processes must not load.
"""

import contextlib
import importlib.metadata
import platform
import re
from pathlib import Path

import jax

from glt_jax.ops.backend import get_core_count

_PACKAGES = ("glt_jax", "jax", "flax", "torch", "EMD-signal", "pandas", "pyarrow")


def describe_environment() -> dict[str, str | int]:
    """Returns the CPU, the default device, and the versions of Python and installed packages."""
    environment: dict[str, str | int] = {
        "cpu": _read_cpu_model(),
        "cores": get_core_count(),
        "device": jax.devices()[0].device_kind,
        "python": platform.python_version(),
    }
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            environment[package] = importlib.metadata.version(package)
    return environment


def _read_cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        match = re.search(r"model name\s*: (.*)", cpuinfo.read_text())
        if match:
            return match[1]
    return platform.processor()
