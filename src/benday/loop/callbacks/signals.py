"""Lets a run stop between steps when a signal comes, so that no write is cut short."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from benday.base.platforms import STOPPING_SIGNALS
from benday.loop.callbacks.callback import Callback
from benday.loop.run import Run

SIGNALLED = 128  # plus the signal's number is the exit status, as a shell would give


class DeferSignals(Callback):
    """Notes the signals that would end the process in `run.signals`. They often come twice, as from `timeout`.

    A signal that the program handles or ignores stays its own.
    """

    def __init__(self, more_signals: Iterable[int] = ()) -> None:
        self._numbers = (*STOPPING_SIGNALS, *more_signals)

    @contextmanager
    def around(self, run: Run) -> Iterator[None]:
        def note(number: int, _: object) -> None:
            run.signals.append(number)
            is_insisting = number == signal.SIGINT and run.signals.count(number) == 2 and run.ranks.size == 1
            if is_insisting and (run.is_validating or not run.position):  # these may take long, and change no weight
                raise KeyboardInterrupt

        numbers = self._numbers if threading.current_thread() is threading.main_thread() else ()
        usual_handlers = {number: signal.signal(number, note) for number in filter(_is_fatal, numbers)}
        try:
            yield
        finally:
            for number, handler in usual_handlers.items():
                signal.signal(number, handler)


def _is_fatal(number: int) -> bool:
    handler = signal.getsignal(number)
    return handler == signal.SIG_DFL or (number == signal.SIGINT and handler is signal.default_int_handler)


class RaiseDeferredSignal(Callback):
    """Ends a user's program after a deferred signal, even one that came during the last write."""

    def on_finish(self, run: Run) -> None:
        run.agree_on_stopping()
        if run.stopped_by:
            raise KeyboardInterrupt if run.stopped_by == signal.SIGINT else SystemExit(SIGNALLED + run.stopped_by)
