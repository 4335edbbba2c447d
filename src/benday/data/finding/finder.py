"""Finds the data that an argument names: files, a folder, a data set on the hub, or rows in memory."""

import glob
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benday.base.errors import InputError, suggest
from benday.base.files import PathLike
from benday.base.options import option
from benday.data.caching.scratch import process_folder
from benday.data.finding.found import FoundData
from benday.data.finding.hub_datasets import PREFIX, HubDataset
from benday.data.finding.listing import Listing, join_files
from benday.data.finding.media_folders import find_media_in
from benday.data.finding.source import DataSource
from benday.data.finding.splits import (
    CARD,
    TEST,
    TRAIN,
    VALIDATION,
    has_data_suffix,
    in_natural_order,
    matching,
    split_named,
)
from benday.data.processors.audio_files import AUDIO_SUFFIXES
from benday.data.processors.media_files import Media, image_suffixes, is_content

#: A path, a glob, an address on the hub, a list of paths, or rows in memory. docs/guides/data.md lists the forms.
Data = DataSource | PathLike | Iterable[Any]


class FileList(list[str]):
    """The arguments of a command, which name files whatever they look like."""


def find_source(data: Data, use: str, media: Media | None, notes: list[str]) -> DataSource:
    """Return the one split of the data that serves a `use` best: train, validation or test."""
    return find_data(data, media).choose(use, notes)[0]


def find_data(data: Data, media: Media | None) -> FoundData:
    """Look at what the argument names. A folder may be one of classes only if the model takes some `media`."""
    if isinstance(data, DataSource):
        return FoundData.of(data)
    if addresses := named_addresses(data):
        return _find_address(addresses[0], media) if len(addresses) == 1 else _find_several(addresses)
    if isinstance(data, Mapping) and _is_dict_of_splits(data):
        return FoundData("", {str(key): partial(_split_in_memory, key, rows) for key, rows in data.items()})
    if not _has_rows(data):
        raise InputError(
            f"The data is a {type(data).__name__}. Give a path, a list of dicts, a dict of columns, a DataFrame or a "
            "Dataset."
        )
    return FoundData("", {"": partial(DataSource, f"the {type(data).__name__}", rows=data)})


def _has_rows(data: Any) -> bool:
    return (isinstance(data, Iterable) or hasattr(data, "to_batches")) and not isinstance(data, bytes | io.IOBase)


def _split_in_memory(name: object, rows: Any) -> DataSource:
    if named_addresses(rows):
        raise InputError(
            f"The split {name!r} names files, and a dict of splits must hold their rows. Give the training files as "
            f"the data, and the others as {option('validation')}."
        )
    if not _has_rows(rows):
        raise InputError(f"The split {name!r} is a {type(rows).__name__}. Give its rows, or leave it out.")
    return DataSource(f"the split {name!r}", rows=rows)


def named_addresses(data: Any) -> list[str]:
    """Return the paths, patterns and addresses that an argument names. Rows in memory have none."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    return list(map(os.fspath, data)) if _is_list_of_files(data) else []


def local_paths(data: Any) -> list[PathLike]:
    """Return the files and folders that an argument names, without reading any, so that no output replaces them."""
    addresses = map(_with_home_folder, named_addresses(data))
    return [path for address in addresses for path in (address, *_matching_paths(address))]


def _with_home_folder(address: str) -> str:
    return address if os.path.lexists(address) else os.path.expanduser(address)


def _is_list_of_files(data: Any) -> bool:
    """Return whether a list names data files. Any other list holds the examples themselves."""
    if isinstance(data, FileList):
        return True
    return isinstance(data, list | tuple) and bool(data) and all(map(_names_data, data))


def _names_data(item: object) -> bool:
    """Return whether an item of a list stands for data files. An image's or a sound's path is an example."""
    if isinstance(item, os.PathLike):
        return Path(item).suffix.lower() not in image_suffixes() | AUDIO_SUFFIXES
    if not isinstance(item, str):
        return False
    if item.startswith(PREFIX):
        return True
    return has_data_suffix(item) and (len(item.split()) == 1 or os.path.exists(item))


def _is_dict_of_splits(data: Mapping[Any, Any]) -> bool:
    """Return whether a dict's values are whole tables, as those of a `DatasetDict` are, and not columns."""
    values = list(data.values())
    are_tables = all(hasattr(rows, "features") or hasattr(rows, "columns") for rows in values)
    are_named = all(str(key).casefold() in (TRAIN, VALIDATION, TEST, "val", "valid", "dev", "eval") for key in data)
    return bool(values) and (are_tables or are_named)


def _matching_paths(pattern: str) -> list[str]:
    if os.path.lexists(pattern) or not glob.has_magic(pattern):
        return []
    return in_natural_order(list(filter(os.path.isfile, glob.glob(pattern, recursive=True))))


def _find_several(addresses: Sequence[str]) -> FoundData:
    """Join all the files that the addresses name into one split."""
    paths: list[Path] = []
    for address in addresses:
        for source in _find_address(address, media=None).splits.values():
            paths += source().paths
    return join_files(list(map(str, paths)))


def _find_address(address: str, media: Media | None) -> FoundData:
    if address.startswith(PREFIX):
        return _find_on_hub(HubDataset(address))
    if address.startswith("hf://"):
        raise InputError(f"{address!r} is no data set's address. Write it as {PREFIX}OWNER/NAME.")
    path = Path(_with_home_folder(address))
    if path.is_dir():
        listing = Listing.of_folder(path)
        return find_media_in(path, listing, media) if media else listing.find_all()
    if path.is_file():
        return FoundData.of(DataSource.of_path(path))
    if os.path.exists(path):
        return FoundData.of(DataSource(repr(address), [_copy_of_pipe(path)]))
    if files := _matching_paths(str(path)):
        return join_files(files)
    if found := _find_part_of_folder(path):
        return found
    is_hub_name = address.count("/") == 1 and not path.suffix and not path.parent.exists()
    remedy = f"For a data set on the hub, write {PREFIX}{address}" if is_hub_name else "Check the path"
    raise InputError(f"{address!r} cannot be read: there is no such file or folder. {remedy}.")


def _copy_of_pipe(path: Path) -> Path:
    """Copy a pipe into a file, since data is read more than once."""
    copy = Path(tempfile.mkdtemp(dir=process_folder()), path.name)
    with path.open("rb") as pipe, copy.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return copy


def _find_part_of_folder(path: Path) -> FoundData | None:
    """Find `FOLDER/NAME`, where the name is no file but one of the folder's splits or subsets."""
    if not path.parent.is_dir() or path.suffix or path.parent == Path():
        return None
    card = path.parent / CARD
    if not split_named(path.name) and not (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        return None
    return Listing.of_folder(path.parent).find_part(path.name)


def _find_on_hub(dataset: HubDataset) -> FoundData:
    files = [file for file in dataset.files if all(map(is_content, file.split("/")))]
    listing = Listing(dataset.root, files, dataset.fetch)
    if not dataset.path:
        return listing.find_all()
    if named := [dataset.path] if dataset.path in files else matching(files, dataset.path):
        return join_files(named, dataset.fetch)
    if found := listing.find_part(dataset.path):
        return found
    raise InputError(
        f"{dataset.root} has no file, folder, subset or split {dataset.path!r}. {suggest(dataset.path, files)}"
    )
