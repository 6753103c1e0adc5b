import os
import stat
from pathlib import Path

import pytest

from glt_jax.files import acquire_write_lock, open_atomic


def write_atomically(path, content):
    with open_atomic(path) as file:
        file.write(content)


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_even_while_it_is_written(tmp_path, mode):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    path.chmod(mode)
    with open_atomic(path) as file:
        assert stat.S_IMODE(os.fstat(file.fileno()).st_mode) == mode
        file.write(b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", mode)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change a file's owner")
def test_a_replaced_file_keeps_its_owner(tmp_path):
    path = tmp_path / "file"
    path.touch()
    os.chown(path, 1234, 5678)
    write_atomically(path, b"new")
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_the_file_is_synced_before_the_rename_and_the_directory_after(tmp_path, monkeypatch):
    path, calls = tmp_path / "file", []
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append((os.fstat(fd).st_ino, path.exists())))
    write_atomically(path, b"new")
    assert calls == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_a_failed_write_leaves_only_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(TypeError):
        write_atomically(path, "not bytes")
    assert [entry.read_bytes() for entry in tmp_path.iterdir()] == [b"old"]


def test_a_symlink_is_kept_and_its_target_is_replaced(tmp_path):
    (tmp_path / "link").symlink_to("target")
    write_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_bytes() == b"new"


def test_a_redirected_descriptor_is_written_at_its_offset(tmp_path):
    with (tmp_path / "log").open("wb", buffering=0) as log:
        descriptor_path = Path(f"/dev/fd/{log.fileno()}")
        (tmp_path / "stdout").symlink_to(descriptor_path)  # As /dev/stdout is.
        log.write(b"1")
        write_atomically(descriptor_path, b"2")
        write_atomically(tmp_path / "stdout", b"3")
        log.write(b"4")
    assert (tmp_path / "log").read_bytes() == b"1234"


def test_a_lock_deletes_only_the_temporary_files_of_a_writer(tmp_path):
    (tmp_path / ".model.npz.123.partial").touch()
    (tmp_path / ".download.csv.partial").touch()
    with acquire_write_lock(tmp_path / ".lock", "busy"):
        assert [path.name for path in tmp_path.glob("*.partial")] == [".download.csv.partial"]
