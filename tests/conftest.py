import logging
import os
from pathlib import Path

import jax
import numpy as np
import pytest

from glt_jax import load
from glt_jax.data.writing import write_csv
from glt_jax.datasets.simulator import simulate
from glt_jax.workflows.train import train
from tests.support import make_tiny_config

jax.config.update("jax_num_cpu_devices", 2)
# Only tests with the gpu marker use a GPU. JAX has read its environment by now, so JAX_PLATFORMS
# reaches only the processes that tests start.
jax.config.update("jax_default_device", "cpu")
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Compilation dominates these tests. .ci/run repeats the bit-exact ones at XLA's default level.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=1")
# With no driver, that check crashes on the CUPTI version that PyTorch installs.
os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def use_private_cache(tmp_path_factory):
    """Tests and the processes that they start share a cache, but not the user's."""
    cache = tmp_path_factory.mktemp("cache")
    os.environ["XDG_CACHE_HOME"] = str(cache)
    jax.config.update("jax_compilation_cache_dir", str(cache / "glt_jax" / "xla"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(autouse=True)
def reset_logging():
    yield
    logger = logging.getLogger("glt_jax")
    logger.handlers, logger.propagate = [], True
    logger.setLevel(logging.NOTSET)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def frame():
    return simulate(samples=3000)


@pytest.fixture(scope="session")
def clean_frame(frame):
    """200 steps of clean air at 3 ppm, with the other inputs of `frame`."""
    concentration = np.random.default_rng(0).normal(3, 0.2, 200).round(3)
    return frame[:200].assign(concentration=concentration, label=0)


@pytest.fixture(scope="session")
def csv(frame, tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "site.csv"
    with path.open("wb") as file:
        write_csv(frame, file)
    return path


@pytest.fixture(scope="session")
def run(csv, tmp_path_factory):
    """The directory of a finished run of a tiny network."""
    return train(make_tiny_config(data={"path": str(csv)}), tmp_path_factory.mktemp("run"))[0]


@pytest.fixture(scope="session")
def model(run):
    return load(run)


@pytest.fixture
def metec():
    directory = Path(os.environ.get("GLT_DATA_DIR", "/nonexistent"), "metec")
    if not (directory / "week.csv").exists():
        pytest.skip("needs the METEC files in $GLT_DATA_DIR/metec")
    return directory
