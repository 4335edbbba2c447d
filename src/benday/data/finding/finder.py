"""Finds the data that an argument names, and chooses among its splits."""

import glob
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benday.base.errors import InputError, suggest
from benday.base.files import PathLike
from benday.base.options import option
from benday.data.caching.scratch import process_folder
from benday.data.finding import splits as by_split
from benday.data.finding.hub_datasets import PREFIX, HubDataset
from benday.data.finding.source import DataSource
from benday.data.finding.splits import CARD, TEST, TRAIN, VALIDATION, Splits, is_data_file, split_named
from benday.data.processors.image_files import files_under, image_suffixes, is_content
from benday.data.tables.decoding import format_suffix

#: A path, a glob, an address on the hub, a list of paths, or rows in memory. docs/data.md lists the forms.
Data = DataSource | PathLike | Iterable[Any]
#: For each use of data, the splits that serve it, from the best to the worst.
PREFERRED_SPLITS = {TRAIN: (TRAIN,), VALIDATION: (VALIDATION, TEST), TEST: (TEST, VALIDATION, TRAIN)}


@dataclass
class FoundData:
    """The splits of some data. Each is made only when it is chosen, since that may download it."""

    address: str
    splits: Mapping[str, Callable[[], DataSource]]  # data that has no splits is under ""

    def _named(self, kind: str) -> list[str]:
        """Return the splits of one kind. A plain `train` wins over `train_small` beside it."""
        names = [name for name in self.splits if split_named(name.rpartition("/")[2]) == kind]
        return [kind] if kind in names and not any("/" in name for name in names) else names

    def choose(self, use: str, notes: list[str], with_validation: bool = False) -> tuple[DataSource, DataSource | None]:
        """Return the split that serves a `use` best, and the validation split if that is wanted and there is one.

        A test split never validates a run unasked, since validation chooses the weights that are kept.
        """
        if len(self.splits) == 1:
            return next(iter(self.splits.values()))(), None
        names = next(filter(None, map(self._named, PREFERRED_SPLITS[use])), [])
        validation = self._named(VALIDATION) if with_validation else []
        if len(names) != 1 or len(validation) > 1:
            listed = [name for name in self.splits if name]
            example = (names or listed)[0]
            problem = "several that would do" if names else f"none that is named {use}"
            remedy = f"Name one, as in {self.address.rstrip('/')}/{example}" if self.address else "Give one of them"
            raise InputError(
                f"{repr(self.address) if self.address else 'The data'} has the splits {', '.join(listed):.300}, and "
                f"{problem}. {remedy}{f', and another as {option(VALIDATION)}' if with_validation else ''}."
            )
        unused = [
            name or "the files that are named for no split" for name in self.splits if name not in names + validation
        ]
        validating = f", and {validation[0]} validates" if validation else ""
        leaving = f" Left out: {', '.join(unused):.200}." if unused else ""
        notes.append(f"The split {names[0]} is read{validating}.{leaving}")
        return self.splits[names[0]](), self.splits[validation[0]]() if validation else None


def find_source(data: Data, use: str, takes_images: bool, notes: list[str]) -> DataSource:
    """Return the one split of the data that serves a `use` best: train, validation or test."""
    return find_data(data, takes_images).choose(use, notes)[0]


def find_data(data: Data, takes_images: bool) -> FoundData:
    """Look at what the argument names. A folder with images is one of classes only if the model `takes_images`."""
    if isinstance(data, DataSource):
        return _single(data)
    if addresses := named_addresses(data):
        return _find_address(addresses[0], takes_images) if len(addresses) == 1 else _find_several(addresses)
    if (
        isinstance(data, bytes)
        or not (isinstance(data, Iterable) or hasattr(data, "to_batches"))
        or hasattr(data, "read")
    ):
        raise InputError(
            f"The data is a {type(data).__name__}. Give a path, a list of dicts, a dict of columns, a DataFrame or a "
            "Dataset."
        )
    if isinstance(data, Mapping) and _is_dict_of_splits(data):
        sources = {str(key): partial(DataSource, f"the split {key!r}", rows=rows) for key, rows in data.items()}
        return FoundData("", sources)
    return FoundData("", {"": partial(DataSource, f"the {type(data).__name__}", rows=data)})


