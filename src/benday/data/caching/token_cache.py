"""Keeps tokenized data from one run to the next.

An entry is one file: the token ids, then a pickle of all else, the pickle's offset, and a digest of all that and of
the entry's key. The ids are memory-mapped. As in the build cache, a damaged entry is a miss.
"""

import hashlib
import io
import mmap
import os
import pickle
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from benday.base import platforms
from benday.base.errors import InputError
from benday.base.files import replacing
from benday.base.progress import activity
from benday.base.sizes import parse_bytes
from benday.data.caching.scratch import data_cache_folder
from benday.data.collation.ragged import RaggedRows

DEFAULT_LIMIT = "20GiB"
ENTRY = re.compile(r"[0-9a-f]{32}\.tokens")
IDS_PER_COPY = BYTES_PER_READ = 1 << 20
OFFSET_BYTES, DIGEST_BYTES = 8, 32
SECONDS_BETWEEN_TRIES = 0.2


def cache_limit() -> int:
    return parse_bytes("BENDAY_DATA_CACHE_LIMIT", os.environ.get("BENDAY_DATA_CACHE_LIMIT") or DEFAULT_LIMIT)


def _entry_path(key: str) -> Path:
    return data_cache_folder() / f"{key}.tokens"


class _Pickler(pickle.Pickler):
    """Pickles into memory, but sends the ids of each `RaggedRows` to `write`, which returns their offset."""

    def __init__(self, pickled: BinaryIO, write: Callable[[bytes], int]) -> None:
        super().__init__(pickled)
        self._write = write

    def persistent_id(self, rows: Any) -> Any:
        if not isinstance(rows, RaggedRows):
            return None
        dtype = np.min_scalar_type(rows.largest_id)
        self._write(bytes(-self._write(b"") % dtype.itemsize))  # alignment
        offset = self._write(b"")
        for start in range(0, len(rows.ids), IDS_PER_COPY):
            self._write(rows.read(start, start + IDS_PER_COPY, dtype).tobytes())
        return offset, len(rows.ids), dtype.str, rows.bounds, rows.chosen, rows.counts


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: BinaryIO, mapping: mmap.mmap) -> None:
        super().__init__(pickled)
        self._mapping = mapping

    def persistent_load(self, description: Any) -> RaggedRows:
        offset, count, dtype, bounds, chosen, counts = description
        return RaggedRows(np.frombuffer(self._mapping, dtype, count, offset), bounds, chosen, counts, self._mapping)


def store(key: str, content: Any) -> None:
    """Write an entry, and remove the least recently used ones beyond the limit. A full disk only loses the entry."""
    summary, pickled = hashlib.sha256(key.encode()), io.BytesIO()
    with suppress(InputError), activity("Saving the tokens for later runs"), replacing(_entry_path(key)) as file:

        def write(part: bytes) -> int:
            offset = file.tell()
            file.write(part)
            summary.update(part)
            return offset

        _Pickler(pickled, write).dump(content)
        write(write(pickled.getvalue()).to_bytes(OFFSET_BYTES))
        file.write(summary.digest())
    trim(cache_limit())


def load(key: str) -> Any:
    """Return an entry's content, or None if the cache has no sound one."""
    with suppress(OSError), _entry_path(key).open("rb") as file:
        end = os.fstat(file.fileno()).st_size - DIGEST_BYTES
        summary = hashlib.sha256(key.encode())
        with activity("Checking the tokens of an earlier run"):
            for start in range(0, end, BYTES_PER_READ):
                summary.update(file.read(min(BYTES_PER_READ, end - start)))
        if end < OFFSET_BYTES or file.read() != summary.digest():
            return None
        with suppress(OSError):
            os.utime(file.name)  # which marks its last use
        file.seek(end - OFFSET_BYTES)
        file.seek(int.from_bytes(file.read(OFFSET_BYTES)))
        return _Unpickler(file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).load()
    return None


@contextmanager
def one_at_a_time(key: str) -> Iterator[None]:
    """Wait until no other process is making this entry, so that the ranks of a job tokenize its data once."""
    path = data_cache_folder() / f"{key}.lock"
    with ExitStack() as held:
        with suppress(OSError), activity("Waiting for another process to tokenize the same data"):
            path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            file = held.enter_context(path.open("a+b"))
            while not _try_to_lock(file):
                time.sleep(SECONDS_BETWEEN_TRIES)
        yield
    with suppress(OSError):
        path.unlink()  # at worst, a latecomer repeats the work


def _try_to_lock(file: BinaryIO) -> bool:
    try:
        platforms.lock(file)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _entries() -> list[tuple[float, int, Path]]:
    """Return the time of the last use, the size and the path of each entry, with the oldest first."""
    entries = []
    for path in data_cache_folder().glob("*.tokens"):
        with suppress(OSError):  # another process may be trimming too
            if ENTRY.fullmatch(path.name):
                entries.append((path.stat().st_mtime, path.stat().st_size, path))
    return sorted(entries)


def cached_bytes() -> int:
    return sum(size for _, size, _ in _entries())


def trim(limit: int) -> None:
    """Remove the least recently used entries until the rest fit the limit. A running job keeps what it has mapped."""
    entries = _entries()
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries, key=lambda entry: entry[1] <= limit):  # one that can never fit goes first
        if total > limit:
            with suppress(OSError):
                path.unlink()
                total -= size
