"""Atomic file replacement."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from benday.base.errors import InputError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike, spared: Iterable[PathLike] = ()) -> None:
    """Fail now, and not after hours of training, if `path` cannot be written or is one of the `spared` files."""
    target = Path(path)
    if os.path.realpath(target) in map(os.path.realpath, spared):
        raise InputError(f"Writing {str(path)!r} would replace a file that this job needs. Choose another name.")
    if target.is_dir():
        raise InputError(f"Cannot write {str(path)!r}: it is a folder. Give a file name.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {str(path)!r}: {str(target.parent)!r} is not a writable folder. Create it.")


@contextmanager
def replacing_path(path: PathLike) -> Iterator[Path]:
    """Where to write a file that takes the place of `path` once it is whole and on disk."""
    check_writable(path)
    temporary = Path(path).with_name(f".benday-{uuid.uuid4().hex}.part")
    try:
        yield temporary
        with temporary.open("rb") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {str(path)!r}: {error.strerror}. Choose another place.") from error
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    with replacing_path(path) as temporary, temporary.open("xb") as file:
        yield file
