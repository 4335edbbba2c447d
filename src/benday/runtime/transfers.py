"""The host's side of one call: it runs the transfers, and leaves the ranks in step however the call ends."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from benday.backends.executable import Executable
from benday.backends.store import WeightStore
from benday.base.errors import CorruptedStateError
from benday.base.interrupts import to_its_end
from benday.distributed.collectives import AGREE, Collectives
from benday.distributed.replicas import Replicas
from benday.ir.types import Array
from benday.training.parallel.buckets import Layout
from benday.training.step_spec import EntryPoint, StepSpec

FETCH, STORE = "Fetch", "Store"


def _fill_shard(store: WeightStore, buckets: Sequence[Layout], number: int, share: Array) -> None:
    end = 0
    for name in buckets[number].spans:
        piece = store.read(("weight", name))
        share[end : (end := end + len(piece))] = piece
    share[end:] = 0


class Transfers:
    """Where there are replicas, all make one together, and must then enter it."""

    def __init__(
        self,
        executable: Executable,
        store: WeightStore,
        step_spec: StepSpec,
        entry_point: EntryPoint,
        steps: int,
        replicas: Replicas | None,
    ) -> None:
        self._transfers, self._store, self._is_step = executable.transfers, store, entry_point.purpose == "step"
        self._collectives, self.terms = None, executable.terms
        if replicas:
            own = [transfer for transfer in executable.transfers if transfer.kind not in (FETCH, STORE)]
            fill_shard = partial(_fill_shard, store, step_spec.sharded_buckets)
            self._collectives = Collectives(replicas, entry_point.purpose, steps, executable.terms, own, fill_shard)
            self.terms = self._collectives.terms
        #: Such a step can still fail after the ranks have agreed on it, so they meet again at its end.
        self._closing = replicas if self._is_step and (step_spec.shards_optimizer or step_spec.offloads) else None
        self._under_way: dict[int, Future[Any]] = {}
        self._ended = 0
        self._is_changing = False  # the state is part old and part new
        self._has_disagreed = False

    def start(self, number: int, source: Array, target: Array) -> None:
        transfer, file = self._transfers[number], self._store.file
        if file and transfer.kind in (FETCH, STORE):
            slot, name, first = transfer.subject
            offset = self._store.layout.offloaded[slot, name].offset + first * transfer.dtype.itemsize
            work, vector = (file.read, target) if transfer.kind == FETCH else (file.write, source)
            self._under_way[number] = file.background.submit(work, offset, vector)
            self._is_changing |= transfer.kind == STORE
        else:
            assert self._collectives is not None
            self._under_way[number] = self._collectives.start(transfer, source, target)

    def wait(self, number: int) -> None:
        started, kind = self._under_way.pop(number), self._transfers[number].kind
        self._has_disagreed = kind == AGREE
        if self._collectives and kind not in (FETCH, STORE):
            self._collectives.wait(started)
        else:
            started.result()
        self._has_disagreed, self._ended = False, (self._ended + 1) % len(self._transfers)
        self._is_changing = bool(self._ended) and (self._is_changing or (kind == AGREE and self._is_step))

    def __enter__(self) -> "Transfers":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error and self._transfers:
            to_its_end(partial(self._end, error))
        elif self._closing:
            self._end(None)

    def _end(self, error: BaseException | None) -> None:
        wait(self._under_way.values())  # they use the arena
        failure = error
        if self._is_changing and not isinstance(error, CorruptedStateError):
            failure = CorruptedStateError(str(error) or f"It met {type(error).__name__}.")
        try:
            if not self._has_disagreed:
                self._tell_others(failure)
        except Exception as outcome:
            if not isinstance(failure, CorruptedStateError):
                failure = outcome if error is None or isinstance(outcome, CorruptedStateError) else error
        if isinstance(failure, CorruptedStateError):
            self._store.mark_corrupted(failure)
        if failure is not None and failure is not error:
            raise failure from error

    def _tell_others(self, failure: BaseException | None) -> None:
        if failure and self._collectives:
            self._collectives.abandon(failure)
        if self._closing:
            self._closing.agree(failure=failure if isinstance(failure, CorruptedStateError) else None)
