"""Counts the launches, bytes and multiplications of the GPU benchmark's steps. It needs no GPU, and times nothing."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from gpu import benday_trainer, export
from gpu_workloads import WORKLOADS

from benday.backends.codegen.placing import Placed
from benday.backends.cuda.joining import runs_of
from benday.backends.cuda.library import LIBRARY_POINTERS
from benday.backends.cuda.unrolling import Unrolled
from benday.backends.cuda.writer import Workshop
from benday.ir.nodes import GatherNode, ScatterNode
from benday.report.workload import kernel_runs, moved_bytes, multiplies


class Card(NamedTuple):
    """Published peaks. The rate is that of dense bfloat16 products with float32 sums."""

    bytes_per_second: float
    flops: float


CARDS = {"H100": Card(3.35e12, 989e12), "RTX 4060": Card(272e9, 30e12)}


def bytes_of(entry, backend):
    """Return what an entry's launches read and write, with their passes through scratch memory.

    Each launch moves each of its operands once. That leaves out cache hits, and tiles that are read again.
    """
    if any(isinstance(node, GatherNode | ScatterNode) for node in entry.nodes):
        return moved_bytes(entry)
    placed, written, total = Placed(entry), entry.writes[0].buffer, 0
    workshop = Workshop(backend.alignments_of(placed), backend.low_precision)
    for kernel in backend.kernels(workshop, placed, written.space == "arena" or written.is_temporary):
        operands = set(kernel.pointers)
        if kernel.library_words:
            a, b, c, d = kernel.pointers[: LIBRARY_POINTERS - 1]
            operands = [a, b, d, c] if len(entry.nodes) > 1 else [a, b, d]
        total += sum(access.footprint * access.value.dtype.itemsize for access in operands)
    return total


def report(name, path, shown):
    trainer = benday_trainer(name, "bfloat16", "cuda", path)
    plan, backend = trainer.plan(WORKLOADS[name].batch(0)), trainer._step.engine.compiler.backend
    calls = Unrolled(plan._executable.commands.tolist(), [0] * plan._executable.base_count).calls
    by_kind, seconds = Counter(), Counter()
    for entry, times in kernel_runs(plan._schedule, {}):
        size, flop = bytes_of(entry, backend), 2 * sum(map(multiplies, entry.nodes))
        by_kind[" ".join(dict.fromkeys(node.op.source.type for node in entry.nodes))] += times * size
        for title, card in CARDS.items():
            seconds[title] += times * max(size / card.bytes_per_second, flop / card.flops)
    launches = len(list(runs_of(calls, range(len(calls)))))
    times = "".join(f"{seconds[title] * 1e3:14.1f}" for title in CARDS)
    print(f"{WORKLOADS[name].title:40}{launches:9,}{by_kind.total() / 1e9:9.1f}{times}")
    for kind, size in by_kind.most_common(shown):
        print(f"    {size / 1e9:6.2f} GB  {kind}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="list the N kinds that move the most")
    arguments = parser.parse_args()
    print("These are counts from the plans of bfloat16 steps. Nothing was run on a GPU.")
    print("A roofline time takes each kernel at the card's peak bandwidth or arithmetic. A real step is slower.")
    print(f"{'':40}{'Launches':>9}{'GB':>9}" + "".join(f"{title + ', ms':>14}" for title in CARDS))
    with tempfile.TemporaryDirectory() as folder:
        for name in arguments.workloads:
            export(name, path := Path(folder, f"{name}.onnx"), None)
            report(name, path, arguments.kernels)


if __name__ == "__main__":
    main()
