"""The CPU's target, and the back end that writes its kernels."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from benday.backends.backend import Backend
from benday.backends.commands import Launch
from benday.backends.cpu.attention import attention_launch
from benday.backends.cpu.building import KernelBuilder
from benday.backends.cpu.delta_rule import delta_rule_launch
from benday.backends.cpu.device import CpuDevice
from benday.backends.cpu.tuning import Blocks, Tuning
from benday.backends.device import Device
from benday.base.sizes import round_up
from benday.base.system import Bfloat16Method
from benday.ir.nodes import FusedKernel
from benday.ir.target import Target
from benday.ir.types import FLOATS, INT16, DType
from benday.planning.schedule import Entry

#: The ops that have a kernel of their own in native/, and what describes each to it.
NATIVE_KERNELS = {
    **dict.fromkeys(("Attention", "AttentionGrad"), attention_launch),
    **dict.fromkeys(("GatedDeltaRule", "GatedDeltaRuleGrad"), delta_rule_launch),
}
TARGET = Target(
    alignment=64,
    product_types=FLOATS,
    fused_ops=tuple(NATIVE_KERNELS),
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
    frozen_head_chunk_rows=528,
    head_slice_logits=1 << 22,
    head_slice_weights=1 << 23,
    fewest_winograd_channels=48,
    fewest_winograd_tiles=64,
    shortest_winograd_side=7,
    shortest_product_part=2048,
    most_product_part_elements=1 << 20,
    deepest_side_product=64,
    widest_joined_adapters=64,
    narrowest_group=16,
    decodes_blocks=True,
    has_grouped_products=True,
    largest_unsliced_weight=128 << 20,
    weight_slice_bytes=32 << 20,
    most_rows_for_panels=256,
)
#: Each thread has its own, which should stay in its cache.
LARGEST_SPREAD_WORKSPACE = 1 << 20


@dataclass(frozen=True)
class CpuBackend(Backend):
    """The back end that compiles a schedule into C kernels for `threads` CPU threads."""

    threads: int
    target: Target = TARGET
    low_precision: DType | None = None
    blocks: Blocks = field(default_factory=Blocks)
    bfloat16_method: Bfloat16Method = "widening"

    def launches(self, entries: Iterable[Entry]) -> Iterator[Launch]:
        tuning = Tuning(self.threads, self.target.has_gemv, self.low_precision, self.blocks, self.bfloat16_method)
        builder = KernelBuilder(tuning, self.target)
        for entry in entries:
            first = entry.nodes[0]
            yield (
                NATIVE_KERNELS[first.op.type](entry, tuning)
                if isinstance(first, FusedKernel)
                else builder.launch(entry)
            )

    def spread(self, loop: Entry, launches: Mapping[Entry, Launch]) -> Launch | None:
        """Run a loop's iterations in parallel if it carries nothing and its kernels cannot keep the threads busy."""
        is_independent = not (loop.nodes[0].ties or loop.needed or loop.can_fail)
        inner = [launches[entry] for entry in loop.bodies[0].launched()]
        workspace = round_up(loop.workspace.size if loop.workspace else 0, self.target.alignment)
        is_small = workspace <= LARGEST_SPREAD_WORKSPACE and any(launch.tasks < self.threads for launch in inner)
        if not (is_independent and is_small and loop.count >= 2 * self.threads):
            return None
        return Launch("", (), [workspace], loop.count, workspace + max(launch.scratch_bytes for launch in inner))

    def scratch(self, launches: Sequence[Launch]) -> tuple[int, int]:
        """Give each thread equal scratch memory. A kernel with one task may use more than its thread's part."""
        stride = max((launch.scratch_bytes for launch in launches if launch.tasks > 1), default=0)
        return max([stride * self.threads, *(launch.scratch_bytes for launch in launches)]), stride

    def open(self) -> Device:
        return CpuDevice(self.threads, INT16 if self.bfloat16_method == "int16" else self.low_precision)
