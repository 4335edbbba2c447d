"""How long a job takes to start, in later steps, and how often a new length needs the C compiler."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import RATE, WORKLOADS, ensure_exported

LENGTHS = (64, 96, 100, 37, 23, 256, 50, 17, 200, 16, 12, 9, 300, 511, 77, 8, 41, 129, 33, 150)


def start(name):
    """In a new process: from loading the model to the end of the first step, and a later step."""
    import benday as bd

    workload, times = WORKLOADS[name], []
    batch, began = workload.batch(0), time.perf_counter()
    trainer = bd.Trainer(bd.load(workload.path), bd.CrossEntropy("logits"), bd.AdamW(lr=RATE))
    for _ in range(6):
        trainer.step(batch)
        times.append(time.perf_counter() - began)
        began = time.perf_counter()
    return times[0], statistics.median(times[1:])


def new_lengths(name):
    """Those that added a library to the cache."""
    import benday as bd

    workload, cache, needy = WORKLOADS[name], Path(os.environ["BENDAY_CACHE_DIR"]), []
    trainer = bd.Trainer(bd.load(workload.path), bd.CrossEntropy("logits"), bd.AdamW(lr=RATE))
    trainer.step(first := workload.batch(0))
    for length in LENGTHS:
        before = set(cache.glob("*.so"))
        trainer.step(
            {key: np.resize(each, (len(each), length)) if each.ndim == 2 else each for key, each in first.items()}
        )
        needy += [length] * (set(cache.glob("*.so")) != before)
    return needy


def in_new_process(function, name, cache, source):
    environment = os.environ | {"BENDAY_CACHE_DIR": cache} | ({"PYTHONPATH": source} if source else {})
    code = f"import json, start; print(json.dumps(start.{function.__name__}({name!r})))"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parent, env=environment))


def measure(name, sources, turns):
    ensure_exported(WORKLOADS[name])
    found = {source: {"an empty cache": [], "a warm one": []} for source in sources}
    for _ in range(turns):
        for source, by_cache in found.items():
            with tempfile.TemporaryDirectory() as cache:
                for times in by_cache.values():
                    times.append(in_new_process(start, name, cache, source))
    print(WORKLOADS[name].title)
    for source, by_cache in found.items():
        for kind, times in by_cache.items():
            seconds, steps = statistics.median(a for a, _ in times), statistics.median(a / b for a, b in times)
            print(f"  {source or 'Benday'}, {kind}: {seconds:.2f} s, or {steps:.1f} later steps", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=["minilm"], help=", ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--against", metavar="SRC", help="also time the package in this folder, such as a release's")
    parser.add_argument("--lengths", action="store_true", help="then step through other lengths, which takes minutes")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        measure(name, [None, *filter(None, [arguments.against])], arguments.turns)
        if arguments.lengths:
            with tempfile.TemporaryDirectory() as cache:
                needy = in_new_process(new_lengths, name, cache, None)
            print(f"  {len(needy)} of {len(LENGTHS)} new lengths needed the C compiler: {needy}")


if __name__ == "__main__":
    main()
