"""The file that holds the optimizer's tensors under `offload`. It has no name, so it ends with its process."""

import os
import shutil
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import IO

from benday.base.errors import CorruptedStateError, InputError
from benday.base.platforms import reserve
from benday.base.sizes import format_bytes
from benday.ir.arrays import raw_bytes
from benday.ir.types import UINT8, Array


class StateFile:
    """A temporary file in `folder`, from which offloaded tensors are read and written by offset."""

    def __init__(self, folder: Path, size: int) -> None:
        """Create the file, filled with zeros and with all its disk space reserved."""
        self.folder, self._process = folder, os.getpid()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if size > (free := shutil.disk_usage(folder).free):
                raise OSError(0, f"it has {format_bytes(free)} free")
            self._file = file = tempfile.TemporaryFile(prefix=".benday-", dir=folder)  # noqa: SIM115
            weakref.finalize(self, _close, file)
            reserve(file, size)
        except OSError as error:
            raise InputError(
                f"offload cannot keep {format_bytes(size)} of the optimizer's state in {str(folder)!r}: "
                f"{error.strerror}. Name a writable folder with room for it."
            ) from error
        #: For a step's reads and writes, which happen in the order in which they were started.
        self.background = ThreadPoolExecutor(1)

    def require_own(self) -> None:
        if os.getpid() != self._process:
            raise InputError("A forked process shares its parent's offloaded state. Make a new trainer in it.")

    def read(self, offset: int, target: Array) -> None:
        """Fill `target`, a contiguous vector, with the bytes from `offset` on."""
        self.require_own()
        try:
            self._file.seek(offset)
            if self._file.readinto(target.view(UINT8).data) < target.nbytes:
                raise OSError(0, "the file has been cut short")
        except OSError as error:
            raise self._error("read", error) from error

    def write(self, offset: int, source: Array) -> None:
        self.require_own()
        try:
            self._file.seek(offset)
            self._file.write(raw_bytes(source))
            self._file.flush()
        except OSError as error:
            raise self._error("written", error) from error

    def flush(self) -> None:
        """Sync the file. A write that the system had only cached may have failed since, and would read back stale."""
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            raise self._error("written", error) from error

    def _error(self, verb: str, error: OSError) -> CorruptedStateError:
        return CorruptedStateError(f"The optimizer's state in {str(self.folder)!r} cannot be {verb}: {error.strerror}.")


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # a write that has failed is tried again
        file.close()
