"""The plan tells the truth about resident memory. Each measurement has a process of its own."""

import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import benday as bd
from support.helpers import labelled, perceptron

LOSS = bd.CrossEntropy("logits")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def resident():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def growth():
    bd.Trainer(perceptron(), LOSS).step(labelled())  # so that the libraries are loaded
    model, batch = perceptron(inputs=1024, hidden=8192), labelled(rows=2048, inputs=1024)
    before, trainer = resident(), bd.Trainer(model, LOSS)
    trainer.step(batch)
    return resident() - before, trainer.plan(batch).total_bytes


def drift():
    trainer, batches = bd.Trainer(perceptron(hidden=512), LOSS), [labelled(rows) for rows in (64, 48)]
    sizes = []
    for steps in (20, 1000):
        for step in range(steps):
            trainer.step(batches[step // 3 % 2])
        sizes.append(resident())
    return sizes


def measured(function):
    return json.loads(subprocess.check_output([sys.executable, __file__, function.__name__]))


@pytest.mark.slow
def test_resident_memory_grows_by_the_plans_total():
    grown, planned = measured(growth)
    assert grown == pytest.approx(planned, rel=0.1)


@pytest.mark.slow
def test_resident_memory_stays_flat():
    early, late = measured(drift)
    assert late - early < 2**18


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]]()))
