"""Tells a folder of images or sounds by class from one of splits, or one that a table labels."""

import os
from functools import partial
from pathlib import Path, PurePosixPath

from benday.base.errors import InputError
from benday.data.finding.found import FoundData
from benday.data.finding.listing import Listing
from benday.data.finding.source import DataSource
from benday.data.finding.splits import TEST, TRAIN, VALIDATION, is_data_file, split_named
from benday.data.processors.media_files import Media, is_content
from benday.data.tables.formats import ReadOptions
from benday.data.tables.table import ColumnSpec


def find_media_in(folder: Path, listing: Listing, media: Media) -> FoundData:
    """Find the data in a folder for a model that takes such files. With none there, they may lie inside tables."""
    suffixes = media.suffixes()
    files = [file for file in listing.files if Path(file).suffix.lower() in suffixes]
    if not files and any(map(is_data_file, listing.files)):
        return listing.find_all()
    inner_folders = sorted({file.split("/")[0] for file in files if "/" in file})
    kinds = set(map(split_named, inner_folders))
    is_named_for_splits = TRAIN in kinds and (len(inner_folders) == 1 or not kinds.isdisjoint((VALIDATION, TEST)))
    # Classes may be called `train` and `test` too, so a split must have folders of classes or a table in it.
    has_labels_inside = any(file.count("/") > 1 for file in files) or any(
        metadata_in(folder / name) for name in inner_folders
    )
    if is_named_for_splits and has_labels_inside:
        return FoundData(str(folder), {name: partial(_source_in, folder / name) for name in inner_folders})
    return FoundData.of(_source_in(folder))


def metadata_in(folder: Path) -> Path | None:
    tables = (folder / f"metadata.{suffix}" for suffix in ("csv", "jsonl", "parquet"))
    return next(filter(os.path.isfile, tables), None)


def _labels_differ_from_folders(path: Path) -> bool:
    """Return whether a table, in the form of `datasets`, groups its files in another way than their folders do."""
    wanted = ColumnSpec(("file_name",)), ColumnSpec(("label", "labels"))
    try:
        table = DataSource.of_path(path).table(ReadOptions(wanted, None, [], keeps_empty=False))
        files, labels = (table.columns[table.find(column)] for column in wanted)
    except InputError:  # it is some other table that has this name
        return False
    folders = [PurePosixPath(file.replace("\\", "/")).parts[:1] for file in files]
    return not len(set(folders)) == len(set(labels)) == len(set(zip(folders, labels, strict=True)))


def _source_in(folder: Path) -> DataSource:
    """Return a folder of classes or, where the files are not sorted by class, the table that labels them."""
    table = metadata_in(folder)
    if table is None:
        return DataSource.of_path(folder)
    folder_count = sum(path.is_dir() and is_content(path.name) for path in folder.iterdir())
    return DataSource.of_path(table if folder_count < 2 or _labels_differ_from_folders(table) else folder)
