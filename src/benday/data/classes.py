"""From labels to class numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from benday.base.errors import InputError
from benday.data.cells import is_number
from benday.ir.types import Array

MOST_CLASSES = 100_000
#: So many different labels are taken for classes without a doubt.
FEW_CLASSES = 20


def _spelling(label: str) -> str:
    """1, +1, 1.0 and 1,00 are one label."""
    whole = re.fullmatch(r"\+?(-?\d+)([.,]0{1,2})?", label)
    return whole[1] if whole else label


def label_key(label: str) -> str:
    """Letter case, spacing, the width of letters and a closing period make no other class."""
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return _spelling(re.sub(r"(?<=\w)\.$", "", plain))


def class_names(labels: Iterable[str]) -> list[str]:
    """Each under its commonest spelling. Whole numbers come first, in their order."""
    names: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        names.setdefault(label_key(label), _spelling(label))
    order = sorted(names, key=lambda key: (0, float(key), key) if re.fullmatch(r"-?\d+", key) else (1, 0, key))
    return [names[key] for key in order]


def are_classes(labels: Iterable[str]) -> bool:
    """Words are, and fractions are not. Many whole numbers are if they count up from 0 or 1."""
    keys = set(map(label_key, labels))
    if not all(map(is_number, keys)):
        return True
    if not all(re.fullmatch(r"-?\d+", key) for key in keys):
        return False
    if len(keys) > FEW_CLASSES and not keys <= set(map(str, range(len(keys) + 1))):
        raise InputError(
            f"The labels are {len(keys):,} different whole numbers, which may be classes or amounts. "
            "Give --task classify or --task regress."
        )
    return True


def choose_classes(labels: Sequence[str], tuned: list[str], published: list[str]) -> list[str]:
    """A head that already knows these classes, from an earlier tuning or from its publisher, keeps its order."""
    names = class_names(labels)
    keys = set(map(label_key, names))
    if keys <= set(map(label_key, tuned)):
        return tuned
    if sorted(keys) == sorted(map(label_key, published)):
        return published
    if len(names) < 2:
        raise InputError(f"Every row has the label {names[0]!r}. A classifier needs at least two classes.")
    if len(names) > min(max(len(labels) * 0.8, FEW_CLASSES), MOST_CLASSES):
        raise InputError(
            f"{len(labels):,} rows have {len(names):,} different labels, such as {names[0][:40]!r}, so they are not "
            "classes. Choose another column with --label, or use --task regress."
        )
    return names


def numbered(labels: Sequence[str], names: Sequence[str], place_of: Callable[[int], str]) -> Array:
    by_key = {label_key(name): number for number, name in enumerate(names)}
    numbers = {label: by_key.get(label_key(label)) for label in dict.fromkeys(labels)}
    for label in (label for label, number in numbers.items() if number is None):
        place = place_of(labels.index(label))
        raise InputError(f"The label {label!r} ({place}) is not in the training data. Mend or remove it.")
    return np.array([numbers[label] for label in labels])
