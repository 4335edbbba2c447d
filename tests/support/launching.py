"""Starts MPI jobs."""

import os
import subprocess
import sys
from pathlib import Path

from support import SUPPORT

MPIEXEC = Path(sys.executable).with_name("mpiexec")


def mpiexec(ranks, *arguments, cwd=None):
    line = [MPIEXEC, "-n", ranks, sys.executable, *arguments]
    environment = os.environ | {"MPIEXEC_TIMEOUT": "230"}
    return subprocess.run(list(map(str, line)), cwd=cwd, env=environment, capture_output=True, text=True, timeout=240)


def succeeds(ranks, folder, *scenario, script="replica_scenarios.py"):
    done = mpiexec(ranks, SUPPORT / script, folder, *scenario)
    assert (done.returncode, done.stdout.count("done")) == (0, ranks), done.stderr[-3000:]
