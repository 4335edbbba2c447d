"""Runs a pure Python function on all cores, as applying a chat template to many rows needs."""

import pickle
import signal
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from benday.base.errors import Error
from benday.base.system import usable_cores
from benday.data.caching.scratch import process_folder

#: Each worker holds a tokenizer, and one process must feed them all.
MOST_WORKERS = 8
CHUNKS_AHEAD_PER_WORKER = 2

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

_function: Any = None  # in a worker


def _start_worker(function_path: str) -> None:
    global _function
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent ends its workers
    _function = pickle.loads(Path(function_path).read_bytes())


def _work_on(chunk: Any) -> Any:
    return _function(chunk)


def map_in_processes(function: Callable[[Chunk], Result], chunks: Iterable[Chunk]) -> Iterator[Result]:
    """Yield the function's result for each chunk, in order. Only a few chunks are in memory at a time.

    loky starts the workers, since `multiprocessing` would run a user's script again in each, or fork its threads.
    """
    worker_count = min(usable_cores(), MOST_WORKERS)
    if worker_count < 2:
        yield from map(function, chunks)
        return

    def result_of(chunk: Chunk, future: "Future[Result]") -> Result:
        try:
            return future.result()
        except Error:
            return function(chunk)  # it fails here too, with a message that names options as this user would

    # A tokenizer overflows a pipe, so each worker's start would wait for that of the one before.
    with tempfile.NamedTemporaryFile(dir=process_folder(), delete=False) as file:
        pickle.dump(function, file)
    pool = import_module("loky").ProcessPoolExecutor(
        worker_count,
        initializer=_start_worker,
        initargs=(file.name,),
        env={"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )
    pending: deque[tuple[Chunk, Future[Result]]] = deque()
    try:
        for chunk in chunks:
            pending.append((chunk, pool.submit(_work_on, chunk)))
            if len(pending) > CHUNKS_AHEAD_PER_WORKER * worker_count:
                yield result_of(*pending.popleft())
        while pending:
            yield result_of(*pending.popleft())
    finally:
        pool.shutdown(kill_workers=True)
        Path(file.name).unlink()
