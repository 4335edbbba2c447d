"""The images or sounds that a folder holds or a table lists, and the class that each one's place gives it."""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from benday.base.errors import InputError
from benday.base.files import real_path
from benday.base.options import option
from benday.data.caching.scratch import process_folder
from benday.data.processors.audio_files import AUDIO_SUFFIXES
from benday.data.processors.image import pillow_module
from benday.data.tables.cells import is_number
from benday.data.tables.table import ColumnSpec, FileCell, Table

SPLITS = [
    re.compile(rf"(?<![a-z])({names})(ing)?(set|data)?(?![a-z])", re.IGNORECASE)
    for names in ("train", "test|val|valid|validation|dev|eval")
]
CLUTTER = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin"}
PHOTO_SUFFIXES = {".heic", ".heif", ".avif", ".raw", ".cr2", ".nef", ".dng"}  # to be named, not passed over


def is_content(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in CLUTTER


def _refuse_folder(error: OSError) -> None:
    raise InputError(f"The folder {error.filename!r} cannot be read: {error.strerror}. Fix or remove it.") from error


def image_suffixes() -> set[str]:
    return {*pillow_module("Image").registered_extensions(), *PHOTO_SUFFIXES} - {".pdf", ".h5", ".hdf"}


class Media(NamedTuple):
    """A kind of file that a model reads one of for each row."""

    noun: str
    suffixes: Callable[[], Collection[str]]
    column_words: str  # a pattern for what a column of such files may be called


IMAGES = Media("image", image_suffixes, "image|img|photo")
AUDIO = Media("sound", lambda: AUDIO_SUFFIXES, "audio|sound|wav|clip")


def paths_column(table: Table, labels: list[ColumnSpec], media: Media) -> int | None:
    """Return the column of paths, if there is one.

    That is the one whose first cell is a file or has a fitting suffix or, failing that, whose name suggests paths.
    """
    taken = {place for label in labels for place in label.places(table.header)}
    firsts = {place: next(filter(None, cells), "") for place, cells in enumerate(table.columns) if place not in taken}
    words = {place: cell for place, cell in firsts.items() if cell and not is_number(cell)}
    names = re.compile(rf"(?i)(({media.column_words})[ _]?)?(file[ _]?)?(path|name|file)|{media.column_words}")
    places = (
        [place for place, cell in words.items() if isinstance(cell, FileCell)]
        or [place for place, cell in words.items() if Path(cell).suffix.lower() in media.suffixes()]
        or [place for place in words if names.fullmatch(table.header[place])]
    )
    if len(places) > 1:
        raise InputError(
            f"{table.name} names {media.noun}s in the columns {[table.header[place] for place in places]!r:.200}, and "
            "the model reads one for each row. Remove the others."
        )
    return places[0] if places else None


def extracted(content: bytes) -> Path:
    """Write an image or a sound that lies inside a table to a file, which lasts as long as the process."""
    path = Path(process_folder(), hashlib.sha256(content).hexdigest()[:32])
    path.write_bytes(content)
    return path


def file_at(start: Path, cell: str) -> Path | None:
    """Return the file that a path from that folder names, with either kind of slash, if there is one."""
    spellings = (Path(start, os.path.expanduser(spelling)) for spelling in (cell, cell.replace("\\", "/")))
    return next(filter(os.path.isfile, spellings), None)


def listed_files(table: Table, place: int, folders: Sequence[Path]) -> list[Path]:
    """Return the paths in a column. `folders` has the folder of each file of the table.

    A file's relative paths all start at its folder or, if the first is not there, at the current one.
    """
    cells, paths = table.column(place), []
    first_rows = [row for row, _ in table.files] or [0]
    for folder, bounds in zip(folders, pairwise([*first_rows, len(table)]), strict=True):
        rows = range(*bounds)
        first = next((cells[row] for row in rows if not os.path.isabs(cells[row])), "")
        start = Path() if not file_at(folder, first) and file_at(Path(), first) else folder
        for row in rows:
            cell = cells[row]
            if not (path := extracted(cell.content) if isinstance(cell, FileCell) else file_at(start, cell)):
                remedy = f"Give each file's path from {os.path.abspath(start)!r}, with its ending"
                raise table.fault(row, place, f"names {cell!r:.200}, which is no file. {remedy}")
            paths.append(path)
    return paths


def files_under(folder: Path) -> list[Path]:
    """Return all files under the folder, but for hidden ones and a system's clutter."""
    files = []
    for parent, folders, names in os.walk(folder, onerror=_refuse_folder, followlinks=True):
        above = [ancestor for ancestor in Path(parent).parents if ancestor.is_relative_to(folder)]
        if loop := next(
            (ancestor for ancestor in above if real_path(ancestor).is_relative_to(real_path(parent))), None
        ):
            raise InputError(f"{parent!r} is a link that leads back to {str(loop)!r}, in a loop. Remove it.")
        for listed in (folders, names):
            listed[:] = filter(is_content, listed)

        files += [Path(parent, name) for name in names]
    return files


def find_files(folder: Path, notes: list[str], media: Media) -> list[Path]:
    """Return all files of that kind under the folder, in order of name."""
    suffixes, files, plural = media.suffixes(), files_under(folder), f"{media.noun}s"
    found = sorted(file for file in files if file.suffix.lower() in suffixes)
    if others := sorted(set(files).difference(found)):
        notes.append(f"Left out {len(others):,} files that are not {plural}, such as {str(others[0])!r}.")
    if not found:
        raise InputError(f"{str(folder)!r} holds no {plural}. Give a folder with a folder of {plural} for each class.")
    return found


def folder_labels(folder: Path, files: list[Path]) -> list[str]:
    parts = [file.relative_to(folder).parts for file in files]
    if loose := next((part for part in parts if len(part) == 1), None):
        raise InputError(f"The file {str(folder / loose[0])!r} has no class. Move it into a folder named for one.")
    names = {part[0] for part in parts}
    training, others = ({name for name in names if split.search(name)} for split in SPLITS)
    if (
        training
        and (others - training or len(names) == 1)
        and (names <= training | others or any(len(part) > 2 for part in parts))
    ):
        raise InputError(
            f"{str(folder)!r} holds splits, not classes. Give its train folder, and another as {option('validation')}."
        )
    return [part[0] for part in parts]


def require_no_empty_class(folder: Path, labels: Collection[str]) -> None:
    """Refuse a class folder that holds no examples, since skipping it would give the later classes other numbers."""
    known = set(labels)
    for path in sorted(folder.iterdir()):
        if path.name not in known and is_content(path.name) and (path.is_dir() or not path.exists()):
            raise InputError(f"The class folder {str(path)!r} holds no examples. Fill or remove it.")
