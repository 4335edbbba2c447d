"""Keeps executables between processes, so that a warm start plans nothing."""

import json
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path

import ml_dtypes
import numpy as np

from benday.backends.cache import current_cache, digest_of
from benday.backends.executable import Executable
from benday.formats.onnx.limits import ONNX_VERSION
from benday.importer.network import OnnxNetwork
from benday.importer.node import CONVERTERS
from benday.ir.definition import DEFINITIONS
from benday.models.modules.traced import ModuleNetwork
from benday.runtime.compiling.pipeline import Compilation

#: A larger executable holds weights of its own, and the plan takes less time than the disk would.
LARGEST_CONSTANTS = 32 << 20
IMPORTED_AT = time.time()


class _ForeignError(Exception):
    """A user's code has a say in the executable, and nothing can tell when that code has changed."""


def _is_ours(subject: object) -> bool:
    return str(getattr(subject, "__module__", "")).partition(".")[0] == "benday"


def _described(subject: object) -> object:
    """Return the subject as JSON, with every field that it has, so that a new setting cannot be forgotten."""
    if subject is None or isinstance(subject, str | bool | int | float | np.dtype | range):
        return repr(subject)
    if isinstance(subject, np.ndarray | np.generic):
        return [repr(subject.dtype), subject.shape, digest_of(subject.tobytes())]
    if isinstance(subject, Mapping):
        return [[_described(key), _described(value)] for key, value in subject.items()]
    if isinstance(subject, list | tuple):
        return list(map(_described, subject))
    if not _is_ours(kind := subject if isinstance(subject, type) else type(subject)):
        raise _ForeignError
    if isinstance(subject, OnnxNetwork):
        if subject.uses_own_ops:
            raise _ForeignError
        return subject.digest
    if isinstance(subject, ModuleNetwork):
        if subject.digest is None:
            raise _ForeignError
        return subject.digest
    names = [field.name for field in fields(subject)] if is_dataclass(subject) else vars(subject)
    return [kind.__qualname__, *(_described((name, getattr(subject, name))) for name in names if kind is not subject)]


@cache
def source_digest() -> str | None:
    """Return a digest of the package's own source, and of the libraries that take part in folding and importing.

    It is None if the source is not what this process runs, as after an upgrade under an open notebook.
    """
    sources = sorted(Path(str(files("benday"))).rglob("*.py"))
    versions = sys.version, np.__version__, ml_dtypes.__version__, ONNX_VERSION
    with suppress(OSError):
        digest = digest_of(*versions, *map(Path.read_bytes, sources))
        if (
            sources
            and max(max(stat_result.st_ctime, stat_result.st_mtime) for stat_result in map(Path.stat, sources))
            < IMPORTED_AT
        ):
            return digest
    return None


def key_of(given: Compilation) -> str | None:
    """Return the compile's key in the cache, or None if its executable cannot be kept."""
    compiler = source_digest()
    if not compiler or not all(map(_is_ours, (*map(type, DEFINITIONS.values()), *CONVERTERS.values()))):
        return None
    try:
        return digest_of(compiler, *DEFINITIONS, json.dumps(_described(given)))
    except _ForeignError:
        return None


def find_executable(key: str) -> Executable | None:
    content = current_cache().read(f"{key}.image")
    return Executable.from_bytes(content) if content else None


def keep_executable(key: str, executable: Executable) -> None:
    if sum(constant.size for constant in executable.constants.values()) <= LARGEST_CONSTANTS:
        with suppress(OSError):  # a cache that cannot be written may still have every kernel
            current_cache().write(f"{key}.image", executable.to_bytes())
