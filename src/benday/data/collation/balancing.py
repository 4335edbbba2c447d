"""Batches that have equally many rows and nearly equally many tokens, so that packed they have one shape."""

import heapq

import numpy as np

from benday.ir.types import Array

GOLDEN_RATIO = (1 + 5**0.5) / 2


def balanced_batches(
    order: Array, lengths: Array, size: int, shuffle: np.random.Generator | None = None
) -> list[Array]:
    """Return the rows of `order` in batches. Unless those are shuffled, the ones with the most tokens come first."""
    batches = [_interleaved(rows) if len(rows) == size else rows for rows in _balanced(order, lengths, size)]
    batches.sort(key=lambda rows: -lengths[rows].sum())
    return [batches[number] for number in shuffle.permutation(len(batches))] if shuffle else batches


def _interleaved(rows: Array) -> Array:
    """Mix rows that are sorted by length, so that micro-batches and ranks each get their share of the long ones.

    Multiples of the golden ratio are spread evenly over [0, 1) in any run of them, and at any stride.
    """
    return rows[np.argsort(np.argsort(np.arange(len(rows)) * GOLDEN_RATIO % 1))]


def _balanced(order: Array, lengths: Array, size: int) -> list[Array]:
    """Return the rows of `order` in batches, each sorted with its longest row first.

    Those left over are of middling length, and come last.
    The order decides only among rows of equal length, so every epoch's batches have the same sums.
    """
    rows, count, extra = order[np.argsort(-lengths[order], kind="stable")], *divmod(len(order), size)
    middle = np.arange(extra) + (len(rows) - extra) // 2
    rows, rest = np.delete(rows, middle), rows[middle]
    excess = lengths[rows] - lengths[rows].sum() / max(len(rows), 1)
    batches, sums, longer = [list[int]() for _ in range(count)], [0.0] * count, int(np.count_nonzero(excess > 0))
    # The longest rows go to the lightest batches, and then the shortest to the heaviest. The middling ones fine-tune.
    for sign, places in ((1, range(longer)), (-1, range(len(rows) - 1, longer - 1, -1))):
        free = sorted((sign * sums[number], number) for number in range(count) if len(batches[number]) < size)
        for place in places:
            number = heapq.heappop(free)[1]
            batches[number].append(place)
            sums[number] += float(excess[place])
            if len(batches[number]) < size:
                heapq.heappush(free, (sign * sums[number], number))
    full_batches = [rows[sorted(batch)] for batch in batches]
    return [*full_batches, rest] if extra else full_batches
