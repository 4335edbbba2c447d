"""What a plan for many threads would cost, from the time of each of its tasks on one core."""

import argparse
import ctypes
import heapq
import time
from functools import partial

from workloads import KNOWN, RATE, ensure_exported

import benday as bd

KERNEL = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
#: What sharing a kernel's tasks is taken to cost. It is assumed, since two cores cannot show it.
BARRIER_SECONDS = 2e-6


class Timed:
    """A trainer whose tasks all run on this thread, each through a stopwatch."""

    def __init__(self, workload, threads, precision):
        loss, self.batch = bd.CrossEntropy("logits"), workload.batch(0)
        model = bd.load(workload.path)
        self.trainer = bd.Trainer(model, loss, bd.AdamW(lr=RATE), threads=threads, precision=precision)
        self.trainer.step(self.batch)
        (loaded_executable,) = self.trainer._step.engine._loaded.values()
        self.launches, self.threads = [], threads
        self.wrappers = [KERNEL(partial(self.run_task, KERNEL(int(each)))) for each in loaded_executable._kernels]
        loaded_executable._kernels[:] = [ctypes.cast(each, ctypes.c_void_p).value for each in self.wrappers]
        loaded_executable._run = partial(loaded_executable._run.func, threads=1)

    def run_task(self, kernel, operands, arguments, task, worker):
        start = time.perf_counter()
        status = kernel(operands, arguments, task, worker)
        seconds = time.perf_counter() - start
        if not task:
            self.launches.append([])
        self.launches[-1].append(seconds)
        return status

    def step(self):
        """The seconds of each task of each launch."""
        self.launches = []
        self.trainer.step(self.batch)
        return self.launches


def finish(tasks, threads):
    """When the last is done, if a free thread always takes the next."""
    free = [0.0] * threads
    for seconds in tasks:
        heapq.heapreplace(free, free[0] + seconds)
    return max(free) + BARRIER_SECONDS * (len(tasks) > 1)


def fastest(steps):
    """Each task's least time, which leaves out the machine's own hiccups."""
    return [list(map(min, *launches)) for launches in zip(*steps, strict=True)]


def compare(workload, counts, turns, precision):
    ensure_exported(workload)
    contenders = [Timed(workload, threads, precision) for threads in (1, *counts)]
    steps = list(zip(*([each.step() for each in contenders] for _ in range(turns)), strict=True))
    alone = sum(map(sum, fastest(steps[0])))
    for threads, own in zip(counts, steps[1:], strict=True):
        launches = fastest(own)
        work, path = sum(map(sum, launches)), sum(finish(each, threads) for each in launches)
        print(
            f"{workload.title}: {threads} threads do {work / alone:.2f} times the work of one, with a critical path "
            f"of 1/{work / path:.1f} of it",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["minilm", "gpt2", "resnet", "unet", "lstm"])
    parser.add_argument("--threads", type=int, nargs="+", default=[16, 64])
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--precision", default="float32")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        compare(KNOWN[name], arguments.threads, max(arguments.turns, 2), arguments.precision)


if __name__ == "__main__":
    main()
