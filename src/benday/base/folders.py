"""Atomic replacement of a folder. Its manifest lists what Benday wrote, and nothing else is ever removed."""

import hashlib
import itertools
import json
import os
import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from benday.base import platforms
from benday.base.errors import InputError
from benday.base.files import PathLike, flush_to_disk, real_path, replacing, workplace

MANIFEST, VERSION = "benday.json", 1
#: These describe a model and are no part of it, so the user may edit or delete them.
MODEL_CARD, RUN_CONFIG = "README.md", "run.toml"
DOCUMENTS = (MODEL_CARD, RUN_CONFIG)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _digests(folder: Path) -> Iterator[tuple[str, str | None]]:
    """Yield the name and digest of each file but the manifest. A link, a pipe or an empty folder has no digest."""
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink() or not (path.is_file() or (path.is_dir() and any(path.iterdir()))):
            yield name, None
        elif path.is_file() and name != MANIFEST:
            yield name, file_digest(path)


def _foreign_file(folder: Path) -> str | None:
    """Return the name of a file in the folder that Benday did not write, or None if there is none."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        written, built = dict(manifest["files"]), set(manifest.get("built", ()))  # by the folder's own Makefile
    except (OSError, ValueError, TypeError, LookupError, RecursionError):
        return min((path.name for path in folder.iterdir()), default=None)
    ignored = {*built, *_documents_in(folder, manifest)}
    found = ((name, digest) for name, digest in _digests(folder) if name not in ignored)
    return next((name for name, digest in found if digest is None or written.get(name) != digest), None)


def _documents_in(folder: Path, manifest: Mapping[str, Any]) -> list[str]:
    """Return the names of the folder's documents, whether Benday or the user wrote them."""
    names = (name for name in DOCUMENTS if name not in manifest["files"])
    return [name for name in names if (folder / name).is_file() and not (folder / name).is_symlink()]


def add_documents(path: PathLike, documents: Mapping[str, str]) -> None:
    """Add texts with the names in `DOCUMENTS` to a folder that `replacing_folder` has written.

    The manifest gets their digests, by which a later write can tell whether the user has edited them.
    """
    folder = real_path(path)
    try:
        with workplace(folder.parent) as staging:
            for name, text in documents.items():
                (staging / name).write_bytes(text.encode(errors="replace"))
            manifest = json.loads((folder / MANIFEST).read_bytes())
            manifest["documents"] = {name: file_digest(staging / name) for name in documents}
            (staging / MANIFEST).write_text(json.dumps(manifest, indent=2))
            for name in (MANIFEST, *documents):
                flush_to_disk(staging / name)
                platforms.replace(staging / name, folder / name)
    except OSError as error:
        raise InputError(f"Cannot write {str(path)!r}: {error.strerror or error}. Choose another place.") from error


def _keep_edited_documents(folder: Path) -> None:
    """Copy each document that the user has edited to a free name beside the folder, which is about to be replaced."""
    if not (folder / MANIFEST).exists():
        return
    manifest = json.loads((folder / MANIFEST).read_bytes())
    for name in _documents_in(folder, manifest):
        if manifest.get("documents", {}).get(name) != file_digest(folder / name):
            place = keep_edited(folder / name, folder, name)
            warnings.warn(f"{folder.name}/{name} had your edits, so it is kept as {place}.", stacklevel=1)


def keep_edited(original: Path, stem: Path, ending: str) -> Path:
    """Copy a file to STEM.edited.ENDING, with a number if that name is taken. Return the copy's path."""
    numbers = itertools.chain([""], itertools.count(2))
    places = (stem.with_name(f"{stem.name}.edited{number}.{ending}") for number in numbers)
    place = next(place for place in places if not os.path.lexists(place))
    with replacing(place) as file:
        file.write(original.read_bytes())
    return place


def check_folder(path: PathLike, spared: Iterable[PathLike] = ()) -> None:
    """Fail now, and not after hours of training, if it cannot be replaced or would hold one of the `spared` paths."""
    subject, target = f"Cannot write the folder {str(path)!r}", real_path(path)
    for needed in (needed for needed in spared if real_path(needed).is_relative_to(target)):
        raise InputError(f"{subject}: it would replace {str(needed)!r}, which this job needs. Choose another name.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise InputError(f"{subject}: {str(target.parent)!r} is not a writable folder. Create it.")
    if os.path.ismount(target) or target == real_path(os.curdir):
        raise InputError(f"{subject}: it is a mount point or the current folder. Name a new folder inside it.")
    try:
        foreign = _foreign_file(target) if os.path.lexists(target) else None
    except OSError as error:
        raise InputError(f"{subject}: {error.strerror}. Choose another name.") from error
    if foreign:
        raise InputError(
            f"{subject}: it holds {foreign!r}, which Benday did not write. Move that, or name a new folder."
        )


@contextmanager
def replacing_folder(path: PathLike, notes: Mapping[str, Any]) -> Iterator[Path]:
    """Yield a new folder to write into, which replaces `path` once all its files are on disk.

    `notes` go into the manifest.
    """
    check_folder(path)
    target = real_path(path)
    try:
        with workplace(target.parent) as outer:
            (folder := outer / "content").mkdir()
            yield folder
            manifest = {"version": VERSION, **notes, "files": dict(sorted(_digests(folder)))}
            (folder / MANIFEST).write_text(json.dumps(manifest, indent=2))
            for file in filter(Path.is_file, folder.rglob("*")):
                flush_to_disk(file)
            _exchange(folder, target)
    except OSError as error:
        raise InputError(f"Cannot write {str(path)!r}: {error.strerror or error}. Choose another place.") from error


def _exchange(new: Path, target: Path) -> None:
    """Put the folder `new` at `target`. An old folder there ends up at `new`, or is removed."""
    if not target.exists():
        new.rename(target)
        return
    check_folder(target)  # writing has taken a while
    _keep_edited_documents(target)
    with suppress(PermissionError):  # some file systems have no permissions
        shutil.copymode(target, new)
    if platforms.swap_folders(new, target):
        return
    # Elsewhere it takes two renames. A process that is killed between them leaves the old folder beside its place.
    old = target.rename(target.with_name(f"{target.name}.replaced-{uuid.uuid4().hex[:8]}"))
    try:
        new.rename(target)
    finally:
        if not target.exists():
            old.rename(target)
        shutil.rmtree(old, ignore_errors=True)
