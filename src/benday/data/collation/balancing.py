"""Batches that have equally many rows and nearly equally many tokens, so that packed they have one shape."""

import heapq
from array import array
from functools import lru_cache

import numpy as np

from benday.data.collation.batch_rows import BatchRows
from benday.ir.types import INT64, Array

GOLDEN_RATIO = (1 + 5**0.5) / 2


def balanced_batches(order: Array, lengths: Array, size: int, shuffle: np.random.Generator | None = None) -> BatchRows:
    """Return the rows of `order` in batches. Unless those are shuffled, the ones with the most tokens come first.

    The rows that are left over for a short batch are of middling length. The order decides only among rows of equal
    length, so every epoch's batches have the same sums.
    """
    rows, left_over = order[np.argsort(-lengths[order], kind="stable")], len(order) % size
    middle = np.arange(left_over) + (len(rows) - left_over) // 2
    rows, rest = np.delete(rows, middle), rows[middle]
    distinct, counts = np.unique(lengths[rows], return_counts=True)
    places = _balanced_places(tuple(distinct.tolist()), tuple(counts.tolist()), size)
    batches = BatchRows.cut(np.concatenate([rows[places], rest]), size)
    by_tokens: BatchRows = batches[np.argsort(-batches.reduce(np.add, lengths), kind="stable")]
    return by_tokens.shuffled(shuffle)


def _interleaving(size: int) -> Array:
    """Return an order that mixes a batch's sorted rows, so that micro-batches and ranks each get some long ones.

    Multiples of the golden ratio are spread evenly over [0, 1) in any run of them, and at any stride.
    """
    return np.argsort(np.argsort(np.arange(size) * GOLDEN_RATIO % 1))


@lru_cache(maxsize=4)
def _balanced_places(distinct: tuple[int, ...], counts: tuple[int, ...], size: int) -> Array:
    """Deal rows into batches, given how many there are of each length. It is the same in every epoch.

    Return each row's place among all, counted from the longest, one batch after another.
    """
    lengths = np.repeat(np.array(distinct, INT64), counts)[::-1]
    excess = lengths - lengths.sum() / max(len(lengths), 1)
    batch_count, longer = len(lengths) // size, int(np.count_nonzero(excess > 0))
    sums, filled = array("d", bytes(8 * batch_count)), array("i", bytes(4 * batch_count))
    batch_of, excess_of = array("i", bytes(4 * len(lengths))), array("d", excess.tobytes())
    # The longest rows go to the lightest batches, and then the shortest to the heaviest. The middling ones fine-tune.
    for sign, places in ((1, range(longer)), (-1, range(len(lengths) - 1, longer - 1, -1))):
        free = sorted((sign * sums[number], number) for number in range(batch_count) if filled[number] < size)
        for place in places:
            number = batch_of[place] = free[0][1]
            sums[number] += excess_of[place]
            filled[number] += 1
            if filled[number] < size:
                heapq.heapreplace(free, (sign * sums[number], number))
            else:
                heapq.heappop(free)
    by_batch = np.argsort(batch_of, kind="stable").reshape(batch_count, size)
    return (
        (by_batch[:, _interleaving(size)] if batch_count else by_batch).astype(np.min_scalar_type(len(lengths))).ravel()
    )
