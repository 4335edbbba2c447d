"""`benday train` over TCP, between ranks that share no memory, cache or working folder."""

import json
import sys
import time

import numpy as np
import pytest

import benday as bd
from support.helpers import assert_same, deep_perceptron, labelled, result_of
from support.hosts import Hosts, can_make_hosts

pytestmark = pytest.mark.slow
TRAIN = ["train", "m.onnx", "data.npz", "--epochs", 8, "--batch-size", 16, "--validation", "held.npz", "--patience", 99]
SHARED = ["-o", "out.onnx", "--replicas", "mpi", "--checkpoint", "state", "--json"]
#: It saves at every step, and one rank stalls until it is killed.
STALLING = """
import pathlib, time
import benday as bd
from benday.cli import main
from mpi4py import MPI
from benday.loop.callbacks.checkpointing import Checkpointing
Checkpointing.save_if_due, step = Checkpointing.save, bd.Trainer.step
def stalling(own, batch):
    if MPI.COMM_WORLD.rank == 2 and own.step_count == 6:
        pathlib.Path("stalled").touch(), time.sleep(200)
    return step(own, batch)
bd.Trainer.step = stalling
main()
"""


@pytest.fixture
def hosts(tmp_path):
    if not can_make_hosts():
        pytest.skip("It needs root and iproute2.")
    with Hosts(tmp_path, 3, megabits=200) as made:
        for folder in (tmp_path, *map(made.files_of, made.numbers)):
            deep_perceptron(layers=2).save(folder / "m.onnx")
            np.savez(folder / "data.npz", **labelled(rows=50)), np.savez(folder / "held.npz", **labelled(rows=50))
        yield made


def test_a_job_that_loses_a_rank_ends_and_resumes_on_fewer(hosts):
    alone = result_of(*TRAIN, "-o", "alone.onnx", cwd=hosts.top)
    job, deadline = hosts.start(3, "-c", STALLING, *TRAIN, *SHARED, "--shard-weights"), time.monotonic() + 200
    while not (hosts.files_of(3) / "stalled").exists():
        assert job.poll() is None and time.monotonic() < deadline, job.communicate(timeout=1)
        time.sleep(0.1)
    hosts.kill(3, only=sys.executable)
    said = "".join(job.communicate(timeout=60))
    assert job.returncode and ("BAD TERMINATION" in said or "lost contact" in said), said
    assert not (hosts.files_of(1) / "out.onnx").exists()

    done = hosts.run(2, "-m", "benday", *TRAIN, *SHARED, "--shard-weights")
    assert done.returncode == 0, done.stderr
    assert (done.stderr.count("Resuming from state, after batch 6"), done.stderr.count("Epoch 8")) == (1, 1)
    assert json.loads(done.stdout)["validation"] == pytest.approx(alone["validation"], rel=1e-4)
    written = hosts.files_of(1) / "out.onnx", hosts.top / "alone.onnx"
    assert_same(*(bd.load(each).parameters for each in written), atol=2e-4)
    assert sorted(each.name for each in hosts.files_of(2).iterdir()) == ["cache", "data.npz", "held.npz", "m.onnx"]


def test_a_file_that_one_host_lacks_is_named_with_its_rank(hosts):
    (hosts.files_of(2) / "data.npz").unlink()
    done = hosts.run(2, "-m", "benday", *TRAIN, *SHARED)
    assert done.returncode == 2
    assert any("On rank 1" in line and "data.npz" in line for line in done.stderr.splitlines()), done.stderr
