"""Tells a folder of images by class from one of splits, or one that a table labels."""

import os
from functools import partial
from pathlib import Path

from benday.data.finding.found import FoundData
from benday.data.finding.listing import Listing
from benday.data.finding.source import DataSource
from benday.data.finding.splits import TEST, TRAIN, VALIDATION, is_data_file, split_named
from benday.data.processors.image_files import image_suffixes, is_content


def find_images_in(folder: Path, listing: Listing) -> FoundData:
    """Find the data in a folder for a model that takes images. With no image files, they may lie inside tables."""
    suffixes = image_suffixes()
    images = [file for file in listing.files if Path(file).suffix.lower() in suffixes]
    if not images and any(map(is_data_file, listing.files)):
        return listing.find_all()
    inner_folders = sorted({file.split("/")[0] for file in images if "/" in file})
    kinds = set(map(split_named, inner_folders))
    is_named_for_splits = TRAIN in kinds and (len(inner_folders) == 1 or not kinds.isdisjoint((VALIDATION, TEST)))
    # Classes may be called `train` and `test` too, so a split must have folders of classes or a table in it.
    has_labels_inside = any(file.count("/") > 1 for file in images) or any(
        _metadata_in(folder / name) for name in inner_folders
    )
    if is_named_for_splits and has_labels_inside:
        return FoundData(str(folder), {name: partial(_source_in, folder / name) for name in inner_folders})
    return FoundData.of(_source_in(folder))


def _metadata_in(folder: Path) -> Path | None:
    tables = (folder / f"metadata.{suffix}" for suffix in ("csv", "jsonl", "parquet"))
    return next(filter(os.path.isfile, tables), None)


def _source_in(folder: Path) -> DataSource:
    """Return a folder of classes or, where the images are not sorted into folders, the table that labels them."""
    table = _metadata_in(folder)
    class_count = sum(path.is_dir() and is_content(path.name) for path in folder.iterdir()) if table else 0
    return DataSource.of_path(table if table and class_count < 2 else folder)
