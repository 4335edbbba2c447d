"""The CPU's target, and the kernels of its images."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from benday.backends.backend import Backend
from benday.backends.commands import Launch
from benday.backends.cpu.attention import attention_launch
from benday.backends.cpu.building import KernelBuilder
from benday.backends.cpu.device import CpuDevice
from benday.backends.device import Device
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
        builder = KernelBuilder(self.threads)
        for entry in entries:
            yield attention_launch(entry, self.threads) if isinstance(entry.nodes[0], Whole) else builder.launch(entry)

    def scratch(self, launches: Sequence[Launch]) -> tuple[int, int]:
        """A kernel with one task may use more than its thread's share."""
        stride = max((each.scratch_bytes for each in launches if each.tasks > 1), default=0)
        return max([stride * self.threads, *(each.scratch_bytes for each in launches)]), stride

    def open(self) -> Device:
        return CpuDevice(self.threads)
