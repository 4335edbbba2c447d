"""Times training steps of Benday and PyTorch in turns. docs/reference/performance.md gives the method."""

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
from chart import draw
from core import SETTLE_SECONDS, large_matmul_rate
from workloads import KNOWN, RANDOM_CONFIGS, SEARCHED, WORKLOADS, ensure_exported

MIB = 2**20
BFLOAT16 = '{"precision": "bfloat16"}'
#: What holds Benday's compiler, and PyTorch with its libraries, to the instructions of a processor that has only AVX2.
ONLY_AVX2 = {
    "CC": "gcc -march=x86-64-v3 -mtune=native",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
}


class Contender:
    def __init__(self, kind, workload, cache, options=None, source=None):
        environment = os.environ | {"BENDAY_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        environment |= {"PYTHONPATH": source} if source else {}
        options = dict(options or {})
        environment |= {"CC": options.pop("CC")} if "CC" in options else {}
        line = [
            sys.executable,
            Path(__file__).with_name("contender.py"),
            kind,
            workload.name,
            json.dumps(options),
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen(line, env=environment, text=True, **pipes)
        self.first_step = self.turn(1)

    def turn(self, steps):
        time.sleep(SETTLE_SECONDS)
        print(steps, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def close(self):
        self.process.communicate()


def warm_first_step(kind, workload, cache):
    contender = Contender(kind, workload, cache)
    contender.close()
    return contender.first_step["seconds"]


def compare(workload, peers, variants, turns, against):
    """Each of `variants` is one more Benday, with other arguments. Returns each contender's figures."""
    ensure_exported(workload)
    peers = [name for name in peers if name != "compile" or workload.races_torch_compile]
    if "autocast" in peers and workload.name in RANDOM_CONFIGS:
        peers.append("16-bit base")  # autocast over frozen weights that stay in bfloat16, as Benday's do
    with tempfile.TemporaryDirectory() as cache:
        contenders = {kind: Contender(kind, workload, cache) for kind in ("benday", *peers)}
        contenders |= {each: Contender("benday", workload, cache, json.loads(each)) for each in variants}
        contenders |= {against: Contender("benday", workload, cache, source=against)} if against else {}
        rounds, rates = [], []
        for _ in range(turns + 1):
            rounds.append({name: each.turn(workload.steps_per_turn) for name, each in contenders.items()})
            time.sleep(SETTLE_SECONDS)
            rates.append(large_matmul_rate())
        facts = {name: each.turn(0) for name, each in contenders.items() if name != "compile"}
        for each in contenders.values():
            each.close()
        warm = {name: warm_first_step(name, workload, cache) for name in ("benday", "compile") if name in contenders}
    losses = {
        name: [*each.first_step["losses"], *(loss for turn in rounds for loss in turn[name]["losses"])][:4]
        for name, each in contenders.items()
    }
    for name in peers:
        ours, tolerance = (BFLOAT16, 2e-2) if name in ("autocast", "16-bit base") else ("benday", 2e-3)
        np.testing.assert_allclose(losses[ours], losses[name], rtol=tolerance, err_msg=f"losses against {name}")
    print(workload.title)
    operations, figures = facts["eager"]["operations"] * workload.steps_per_turn, {}
    for name, contender in contenders.items():
        seconds = statistics.median(turn[name]["seconds"] for turn in rounds[1:]) / workload.steps_per_turn
        share = statistics.median(
            operations / turn[name]["seconds"] / rate for turn, rate in zip(rounds[1:], rates[1:], strict=True)
        )
        speeds = {
            other: statistics.median(turn[other]["seconds"] / turn[name]["seconds"] for turn in rounds[1:])
            for other in ("benday", *peers)
            if other != name
        }
        sizes = {key: rounds[-1][name][key] for key in ("peak", "extra")} | facts.get(name, {}).get("sizes", {})
        listed = ", ".join(f"{key} {size / MIB:.1f}" for key, size in sizes.items())
        over = ", ".join(f"{other} {speed:.2f}" for other, speed in speeds.items())
        first = f"{contender.first_step['seconds']:.1f} s" + (f" cold, {warm[name]:.1f} s warm" if name in warm else "")
        print(
            f"  {name:8} {seconds * 1e3:9.2f} ms a step, {share:4.0%} of the matmul rate; speed over {over}; "
            f"first step {first}; MiB: {listed}",
            flush=True,
        )
        figures["bfloat16" if name == BFLOAT16 else name] = {
            "speed": speeds.get("eager", 1),
            "memory": sizes["extra"] / MIB,
        }
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(KNOWN))
    parser.add_argument("--search", action="store_true", help="time the other families instead")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    parser.add_argument("--bfloat16", action="store_true", help="also time that precision, and PyTorch's autocast")
    parser.add_argument(
        "--variant", action="append", default=[], help="also time Benday with these arguments or CC, as JSON"
    )
    parser.add_argument("--avx2", action="store_true", help="hold all contenders to AVX2, and leave out autocast")
    parser.add_argument("--against", metavar="SRC", help="also time the package in this folder, such as a release's")
    parser.add_argument("--chart", type=Path, help="draw the figures in this SVG file")
    arguments = parser.parse_args()
    peers = ["eager"] if arguments.no_compile else ["eager", "compile"]
    if arguments.avx2:
        os.environ |= ONLY_AVX2
    if arguments.bfloat16:
        peers += [] if arguments.avx2 else ["autocast"]  # without bfloat16 instructions it is many times slower
        arguments.variant.append(BFLOAT16)
    figures = {
        KNOWN[name].title: compare(KNOWN[name], peers, arguments.variant, arguments.turns, arguments.against)
        for name in arguments.workloads or (SEARCHED if arguments.search else WORKLOADS)
    }
    if arguments.chart:
        arguments.chart.write_text(draw(figures))


if __name__ == "__main__":
    main()
