"""Training processes that are killed, interrupted or fail to write, and are then resumed."""

import os
import resource
import signal
import subprocess
import sys
import time

import chex
import numpy as np
import pytest

from glt_jax import load
from tests.support import TINY_FLAGS, wait_for_file


@pytest.fixture
def start_training(csv, tmp_path):
    """Returns a function that launches `glt train` in `tmp_path`. Teardown kills its processes."""
    processes = []
    # A background job ignores Ctrl-C, and its children would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)

    def launch_process():
        command = [sys.executable, "-m", "glt_jax", "train", "--config=full", *TINY_FLAGS]
        command += [f"--config.data.path={csv}", f"--workdir={tmp_path}"]
        process = subprocess.Popen(
            command,
            env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    yield launch_process
    signal.signal(signal.SIGINT, previous_handler)
    for process in processes:
        process.kill()
        process.communicate()


def assert_resumed_run_matches(start_training, run_directory, reference_directory):
    process = start_training()
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    chex.assert_trees_all_equal(load(run_directory).params, load(reference_directory).params)
    for name in ("history.jsonl", "metrics.json"):
        assert (run_directory / name).read_text() == (reference_directory / name).read_text()


@pytest.mark.slow
def test_a_run_resumes_after_sigkill_during_a_save_and_after_sigint(start_training, tmp_path, run):
    process = start_training()
    wait_for_file(process, tmp_path, "checkpoints/[2-4]*")
    process.kill()
    process.wait()
    assert load(tmp_path).classes == ("0", "1", "2")

    process = start_training()
    wait_for_file(process, tmp_path, "checkpoints/[3-4]*")
    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate()
    assert process.returncode == 130
    assert "Resuming after epoch" in stderr and "Traceback" not in stderr
    assert_resumed_run_matches(start_training, tmp_path, run)


@pytest.mark.slow
def test_the_run_directory_is_locked_and_a_failed_write_loses_nothing(
    start_training, tmp_path, run
):
    first = start_training()
    wait_for_file(first, tmp_path, "history.jsonl")
    first.send_signal(signal.SIGSTOP)
    second = start_training()
    assert "Another process is training" in second.communicate()[1]
    assert second.returncode == 1

    saved_model = (tmp_path / "model.npz").read_bytes()
    resource.prlimit(first.pid, resource.RLIMIT_FSIZE, (2000, 2000))  # Longer writes now fail.
    first.send_signal(signal.SIGCONT)
    _, stderr = first.communicate()
    assert first.returncode == 1
    assert "File too large" in stderr and "Traceback" not in stderr
    assert (tmp_path / "model.npz").read_bytes() == saved_model
    assert_resumed_run_matches(start_training, tmp_path, run)


@pytest.mark.slow
def test_a_run_resumes_after_sigkill_around_each_save(start_training, tmp_path, run):
    rng = np.random.default_rng(0)
    for epoch in (1, 2, 3, 4):
        process = start_training()
        wait_for_file(process, tmp_path, f"checkpoints/[{epoch}-4]*")
        time.sleep(rng.uniform(0, 0.15))
        process.kill()
        process.wait()
        if (tmp_path / "model.npz").exists():
            load(tmp_path)
    assert_resumed_run_matches(start_training, tmp_path, run)
