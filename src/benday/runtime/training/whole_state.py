"""A trainer's tensors in their whole shapes, one at a time, also those of which each rank keeps a piece."""

import math

import numpy as np

from benday.distributed.replicas import Replicas
from benday.ir.arrays import read_only
from benday.ir.types import Array
from benday.runtime.engine import Engine
from benday.training.step_spec import StateKey


class WholeState:
    """Reads and writes the store's tensors whole, even if ranks hold shards of them."""

    def __init__(self, engine: Engine, replicas: Replicas | None) -> None:
        self.engine = engine
        step_spec = engine.compiler.step_spec
        self._replicas = replicas if step_spec.shards_optimizer else None
        # One rank may export sharded weights after the others have dropped their trainers.
        self._number = self._replicas.add_helper(self, keep=step_spec.shards_weights) if self._replicas else 0

    def _sharers(self, key: StateKey) -> Replicas | None:
        return self._replicas if self.engine.compiler.step_spec.is_sharded(key) else None

    def read(self, key: StateKey) -> Array:
        """Read-only, and good until the next step. One rank may read alone, while the others wait for it."""
        replicas = self._sharers(key)
        return replicas.ask(self._number, (key, False)) if replicas else self.engine.store.read(key)

    def write(self, key: StateKey, array: Array) -> None:
        """All ranks call it, so that none reads what another has already replaced."""
        if replicas := self._sharers(key):
            replicas.require_same(key, "the weight that they are setting")
            self.run_request((key, True), 0, array if replicas.rank == 0 else None)
        else:
            self.engine.store.write(key, array)

    def run_request(self, subject: tuple[StateKey, bool], asker: int, given: Array | None) -> Array:
        (key, is_write), store, step_spec, replicas = (
            subject,
            self.engine.store,
            self.engine.compiler.step_spec,
            self._replicas,
        )
        assert replicas is not None
        shape, dtype = step_spec.whole_type(key[1])
        with replicas.together():
            flat = np.empty(math.prod(shape), dtype) if given is None else np.array(given, dtype, order="C").reshape(-1)
            own = step_spec.pieces[key[1]]
            if not is_write:
                flat[own.start : own.stop] = store.read(key)
        if is_write:
            replicas.broadcast(flat, asker)
            store.write(key, step_spec.own_shard(key, flat.reshape(shape)))
            return flat
        for rank in range(replicas.size):
            piece = step_spec.piece_of(key[1], rank)
            replicas.broadcast(flat[piece.start : piece.stop], rank)
        order = step_spec.order_of(key[1])
        return read_only(flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order)))