def named_addresses(data: Any) -> list[str]:
    """Return the paths, patterns and addresses that an argument names. Rows in memory have none."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    return list(map(os.fspath, data)) if _is_list_of_files(data) else []


def local_paths(data: Any) -> list[PathLike]:
    """Return the files and folders that an argument names, without reading any, so that no output replaces them."""
    return [path for address in named_addresses(data) for path in (address, *_matching_paths(address))]


class FileList(list[str]):
    """The arguments of a command, which name files whatever they look like."""


def _is_list_of_files(data: Any) -> bool:
    """Return whether a list names data files. Any other list holds the examples themselves."""
    if isinstance(data, FileList):
        return True
    if not isinstance(data, list | tuple) or not data:
        return False
    for item in data:
        if not isinstance(item, str | os.PathLike) or not is_data_file(name := os.fspath(item)):
            return False
        if isinstance(item, str) and len(name.split()) > 1 and not os.path.exists(name):
            return False
    return True


def _is_dict_of_splits(data: Mapping[Any, Any]) -> bool:
    """Return whether a dict's values are whole tables, as those of a `DatasetDict` are, and not columns."""
    values = list(data.values())
    are_tables = all(hasattr(rows, "features") or hasattr(rows, "columns") for rows in values)
    are_named = all(str(key).casefold() in (TRAIN, VALIDATION, TEST, "val", "valid", "dev", "eval") for key in data)
    return bool(values) and (are_tables or (are_named and not isinstance(values[0], str)))


def _matching_paths(pattern: str) -> list[str]:
    if os.path.lexists(pattern) or not glob.has_magic(pattern):
        return []
    return by_split.in_natural_order(list(filter(os.path.isfile, glob.glob(pattern, recursive=True))))


def _single(source: DataSource) -> FoundData:
    return FoundData(source.name, {"": lambda: source})


def _find_several(addresses: Sequence[str]) -> FoundData:
    """Join files into one split. Those that are named for different splits stay apart, as in a folder."""
    paths: list[Path] = []
    for address in addresses:
        found = _find_address(address, takes_images=False)
        paths += [path for make in found.splits.values() for path in make().paths]
    return _find_files(" ".join(addresses), list(map(str, paths)), Path)


def _find_files(address: str, files: Sequence[str], fetch: Callable[[str], Path]) -> FoundData:
    """Return files that the user has named as one split, and refuse to mix training and test data."""
    kinds = {split_named(Path(file).name): file for file in files}
    if TRAIN in kinds and (other := kinds.get(VALIDATION) or kinds.get(TEST)):
        raise InputError(
            f"{kinds[TRAIN]!r} and {other!r} are named for different splits. Give their folder, or the second as "
            f"{option(VALIDATION)}. To train on both, rename it."
        )
    return FoundData(address, {"": partial(_source_of, files, fetch)})


def _source_of(files: Sequence[str], fetch: Callable[[str], Path]) -> DataSource:
    by_format = {format_suffix(Path(file)).replace("jsonl", "json"): file for file in reversed(files)}
    if len(by_format) > 1:
        raise InputError(
            "The data has files of several formats, such as "
            f"{' and '.join(map(repr, sorted(by_format.values())[:2]))}. Name the files of one, as with a pattern "
            "such as *.csv."
        )
    paths = list(map(fetch, files))
    if len(set(map(os.path.abspath, paths))) < len(paths):
        raise InputError(f"A data file is named twice, among {list(files)!r:.200}. Give each once.")
    if len(paths) == 1:
        return DataSource.of_path(paths[0])
    return DataSource(f"the {len(paths):,} files from {files[0]!r} on", paths)


def _find_address(address: str, takes_images: bool) -> FoundData:
    if address.startswith(PREFIX):
        return _find_on_hub(HubDataset(address))
    if address.startswith("hf://"):
        raise InputError(f"{address!r} is no data set's address. Write it as {PREFIX}OWNER/NAME.")
    path = Path(os.path.expanduser(address)) if not os.path.lexists(address) else Path(address)
    if path.is_dir():
        return _find_in_folder(path, takes_images)
    if path.is_file():
        return _single(DataSource.of_path(path))
    if os.path.exists(path):
        return _single(DataSource(repr(address), [_copy_of_pipe(path)]))
    if files := _matching_paths(str(path)):
        return _find_files(address, files, Path)
    if found := _find_part_of_folder(path):
        return found
    is_hub_name = address.count("/") == 1 and not path.suffix and not path.parent.exists()
    remedy = f"For a data set on the hub, write {PREFIX}{address}" if is_hub_name else "Check the path"
    raise InputError(f"{address!r} cannot be read: there is no such file or folder. {remedy}.")


def _copy_of_pipe(path: Path) -> Path:
    """Copy a pipe into a file, since data is read more than once."""
    copy = Path(tempfile.mkdtemp(dir=process_folder().name), path.name)
    with path.open("rb") as pipe, copy.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return copy


def _relative_names(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in files_under(folder)]


def _find_part_of_folder(path: Path) -> FoundData | None:
    """Find `FOLDER/NAME`, where the name is no file but one of the folder's splits or subsets."""
    if not path.parent.is_dir() or path.suffix or path.parent == Path():
        return None
    card = path.parent / CARD
    if not split_named(path.name) and not (card.is_file() and b"\nconfigs:" in card.read_bytes()):
        return None
    return _find_part(str(path.parent), _relative_names(path.parent), path.parent.joinpath, path.name)


