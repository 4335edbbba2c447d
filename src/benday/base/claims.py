"""Keeps two jobs from writing to one place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from benday.base import platforms
from benday.base.errors import InputError
from benday.base.files import PathLike, real_path


@contextmanager
def claiming(path: PathLike) -> Iterator[None]:
    """Hold a lock on a file beside `path`, or refuse if another job holds it. The lock ends with its process."""
    target = real_path(path)
    lock_path = target.with_name(f".{target.name}.lock")
    try:
        file = _locked(lock_path)
    except OSError as error:
        raise InputError(f"Cannot write {str(path)!r}: {error.strerror}. Choose another place.") from error
    if file is None:
        raise InputError(f"Another job is writing {str(path)!r}. Choose another name, or wait for that job to end.")
    try:
        yield
    finally:
        try:
            lock_path.unlink()  # before it is unlocked, so that no other job can have taken it
        except OSError:  # Windows removes no open file
            file.close()
            with suppress(OSError):
                lock_path.unlink()
        file.close()


def _locked(path: Path) -> BinaryIO | None:
    """Return the open, locked file, or None if another job has locked it."""
    while True:
        file = path.open("a+b")
        try:
            platforms.lock(file)
        except (BlockingIOError, PermissionError):
            file.close()
            return None
        except OSError:  # this file system has no locks
            return file
        with suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()  # its last holder removed it in the meantime
