"""What each operating system has its own form of. The native half is backends/cpu/native/system.h."""

import _ctypes
import ctypes
import io
import mmap
import os
import shlex
import signal
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, BinaryIO


def _signals(*names: str) -> tuple[int, ...]:
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


STOPPING_SIGNALS = _signals("SIGINT", "SIGTERM", "SIGHUP", "SIGXCPU", "SIGBREAK")
#: Job schedulers warn with these.
WARNING_SIGNALS = _signals("SIGUSR1", "SIGUSR2", "SIGALRM")
ZEROS_AT_ONCE = 1 << 24
CURRENT_FOLDER = -100  # Linux's AT_FDCWD
RENAME_EXCHANGE = 2  # macOS calls it RENAME_SWAP


def advise(memory: mmap.mmap, advice: str, *part: int) -> None:
    """Pass `advice` to madvise, with the start and the length of any `part`.

    It is only a hint, which a system may lack or refuse.
    """
    with suppress(AttributeError, OSError):
        getattr(memory, "madvise")(getattr(mmap, advice), *part)  # noqa: B009 (Windows has no such method)


def return_freed_memory() -> None:
    """Have glibc give the system the memory that has been freed. It keeps what lies between live objects otherwise."""
    if sys.platform == "linux":
        with suppress(AttributeError):  # other C libraries lack the function
            ctypes.CDLL(None).malloc_trim(0)


def reserve(file: IO[bytes], size: int) -> None:
    """Fill an empty file with `size` zeros, whose space on the disk is allocated now."""
    if sys.platform == "linux" and size:
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        for start in range(0, size, ZEROS_AT_ONCE):
            file.write(bytes(min(ZEROS_AT_ONCE, size - start)))
        file.flush()


def sync(file: IO[bytes]) -> None:
    """Wait until what has been written to the file is on the disk. On macOS, fsync stops at the drive's own cache."""
    if sys.platform == "darwin":
        with suppress(OSError):  # some file systems lack it
            fcntl.fcntl(file, fcntl.F_FULLFSYNC)
            return
    os.fsync(file.fileno())


def performance_cores() -> int | None:
    """Return how many of a Mac's cores are of its fastest kind, or None where the system does not say."""
    if sys.platform == "darwin":
        count, size = ctypes.c_int32(), ctypes.c_size_t(4)
        name, nothing = b"hw.perflevel0.physicalcpu", ctypes.c_size_t(0)
        if ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, nothing) == 0:
            return count.value
    return None


def swap_folders(first: Path, second: Path) -> bool:
    """Exchange two folders in one atomic step. Return False if the system or the file system cannot."""
    if sys.platform == "win32":
        return False
    library, old, new = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(library, "renameat2"):  # Linux
        return bool(library.renameat2(CURRENT_FOLDER, old, CURRENT_FOLDER, new, RENAME_EXCHANGE) == 0)
    return hasattr(library, "renamex_np") and library.renamex_np(old, new, RENAME_EXCHANGE) == 0


def set_up_output() -> None:
    """Make stdout and stderr escape what their encoding lacks, as a name may not fit the terminal's.

    On Windows they also switch to UTF-8, since it would write to files and pipes in an old code page.
    """
    encoding = "utf-8" if sys.platform == "win32" and "PYTHONIOENCODING" not in os.environ else None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


