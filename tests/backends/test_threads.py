"""The thread pool."""

import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import benday as bd
from benday.backends.cache import current_cache
from support.helpers import labelled, perceptron
from support.internals import stored

LOSS = bd.CrossEntropy("logits")
BATCH = labelled(rows=400, inputs=300)
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def stepped(threads, steps=3):
    trainer = bd.Trainer(perceptron(inputs=300, hidden=300), LOSS, threads=threads)
    for _ in range(steps):
        trainer.step(BATCH)
    return trainer


def thread_states():
    return {
        path.name: (path / "stat").read_text().rpartition(")")[2].split()[0]
        for path in Path("/proc/self/task").iterdir()
    }


def test_trainers_share_helpers_which_sleep_between_calls():
    before = thread_states()
    trainers = [stepped(11) for _ in range(3)]  # pools stay by size, and no other test has this one
    helpers = thread_states().keys() - before.keys()
    assert len(helpers) == 10
    for _ in range(3000):
        if {thread_states()[each] for each in helpers} == {"S"}:
            break
        time.sleep(0.01)
    else:
        pytest.fail("the helpers never sleep")
    trainers[0].step(BATCH)
    assert stored(trainers[0]) == stored(stepped(1, steps=4))


def test_trainers_run_at_once_on_several_python_threads():
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda _: stored(stepped(3, steps=20)), range(4)))
    assert found == [stored(stepped(1, steps=20))] * 4


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_helpers_of_its_own():
    trainer, expected = stepped(2), stored(stepped(1, steps=4))
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            trainer.step(BATCH)
            os._exit(stored(trainer) != expected or len(thread_states()) != 2 or stored(stepped(2, 4)) != expected)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_no_openmp_library_is_needed():
    stepped(2)
    assert not any(re.search(rb"libg?omp", path.read_bytes()) for path in current_cache().folder.glob("*.so"))
