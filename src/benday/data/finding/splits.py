"""Sorts the files of a folder or a hub data set into splits, as the `datasets` library would."""

import json
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any

from benday.base.errors import InputError
from benday.data.labels.conll import CONLL_SUFFIXES
from benday.data.tables.decoding import format_suffix
from benday.data.tables.formats import formats_by_suffix

TRAIN, VALIDATION, TEST = "train", "validation", "test"
SPLIT_WORDS = {
    TRAIN: re.compile(r"(?i)(?<![a-z])train(ing)?(set|data)?(?![a-z])"),
    VALIDATION: re.compile(r"(?i)(?<![a-z])(validation|valid|val|dev)(set|data)?(?![a-z])"),
    TEST: re.compile(r"(?i)(?<![a-z])(test(ing)?|eval(uation)?)(set|data)?(?![a-z])"),
}
CARD = "README.md"
TEXT_SUFFIXES = (".txt", ".md", ".rst")
#: Files that describe a data set or its environment, and hold no examples.
NOT_DATA = re.compile(
    r"(?i)(dataset_infos?|dataset_dict|state|config)\.json|(readme|licen[cs]e)(\.\w+)?|requirements\.txt|cache-\w+\.arrow|~\$.*"
)
SHARD = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})")

#: The names of each split's files, by the split's own name, such as `train` or `test_sft`.
Splits = dict[str, list[str]]


def split_named(name: str) -> str | None:
    """Return which of train, validation and test a name stands for, if it has the word for exactly one."""
    found = [split for split, word in SPLIT_WORDS.items() if word.search(name)]
    return found[0] if len(found) == 1 else None


def is_text_file(name: str) -> bool:
    return format_suffix(Path(name)) in TEXT_SUFFIXES


def has_data_suffix(name: str) -> bool:
    return format_suffix(Path(name)) in (*formats_by_suffix(), *CONLL_SUFFIXES, *TEXT_SUFFIXES, ".npz")


def is_data_file(name: str) -> bool:
    """Return whether a file that lies in a folder of data is a part of that data."""
    return has_data_suffix(name) and not NOT_DATA.fullmatch(PurePosixPath(name).name)


def in_natural_order(names: Sequence[str]) -> list[str]:
    """Sort the names so that part2 comes before part10."""

    def key(name: str) -> list[Any]:
        return [int(part) if number % 2 else part for number, part in enumerate(re.split("([0-9]+)", name))]

    return sorted(names, key=key)


def splits_by_name(files: Sequence[str]) -> Splits:
    """Group data files by the folder or the file name that has a split's word. The others are under "".

    Files whose names differ only in a closing number are shards of one split. Beside tables, text files are taken for
    notes. A folder of documents has no splits, unless most of them are named for one.
    """
    data_files = in_natural_order(list(filter(is_data_file, files)))
    tables = [file for file in data_files if not is_text_file(file)]
    splits: Splits = {}
    for file in tables or data_files:
        *folders, name = PurePosixPath(file).parts
        stem, suffix = name.partition(".")[0], format_suffix(Path(name))
        depth = next((depth for depth, folder in enumerate(folders, 1) if split_named(folder)), None)
        if depth:
            group = "/".join(folders[:depth])
        elif split_named(name):
            shard = SHARD.match(name)
            stem = shard["stem"] if shard else name[: name.lower().rindex(suffix)]
            group = "/".join([*folders, re.sub(r"[-_. ]*(part|shard)?[-_. ]*[0-9]+$", "", stem)])
        else:
            group = ""
        splits.setdefault(group, []).append(file)
    if not tables and 2 * len(splits.get("", ())) > len(data_files):
        return {"": data_files}
    return splits


def splits_in_card(card: Path, files: Sequence[str], subset: str, address: str) -> Splits | None:
    """Return the splits that a data set's card declares for a subset, or for its default one if `subset` is empty.

    Return None if the card declares no such subset.
    """
    try:
        configs = (import_module("huggingface_hub").metadata_load(card) or {}).get("configs") or []
        by_name = {str(config.get("config_name", "default")): config for config in configs}
        defaults = [name for name, config in by_name.items() if config.get("default") or name == "default"]
        if not subset and len(by_name) > 1 and not defaults:
            raise InputError(
                f"{address!r} has the subsets {', '.join(by_name):.300}. Choose one, as in "
                f"{address.rstrip('/')}/{next(iter(by_name))}."
            )
        config = by_name.get(subset or next(iter(defaults or by_name), ""))
        if not config or not (declared := config.get("data_files")):
            return None
        entries = declared if isinstance(declared, list) else [declared]
        splits: Splits = {}
        for entry in entries:
            split, patterns = (TRAIN, entry) if isinstance(entry, str) else (entry["split"], entry["path"])
            for pattern in [patterns] if isinstance(patterns, str) else patterns:
                pattern = PurePosixPath(config.get("data_dir", ""), pattern).as_posix()
                splits.setdefault(str(split), []).extend(filter(is_data_file, matching(files, pattern)))
    except InputError:
        raise
    except Exception as error:  # the card is YAML that anyone may have written
        raise InputError(f"The {CARD} of {address!r} cannot be read: {error!r:.200}. Name a data file.") from error
    return {split: list(dict.fromkeys(names)) for split, names in splits.items() if names} or None


def matching(files: Sequence[str], pattern: str) -> list[str]:
    """Return the files that match a glob, in which `*` stays within a folder and `**` stands for any folders."""

    def matches(parts: Sequence[str], globs: Sequence[str]) -> bool:
        if not parts or not globs:
            return not parts and not globs
        if globs[0] == "**":
            return len(globs) == 1 or matches(parts, globs[1:]) or matches(parts[1:], globs)
        return fnmatchcase(parts[0], globs[0]) and matches(parts[1:], globs[1:])

    return in_natural_order([file for file in files if matches(file.split("/"), pattern.split("/"))])


def splits_in_saved(files: Sequence[str], fetch: Callable[[str], Path], address: str) -> Splits | None:
    """Return the splits of a folder that `save_to_disk` of `datasets` wrote, or None if it is no such folder."""

    def shards(folder: str) -> list[str]:
        state = json.loads(fetch(f"{folder}state.json").read_bytes())
        return [folder + entry["filename"] for entry in state["_data_files"]]

    try:
        if "dataset_dict.json" in files:
            return {name: shards(f"{name}/") for name in json.loads(fetch("dataset_dict.json").read_bytes())["splits"]}
        return {"": shards("")} if "state.json" in files and "dataset_info.json" in files else None
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(f"{address!r} is not whole as `datasets` saved it: {error!r}. Save it again.") from error


def require_all_shards(files: Sequence[str], address: str) -> None:
    """Refuse a split that lacks some of its numbered shards, as one does after a download that was cut short."""
    numbers: dict[tuple[str, int], set[str]] = {}
    for shard in filter(None, map(SHARD.match, files)):
        numbers.setdefault((shard["stem"], int(shard["count"])), set()).add(shard["number"])
    for (stem, count), found in numbers.items():
        if len(found) < count:
            raise InputError(
                f"{address!r} has {len(found)} of the {count} files of {stem!r}. Fetch the others or, to train on "
                f"these alone, name them: {address.rstrip('/')}/{stem}-*."
            )
