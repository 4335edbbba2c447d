"""The target of NVIDIA's cards, and the back end that writes their kernels. An executable suits every card."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from benday.backends.backend import Backend
from benday.backends.codegen.placing import Placed
from benday.backends.commands import Launch
from benday.backends.cuda.attention import AttentionGrid
from benday.backends.cuda.device import open_device
from benday.backends.cuda.fused import FusedGrid
from benday.backends.cuda.library import library_kernels
from benday.backends.cuda.product import product_kernels
from benday.backends.cuda.sequential import check_kernel, scatter_kernel, total_kernel
from benday.backends.cuda.writer import ALIGNMENT, PACK, Kernel, Workshop
from benday.backends.device import Device
from benday.ir.access import Access
from benday.ir.matrices import for_library
from benday.ir.nodes import Check, Contraction, FusedKernel, Pointwise, ScatterNode
from benday.ir.target import Target
from benday.ir.types import FLOATS, DType
from benday.planning.schedule import Entry, Operand
from benday.planning.storage import Buffer

NEVER = 1 << 62
TARGET = Target(
    alignment=ALIGNMENT,
    product_types=FLOATS,
    fused_ops=("Attention", "AttentionGrad", "RunningTotal"),
    fused_ops_work_in_place=False,  # several blocks read each element
    most_fused_nodes=64,
    most_fused_operands=24,
    sum_chunk_elements=1 << 14,
    most_sum_chunks=512,
    few_sum_columns=1 << 13,
    few_sum_rows=8,
    long_row=4096,
    multiplies_per_element_moved=64,
    widest_head=256,
    fewest_attention_queries=2,
    fewest_head_logits=1 << 24,
    head_chunk_logits=1 << 26,
    fewest_head_chunk_rows=256,
    most_head_chunk_rows=1024,
    fewest_winograd_channels=NEVER,  # its transforms are bound by memory, which is what a card is short of
    fewest_winograd_tiles=NEVER,
    shortest_winograd_side=NEVER,
    library_types=FLOATS,
    fewest_library_multiplies=1 << 24,
    shortest_library_side=32,
)


@dataclass(frozen=True)
class CudaBackend(Backend):
    """The back end that compiles a schedule into CUDA kernels and cuBLASLt calls."""

    threads: int  # that compile
    card: int | None  # None for that of this rank
    local_rank: int = 0
    low_precision: DType | None = None
    target: Target = TARGET
    noun = "the card"

    def launches(self, entries: Iterable[Entry]) -> Iterator[Launch]:
        """Yield each entry's launch, and build each distinct kernel only once.

        An operand of a built kernel is scratch memory, or a position among the entry's operands.
        """
        built: dict[Hashable, list[tuple[Launch, list[Operand | int]]]] = {}
        for entry in entries:
            placed, writes_arena = Placed(entry), entry.writes[0].buffer.space == "arena"
            attributes = entry.nodes[0].op.attributes if isinstance(entry.nodes[0], FusedKernel) else {}
            key = placed.description(), *map(_is_aligned, placed.operands), writes_arena, *attributes.items()
            if key not in built:
                built[key] = list(self._build(placed, writes_arena))
            first, *rest = (
                replace(
                    launch, operands=[placed.operand_at(place) if isinstance(place, int) else place for place in places]
                )
                for launch, places in built[key]
            )
            yield replace(first, then=rest)

    def _build(self, placed: Placed, writes_arena: bool) -> Iterator[tuple[Launch, list[Operand | int]]]:
        aligned = {
            (operand.physical.value, operand.physical.offset)
            for operand in placed.operands
            if operand and _is_aligned(operand)
        }
        workshop = Workshop(aligned, self.low_precision)

        def place_of(pointer: Access) -> Operand | int:
            if pointer.value in workshop.scratch:
                return Operand(pointer, pointer, Buffer("scratch", address=workshop.scratch[pointer.value]))
            return placed.position_of(pointer)

        for kernel in self._kernels(workshop, placed, writes_arena):
            words = [kernel.shared_bytes, len(kernel.library_words), *kernel.library_words, *kernel.arguments]
            yield (
                Launch(kernel.source, (), words, kernel.blocks, workshop.scratch_bytes),
                list(map(place_of, kernel.pointers)),
            )

    def _kernels(self, workshop: Workshop, placed: Placed, writes_arena: bool) -> list[Kernel]:
        nodes, stored = placed.nodes, placed.stored
        first = nodes[0]
        if isinstance(first, Check):
            return [check_kernel(first)]
        if isinstance(first, ScatterNode):
            return [scatter_kernel(first)]
        if isinstance(first, FusedKernel):
            return AttentionGrid(workshop, first).build() if "form" in first.op.attributes else [total_kernel(first)]
        assert isinstance(first, Pointwise)
        if len(nodes) == 1 and (matrices := for_library(first, self.target)):
            return library_kernels(workshop, first, matrices, writes_arena)
        if any(isinstance(node, Contraction) for node in nodes):
            return product_kernels(workshop, nodes, stored)
        return [FusedGrid(workshop, nodes, stored).build()]

    def scratch(self, launches: Sequence[Launch]) -> tuple[int, int]:
        return max((launch.scratch_bytes for launch in launches), default=0), 0

    def open(self) -> Device:
        return open_device(self.card, self.local_rank, self.threads)


def _is_aligned(operand: Operand | None) -> bool:
    """Return whether the operand surely begins at a pack's address.

    Where a constant or a region's operand begins is not known yet.
    """
    if not operand or operand.buffer.space not in ("arena", "state", "frozen"):
        return False
    return operand.byte_offset % (PACK * operand.physical.value.dtype.itemsize) == 0
