"""Whether data that numbers its classes does so in the order of a model's head.

Data sets and models often number the same classes differently, and neither file says so. The head's own predictions
are the only evidence.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from benday.api.runner import trial_runner
from benday.base.errors import InputError
from benday.base.sizes import round_up
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.ir.types import Array
from benday.models.model import Model

#: So many rows with each class are shown to the head.
ROWS_PER_CLASS = 8
#: Fewer labels than this show nothing about an order.
FEWEST_LABELS = 10
#: Another order is believed if it is right for this share of the labels, and for so much more than the given one.
CLEAR_ACCURACY, CLEAR_GAIN = 0.7, 0.25


def numerals(count: int) -> list[str]:
    """Return the names of classes that have only numbers."""
    return [str(number) for number in range(count)]


def are_placeholders(names: Sequence[str]) -> bool:
    """Return whether the names say no more than the classes' numbers do."""
    return all(name.removeprefix("LABEL_") == str(number) for number, name in enumerate(names))


def scored_batches(
    model: Model, output: str, dataset: Dataset, rows: Array, device: str
) -> Iterator[tuple[Array, Array]]:
    """Yield the model's logits and the labels for those rows, batch by batch. The last batch repeats rows."""
    size = Batching.choose(model.inputs, None, usual=8).size
    runner = trial_runner(model, output, device)
    for batch_rows in np.resize(rows, round_up(len(rows), size)).reshape(-1, size):
        batch = dataset.batch(batch_rows)
        yield runner.run({name: batch[name] for name in model.inputs if name in batch})[output], batch["labels"]


def _confusion(labels: Array, predicted: Array, classes: int) -> Array:
    counts = np.zeros((classes, classes), np.int64)
    np.add.at(counts, (labels, predicted), 1)
    return counts


def confirms_order(labels: Array, predicted: Array, classes: int) -> bool:
    """Return whether a tagger mostly gives each number its own tag, and takes none for another.

    The commonest tag is left out of the count, since nearly every order has "outside" first.
    """
    counts = _confusion(labels, predicted, classes)
    totals, right = counts.sum(1), counts.diagonal()
    others = np.arange(classes) != totals.argmax()
    mistaken = np.where(others, counts - np.diag(right), 0).max(1)
    is_taken_for_another = (2 * mistaken > totals) & (mistaken > 2)
    return bool(2 * right[others].sum() > totals[others].sum() and not is_taken_for_another.any())


def confirms_flags(flags: Array, scores: Array) -> bool:
    """Return whether, for most classes, the score that best follows its flag is its own, and no two are swapped."""
    varying = np.flatnonzero(flags.min(0) != flags.max(0))
    if not varying.size:
        return False
    deviations = scores - scores.mean(0)
    standardized = deviations / np.maximum(deviations.std(0), np.finfo(np.float32).tiny)
    best = dict(zip(varying.tolist(), (flags[:, varying].T @ standardized).argmax(1).tolist(), strict=True))
    is_swapped = any(score != flag and best.get(score) != score for flag, score in best.items() if score in best)
    return 2 * sum(score == flag for flag, score in best.items()) > len(best) and not is_swapped


def require_same_order(labels: Array, predicted: Array, names: Sequence[str], ignored: str | None = None) -> None:
    """Refuse to score numbered labels that clearly follow another order than the model's classes."""
    counts = _confusion(labels, predicted, len(names))
    if ignored in names:
        commonest = counts.sum(1).argmax()
        if counts[commonest].argmax() == commonest:
            counts[commonest] = 0  # it would outweigh the entities
    total, right, matched = counts.sum(), counts.trace(), 0
    matches: dict[int, str] = {}
    while counts.any():
        number, prediction = divmod(int(counts.argmax()), len(names))
        matches[number] = names[prediction]
        matched += counts[number, prediction]
        counts[number], counts[:, prediction] = 0, 0
    if total >= FEWEST_LABELS and matched >= max(CLEAR_ACCURACY * total, right + CLEAR_GAIN * total):
        number = next(number for number, name in matches.items() if name != names[number])
        raise InputError(
            f"The data numbers its classes in another order than the model: {number} is {names[number]!r} in the "
            f"model, which predicts {matches[number]!r} for most of them. Write the classes' names in the data."
        )
