"""The ranks of an MPI job, and the agreement that keeps one rank's error from hanging the rest.

Before anything that all ranks do together, each says whether it is ready. A rank that has failed says so in the same
exchange, so all of them raise, and they are still in step afterwards.

A rank may make a request instead, such as to join a tensor from its shards. Those that are waiting to agree run it
with that rank, and then wait again.
"""

import atexit
import itertools
import os
import socket
import sys
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from types import TracebackType
from typing import Any, NamedTuple, Protocol
from weakref import WeakValueDictionary

from benday.base import errors
from benday.base.system import default_threads
from benday.distributed.communication_thread import CommunicationThread, stretches
from benday.ir.types import UINT8, Array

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
    """Return the `Replicas` of an mpi4py communicator, or None for a single process.

    All trainers on one communicator share one private duplicate of it.
    """
    if communicator is None:
        return None
    if not hasattr(communicator, "Allreduce") or not isinstance(communicator, import_mpi().Intracomm):
        raise errors.InputError(f"replicas is {communicator!r}. Give an mpi4py communicator, such as MPI.COMM_WORLD.")
    given: Any = communicator
    if given.size > 1 and import_mpi().Query_thread() < import_mpi().THREAD_SERIALIZED:
        raise errors.InputError(
            "MPI was started for calls from its main thread only, and Benday exchanges gradients in another thread. "
            'Leave mpi4py.rc.thread_level at its default, or set it to "serialized".'
        )
    if given.size > 1 and given.Get_attr(_attribute_key()) is None:
        given.Set_attr(_attribute_key(), Replicas(given.Dup()))
    found: Replicas | None = given.Get_attr(_attribute_key())
    return found


class _Failed(NamedTuple):
    """What a rank sends once it has failed and is waiting for the others to fail too."""

    outcome: str


class _Request(NamedTuple):
    """A request from one rank that all ranks run together."""

    helper: int
    subject: Hashable


class Helper(Protocol):
    """An object on every rank that serves requests, such as to join a sharded tensor."""

    def run_request(self, subject: Any, asker: int, given: Array | None) -> Array:
        """Serve the request of rank `asker`. All ranks call this together, and only the asker has `given`."""


class Replicas:
    """The ranks of an MPI communicator, with agreements that raise one rank's error on all of them."""

    def __init__(self, communicator: Any) -> None:
        self._communicator, self._mpi = communicator, import_mpi()
        self.rank, self.size = int(communicator.rank), int(communicator.size)
        self.communication_thread = CommunicationThread(communicator, self._mpi.IN_PLACE)
        self._is_broken = False
        self._helpers: WeakValueDictionary[int, Helper] = WeakValueDictionary()
        self._helper_numbers = itertools.count()
        self._kept_helper: Helper | None = None
        cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        everyone = communicator.allgather((socket.gethostname(), cores))
        sharing = sum(host == socket.gethostname() and bool(theirs & cores) for host, theirs in everyone)
        #: This rank's part of its machine's cores.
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
            self._meet(DEPARTED, None)

    @contextmanager
    def in_contact(self) -> Iterator[None]:
        """Turn the errors of the MPI calls in the block into Benday's.

        Most launchers end a job whose rank has died before this can notice.
        """
        if self._is_broken:
            raise errors.Error("Another rank has left the job, so this one cannot go on. Start the job again.")
        try:
            yield
        except self._mpi.Exception as error:
            self._is_broken = True
            reason = str(error).partition("\n")[0].partition(", error stack")[0]
            raise errors.Error(
                f"Rank {self.rank} has lost contact with another ({reason}). Start the job again."
            ) from error

    def _meet(self, problem: tuple[str, str] | None, value: Any, given: Array | None = None) -> list[Any]:
        """Return every rank's problem and value, once none has a request.

        If `value` is a request, return only its outcome.
        """
        while True:
            with self.in_contact():
                answers: list[Any] = self._communicator.allgather((problem, value))
            askers = {sent: rank for rank, (_, sent) in reversed([*enumerate(answers)]) if isinstance(sent, _Request)}
            if not askers:
                self._is_broken = any(reported == DEPARTED for reported, _ in answers)
                return answers
            own = None
            for request, asker in askers.items():
                outcome = self._outcome_of(request, asker, given if asker == self.rank else None)
                own = outcome if isinstance(value, _Request) and request == value else own
            if isinstance(value, _Request):
                return [own]

    def _outcome_of(self, request: _Request, asker: int, given: Array | None) -> Array | Exception:
        try:
            with self.together():
                if (helper := self._helpers.get(request.helper)) is None:
                    raise errors.InputError("This rank has dropped its part of that trainer. Keep it on all ranks.")
            return helper.run_request(request.subject, asker, given)
        except Exception as error:
            return error

    def add_helper(self, helper: Helper, keep: bool) -> int:
        """Register a helper on all ranks together, and return its number.

        With `keep`, it stays alive until the next is added.
        """
        self._helpers[number := next(self._helper_numbers)] = helper
        self._kept_helper = helper if keep else None
        return number

    def ask(self, helper: int, subject: Hashable, given: Array | None = None) -> Array:
        """Have all ranks run a request, and return its result.

        This waits until each other rank asks for something too, or comes to an agreement or to its end.
        """
        outcome: Array | Exception = self._meet(None, _Request(helper, subject), given)[0]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def agree(self, value: Any = None, failure: BaseException | None = None) -> list[Any]:
        """Return every rank's `value`. If any rank has a `failure`, raise an error on all of them instead."""
        answers = self._meet((type(failure).__name__, str(failure)) if failure else None, value)
        problems = [(rank, problem[0], problem[1]) for rank, (problem, _) in enumerate(answers) if problem]
        # A corrupted rank has sent wrong numbers, so other failures may only follow from that.
        corrupted = [problem for problem in problems if problem[1] == errors.CorruptedStateError.__name__]
        if failure and (not corrupted or isinstance(failure, errors.CorruptedStateError)):
            raise failure
        for rank, kind, text in corrupted or problems:
            raise getattr(errors, kind, errors.Error)(f"On rank {rank}: {text or kind}")
        return [sent for _, sent in answers]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run a block that raises on all ranks if it raises on any."""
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
        with suppress(errors.Error):  # a rank has left
            while True:
                answers = self._meet((type(error).__name__, str(error)), _Failed(outcome))
                if all(isinstance(value, _Failed) for _, value in answers):
                    return str(answers[0][1].outcome)
        return outcome

    def require_same(self, value: object, subject: str) -> None:
        values = self.agree(value)
        if odd := next((rank for rank, other in enumerate(values) if other != values[0]), 0):
            raise errors.InputError(
                f"Ranks 0 and {odd} differ in {subject}. All must have the same arguments and make the same calls."
            )

    def broadcast(self, array: Array, root: int = 0) -> None:
        """Overwrite a contiguous array with that of rank `root`."""
        vector = array.reshape(-1)
        with self.in_contact():
            for chunk in stretches(len(vector)):
                self._communicator.Bcast(vector[chunk].view(UINT8), root)


def together(replicas: Replicas | None) -> AbstractContextManager[None]:
    """Return a context manager whose block raises on all ranks if it raises on any."""
    return replicas.together() if replicas else nullcontext()
