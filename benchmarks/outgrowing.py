"""BERT-base under AdamW at 8 x 128: peak resident memory and step time with `offload`, and memory with sharding."""

import argparse
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import FOLDER

MODEL, ROWS, LENGTH = "hf://dslim/bert-base-NER", 8, 128
SHARDINGS = ("none", "shard_optimizer", "shard_weights")


def peak_mebibytes():
    line = next(each for each in Path("/proc/self/status").read_text().splitlines() if each.startswith("VmHWM"))
    return int(line.split()[1]) // 1024


def tagger(**options):
    import benday as bd

    trainer = bd.Trainer(bd.load(MODEL), bd.CrossEntropy("logits"), bd.AdamW(lr=2e-5), **options)
    ids = np.random.default_rng(0).integers(1000, 28000, (ROWS, LENGTH))
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return trainer, inputs | {"labels": ids % 9}


def save_and_export(trainer):
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        trainer.save(Path(folder, "state"))
        if not trainer._step.engine.step_spec.rank:
            trainer.export(Path(folder, "model.onnx"))


def step_on_request(pipe, evicts, options):
    trainer, batch = tagger(**options)
    while pipe.recv():
        start = time.perf_counter()
        loss = float(trainer.step(batch)["loss"])
        if evicts and (file := trainer._step.engine.store.file):
            os.fsync(descriptor := file._file.fileno()), os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        pipe.send((time.perf_counter() - start, loss))
    save_and_export(trainer)
    pipe.send((peak_mebibytes(), trainer.plan(batch).total_bytes >> 20))


def compare_offload(turns, evicts, precision):
    pipes, context = {}, multiprocessing.get_context("spawn")
    for name, folder in (("in memory", None), ("offloaded", FOLDER)):
        pipes[name], theirs = context.Pipe()
        options = {"offload": folder, "precision": precision}
        context.Process(target=step_on_request, args=(theirs, evicts, options), daemon=True).start()
        theirs.close()

    def ask(goes_on):
        return [pipe.send(goes_on) or pipe.recv() for pipe in pipes.values()]

    steps = np.array([ask(True) for _ in range(turns + 2)])[2:]
    assert np.array_equal(*steps[..., 1].T), "the losses differ"
    (plain, _), (offloaded, _) = memory = ask(False)
    for name, seconds, (peak, planned) in zip(pipes, steps[..., 0].T, memory, strict=True):
        print(f"{name}: {statistics.median(seconds):.2f} s a step, peak {peak:,} MiB, planned {planned:,} MiB")
    print(f"{offloaded / plain:.0%} of the memory, {statistics.median(steps[:, 1, 0] / steps[:, 0, 0]):.2f} x the time")


def as_a_rank(sharding):
    from mpi4py import MPI

    trainer, batch = tagger(replicas=MPI.COMM_WORLD, **({} if sharding == "none" else {sharding: True}))
    peaks = [peak_mebibytes()]
    for work in (lambda: [trainer.step(batch) for _ in range(2)], lambda: save_and_export(trainer)):
        work(), peaks.append(peak_mebibytes())
    plan = trainer.plan(batch)
    found = np.max(
        trainer._step.engine.replicas.agree([plan.state_bytes >> 20, plan.arena_bytes >> 20, *peaks]), axis=0
    )
    if not MPI.COMM_WORLD.rank:
        print(sharding, "state {}, arena {}; peak after loading {}, steps {}, writing {} MiB".format(*found))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--evict", action="store_true", help="force the file to disk and out of the cache in each step")
    parser.add_argument("--ranks", type=int, help="measure sharding instead, on so many")
    parser.add_argument("--as-a-rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    FOLDER.mkdir(parents=True, exist_ok=True)
    if arguments.as_a_rank:
        as_a_rank(arguments.as_a_rank)
    elif arguments.ranks:
        line = [Path(sys.executable).with_name("mpiexec"), "-n", str(arguments.ranks), sys.executable, __file__]
        for each in SHARDINGS:
            subprocess.run([*line, "--as-a-rank", each], check=True)
    else:
        compare_offload(arguments.turns, arguments.evict, arguments.precision)
