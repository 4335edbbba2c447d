"""The ranks of a job, for code that is the same for one process and for many."""

from contextlib import AbstractContextManager
from typing import TypeVar

from benday.distributed.replicas import Replicas, together
from benday.ir.types import Array

_Value = TypeVar("_Value")


class Ranks:
    """This process's rank, and simple collectives over all ranks. Without `replicas`, it is the only rank."""

    def __init__(self, replicas: Replicas | None = None) -> None:
        self.replicas = replicas
        self.rank = replicas.rank if replicas else 0
        self.size = replicas.size if replicas else 1

    @property
    def is_leader(self) -> bool:
        """Whether this is rank 0, which alone writes files."""
        return self.rank == 0

    def shard(self, rows: Array) -> Array:
        """Return this rank's part of a batch."""
        return rows[self.rank :: self.size]

    def all_gather(self, value: _Value) -> list[_Value]:
        """Return every rank's value, in the order of the ranks."""
        return self.replicas.agree(value) if self.replicas else [value]

    def broadcast(self, value: _Value) -> _Value:
        """Return rank 0's value."""
        return self.all_gather(value)[0]

    def require_same(self, value: object, subject: str) -> None:
        if self.replicas:
            self.replicas.require_same(value, subject)

    def together(self) -> AbstractContextManager[None]:
        """Return a context manager whose block raises on all ranks if it raises on any."""
        return together(self.replicas)
