"""Writes files so that a crash, a full disk or a second writer leaves the old content intact."""

__lazy_modules__ = ["filelock"]

import contextlib
import errno
import glob
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import filelock

from glt_jax.errors import InputError

_MAX_SYMLINK_COUNT = 40


@contextlib.contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file that replaces ``path`` once it is complete and on disk.

    The new file has the permissions of the old one. A stream (see `is_stream`) is written directly.
    """
    if is_stream(path):
        with _open_stream(path) as stream:
            yield stream
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with temporary_path.open("wb") as file:
            if path.exists():
                _copy_permissions(path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise
    sync_path(path.parent)


def is_stream(path: Path) -> bool:
    """Returns whether ``path`` is a pipe, a device, or an open descriptor such as /dev/stdout."""
    return _find_descriptor(path) is not None or (path.exists() and not path.is_file())


def sync_path(path: Path) -> None:
    """Flushes a file's content or a directory's entries to disk, where the system supports it."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # A write-only directory, or any directory on Windows.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise
    finally:
        os.close(descriptor)


def _find_descriptor(path: Path) -> int | None:
    """Returns the descriptor of this process that ``path`` names, directly or through symlinks."""
    for _ in range(_MAX_SYMLINK_COUNT):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _open_stream(path: Path) -> BinaryIO:
    descriptor = _find_descriptor(path)
    if descriptor is None:
        return path.open("wb")
    # Opening the path would truncate a file to which the descriptor is redirected.
    return os.fdopen(descriptor, "wb", closefd=False)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copies the group, owner, mode and ACL, as far as the user and the file system may."""
    status = source.stat()
    if hasattr(os, "chown"):
        with contextlib.suppress(OSError):
            os.chown(destination, -1, status.st_gid)
            os.chown(destination, status.st_uid, -1)
    with contextlib.suppress(OSError):
        shutil.copystat(source, destination)
        os.utime(destination)


@contextlib.contextmanager
def acquire_write_lock(lock_path: Path, busy_message: str, file_name: str = "") -> Iterator[None]:
    """Holds an exclusive lock, and deletes the temporary files of a writer that was killed.

    Args:
        lock_path: The lock file.
        busy_message: The `InputError` to raise if another process holds the lock.
        file_name: The file beside the lock that it protects. Empty means every file there.
    """
    try:
        lock = filelock.FileLock(lock_path).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(busy_message) from None
    with lock:
        for temporary_path in lock_path.parent.glob(f".{glob.escape(file_name) or '*'}.*.partial"):
            process_id = temporary_path.stem.rpartition(".")[2]
            if process_id.isdecimal():
                temporary_path.unlink()
        yield


def write_json(path: Path, value: Any) -> None:
    """Replaces ``path`` with strict JSON."""
    with open_atomic(path) as file:
        file.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")
