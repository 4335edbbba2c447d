"""Counts the tokens that rows begin with in common, which a causal model computes once."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from benday.ir.types import INT64, Array

#: So many batches stand for a data set.
SAMPLED_BATCHES = 32
#: This share of the batches may have less in common than is announced, and so need a longer packed row.
UNUSUAL_SHARE = 0.05
#: That costs a compile, so it must make the usual batch this much shorter.
LEAST_GAIN = 0.1


def inherited_lengths(rows: Iterable[Array]) -> tuple[Array, Array]:
    """Sort the rows, and return the length of each, and how many of its first tokens the row before it has too.

    The rest are the tokens that `nn/sequences/shared_prefixes.py` packs.
    """
    ordered = sorted((row.astype(INT64) for row in rows), key=np.ndarray.tobytes)
    inherited = [0]
    for before, row in pairwise(ordered):
        shorter = min(len(before), len(row))
        differences = np.flatnonzero(before[:shorter] != row[:shorter])
        inherited.append(int(differences[0]) if differences.size else shorter)
    return np.array([len(row) for row in ordered]), np.array(inherited)


def usual_shared_length(batches: Iterable[Sequence[Array]]) -> int:
    """Return how many tokens each row but a batch's first can be expected to inherit from another.

    Where all rows have one system prompt, that is its length. Otherwise it is a low estimate of the mean.
    """
    of_all, means, kept = [], [], []
    for rows in batches:
        lengths, inherited = inherited_lengths(rows)
        if len(lengths) > 1:
            of_all.append(int(inherited[1:].min()))
            means.append(inherited[1:].mean())
            kept.append((lengths - inherited)[1:].mean())
    if not means:
        return 0
    sure, usual = min(of_all), int(np.quantile(means, UNUSUAL_SHARE))
    return usual if usual - sure > LEAST_GAIN * np.mean(kept) else sure
