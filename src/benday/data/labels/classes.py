"""From labels to class numbers."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import islice

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.tables.cells import is_number
from benday.ir.types import Array

MOST_CLASSES = 100_000
#: So many different labels are taken for classes without question.
FEW_CLASSES = 20
SAMPLED_LABELS = 2000
MOST_CLASSES_SHOWN = 12
#: Where classes have so many rows on average, one with a single row stands out.
USUAL_ROWS = 10
#: How tools write a missing value. Among words, only these cannot be a class.
MISSING = (
    *("NaN", "<NA>", "\\N", "#N/A", "#VALUE!", "#REF!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#CALC!"),
    *("#GETTING_DATA", "#BLOCKED!", "#UNKNOWN!", "#FIELD!", "#CONNECT!", "#BUSY!", "#PYTHON!"),
)
#: In any letter case. Among numbers, these cannot be one either.
MAYBE_MISSING = ("nan", "na", "n/a", "null", "none", "?", "-", ".", "infinity", "inf")
UNLABELLED = ("-1", "-99", "-100", "-999", "-9999")
LIST = re.compile(
    r"""\[([-+\d\s.,e]*|["'\[{].*|(true|false|null)\b.*)\]|\{(["'].*)?\}|\((".*",?|'.*',?|\d+,( \d+,?)*)\)""", re.DOTALL
)
#: With a smaller share of the rows, -1 beside 0 and 1 marks rows that have no label.
LEAST_NEGATIVE_SHARE = 0.1


def _spelling(label: str) -> str:
    """Return the plain spelling of a whole number.

    1, +1, 1.0, 1,00 and NumPy's 1.000e+00 are one label, but 1.000 may be a thousand.
    """
    if re.fullmatch(r"-?\d\.\d+e\+0\d", label) and float(label).is_integer():
        return str(int(float(label)))
    whole = re.fullmatch(r"\+?(-?\d+)([.,](0{1,2}|0{4,}))?", label)
    return whole[1] if whole else label


def label_key(label: str) -> str:
    """Return the key by which labels are compared.

    It ignores letter case, spacing, the width of letters and a closing period.
    """
    plain = " ".join(unicodedata.normalize("NFKC", re.sub("[\u200b\u200e\u200f\ufeff]", "", label)).casefold().split())
    return _spelling(re.sub(r"(?<=\w)\.$", "", plain))


def class_names(labels: Iterable[str]) -> list[str]:
    """Return the classes, each under its commonest spelling. Whole numbers come first, in their order."""
    names: dict[str, str] = {}
    for label, _ in Counter(labels).most_common():
        names.setdefault(label_key(label), _spelling(label))
    order = sorted(names, key=lambda key: (0, float(key), key) if re.fullmatch(r"-?\d+", key) else (1, 0, key))
    return [names[key] for key in order]


def _is_joined(key: str, keys: Collection[str]) -> bool:
    """Return whether the label is a list of other labels.

    Spaces separate only numbers, and 3,5 is taken for a rating between two.
    """
    parts = re.split(r"[,;|]|(?<=\d) (?=\d)", key)
    is_decimal = is_number(key) and (parts[-1] in ("5", "25", "50", "75") or len(parts[-1]) > 2 or " " in key)
    return len(parts) > 1 and not is_decimal and all(label_key(part) in keys for part in parts)


def are_classes(labels: Sequence[str]) -> bool:
    """Return whether the labels are classes, and not regression targets.

    Words are classes, and fractions are not. Many whole numbers are classes if they count up from 0 or 1.
    """
    first = set(map(label_key, islice(labels, SAMPLED_LABELS)))
    if 2 * sum(is_number(key) and not re.fullmatch(r"-?\d+", key) for key in first) > SAMPLED_LABELS:
        return False  # regression targets seldom repeat, so a set of all would be large
    keys = set(map(label_key, set(labels)))
    words = {key for key in keys if not is_number(key)}
    if any(not re.fullmatch(r"-?\d+", key) and not _is_joined(key, keys) for key in keys - words):
        return 2 * len(words) >= len(keys)  # a few words among numbers are errors, which reading will report
    if words and len(keys - words) <= max(FEW_CLASSES, len(words)):
        return True
    if len(keys) > FEW_CLASSES and not keys <= set(map(str, range(len(keys) + 1))):
        raise InputError(
            f"The labels are {len(keys):,} different whole numbers, which may be classes or regression targets. "
            f"Give {option('task', 'classify')} or {option('task', 'regress')}."
        )
    return True


def _may_be_missing(label: str) -> bool:
    return label in MISSING or label.casefold() in MAYBE_MISSING


def first_fault(labels: Sequence[str], known: Collection[str]) -> tuple[int, str] | None:
    """Return the row of the first label that is no class, and what is wrong with it.

    Labels that are `known` from an earlier tuning are accepted.
    """
    counts = Counter(labels)
    keys = set(map(label_key, counts))
    numeric = sum(map(is_number, keys))
    whole = {int(key) for key in keys if re.fullmatch(r"-?\d{1,9}", key)}
    has_words = any(not is_number(label_key(label)) and not _may_be_missing(label) for label in counts)
    has_fractions = any("," in key and is_number(key) and not _is_joined(key, keys) for key in keys)
    for label in (name for name in counts if name not in known):
        key = label_key(label)
        if LIST.fullmatch(label) or (_is_joined(key, keys) and not (has_fractions and is_number(key))):
            remedy = f"Give each row one label, or give {option('task', 'multi-label')}"
            return labels.index(label), f"holds several values, {label[:40]!r}. {remedy}"
        is_sign = key == "-1" and max(whole) == 1 and counts[label] >= LEAST_NEGATIVE_SHARE * len(labels)
        marks_none = key in UNLABELLED and len(whole) == len(keys) > 2 and sorted(whole)[1] >= 0 and not is_sign
        if marks_none or label in MISSING or (numeric and not has_words and _may_be_missing(label)):
            return labels.index(label), (
                f"holds {label!r}, which marks a missing label. Remove such rows or, if it is a class, rename it"
            )
    return None


def warnings_about_labels(labels: Sequence[str], names: Collection[str]) -> list[str]:
    """Return warnings about labels that may not mean what they were taken for."""
    counts, by_key = Counter(labels), {label_key(name): name for name in names}
    merged = [label for label in counts if _spelling(label) not in names and by_key.get(label_key(label)) in counts]
    lone = [name for name in names if counts[name] == 1 and len(labels) >= USUAL_ROWS * len(names)]
    suspects = {
        "are each read as the other spelling": {label: by_key[label_key(label)] for label in merged},
        "are read as classes. If they mark missing labels, remove those rows": [*filter(_may_be_missing, names)],
        "have one row each. Look for a slip, a total or a second header": lone,
    }
    return [f"The labels {found!r:.200} {warning}." for warning, found in suspects.items() if found]


def choose_classes(
    labels: Sequence[str], tuned: list[str], published: list[str], is_exact: bool, declared: Sequence[str] = ()
) -> list[str]:
    """Return the classes in order. A head that knows them, from an earlier tuning or its publisher, keeps its order.

    If `is_exact`, the labels were not typed row by row, so any two that differ are two classes. `declared` is
    the order in which the data itself numbers them, if it does.
    """
    names = class_names(labels)
    keys = set(map(label_key, names))
    if is_exact and len(names) < len(given := set(labels)):
        known = (
            order for order in (tuned, published) if set(order) == given or (order is tuned and given < set(order))
        )
        return next(known, sorted(given, key=lambda label: (label_key(label), label)))

    if keys <= set(map(label_key, tuned)):
        return tuned
    if sorted(keys) == sorted(map(label_key, published)):
        return published
    if len(names) < 2:
        raise InputError(f"Every row has the label {names[0]!r}. A classifier needs at least two classes.")
    if len(names) > min(max(len(labels) * 0.8, FEW_CLASSES), MOST_CLASSES):
        raise InputError(
            f"{len(labels):,} rows have {len(names):,} different labels, such as {names[0][:40]!r}, so they are not "
            f"classes. Choose another column with {option('label')}, or use {option('task', 'regress')}."
        )
    return in_declared_order(names, declared)


def in_declared_order(names: Sequence[str], declared: Sequence[str]) -> list[str]:
    """Sort the classes as the data itself numbers them, as with a ClassLabel. Any others come last."""
    numbers = {label_key(name): number for number, name in enumerate(declared)}
    return sorted(names, key=lambda name: numbers.get(label_key(name), len(numbers)))


def numbered(labels: Sequence[str], names: Sequence[str], place_of: Callable[[int], str]) -> Array:
    exact, shared = {name: number for number, name in enumerate(names)}, Counter(map(label_key, names))
    by_key = {label_key(name): number for name, number in exact.items() if shared[label_key(name)] == 1}
    numbers = {label: exact.get(label, by_key.get(label_key(label))) for label in dict.fromkeys(labels)}
    for label in (label for label, number in numbers.items() if number is None):
        place = place_of(labels.index(label))
        raise InputError(f"The label {label!r} ({place}) is not in the training data. Fix or remove it.")
    return np.fromiter((numbers[label] for label in labels), np.int64, len(labels))


def classes_note(names: Sequence[str], counts: Array) -> str:
    listed = [f"{name} ({count:,})" for name, count in zip(names[:MOST_CLASSES_SHOWN], counts, strict=False)]
    return f"{len(names):,} classes: {', '.join(listed)}{', ...' if len(listed) < len(names) else '.'}"
