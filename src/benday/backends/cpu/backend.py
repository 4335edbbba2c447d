"""The CPU's target, and the kernels of its images."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from benday.backends.backend import Backend
from benday.backends.codegen.c_source import function_body
from benday.backends.commands import Launch
from benday.backends.cpu.attention import attention_launch
from benday.backends.cpu.device import CpuDevice
from benday.backends.cpu.kernels import build_procedure
from benday.backends.device import Device
from benday.ir.access import Access
from benday.ir.nodes import Whole
from benday.ir.target import Target
from benday.ir.types import FLOATS
from benday.planning.schedule import Entry

TARGET = Target(
    alignment=64,
    product_types=FLOATS,
    whole_ops=("Attention", "AttentionGrad"),
    most_fused_nodes=64,  # larger kernels run out of registers and compile slowly
    most_fused_operands=24,
    sum_chunk_elements=1 << 14,
    most_sum_chunks=64,
    few_sum_columns=4096,
    few_sum_rows=8,
    long_row=4096,
    multiplies_per_element_moved=16,
    widest_head=256,
    fewest_attention_queries=2,
    fewest_head_logits=1 << 20,
    head_chunk_logits=1 << 23,
    fewest_head_chunk_rows=96,
    most_head_chunk_rows=264,
    fewest_winograd_channels=48,
    fewest_winograd_tiles=64,
    shortest_winograd_side=7,
)


@dataclass(frozen=True)
class CpuBackend(Backend):
    threads: int
    target: Target = TARGET

    def launches(self, entries: Iterable[Entry]) -> Iterator[Launch]:
        for entry in entries:
            if isinstance(entry.nodes[0], Whole):
                yield attention_launch(entry, self.threads)
                continue
            operands = [*entry.reads, *entry.writes]
            located = {operand.logical: operand.physical for operand in operands}
            nodes = [node.with_accesses(partial(_located, located)) for node in entry.nodes]
            procedure, pointers = build_procedure(nodes, [each.physical for each in entry.writes], self.threads)
            by_place = {operand.physical: operand for operand in operands}
            yield Launch(
                function_body(procedure),
                [by_place[each] for each in pointers],
                (),
                procedure.tasks,
                procedure.scratch_bytes,
            )

    def scratch(self, launches: Sequence[Launch]) -> tuple[int, int]:
        """A kernel with one task may use more than its thread's share."""
        stride = max((each.scratch_bytes for each in launches if each.tasks > 1), default=0)
        return max([stride * self.threads, *(each.scratch_bytes for each in launches)]), stride

    def open(self) -> Device:
        return CpuDevice(self.threads)


def _located(places: Mapping[Access, Access], access: Access) -> Access:
    return places.get(access, access)
