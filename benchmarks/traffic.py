"""The bytes and the time of a step on two and three hosts, beside the model of docs/reference/performance.md.

The hosts are network namespaces with slowed links, which take root and iproute2. `--paper` only applies the model.
"""

import argparse
import itertools
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).absolute().parent.parent / "tests"))

SHARDINGS = ("none", "shard_optimizer", "shard_weights")
PHASES = ("forward", "backward", "update")
WIDTH, LAYERS, ROWS, STEPS = 1024, 8, 512, 5
PAYLOAD = 0.95  # of a link's rate, under TCP


def predicted(sharding, ranks, bytes_a_second, weights, buckets, forward, backward, update, latency=0.0):
    """`update` is the time of this rank's part."""
    once = (ranks - 1) * (weights / ranks / bytes_a_second + buckets * latency)

    def beside(work, sending):
        return max(work, sending) + min(work, sending) / buckets

    if sharding == "shard_weights":
        return beside(forward, once) + beside(backward, 2 * once) + update
    if sharding == "shard_optimizer":
        return forward + beside(backward, once) + update + once
    return forward + beside(backward, 2 * once) + update


def bytes_sent(world):
    world.Barrier()
    return world.allreduce(int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())) / world.size


def as_a_rank():
    from mpi4py import MPI

    import benday as bd
    from benday.planning.schedule import LAUNCHED
    from support.helpers import deep_perceptron, labelled

    world, model, batch = MPI.COMM_WORLD, deep_perceptron(width=WIDTH, layers=LAYERS), labelled(ROWS)
    for sharding in SHARDINGS:
        options = {} if sharding == "none" else {sharding: True}
        trainer = bd.Trainer(model, bd.CrossEntropy("logits"), replicas=world, threads=1, **options)
        kernels = [each for each in trainer.plan(batch).to_json()["kernels"] if each["kind"] in LAUNCHED]
        trainer.step(batch)
        before, times = bytes_sent(world), [time.perf_counter()]
        for _ in range(STEPS):
            trainer.step(batch), times.append(time.perf_counter())
        found = {"sharding": sharding, "sent": (bytes_sent(world) - before) / STEPS}
        train_step = trainer._step
        timed = [
            *zip(
                kernels,
                train_step.engine.profile(train_step.entry_point, batch, train_step.coefficients()),
                strict=True,
            )
        ]
        own = [sum(t for each, t in timed if (each["kind"], each["phase"]) == ("kernel", phase)) for phase in PHASES]
        found |= {"phases": np.max(world.allgather(own), axis=0).tolist(), "seconds": statistics.median(np.diff(times))}
        if not world.rank:
            print(json.dumps(found | {"weights": sum(each.size for each in train_step.engine.step_spec.buckets)}))


def measure(links):
    from support.hosts import Hosts

    print(
        "| Ranks | Mbit/s | Sharding | Sent, in weights | Kernels | Model | Measured |\n|---|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder, Hosts(folder, 3, links[0]) as hosts:
        for ranks, megabits in itertools.product((2, 3), links):
            hosts.slow_to(megabits)
            done = hosts.run(ranks, Path(__file__).absolute(), "--as-a-rank", seconds=900)
            assert not done.returncode, done.stderr
            for run in map(json.loads, done.stdout.splitlines()):
                rate, phases = PAYLOAD * megabits * 1e6 / 8, run["phases"]
                model = predicted(run["sharding"], ranks, rate, run["weights"], LAYERS, *phases)
                figures = run["sent"] / run["weights"], sum(phases), model, run["seconds"]
                print("|", ranks, "|", megabits, "|", run["sharding"], *(f"| {each:.2f}" for each in figures), "|")


def on_paper(weights, buckets, forward, backward, update):
    print("| Gbit/s | Sharding | 2 | 8 | 64 |\n|---|---|---|---|---|")
    for gigabits in (1, 10, 100):
        for sharding in SHARDINGS:
            rate, cells = PAYLOAD * gigabits * 1e9 / 8, []
            for ranks in (2, 8, 64):
                own = update if sharding == "none" else update / ranks
                cells.append(predicted(sharding, ranks, rate, weights, buckets, forward, backward, own, 50e-6))
            print("|", gigabits, "|", sharding, *(f"| {each:.2f}" for each in cells), "|")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--links", type=int, nargs="+", default=[250, 1000], metavar="MBIT")
    parser.add_argument("--paper", type=float, nargs=5, metavar=("BYTES", "BUCKETS", *map(str.upper, PHASES)))
    parser.add_argument("--as-a-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_a_rank:
        as_a_rank()
    elif arguments.paper:
        on_paper(*arguments.paper)
    else:
        measure(arguments.links)
