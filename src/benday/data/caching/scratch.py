"""Temporary storage that stays in memory while it is small, and moves to the disk when it grows."""

import atexit
import mmap
import os
import tempfile
import weakref
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from benday.base.files import workplace
from benday.base.system import cache_folder

MOST_BYTES_IN_MEMORY = 4 << 20
DATA_SUBFOLDER = "data"


def data_cache_folder() -> Path:
    return cache_folder() / DATA_SUBFOLDER


def scratch_folder() -> str | None:
    """Return the folder for scratch files, or None for the system's. That is often in memory, so it comes second."""
    with suppress(OSError):
        cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        data_cache_folder().mkdir(exist_ok=True, mode=0o700)
    return str(data_cache_folder()) if os.access(data_cache_folder(), os.W_OK) else None


class ScratchFile:
    """Bytes that are appended and read back. The file has no name, so even a killed process leaves nothing."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(MOST_BYTES_IN_MEMORY, dir=scratch_folder())  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self.size = 0

    def append(self, content: bytes) -> int:
        """Add the bytes at the end, and return their offset."""
        offset = self._file.seek(self.size)
        self.size += self._file.write(content)
        return offset

    def read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    def mapped(self) -> mmap.mmap:
        """Return a read-only memory map of all the bytes, which outlives this object."""
        descriptor = self._file.fileno()  # this moves the bytes to the disk
        self._file.flush()
        return mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)


@cache
def process_folder() -> Path:
    """Return a folder for files that need a name. It is removed when the process ends or, if that is killed, later."""
    held, owner = ExitStack(), os.getpid()
    atexit.register(lambda: held.close() if os.getpid() == owner else None)
    return held.enter_context(workplace(Path(scratch_folder() or tempfile.gettempdir())))
