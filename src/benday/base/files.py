"""Atomic file replacement."""

import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from benday.base import platforms
from benday.base.errors import InputError

PathLike = str | os.PathLike[str]


def real_path(path: PathLike) -> Path:
    """Return the path with its links resolved, whether or not anything is there."""
    return Path(os.path.realpath(path))


def check_writable(path: PathLike, spared: Iterable[PathLike] = ()) -> None:
    """Fail now, and not after hours of training, if `path` cannot be written or is one of the `spared` files."""
    subject, target = f"Cannot write {str(path)!r}", real_path(path)
    if target in map(real_path, spared):
        raise InputError(f"Writing {str(path)!r} would replace a file that this job needs. Choose another name.")
    try:
        mode = os.stat(path).st_mode
    except (FileNotFoundError, NotADirectoryError):
        mode = stat.S_IFREG
    except OSError as error:
        raise InputError(f"{subject}: {error.strerror}. Choose another place.") from error
    if not stat.S_ISREG(mode):
        raise InputError(f"{subject}: it is {'a folder' if stat.S_ISDIR(mode) else 'a pipe or device'}. Name a file.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise InputError(f"{subject}: {str(target.parent)!r} is not a writable folder. Create it.")


def flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:  # Windows flushes only what is open for writing
        platforms.sync(file)


def remove_abandoned(parent: Path) -> None:
    """Remove the temporary folders that killed writers have left.

    A lock file with contents has been held, and a live writer still holds it.
    """
    for path in parent.glob(".benday-*.part/lock"):
        with suppress(OSError):
            with path.open("r+b") as lock:
                if not lock.read():
                    continue
                platforms.lock(lock)
            shutil.rmtree(path.parent)


@contextmanager
def workplace(parent: Path) -> Iterator[Path]:
    """Yield a locked temporary folder in `parent`, in which to write a file.

    It is a folder because a library that writes the file may put temporary ones of its own beside it.
    """
    remove_abandoned(parent)
    folder = parent / f".benday-{uuid.uuid4().hex[:12]}.part"
    folder.mkdir(platforms.TEMPORARY_FOLDER_MODE)
    try:
        with (folder / "lock").open("xb", buffering=0) as lock:
            with suppress(OSError):  # where there are no locks, nothing is taken for abandoned
                platforms.lock(lock)
                lock.write(b"held")
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def replacing_path(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path to write a file to, which replaces `path` once it is complete and on disk.

    A link stays, and the file that it leads to is replaced. That keeps its permissions, and a new one has the umask's.
    """
    check_writable(path)
    target = real_path(path)
    try:
        with workplace(target.parent) as folder:
            yield (temporary := folder / "content")
            flush_to_disk(temporary)
            with suppress(OSError):  # a mode means little under another owner or group
                platforms.copy_owner(target, temporary)
            with suppress(PermissionError):  # some file systems have no permissions
                shutil.copymode(target if target.exists() else folder / "lock", temporary)
            platforms.replace(temporary, target)
    except OSError as error:
        raise InputError(f"Cannot write {str(path)!r}: {error.strerror or error}. Choose another place.") from error


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    with replacing_path(path) as temporary, temporary.open("xb") as file:
        yield file
