"""The ranks of an MPI job: their collectives, and the agreement that keeps one rank's error from hanging the rest.

Before anything that all ranks do together, each says whether it is ready. A rank that has failed says so in the same
exchange, so all of them raise, and they are still in step afterwards.
"""

import atexit
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import TracebackType
from typing import Any, NamedTuple

from benday.base import errors
from benday.base.system import default_threads
from benday.ir.types import Array

#: MPI keeps temporary copies of what it reduces, so long vectors go in pieces.
ELEMENTS_PER_MESSAGE = 1 << 22
DEPARTED = "Error", "its program has ended. Every rank must make the same calls."


def import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise errors.ToolchainError(f"Replicas need MPI ({error}). Install the extra: benday[mpi].") from error
    return MPI


@cache
def _attribute_key() -> int:
    return int(import_mpi().Comm.Create_keyval())


def replicas_of(communicator: object) -> "Replicas | None":
    """None for a single process. All trainers on one communicator share one private duplicate of it."""
    if communicator is None:
        return None
    if not hasattr(communicator, "Allreduce") or not isinstance(communicator, import_mpi().Intracomm):
        raise errors.InputError(f"replicas is {communicator!r}. Give an mpi4py communicator, such as MPI.COMM_WORLD.")
    given: Any = communicator
    if given.size > 1 and given.Get_attr(_attribute_key()) is None:
        given.Set_attr(_attribute_key(), Replicas(given.Dup()))
    found: Replicas | None = given.Get_attr(_attribute_key())
    return found


class _Failed(NamedTuple):
    outcome: str


class Replicas:
    def __init__(self, communicator: Any) -> None:
        self._communicator, self._mpi = communicator, import_mpi()
        self.rank, self.size = int(communicator.rank), int(communicator.size)
        self._is_broken = False
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        everyone = communicator.allgather((socket.gethostname(), cores))
        sharing = sum(host == socket.gethostname() and bool(theirs & cores) for host, theirs in everyone)
        #: This rank's share of its machine.
        self.threads = default_threads(sharing)
        #: Its number among the ranks on its machine.
        self.local_rank = sum(host == socket.gethostname() for host, _ in everyone[: self.rank])
        self._report_exception = sys.excepthook
        sys.excepthook = self._abort
        atexit.register(self._leave)

    def _abort(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        self._report_exception(kind, error, traceback)
        sys.stderr.flush()
        self._mpi.COMM_WORLD.Abort(1)

    def _leave(self) -> None:
        if not self._is_broken and not self._mpi.Is_finalized():
            self._communicator.allgather((DEPARTED, None))

    def agree(self, value: Any = None, failure: BaseException | None = None) -> list[Any]:
        """Every rank's `value`; or, if any has a `failure`, that error on all of them."""
        if self._is_broken:
            raise errors.Error("Another rank has left the job, so this one cannot go on. Start the job again.")
        answers = self._communicator.allgather(((type(failure).__name__, str(failure)) if failure else None, value))
        self._is_broken = any(problem == DEPARTED for problem, _ in answers)
        if failure:
            raise failure
        for rank, (problem, _) in enumerate(answers):
            if problem:
                raise getattr(errors, problem[0], errors.Error)(f"On rank {rank}: {problem[1] or problem[0]}")
        return [each for _, each in answers]

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        try:
            yield
        except Exception as error:
            self.agree(failure=error)
        self.agree()

    def fail_together(self, error: BaseException, outcome: str) -> str:
        """Wait until all ranks have failed and called this, and return rank 0's `outcome`.

        Those that have not failed yet do so at their next agreement. A rank that left at once could abort the job
        while rank 0 is still saving its work.
        """
        while not self._is_broken:
            answers = self._communicator.allgather(((type(error).__name__, str(error)), _Failed(outcome)))
            self._is_broken = any(problem == DEPARTED for problem, _ in answers)
            if all(isinstance(value, _Failed) for _, value in answers):
                return str(answers[0][1].outcome)
        return outcome

    def require_same(self, value: object, subject: str) -> None:
        values = self.agree(value)
        if odd := next((rank for rank, each in enumerate(values) if each != values[0]), 0):
            raise errors.InputError(
                f"Ranks 0 and {odd} differ in {subject}. All must have the same arguments and make the same calls."
            )

    def sum_for_call(self, call: object, number: float) -> float:
        """The sum of `number` over the ranks, which must all be making an equal `call`."""
        answers = self.agree((call, number))
        if any(not isinstance(each, tuple) or each[0] != call for each in answers):
            raise errors.InputError(
                "The ranks differ in their calls or numbers of steps. All must make the same calls."
            )
        return float(sum(each[1] for each in answers))

    def broadcast(self, array: Array) -> None:
        """Make a contiguous array equal rank 0's."""
        for piece in _pieces(array.reshape(-1).view("u1")):
            self._communicator.Bcast(piece)

    def exchange(self, kind: str, source: Array, target: Array) -> None:
        """One of the collectives of ops/collectives.py."""
        if kind == "AllReduce":
            for piece in _pieces(target):
                self._communicator.Allreduce(self._mpi.IN_PLACE, piece)
        elif kind == "ReduceScatter":
            self._communicator.Reduce_scatter_block(source, target)
        else:
            self._communicator.Allgather(source, target)


def _pieces(vector: Array) -> Iterator[Array]:
    return (vector[start : start + ELEMENTS_PER_MESSAGE] for start in range(0, len(vector), ELEMENTS_PER_MESSAGE))
