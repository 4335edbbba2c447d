"""The build cache: a folder of files that is safe to share between processes, and to delete at any time.

No file is trusted. A record begins with a digest of its name and contents, and a library is named by the digest of
its own. So one that is damaged, or stands under another's name, is a miss. A key must cover all that decides its entry.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from benday.base.sizes import parse_bytes, round_up
from benday.base.system import cache_folder

DEFAULT_LIMIT = "1GiB"
#: Trimming goes down to this fraction of the limit, so that it is not needed again at once.
TRIMMED_SHARE = 0.8
BLOCK_BYTES = 4096  # what a small file takes on most disks
#: The folder may be the user's own choice, so only these names are ever counted or removed.
OURS = re.compile(r"[0-9a-f]{32}\.(image|kernel|cubin|so|c|part|sha256|lock|checked)")
ABANDONED_SECONDS = 3600


def digest_of(*parts: str | bytes) -> str:
    summary = hashlib.sha256()
    for part in parts:
        content = part.encode() if isinstance(part, str) else part
        summary.update(len(content).to_bytes(8) + content)
    return summary.hexdigest()[:32]


class BuildCache:
    """A folder of build products, checked by digest, that evicts the least recently used beyond `limit` bytes."""

    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit
        self._bytes_until_measuring = 0  # what may be added before it is worth measuring the folder again

    def read(self, name: str) -> bytes | None:
        stored = self._used(name) or b""
        return stored[32:] if stored[:32] == digest_of(name, stored[32:]).encode() else None

    def write(self, name: str, content: bytes) -> None:
        with self.workspace() as folder:
            self.publish(self.record(folder / name, content))

    @staticmethod
    def record(path: Path, content: bytes) -> Path:
        path.write_bytes(digest_of(path.name, content).encode() + content)
        return path

    def library(self, name: str) -> Path | None:
        """Return the path of a cached library if it is intact, since loading a damaged one can crash the process."""
        content = self._used(name) if OURS.fullmatch(name) else None
        return self.folder / name if content and name.startswith(digest_of(content)) else None

    def _used(self, name: str) -> bytes | None:
        """Read a file and update its access time, which marks its last use even where the system does not."""
        path = self.folder / name
        try:
            content = path.read_bytes()
        except OSError:
            return None
        with suppress(OSError):
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))
        return content

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        """Yield a private folder, from which `publish` can move files into the cache."""
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        (path := self.folder / f"{uuid.uuid4().hex}.part").mkdir()
        owner = os.getpid()
        try:
            yield path
        finally:
            if os.getpid() == owner:  # a forked child that drops this leaves its parent's work alone
                shutil.rmtree(path, ignore_errors=True)
        if self._bytes_until_measuring < 0:
            self.trim()

    def publish(self, path: Path) -> None:
        self._bytes_until_measuring -= round_up(path.stat().st_size, BLOCK_BYTES)
        try:
            path.replace(self.folder / path.name)
        except PermissionError:  # on Windows, another process has the same entry open
            if not (self.folder / path.name).exists():
                raise

    def _entries(self) -> Iterator[tuple[Path, os.stat_result]]:
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(self.folder) as listing:
            for entry in listing:
                with suppress(OSError):  # another process may be trimming too
                    if OURS.fullmatch(entry.name):
                        yield Path(entry.path), entry.stat()

    def size(self) -> int:
        return sum(round_up(status.st_size, BLOCK_BYTES) for path, status in self._entries() if path.suffix != ".part")

    def trim(self, limit: int | None = None) -> None:
        """Remove the least recently used files. A process that has loaded one keeps it, and others rebuild it."""
        limit, files = self.limit if limit is None else limit, []
        for path, status in self._entries():
            if path.suffix != ".part":
                files.append((status.st_atime_ns, round_up(status.st_size, BLOCK_BYTES), path))
            elif status.st_mtime < time.time() - ABANDONED_SECONDS:
                shutil.rmtree(path, ignore_errors=True)
        total = sum(size for _, size, _ in files)
        for _, size, path in sorted(files) if total > limit else ():
            if total > TRIMMED_SHARE * limit:
                with suppress(OSError):
                    path.unlink(missing_ok=True)
                    total -= size
        # Other processes add files too, so this one looks again well before it alone could fill the rest.
        self._bytes_until_measuring = max(self.limit - total, 0) // 4


@cache
def _cache(folder: Path, limit: str) -> BuildCache:
    return BuildCache(folder, parse_bytes("BENDAY_CACHE_LIMIT", limit))


def current_cache() -> BuildCache:
    return _cache(cache_folder(), os.environ.get("BENDAY_CACHE_LIMIT") or DEFAULT_LIMIT)
