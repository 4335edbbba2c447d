"""Times the exported C step in turns with the Python trainer's, on as many threads."""

import argparse
import ctypes
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from core import SETTLE_SECONDS
from workloads import KNOWN, RATE, ensure_exported

import benday as bd
from benday.backends.cpu.memory import allocate


class Exported:
    """The library as its Makefile builds it. A call through ctypes adds about two microseconds."""

    def __init__(self, trainer, batch, folder):
        trainer.export_c(folder, batch)
        subprocess.run(["make", "-sj2", "OPENMP=1"], cwd=folder, check=True)
        subprocess.run(["cc", "-shared", "-fopenmp", *folder.glob("*.o"), "-lm", "-o", "m.so"], cwd=folder, check=True)
        header, content = (folder / "model.h").read_text(), np.fromfile(folder / "model.state", np.uint8)
        self.state, self.arena = allocate(content.size), allocate(int(re.search(r"ARENA_BYTES (\d+)", header)[1]))
        self.state[:] = content
        self.arrays = [
            np.asarray(batch[name], dtype) for name, dtype in re.findall(r"const \w+ \*(\w+); /\* (\w+)", header)
        ]
        members, self.loss = (
            (ctypes.c_void_p * len(self.arrays))(*(each.ctypes.data for each in self.arrays)),
            ctypes.c_float(),
        )
        blocks = (ctypes.c_void_p(each.ctypes.data) for each in (self.state, self.arena))
        self.arguments = *blocks, members, ctypes.c_float(RATE), ctypes.byref(self.loss)
        self.function = ctypes.CDLL(folder / "m.so").model_step

    def step(self):
        assert not self.function(*self.arguments)
        return self.loss.value


def compare(workload, threads, turns):
    ensure_exported(workload)
    model, batch = bd.load(workload.path), workload.batch(0)
    model = bd.lora(model) if workload.name == "lora" else model
    trainer = bd.Trainer(model, bd.CrossEntropy("logits"), bd.AdamW(lr=RATE), threads=threads)

    def seconds(step):
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        for _ in range(workload.steps_per_turn):
            step()
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        start, exported = time.perf_counter(), Exported(trainer, batch, Path(folder))
        built = time.perf_counter() - start
        for _ in range(2):
            np.testing.assert_allclose(exported.step(), trainer.step(batch)["loss"], rtol=1e-4)
        ratio = statistics.median(seconds(exported.step) / seconds(lambda: trainer.step(batch)) for _ in range(turns))
    print(f"{workload.title}, threads={threads}: {ratio:.2f} x Python's time; built in {built:.0f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["mlp", "minilm", "resnet", "lstm", "lora"])
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--turns", type=int, default=9)
    arguments = parser.parse_args()
    for name in arguments.workloads:
        for threads in arguments.threads:
            compare(KNOWN[name], threads, arguments.turns)


if __name__ == "__main__":
    main()
