"""`benday doctor`"""

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import typer

from benday.api.self_check import Outcome, check, check_card
from benday.backends.cpu.blas import blas_library
from benday.backends.cpu.loader import current_loader
from benday.backends.cuda import cublas, nvrtc
from benday.backends.cuda.driver import Card, all_cards
from benday.base.errors import Error, ToolchainError
from benday.base.sizes import format_bytes
from benday.base.system import available_bytes, bfloat16_method, default_threads, physical_bytes, usable_cores
from benday.cli import options, terminal

#: The instruction sets that the kernels can use, by the macros with which a C compiler announces them.
FEATURES = {
    "__AVX2__": "AVX2",
    "__FMA__": "FMA",
    "__AVXVNNI__": "AVX-VNNI",
    "__AVX512F__": "AVX-512",
    "__AVX512VNNI__": "AVX512-VNNI",
    "__AVX512BF16__": "AVX512-BF16",
    "__AMX_BF16__": "AMX",
    "__ARM_NEON": "NEON",
    "__ARM_FEATURE_BF16": "BF16",
}
MPI_SECONDS = 15
MPI_PROGRAM = """
from mpi4py import MPI
if MPI.COMM_WORLD.allreduce(1) == 2 and MPI.COMM_WORLD.rank == 0:
    print("joined", *MPI.Get_library_version().splitlines()[0].split())
"""


class Finding(NamedTuple):
    """One line of the report. What is `absent` is optional, and no fault."""

    subject: str
    text: str
    status: Literal["ok", "absent", "failed"] = "ok"


def _system() -> Iterator[Finding]:
    yield Finding("Benday", f"{version('benday')}, with Python {platform.python_version()} and NumPy {np.__version__}")
    yield Finding("System", platform.platform())
    yield Finding("Memory", f"{format_bytes(available_bytes())} available of {format_bytes(physical_bytes())}")
    yield Finding("Cores", f"{usable_cores()} usable, {default_threads()} used by default")


def _cpu() -> Iterator[Finding]:
    toolchain = current_loader().toolchain
    yield Finding("Compiler", toolchain.version())
    features = " ".join(name for macro, name in FEATURES.items() if macro in toolchain.macros)
    yield Finding("Processor", f"{platform.machine()} {features}; bfloat16 products by {bfloat16_method()}")
    if library := blas_library():
        yield Finding("BLAS", library)
    yield _of_outcome("cpu", check("cpu", "float32"))
    yield _of_outcome("cpu", check("cpu", "bfloat16"))


def _of_outcome(device: str, outcome: Outcome) -> Finding:
    return Finding(f"{device} {outcome.precision}", str(outcome), "ok" if outcome.is_right else "failed")


def _cuda() -> Iterator[Finding]:
    try:
        cards = all_cards()
    except ToolchainError as error:
        yield Finding("GPU", f"none. {error}", "absent")
        return
    for card in cards:
        yield from _guarded(f"cuda:{card.number}", partial(_card, card))


def _card(card: Card) -> Iterator[Finding]:
    device = f"cuda:{card.number}"
    with card.current():
        free, total = (format_bytes(int(size)) for size in card.call("cuMemGetInfo"))
    yield Finding(device, f"{card.name}, compute capability {card.architecture / 10}, {free} free of {total}")
    compiler = ".".join(map(str, nvrtc.version()))
    yield Finding("CUDA", f"driver {card.driver_version}, NVRTC {compiler}, cuBLASLt {cublas.version()}")
    for outcome in check_card(card):
        yield _of_outcome(device, outcome)
    if card.library_refusals:
        yield Finding("cuBLASLt", f"has no algorithm for {card.library_refusals} kinds of product", "failed")


def _mpi() -> Iterator[Finding]:
    search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    launcher = shutil.which("mpiexec", path=search_path)
    if not launcher or not find_spec("mpi4py"):
        yield Finding("MPI", "none. Training on several processes needs the extra benday[mpi].", "absent")
        return
    line = [launcher, "-n", "2", sys.executable, "-c", MPI_PROGRAM]
    done = subprocess.run(
        line, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=MPI_SECONDS
    )
    if done.returncode or "joined" not in done.stdout:
        reason = done.stderr.strip()[-500:] or "It may belong to another MPI library than the one that mpi4py loads."
        raise ToolchainError(f"{launcher} did not join two processes. {reason}")
    yield Finding("MPI", f"two processes exchange numbers, with {done.stdout.partition('joined')[2].strip()}")


def _guarded(subject: str, findings: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    """Yield the findings, and an error as one more, so that the other checks go on."""
    try:
        yield from findings()
    except (Error, OSError, subprocess.TimeoutExpired) as error:
        yield Finding(subject, str(error), "failed")


def doctor(as_json: options.Json = False) -> None:
    """Check this machine, and print a report for a bug. Each device trains a few steps against recorded answers."""
    found = []
    for subject, findings in (("System", _system), ("cpu", _cpu), ("GPU", _cuda), ("MPI", _mpi)):
        for finding in _guarded(subject, findings):
            found.append(finding)
            if not as_json:  # at once, in case a later check crashes the process
                mark = "FAILED: " if finding.status == "failed" else ""
                terminal.print_text(f"{finding.subject:<16} {mark}{finding.text}")
    failures = sum(finding.status == "failed" for finding in found)
    if as_json:
        terminal.print_json({"ok": not failures, "findings": [finding._asdict() for finding in found]})
    else:
        terminal.print_text(f"Failed checks: {failures}" if failures else "All checks have passed.")
    if failures:
        raise typer.Exit(1)