if sys.platform == "win32":
    import msvcrt
    from ctypes import wintypes

    #: Ctrl-C does not end a wait, so one is made of short ones.
    LONGEST_WAIT: float | None = 0.1
    GENERIC_READ, OPEN_EXISTING = 0x80000000, 3
    SHARE_ALL = 7  # reading, writing, and renaming or deleting
    #: A file keeps the rights of the folder that it was made in, so a private one would lock other users out for good.
    TEMPORARY_FOLDER_MODE = 0o777
    #: The arguments of `mmap` for zeros that are only read. Windows counts them against its paging file even so.
    READ_ONLY_ZEROS: dict[str, Any] = {"access": mmap.ACCESS_READ}

    def anonymous_memory(size: int) -> mmap.mmap:
        return mmap.mmap(-1, size)

    def drop_pages(memory: mmap.mmap, address: int, start: int, length: int) -> None:
        """Take a part of the mapping at `address` out of the working set, as unlocking unlocked pages does."""
        ctypes.windll.kernel32.VirtualUnlock(ctypes.c_void_p(address + start), ctypes.c_size_t(length))

    def open_to_map(path: Path) -> BinaryIO:
        """Open a file for reading in such a way that `replace` can still move it aside."""
        create_file = ctypes.WinDLL("kernel32", use_last_error=True).CreateFileW
        number, pointer = wintypes.DWORD, wintypes.LPVOID
        create_file.argtypes = wintypes.LPCWSTR, number, number, pointer, number, number, wintypes.HANDLE
        create_file.restype = ctypes.c_ssize_t
        handle = create_file(str(path), GENERIC_READ, SHARE_ALL, None, OPEN_EXISTING, 0, None)
        if handle == -1:
            error = ctypes.WinError(ctypes.get_last_error())
            error.filename = str(path)
            raise error
        return open(msvcrt.open_osfhandle(handle, os.O_RDONLY), "rb")

    def remove(path: Path) -> None:
        """Remove a file now if possible, or else in a later call.

        A mapped file can be neither deleted nor replaced. But it can be renamed, for a later call to find.
        """
        with suppress(OSError):
            path.rename(path.with_name(f".benday-{uuid.uuid4().hex}.old"))
        _sweep(path.parent)

    def _sweep(folder: Path) -> None:
        for old in folder.glob(".benday-*.old"):
            with suppress(OSError):
                old.unlink()

    def replace(new: Path, target: Path) -> None:
        _sweep(target.parent)
        try:
            new.replace(target)
        except PermissionError:
            aside = target.rename(target.with_name(f"{target.name}.replaced-{uuid.uuid4().hex[:8]}"))
            try:
                new.rename(target)
            except BaseException:
                aside.rename(target)
                raise
            remove(aside)

    def lock(file: BinaryIO) -> None:
        """Lock the file until it is closed. Raise OSError if another process has the lock."""
        file.seek(0)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)

    def copy_owner(source: Path, path: Path) -> None:
        """Do nothing: on Windows a new file takes its rights from its folder."""

    def after_fork(action: Callable[[], object]) -> None:
        """Do nothing: Windows has no fork."""

    def unload(library: int) -> None:
        _ctypes.FreeLibrary(library)

    def words_of(command: str) -> list[str]:
        """Split a command into words, keeping backslashes, which are part of a path."""
        return shlex.split(command.replace("\\", "\\\\"))

else:
    import fcntl

    LONGEST_WAIT: float | None = None
    TEMPORARY_FOLDER_MODE = 0o700
    READ_ONLY_ZEROS: dict[str, Any] = {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, "prot": mmap.PROT_READ}

    def anonymous_memory(size: int) -> mmap.mmap:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)

    def drop_pages(memory: mmap.mmap, address: int, start: int, length: int) -> None:
        advise(memory, "MADV_DONTNEED", start, length)

    def open_to_map(path: Path) -> BinaryIO:
        return path.open("rb")

    def remove(path: Path) -> None:
        path.unlink(missing_ok=True)

    def replace(new: Path, target: Path) -> None:
        new.replace(target)

    def lock(file: BinaryIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def copy_owner(source: Path, path: Path) -> None:
        """Give `path` the group of `source`, and its owner too when run as root, who alone may do that."""
        status = source.stat()
        os.chown(path, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)

    def after_fork(action: Callable[[], object]) -> None:
        os.register_at_fork(after_in_child=action)

    def unload(library: int) -> None:
        _ctypes.dlclose(library)

    def words_of(command: str) -> list[str]:
        return shlex.split(command)
