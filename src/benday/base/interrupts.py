"""Work that a signal must not end half way."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from benday.base.platforms import LONGEST_WAIT

_Result = TypeVar("_Result")


def to_its_end(work: Callable[[], _Result], hurry: Callable[[], None] = lambda: None) -> _Result:
    """Run `work` in another thread and wait for its end, so that no signal can stop it half way.

    Python handles signals only in its main thread. If one hits that thread while it waits, it calls `hurry`.
    """
    outcome: Future[_Result] = Future()
    running = threading.Lock()

    def run() -> None:
        with running:
            try:
                if outcome.set_running_or_notify_cancel():
                    outcome.set_result(work())
            except BaseException as error:
                outcome.set_exception(error)

    worker = threading.Thread(target=run)
    try:
        worker.start()
        while worker.is_alive():
            worker.join(LONGEST_WAIT)
    finally:
        outcome.cancel()
        hurry()
        _wait_for(running)
    return outcome.result()


def _wait_for(lock: threading.Lock) -> None:
    while True:
        try:
            with lock:
                return
        except KeyboardInterrupt:  # a second one: the step under way must still end first
            continue
