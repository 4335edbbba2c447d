"""Atomic file replacement."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from benday.errors import InputError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Fail now, and not after hours of training, if `path` cannot be written."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"Cannot write {str(path)!r}: it is a folder. Give a file name.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {str(path)!r}: {str(target.parent)!r} is not a writable folder. Create it.")


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole and on disk."""
    check_writable(path)
    target = Path(path)
    temporary = target.with_name(f".benday-{uuid.uuid4().hex}.part")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write {str(path)!r}: {error.strerror}. Choose another place.") from error
    finally:
        temporary.unlink(missing_ok=True)
