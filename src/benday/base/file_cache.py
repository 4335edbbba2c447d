"""A cache of large files, which jobs map into memory and share."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from benday.base import platforms
from benday.base.files import remove_abandoned
from benday.base.progress import activity
from benday.base.sizes import parse_bytes
from benday.base.system import cache_folder

SECONDS_BETWEEN_TRIES = 0.2


@dataclass(frozen=True)
class FileCache:
    """A subfolder of Benday's cache with a file for each key, which evicts the least recently used beyond a limit.

    A key is 32 hexadecimal digits. Files that Benday did not put in the folder are never counted or removed.
    """

    subfolder: str
    suffix: str
    limit_variable: str  # the environment variable that sets the limit
    default_limit: str

    @property
    def folder(self) -> Path:
        return cache_folder() / self.subfolder

    @property
    def limit(self) -> int:
        return parse_bytes(self.limit_variable, os.environ.get(self.limit_variable) or self.default_limit)

    def path_of(self, key: str) -> Path:
        return self.folder / f"{key}{self.suffix}"

    def mark_used(self, key: str) -> None:
        """Set an entry's access time. Its modification time stays, since jobs that have mapped it watch that."""
        with suppress(OSError):
            os.utime(self.path_of(key), ns=(time.time_ns(), self.path_of(key).stat().st_mtime_ns))

    @contextmanager
    def one_at_a_time(self, key: str, waiting_title: str) -> Iterator[None]:
        """Wait until no other process is making this entry, so that the ranks of a job make it once."""
        path = self.folder / f"{key}.lock"
        with ExitStack() as held:
            with suppress(OSError), activity(waiting_title):
                cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
                self.folder.mkdir(exist_ok=True, mode=0o700)
                file = held.enter_context(path.open("a+b"))
                while not _try_to_lock(file):
                    time.sleep(SECONDS_BETWEEN_TRIES)
            yield
        with suppress(OSError):
            path.unlink()  # at worst, a latecomer repeats the work

    def _entries(self) -> list[tuple[float, int, Path]]:
        """Return the time of the last use, the size and the path of each entry, with the oldest first."""
        entries = []
        for path in self.folder.glob(f"*{self.suffix}"):
            with suppress(OSError):  # another process may be trimming too
                if re.fullmatch("[0-9a-f]{32}", path.stem):
                    status = path.stat()
                    entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
        return sorted(entries)

    def size(self) -> int:
        return sum(size for _, size, _ in self._entries())

    def trim(self, limit: int) -> None:
        """Remove the least recently used entries until the rest fit `limit`. A running job keeps what it has mapped.

        The half-written entries of killed jobs always go.
        """
        remove_abandoned(self.folder)
        entries = self._entries()
        total = sum(size for _, size, _ in entries)
        for _, size, path in sorted(entries, key=lambda entry: entry[1] <= limit):  # one that can never fit goes first
            if total > limit:
                with suppress(OSError):
                    path.unlink()
                    total -= size


def _try_to_lock(file: BinaryIO) -> bool:
    try:
        platforms.lock(file)
    except (BlockingIOError, PermissionError):
        return False
    return True
