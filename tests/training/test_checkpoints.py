import dataclasses
import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

from glt_jax import InputError, load
from glt_jax.inference import model_file
from glt_jax.training.checkpoints import open_checkpoints
from glt_jax.training.step import Trainer
from tests.support import perturb_params

FORMAT_1_RUN = Path(__file__).parents[1] / "format_1" / "killed_run"


@pytest.fixture
def trainer(model):
    return Trainer(model.pipeline, model.config.train, 100)


@pytest.fixture
def state(trainer, model):
    """Random moments, and a step count that float32 cannot hold."""
    return jax.tree.map(
        lambda leaf: np.int32(2**24 + 1) if leaf.dtype == np.int32 else leaf,
        perturb_params(trainer.init_state(model.params)),
    )


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "checkpoints"


def make_history(scores):
    return [
        {"epoch": epoch, "validation": {"score": score, "standard_error": 0.0}}
        for epoch, score in enumerate(scores, 1)
    ]


def make_epoch_state(state, epoch):
    return state._replace(params=jax.tree.map(lambda leaf: leaf + epoch, state.params))


def save_epochs(directory, state, model, scores):
    """Saves an epoch for each of `scores`, and the model file of the highest."""
    with open_checkpoints(directory) as checkpoints:
        for epoch in range(1, len(scores) + 1):
            checkpoints.save(make_epoch_state(state, epoch), make_history(scores[:epoch]))
    best_params = make_epoch_state(state, 1 + scores.index(max(scores))).params
    model_file.save(dataclasses.replace(model, params=best_params), directory.parent / "model.npz")


def restore_progress(directory, template):
    with open_checkpoints(directory) as checkpoints:
        return checkpoints.restore(template)


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip_bit(path):
    content = bytearray(path.read_bytes())
    if content:
        content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate_checkpoint(path):
    for file_path in list_files(path):
        truncate_file(file_path)


def restore_with_each_file_damaged(checkpoint_path, damage_file, template):
    """Yields the progress of a copy of the run, for each file of `checkpoint_path`."""
    run_directory = checkpoint_path.parents[1]
    for index, path in enumerate(list_files(checkpoint_path)):
        copy = shutil.copytree(run_directory, run_directory.with_name(f"copy{index}"))
        damage_file(copy / path.relative_to(run_directory))
        yield restore_progress(copy / "checkpoints", template)


def test_a_checkpoint_restores_every_leaf_exactly(trainer, model, state, directory):
    with open_checkpoints(directory) as checkpoints:
        checkpoints.save(state, make_history([1.0]))
    progress = restore_progress(directory, trainer.init_state(model.params))
    chex.assert_trees_all_equal(progress.state, state)
    assert progress.history == make_history([1.0])


def test_a_renamed_parameter_is_an_error(trainer, model, state, directory):
    renamed = dict(model.params)
    renamed["output_bias"] = renamed.pop("forecast_bias")
    save_epochs(directory, state, model, [1.0])
    with pytest.raises(InputError, match="'forecast_bias'"):
        restore_progress(directory, trainer.init_state(renamed))


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("damage_file", [truncate_file, flip_bit, Path.unlink])
def test_damage_to_any_file_restores_an_exact_state(damage_file, state, model, tmp_path):
    """A file that no restore reads may be damaged without a fallback."""
    directory = tmp_path / "run" / "checkpoints"
    save_epochs(directory, state, model, [1, 2])
    restored_epochs = set()
    for progress in restore_with_each_file_damaged(directory / "2", damage_file, state):
        epoch = len(progress.history)
        assert progress.history == make_history([1, 2][:epoch])
        chex.assert_trees_all_equal(progress.state, make_epoch_state(state, epoch))
        restored_epochs.add(epoch)
    assert 1 in restored_epochs


def test_a_truncated_file_of_format_1_restores_the_exact_state_or_none(trainer, tmp_path):
    directory = shutil.copytree(FORMAT_1_RUN, tmp_path / "run") / "checkpoints"
    template = trainer.init_state(load(FORMAT_1_RUN).params)
    expected = restore_progress(directory, template)
    results = list(restore_with_each_file_damaged(directory / "2", truncate_file, template))
    assert None in results
    for progress in filter(None, results):
        chex.assert_trees_all_equal(progress, expected)


@pytest.mark.parametrize(
    ("scores", "damaged_epochs", "expected_epoch", "expected_best_epoch"),
    [
        ([1, 3, 2, 2], [4], 3, 2),
        ([3, 2, 4], [3], 2, 1),
        ([1, 3, 2, 2], [3, 4], 2, 2),
        ([1, 3, 2, 2], [2], 4, 2),  # The model file has the best epoch's weights.
    ],
)
def test_the_latest_intact_epoch_is_restored_with_its_best_weights(
    scores, damaged_epochs, expected_epoch, expected_best_epoch, state, model, directory, caplog
):
    save_epochs(directory, state, model, scores)
    for epoch in damaged_epochs:
        truncate_checkpoint(directory / str(epoch))
    progress = restore_progress(directory, state)
    chex.assert_trees_all_equal(progress.state, make_epoch_state(state, expected_epoch))
    expected_best_params = make_epoch_state(state, expected_best_epoch).params
    chex.assert_trees_all_equal(progress.best_params, expected_best_params)
    assert f"checkpoints/{damaged_epochs[0]} is damaged" in caplog.text


def test_saving_continues_beside_a_backup_and_a_damaged_best_epoch(state, model, directory):
    save_epochs(directory, state, model, [3, 2, 4])
    truncate_checkpoint(directory / "3")
    with open_checkpoints(directory) as checkpoints:
        checkpoints.restore(state)
        truncate_checkpoint(directory / "1")
        checkpoints.save(state, make_history([3, 2, 4]))
        checkpoints.delete_fallback()
    assert {path.name for path in directory.iterdir()} == {"3", "backup-1"}
    chex.assert_trees_all_equal(restore_progress(directory, state).state, state)


def test_a_restart_from_the_initial_weights_keeps_the_intact_files(state, model, directory):
    save_epochs(directory, state, model, [3, 2, 4])
    model_bytes = (directory.parent / "model.npz").read_bytes()
    truncate_checkpoint(directory / "1")  # It is the best epoch of the intact checkpoint.
    truncate_checkpoint(directory / "3")
    assert restore_progress(directory, state) is None
    (backup_directory,) = directory.iterdir()
    assert {path.name for path in backup_directory.iterdir()} == {"1", "2", "3", "model.npz"}
    assert (backup_directory / "model.npz").read_bytes() == model_bytes


def test_a_permission_error_is_not_taken_for_damage(state, model, directory, monkeypatch):
    def deny_access(*_, **__):
        raise PermissionError(13, "Permission denied")

    save_epochs(directory, state, model, [1])
    monkeypatch.setattr("orbax.checkpoint.v1.load", deny_access)
    with pytest.raises(PermissionError):
        restore_progress(directory, state)
    assert [path.name for path in directory.iterdir()] == ["1"]
