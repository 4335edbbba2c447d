"""Finds the data among the files of a local folder or of a data set on the hub."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.finding import splits as by_split
from benday.data.finding.found import FoundData
from benday.data.finding.source import DataSource
from benday.data.finding.splits import CARD, NOT_DATA, TEST, TRAIN, VALIDATION, Splits, is_text_file, split_named
from benday.data.processors.audio_files import AUDIO_SUFFIXES
from benday.data.processors.media_files import files_under, image_suffixes
from benday.data.tables.decoding import format_suffix
from benday.data.tables.partitions import PARTITION_FOLDER, shared_depth

Fetch = Callable[[str], Path]


@dataclass(frozen=True)
class Listing:
    """The names of the files under an address, and a function that gives each one's local path."""

    address: str
    files: Sequence[str]
    fetch: Fetch

    @staticmethod
    def of_folder(folder: Path) -> "Listing":
        names = [path.relative_to(folder).as_posix() for path in files_under(folder)]
        return Listing(str(folder), sorted(names), folder.joinpath)

    def find_all(self) -> FoundData:
        """Find the splits that `datasets` has saved, that the card declares, or else that the files' names show."""
        declared = by_split.splits_in_saved(self.files, self.fetch, self.address) or self._declared(subset="")
        if declared:
            return self._found(declared)
        splits = by_split.splits_by_name(self.files)
        if not splits:
            raise InputError(
                f"{self.address!r} holds no data files that this model can read, such as CSV, JSON, Parquet or text. "
                f"It has {list(self.files[:5])!r:.200}."
            )
        subsets = sorted({file.split("/")[0] for file in splits.get("", ()) if "/" in file and not is_text_file(file)})
        if len(splits) == 1 and len(subsets) > 1 and not _are_partitions(subsets):
            raise InputError(
                f"{self.address!r} has data in the folders {', '.join(subsets):.300}. Choose one, as in "
                f"{self.address}/{subsets[0]}, or all with a pattern such as {self.address}/*/*."
            )
        in_splits = {file for files in splits.values() for file in files}
        # A README in an inner folder may be one of the documents, so the user is told that it is left out.
        others = [file for file in self.files if file not in in_splits and not NOT_DATA.fullmatch(file)]
        return replace(self._found(splits), other_files=others)

    def find_part(self, part: str) -> FoundData | None:
        """Find what a path inside it names: a subset, a folder, a split, or a subset's split."""
        if declared := self._declared(subset=part):
            return replace(self._found(declared), address=f"{self.address}/{part}")
        if inside := [file.removeprefix(f"{part}/") for file in self.files if file.startswith(f"{part}/")]:
            return Listing(f"{self.address}/{part}", inside, lambda file: self.fetch(f"{part}/{file}")).find_all()
        if named := by_split.splits_by_name(self.files).get(part):
            return self._found({"": named})
        outer, _, split = part.rpartition("/")
        around = self.find_part(outer) if outer else self.find_all()
        return FoundData(around.address, {"": around.splits[split]}) if around and split in around.splits else None

    def _declared(self, subset: str) -> Splits | None:
        if CARD not in self.files:
            return None
        return by_split.splits_in_card(self.fetch(CARD), self.files, subset, self.address)

    def _found(self, splits: Splits) -> FoundData:
        def source(files: Sequence[str]) -> DataSource:
            by_split.require_all_shards(files, self.address)
            return _source_of(files, self.fetch)

        return FoundData(self.address, {name: partial(source, files) for name, files in splits.items()})


def _are_partitions(folders: Sequence[str]) -> bool:
    """Return whether the folders each name a value of one column, as `label=good` and `label=bad` do."""
    keys = {match[1] if (match := PARTITION_FOLDER.fullmatch(folder)) else None for folder in folders}
    return len(keys) == 1 and None not in keys


def join_files(files: Sequence[str], fetch: Fetch = Path) -> FoundData:
    """Return files that the user has named as one split, and refuse to mix training and test data.

    Among many documents, a word such as "training" in a few names means nothing.
    """
    paths = [Path(os.path.abspath(file)).parts for file in files]
    shared_folders = shared_depth(paths)
    kinds = [next(filter(None, map(split_named, reversed(parts[shared_folders:]))), None) for parts in paths]
    by_kind = dict(zip(kinds, files, strict=True))
    other = by_kind.get(VALIDATION) or by_kind.get(TEST)
    if TRAIN in by_kind and other and 2 * kinds.count(None) <= len(files):
        raise InputError(
            f"{by_kind[TRAIN]!r} and {other!r} are named for different splits. Give their folder, or the second as "
            f"{option('validation')}. To train on both, rename it."
        )
    return FoundData("", {"": partial(_source_of, files, fetch)})


def _format_of(file: str) -> str:
    suffix = format_suffix(Path(file))
    if suffix in (".json", ".jsonl", ".ndjson"):
        return "JSON"
    if suffix in image_suffixes():
        return "image"
    if suffix in AUDIO_SUFFIXES:
        return "sound"
    return "text" if is_text_file(file) else suffix


def _source_of(files: Sequence[str], fetch: Fetch) -> DataSource:
    if len(files) == 1:
        return DataSource.of_path(fetch(files[0]))
    first, *others = {_format_of(file): file for file in reversed(files)}.values()
    if others:
        raise InputError(
            f"The data has files of several formats, such as {others[0]!r} and {first!r}. Name the files of one, as "
            "with a pattern such as *.csv."
        )
    paths = list(map(fetch, files))
    if len(set(map(os.path.abspath, paths))) < len(paths):
        raise InputError(f"A data file is named twice, among {list(files)!r:.200}. Give each once.")
    return DataSource(f"the {len(paths):,} files from {files[0]!r} to {files[-1]!r}", paths)
