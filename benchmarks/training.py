"""Times training steps of Benday and PyTorch in turns. docs/performance.md gives the method."""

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
from workloads import WORKLOADS

SETTLE_SECONDS = 0.15  # the last contender's threads spin for a while after its turn
MIB = 2**20


class Contender:
    def __init__(self, kind, workload, cache, options=None):
        environment = os.environ | {"BENDAY_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": cache}
        line = [
            sys.executable,
            Path(__file__).with_name("contender.py"),
            kind,
            workload.name,
            json.dumps(options or {}),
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


def ensure_exported(workload):
    if not workload.path.exists():
        subprocess.run([sys.executable, Path(__file__).with_name("contender.py"), "export", workload.name], check=True)


def compare(workload, kinds, turns):
    ensure_exported(workload)
    with tempfile.TemporaryDirectory() as cache:
        contenders = {kind: Contender(kind, workload, cache) for kind in kinds}
        rounds = [
            {kind: each.turn(workload.steps_per_turn) for kind, each in contenders.items()} for _ in range(turns + 1)
        ]
        for each in contenders.values():
            each.close()
    losses = {
        k: [*each.first_step["losses"], *(x for r in rounds for x in r[k]["losses"])] for k, each in contenders.items()
    }
    for kind in kinds[1:]:
        np.testing.assert_allclose(losses["benday"][:4], losses[kind][:4], rtol=2e-3, err_msg=f"losses against {kind}")
    print(workload.title)
    for kind in kinds:
        seconds = statistics.median(each[kind]["seconds"] for each in rounds[1:]) / workload.steps_per_turn
        ratio = statistics.median(each[kind]["seconds"] / each["benday"]["seconds"] for each in rounds[1:])
        print(
            f"  {kind:8} {seconds * 1e3:9.2f} ms a step, {ratio:5.2f} x Benday's; "
            f"{rounds[-1][kind]['extra'] / MIB:6.0f} MiB extra; "
            f"first step {contenders[kind].first_step['seconds']:.1f} s"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which takes minutes")
    arguments = parser.parse_args()
    for name in arguments.workloads:
        compare(WORKLOADS[name], ["benday", "eager", *([] if arguments.no_compile else ["compile"])], arguments.turns)


if __name__ == "__main__":
    main()
