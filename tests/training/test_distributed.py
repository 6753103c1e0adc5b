"""Distributed training with two processes on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import chex
import pytest

from glt_jax import load, train
from glt_jax.errors import InputError
from glt_jax.training.distributed import initialize_distributed
from tests.support import TINY_FLAGS, wait_for_file


def has_loopback_hostname():
    for line in Path("/etc/hosts").read_text().splitlines():
        if line.startswith("127.0.0.1") and socket.gethostname() in line.split()[1:]:
            return True
    return False


def read_test_mae(run_directory):
    return json.loads((run_directory / "metrics.json").read_text())["test"]["model"]["mae"]


@pytest.fixture
def start_processes(csv, tmp_path):
    """Returns a function that launches a primary and a worker. Teardown kills the processes."""
    # JAX's CPU collectives listen at the address of the hostname.
    if not has_loopback_hostname():
        pytest.skip("the hostname does not resolve to 127.0.0.1")
    environment = {
        name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")
    }
    processes = []

    def launch_process(port, index, *extra_flags):
        command = [sys.executable, "-m", "glt_jax", "train", "--config=full", *TINY_FLAGS]
        command += [f"--config.data.path={csv}", f"--coordinator=127.0.0.1:{port}", "--processes=2"]
        command += [f"--process={index}", f"--workdir={tmp_path}/{index}"]
        command += ["--config.train.refit=true", *extra_flags]
        process = subprocess.Popen(
            command,
            env=environment | {"JAX_NUM_CPU_DEVICES": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        processes.append(process)
        return process

    def launch_pair(*worker_flags):
        with socket.create_server(("127.0.0.1", 0)) as server:
            _, port = server.getsockname()
        return launch_process(port, 0), launch_process(port, 1, *worker_flags)

    yield launch_pair
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.slow
def test_two_processes_resume_after_sigterm_and_match_one_process(start_processes, run, tmp_path):
    primary, worker = start_processes()
    wait_for_file(primary, tmp_path, "0/checkpoints/*")
    worker.send_signal(signal.SIGSTOP)  # Training would otherwise continue during the write.
    wait_for_file(primary, tmp_path, "0/history.jsonl")
    worker.terminate()
    worker.send_signal(signal.SIGCONT)
    assert worker.wait(timeout=15) == 143
    assert primary.wait(timeout=15) != 0
    assert not (tmp_path / "0/metrics.json").exists()

    primary, worker = start_processes()
    primary_stdout, primary_stderr = primary.communicate()
    worker_stdout, worker_stderr = worker.communicate()
    assert (primary.returncode, worker.returncode) == (0, 0), (primary_stderr, worker_stderr)
    assert "Resuming after epoch" in primary_stderr
    assert "2 x cpu" in primary_stderr
    assert "Test scores" in primary_stdout
    assert "Test scores" not in worker_stdout
    assert not (tmp_path / "1").exists()
    scored_model = load(tmp_path / "0/scored_model.npz")
    chex.assert_trees_all_close(scored_model.params, load(run).params, rtol=1e-7, atol=1e-4)
    refitted_model = load(train(scored_model.config, tmp_path / "single")[0])
    chex.assert_trees_all_close(load(tmp_path / "0").params, refitted_model.params, atol=1e-4)
    assert read_test_mae(tmp_path / "0") == pytest.approx(read_test_mae(run), rel=1e-3)


@pytest.mark.slow
def test_processes_with_different_settings_exit_with_an_error(start_processes):
    for process in start_processes("--config.seed=1"):
        _, stderr = process.communicate()
        assert "differ in their settings" in stderr
        assert process.returncode != 0


@pytest.mark.parametrize(
    ("coordinator", "process_count", "process_index", "message"),
    [
        ("127.0.0.1", 2, 0, "--coordinator must be HOST:PORT, got '127.0.0.1'"),
        ("127.0.0.1:0", 0, 0, "--processes must be at least 1, got 0"),
        ("127.0.0.1:0", 2, 2, "--process must be between 0 and 1 with --processes=2, got 2"),
    ],
)
def test_an_invalid_flag_is_named_with_its_value(
    coordinator, process_count, process_index, message, monkeypatch
):
    monkeypatch.setattr("jax.distributed.initialize", lambda *_, **__: pytest.fail("connected"))
    with pytest.raises(InputError, match=message):
        initialize_distributed(coordinator, process_count, process_index).__enter__()
