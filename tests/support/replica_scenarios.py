"""Run under mpiexec by test_replicas.py: python replica_scenarios.py FOLDER SCENARIO [ARGUMENT]"""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import benday as bd
from benday.cli.demo import small_network
from support.helpers import assert_same, labelled, normal, perceptron, tied_model
from support.internals import engine_of, stored

WORLD, FOLDER, LOSS = MPI.COMM_WORLD, Path(sys.argv[1]), bd.CrossEntropy("logits")


def whole_batch(seed=0):
    batch = labelled(rows=13, seed=seed, dtype=np.float64)
    batch["labels"][[0, 1, 2, 7]] = -100
    return batch


def own(batch, cuts=None):
    cuts = cuts or {2: [4], 3: [3, 5]}[WORLD.size]
    return {name: np.split(array, cuts)[WORLD.rank] for name, array in batch.items()}


def assert_identical_everywhere(trainer):
    weights = b"".join(each for key, each in stored(trainer).items() if key[0] == "weight")
    assert len(set(WORLD.allgather(weights))) == 1


def equal_one_process():
    mean = lambda b: b.op.ReduceMean(b.op.Exp(b["logits"]))  # noqa: E731
    for optimizer, loss, options in [
        (bd.AdamW(lr=0.01, groups={"*.bias": {"lr": 0.1}}), LOSS, {}),
        (bd.Lamb(lr=0.01, weight_decay=0.1), LOSS, {"clip_norm": 0.1, "micro_batches": 2, "loss_scale": "dynamic"}),
        (bd.SGD(lr=0.01, momentum=0.9), mean, {}),
    ]:
        alone = bd.Trainer(perceptron(np.float64), loss, optimizer, **options)
        losses = [alone.step(whole_batch(step))["loss"] for step in range(4)]
        for sharded in (False, True):
            trainer = bd.Trainer(
                perceptron(np.float64), loss, optimizer, replicas=WORLD, shard_optimizer=sharded, **options
            )
            found = [
                trainer.step(own(whole_batch(0)))["loss"],
                trainer.step(own(whole_batch(1), [0] * (WORLD.size - 1)))["loss"],
            ]
            found += list(trainer.steps([own(whole_batch(step)) for step in (2, 3)])["loss"])
            np.testing.assert_allclose(found, losses, rtol=1e-10)
            assert_same(trainer.parameters, alone.parameters, atol=1e-10)
            assert_identical_everywhere(trainer)
        assert_same(trainer.gradients(own(whole_batch())), alone.gradients(whole_batch()), atol=1e-10)
        assert trainer.evaluate(own(whole_batch()))["loss"] == pytest.approx(alone.evaluate(whole_batch())["loss"])


def start_alike_draw_apart_and_skip_together():
    trainer = bd.Trainer(
        small_network(WORLD.rank), LOSS, replicas=WORLD, shard_optimizer=True, loss_scale="dynamic", outputs=["dropped"]
    )
    assert_same(trainer.parameters, small_network(0).parameters)
    assert engine_of(trainer).compiler.backend.threads == max(1, len(os.sched_getaffinity(0)) // WORLD.size)
    batch = {"images": normal(4, 1, 8, 8), "labels": np.arange(4)}
    assert len(set(WORLD.allgather((trainer.step(batch)["dropped"] == 0).tobytes()))) == WORLD.size
    trainer.step(batch | {"images": normal(4, 1, 8, 8, seed=WORLD.rank)})
    before = dict(trainer.parameters)
    trainer.step(batch | {"images": batch["images"] * (np.nan if WORLD.rank == 1 else 1)})
    assert (trainer.step_count, trainer.skipped_steps) == (2, 1)
    assert_same(trainer.parameters, before)
    assert_identical_everywhere(trainer)


def shards_are_small_and_buckets_are_not_copied():
    model, ids, found = tied_model(2000, 64), np.zeros((4, 3), np.int64), []

    class Spy(bd.Pattern):
        def matches(self, op):
            if op.type == "AdamVarUpdate" and (scatters := bd.find_producers(op.outputs[0], ["Einsum", "ReduceSum"])):
                found.append((op.name, [each.type for each in scatters]))
            return False

    batch = {"ids": ids, "labels": ids}
    plain, sharded = (
        bd.Trainer(model, LOSS, replicas=WORLD, shard_optimizer=each, micro_batches=2).plan(batch)
        for each in (False, True)
    )
    assert sharded.state_bytes < 0.72 * plain.state_bytes
    assert sharded.applied["TiedGather"]
    assert plain.copied_bytes < 100
    bd.Trainer(
        perceptron(np.float64), LOSS, replicas=WORLD, shard_optimizer=True, patterns=bd.Patterns(enable=[Spy()])
    ).plan(whole_batch())
    assert dict(found)["update of first.weight"] == ["Einsum"]
    assert dict(found)["update of first.bias"] == ["ReduceSum"]


def a_bad_batch_raises_everywhere():
    trainer, good = (
        bd.Trainer(perceptron(np.float64), LOSS, replicas=WORLD, micro_batches=2),
        labelled(dtype=np.float64),
    )
    for bad, error in [
        ({"labels": [0] * 5 + [9]}, bd.InputError),
        ({"x": [1]}, bd.InputError),
        ({"x": good["x"] * np.nan}, bd.NonFiniteError),
    ]:
        with pytest.raises(error):
            trainer.step(good | bad if WORLD.rank == 1 else good)
        trainer.step(good)
    assert trainer.step_count == 3
    assert_identical_everywhere(trainer)


def a_rank_without_rows_leaves_the_running_statistics_to_the_others():
    batch = {"images": normal(4, 1, 8, 8), "labels": np.arange(4)}
    alone, trainer = (bd.Trainer(small_network(0), LOSS, batch_norm="train", replicas=each) for each in (None, WORLD))
    alone.step(batch), trainer.step(own(batch, [4]))
    names = engine_of(alone).compiler.step_spec.statistics
    assert names
    assert_same(*({name: each.parameters[name] for name in names} for each in (trainer, alone)), atol=1e-6)


def convolutional(**options):
    return bd.Trainer(small_network(0), LOSS, batch_norm="frozen", **options)


def restore_and_save_again():
    trainer = convolutional(replicas=WORLD, shard_optimizer=True)
    with pytest.raises(bd.ModelError):
        trainer.restore(FOLDER / "absent")
    trainer.restore(FOLDER / "before")
    trainer.save(FOLDER / "after")


def dies(how):
    trainer = bd.Trainer(perceptron(), LOSS, replicas=WORLD)
    trainer.step(labelled())
    if WORLD.rank == 1:
        {"killed": lambda: os.kill(os.getpid(), 9), "raises": lambda: 1 / 0, "exits": sys.exit}[how]()
    trainer.step(labelled())


if __name__ == "__main__":
    globals()[sys.argv[2]](*sys.argv[3:])
    print("done")