def _find_in_folder(folder: Path, takes_images: bool) -> FoundData:
    files, suffixes = _relative_names(folder), image_suffixes() if takes_images else set()
    images = [file for file in files if Path(file).suffix.lower() in suffixes]
    if not images and not (takes_images and not any(map(is_data_file, files))):
        return _found_splits(str(folder), _splits_among(str(folder), files, folder.joinpath), folder.joinpath)
    # Classes may be called `test` or `valid` too, so a split must have folders of classes or a table in it.
    tops = {file.split("/")[0] for file in images}
    kinds = set(map(split_named, tops))
    has_tables = any(_metadata_in(folder / top) for top in tops)
    if TRAIN in kinds and (has_tables or any(file.count("/") > 1 for file in images)):
        splits = {top: partial(_image_source, folder / top) for top in sorted(tops) if (folder / top).is_dir()}
        if len(splits) == 1 or kinds & {VALIDATION, TEST}:
            return FoundData(str(folder), splits)
    return _single(_image_source(folder))


def _metadata_in(folder: Path) -> Path | None:
    tables = (folder / f"metadata.{suffix}" for suffix in ("csv", "jsonl", "parquet"))
    return next(filter(os.path.isfile, tables), None)


def _image_source(folder: Path) -> DataSource:
    """Return a folder of classes or, where images have no folder of a class, the table that labels them."""
    table = _metadata_in(folder)
    is_by_class = not table or sum(path.is_dir() and is_content(path.name) for path in folder.iterdir()) > 1
    return DataSource.of_path(table if table and not is_by_class else folder)


def _splits_among(address: str, files: Sequence[str], fetch: Callable[[str], Path]) -> Splits:
    declared = by_split.splits_in_card(fetch(CARD), files, "", address) if CARD in files else None
    splits = by_split.splits_in_saved(files, fetch, address) or declared or by_split.splits_by_name(files)
    if not splits:
        raise InputError(
            f"{address!r} holds no data files that this model can read, such as CSV, JSON, Parquet or text. "
            f"It has {files[:5]!r:.200}."
        )
    subsets = sorted({file.split("/")[0] for file in splits.get("", ()) if "/" in file})
    is_text = all(format_suffix(Path(file)) == ".txt" for file in splits.get("", ()))
    if len(splits) == 1 and len(subsets) > 1 and not is_text:
        raise InputError(
            f"{address!r} has data in the folders {', '.join(subsets):.300}. Choose one, as in "
            f"{address.rstrip('/')}/{subsets[0]}, or all with a pattern such as {address.rstrip('/')}/*/*."
        )
    return splits


def _found_splits(address: str, splits: Splits, fetch: Callable[[str], Path]) -> FoundData:
    def source(files: Sequence[str]) -> DataSource:
        by_split.require_all_shards(files, address)
        return _source_of(files, fetch)

    return FoundData(address, {name: partial(source, files) for name, files in splits.items()})


def _find_part(root: str, files: Sequence[str], fetch: Callable[[str], Path], part: str) -> FoundData | None:
    """Find what a path inside a data set names: a subset, a folder, a split, or a subset's split."""
    address = f"{root}/{part}"
    if CARD in files and (splits := by_split.splits_in_card(fetch(CARD), files, part, root)):
        return _found_splits(address, splits, fetch)
    if inside := [file.removeprefix(f"{part}/") for file in files if file.startswith(f"{part}/")]:

        def fetch_inside(file: str) -> Path:
            return fetch(f"{part}/{file}")

        return _found_splits(address, _splits_among(address, inside, fetch_inside), fetch_inside)
    outer, _, split = part.rpartition("/")
    if named := by_split.splits_by_name(files).get(part):
        return _found_splits(root, {"": named}, fetch)
    around = (
        _find_part(root, files, fetch, outer)
        if outer
        else _found_splits(root, _splits_among(root, files, fetch), fetch)
    )
    return FoundData(address, {"": around.splits[split]}) if around and split in around.splits else None


def _find_on_hub(dataset: HubDataset) -> FoundData:
    files = [file for file in dataset.files if all(map(is_content, file.split("/")))]
    if not dataset.path:
        return _found_splits(dataset.root, _splits_among(dataset.root, files, dataset.fetch), dataset.fetch)
    if named := [dataset.path] if dataset.path in files else by_split.matching(files, dataset.path):
        return _find_files(dataset.address, named, dataset.fetch)
    if found := _find_part(dataset.root, files, dataset.fetch, dataset.path):
        return found
    raise InputError(
        f"{dataset.root} has no file, folder, subset or split {dataset.path!r}. {suggest(dataset.path, files)}"
    )
