"""The collectives of one call, which every rank must start in the same order.

Most are the same on all ranks. But where a rank gathers weights follows from its own plan, and so from its own
shapes. So the ranks merge their sequences, and each stands in for the gathers that only others need. A rank that
has failed stands in for everything up to the next agreement, at which all of them stop.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from difflib import SequenceMatcher
from functools import reduce
from typing import Any

import numpy as np

from benday.backends.executable import Transfer
from benday.base.errors import InputError
from benday.distributed.replicas import Replicas
from benday.ir.types import Array

GATHER, AGREE = "GatherWeights", "Agree"
MISMATCH = (
    "The ranks differ in their calls, their numbers of steps, or the weights that their batches' shapes put to use. "
    "All must make the same calls."
)


def _digest(transfers: Iterable[Transfer]) -> bytes:
    return hashlib.sha256(ascii([(kind, dtype.char, *rest) for kind, dtype, *rest in transfers]).encode()).digest()


def _gathers_between(transfers: Iterable[Transfer]) -> list[list[Transfer]]:
    """Return the run of weight gathers before each of the other collectives, and the run after the last."""
    runs: list[list[Transfer]] = [[]]
    for transfer in transfers:
        if transfer.kind == GATHER:
            runs[-1].append(transfer)
        else:
            runs.append([])
    return runs


def _covering(first: list[Transfer], second: list[Transfer]) -> list[Transfer]:
    """Return a short sequence that has both `first` and `second` as subsequences."""
    edits = SequenceMatcher(None, first, second, autojunk=False).get_opcodes()
    parts = (first[a:b] if edit == "equal" else first[a:b] + second[c:d] for edit, a, b, c, d in edits)
    return [transfer for part in parts for transfer in part]


def merged(sequences: Sequence[Sequence[Transfer]]) -> list[Transfer]:
    """Merge the ranks' sequences into one. They must differ only in their gathers, and end with something else."""
    joint = (transfer for transfer in sequences[0] if transfer.kind != GATHER)
    runs = zip(*map(_gathers_between, dict.fromkeys(map(tuple, sequences))), strict=True)
    return [
        transfer for last, gathers in zip(joint, runs, strict=False) for transfer in (*reduce(_covering, gathers), last)
    ]


class Collectives:
    """Starts one call's collectives in the order on which all ranks have agreed."""

    def __init__(
        self,
        replicas: Replicas,
        call: Hashable,
        steps: int,
        terms: float,
        own: Sequence[Transfer],
        fill_shard: Callable[[int, Array], None],
    ) -> None:
        """All ranks must make one together. `fill_shard` puts this rank's shard of a bucket of weights in a vector."""
        self._replicas, self._communication_thread, self._fill_shard = (
            replicas,
            replicas.communication_thread,
            fill_shard,
        )
        same = call, steps, _digest(transfer for transfer in own if transfer.kind != GATHER)
        answers = replicas.agree((same, _digest(own), terms))
        if any(not isinstance(answer, tuple) or answer[0] != same for answer in answers):
            raise InputError(MISMATCH)
        #: The number of terms in the loss, over all ranks.
        self.terms = float(sum(answer[2] for answer in answers))
        self._sequence = own if len({answer[1] for answer in answers}) == 1 else merged(replicas.agree(own))
        self._started, self._total = 0, steps * len(self._sequence)

    @property
    def _next(self) -> Transfer:
        return self._sequence[self._started % len(self._sequence)]

    def start(self, transfer: Transfer, source: Array, target: Array) -> Future[Any]:
        while self._next != transfer:
            self._stand_in()
        return self._start_next(source, target)

    def _start_next(self, source: Array, target: Array) -> Future[Any]:
        transfer, communication_thread, replicas = self._next, self._communication_thread, self._replicas
        shard = target.reshape(replicas.size, -1)[replicas.rank] if transfer.kind in (GATHER, "AllGather") else None
        if shard is not None and transfer.kind == GATHER:
            self._fill_shard(transfer.subject[0], shard)
        elif shard is not None:
            shard[...] = source
        self._started += 1
        if shard is not None:
            return communication_thread.start(communication_thread.all_gather, target)
        if transfer.kind == "ReduceScatter":
            return communication_thread.start(communication_thread.reduce_scatter, source, target)
        if transfer.kind == AGREE:
            return communication_thread.start(replicas.agree)
        return communication_thread.start(communication_thread.all_reduce, target)

    def wait(self, started: Future[Any]) -> None:
        with self._replicas.in_contact():
            self._communication_thread.wait(started)

    def _stand_in(self) -> None:
        _, dtype, source_length, target_length, _ = self._next
        self.wait(self._start_next(np.zeros(source_length, dtype), np.zeros(target_length, dtype)))

    def abandon(self, failure: BaseException) -> None:
        """Stand in for the remaining collectives, on a rank that has nothing under way and cannot go on.

        This raises if an agreement is still to come.
        """
        while self._started < self._total:
            if self._next.kind == AGREE:
                self._replicas.agree(failure=failure)
            self._stand_in()
