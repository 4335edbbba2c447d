"""Entities in a row of tags, and how many a model gets right, as seqeval and the CoNLL script count them."""

from collections.abc import Iterator, Sequence

import numpy as np

from benday.data.labels.tagged import MARKED_TAG, OUTSIDE
from benday.tasks.metrics.standard import Metrics, by_class


def has_scheme(names: Sequence[str]) -> bool:
    return all(name == OUTSIDE or MARKED_TAG.fullmatch(name) for name in names)


def _entities(tags: Sequence[str], is_marked: bool) -> Iterator[tuple[str, int, int]]:
    """Yield the type, first word and end of each entity. Without marks, each word that is not outside is an entity."""
    current, start, is_closed = None, 0, True
    for place, tag in enumerate([*tags, OUTSIDE]):
        found = MARKED_TAG.fullmatch(tag) if is_marked else None
        mark, type = (found[1] or found[3], found[2] or "_") if found else ("S", None if tag == OUTSIDE else tag)
        if is_closed or mark in "BSU" or type != current:
            if current is not None:
                yield current, start, place
            current, start = type, place
        is_closed = mark in "ELSU"


def entity_metrics(predicted: Sequence[str], labels: Sequence[str], names: Sequence[str]) -> Metrics:
    """Return precision, recall and F1 over entities.

    An entity is right if its type and both ends are. The arguments hold the tags of all sentences, with `OUTSIDE`
    between them.
    """
    chosen, true = (set(_entities(tags, has_scheme(names))) for tags in (predicted, labels))
    types = sorted({type for type, *_ in chosen | true})
    counts = [
        np.bincount([types.index(type) for type, *_ in entities], minlength=len(types))
        for entities in (chosen & true, chosen, true)
    ]
    overall = by_class(["all"], *(count.sum(keepdims=True) for count in counts))["all"]
    return {key: overall[key] for key in ("precision", "recall", "f1")} | {"classes": by_class(types, *counts)}
