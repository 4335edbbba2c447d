"""Real MPI jobs. replica_scenarios.py holds what each rank does and asserts."""

import json
import os
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

import benday as bd
from benday.cli.demo import small_network
from support import SUPPORT
from support.helpers import assert_same, command, labelled, normal, perceptron
from support.launching import mpiexec, succeeds


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_ranks_equal_one_process_on_the_joined_batch(ranks, tmp_path):
    succeeds(ranks, tmp_path, "equal_one_process")


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("start_alike_draw_apart_and_skip_together", marks=pytest.mark.slow),
        "shards_are_small_and_buckets_are_not_copied",
        "a_bad_batch_raises_everywhere",
        pytest.param("a_rank_without_rows_leaves_the_running_statistics_to_the_others", marks=pytest.mark.slow),
    ],
)
def test_two_ranks(scenario, tmp_path):
    succeeds(2, tmp_path, scenario)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_checkpoint_passes_through_any_number_of_shards(ranks, tmp_path):
    trainer = bd.Trainer(small_network(0), bd.CrossEntropy("logits"), batch_norm="frozen")
    trainer.step({"images": normal(4, 1, 8, 8), "labels": np.arange(4)})
    trainer.save(tmp_path / "before")
    succeeds(ranks, tmp_path, "restore_and_save_again")
    assert_same(load_file(tmp_path / "after"), load_file(tmp_path / "before"))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["killed", "raises", "exits"])
def test_a_dead_rank_ends_the_job(how, tmp_path):
    done = mpiexec(2, SUPPORT / "replica_scenarios.py", tmp_path, "dies", how)
    assert done.returncode != 0
    assert "done" not in done.stdout.split()


@pytest.mark.slow
def test_the_command_line_shares_each_batch(tmp_path):
    perceptron().save(tmp_path / "m.onnx")
    np.savez(tmp_path / "data.npz", **labelled(rows=65))
    base = ["train", "m.onnx", "data.npz", "--epochs", 2, "--validation", "data.npz", "--json", "-o"]
    alone = json.loads(command(*base, "alone.onnx", cwd=tmp_path).stdout)
    options = ["--replicas", "mpi", "--shard-optimizer", "--checkpoint", "state"]
    done = mpiexec(2, "-m", "benday", *base, "shared.onnx", *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["validation"] == pytest.approx(alone["validation"], rel=1e-5)
    assert_same(*(bd.load(tmp_path / name).parameters for name in ("shared.onnx", "alone.onnx")), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("other", "cause"),
    [("stale.npz", "training set"), ("data.npz --lr 0.5", "learning rate"), ("data.npz --seed 1", "seed")],
)
def test_ranks_that_were_given_different_jobs_refuse(other, cause, tmp_path):
    perceptron().save(tmp_path / "m.onnx")
    np.savez(tmp_path / "data.npz", **labelled(rows=64)), np.savez(tmp_path / "stale.npz", **labelled(rows=64, seed=1))
    base = ["-m", "benday", "train", "--replicas", "mpi", "-o", "out.onnx", "m.onnx"]
    done = mpiexec(1, *base, "data.npz", ":", "-n", 1, sys.executable, *base, *other.split(), cwd=tmp_path)
    assert (done.returncode, f"differ in their {cause}" in done.stderr) == (2, True), done.stderr
    assert not (tmp_path / "out.onnx").exists()


FAILS_ALONE = """
import benday as bd
from mpi4py import MPI
step = bd.Trainer.step
bd.Trainer.step = lambda own, batch: 1 / 0 if MPI.COMM_WORLD.rank and own.step_count == 3 else step(own, batch)
bd.finetune(bd.prepare("m.onnx", "data.npz"), "out.onnx", steps=9, replicas=MPI.COMM_WORLD)
"""


@pytest.mark.slow
def test_a_rank_that_fails_waits_until_the_weights_are_written(tmp_path):
    perceptron().save(tmp_path / "m.onnx"), np.savez(tmp_path / "data.npz", **labelled(rows=64))
    done = mpiexec(2, "-c", FAILS_ALONE, cwd=tmp_path)
    assert done.returncode != 0
    assert bd.load(tmp_path / "out.interrupted.onnx").parameters


STOPS_ALONE = """
import benday as bd
from mpi4py import MPI
callbacks = [lambda report: report["step"] == 3] if MPI.COMM_WORLD.rank else []
job = bd.prepare("m.onnx", "data.npz")
result = bd.finetune(job, "out.onnx", steps=9, callbacks=callbacks, replicas=MPI.COMM_WORLD)
assert (result["steps"], result["stopped_early"]) == (3, True)
"""


@pytest.mark.slow
def test_one_ranks_callback_stops_all(tmp_path):
    perceptron().save(tmp_path / "m.onnx"), np.savez(tmp_path / "data.npz", **labelled(rows=64))
    done = mpiexec(2, "-c", STOPS_ALONE, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert bd.load(tmp_path / "out.onnx").parameters


DIFFER = """
import pytest, benday as bd
from benday.cli.demo import small_network
from mpi4py import MPI
rank = MPI.COMM_WORLD.rank
for cause, smoothing, fast in (("loss", rank / 10, "head.*"), ("learning rate", 0, ("head.*", "first.*")[rank])):
    loss, optimizer = bd.CrossEntropy("logits", label_smoothing=smoothing), bd.SGD(groups={fast: {"lr": 0.5}})
    with pytest.raises(bd.InputError, match=f"differ in their {cause}"):
        bd.Trainer(small_network(0), loss, optimizer, replicas=MPI.COMM_WORLD)
"""


@pytest.mark.slow
def test_ranks_compare_the_arguments_of_their_loss_and_groups():
    done = mpiexec(2, "-c", DIFFER)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE"])
def test_processes_that_mpi_has_not_joined_do_not_train_alone(variable, tmp_path):
    done = command("train", "m.onnx", "data.npz", "--replicas", "mpi", cwd=tmp_path, env=os.environ | {variable: "3"})
    assert (done.returncode, "3 processes were started" in done.stderr) == (2, True), done.stderr
