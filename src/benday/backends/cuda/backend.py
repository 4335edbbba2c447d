"""The target of NVIDIA's cards, and the back end that writes their kernels. An executable suits every card."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from benday.backends.backend import Backend
from benday.backends.codegen.placing import Placed
from benday.backends.commands import Launch
from benday.backends.cuda.attention import AttentionGrid
from benday.backends.cuda.device import open_device
from benday.backends.cuda.fused import FusedGrid
from benday.backends.cuda.library import library_kernels
from benday.backends.cuda.product import product_kernels
from benday.backends.cuda.scatter import scatter_kernels
from benday.backends.cuda.sequential import check_kernel, total_kernel
from benday.backends.cuda.streaming import StreamedWeights, unplaced_calls
from benday.backends.cuda.unrolling import call_words, joining_previous
from benday.backends.cuda.weights import Copy
from benday.backends.cuda.writer import ALIGNMENT, WIDEST_MOVE, Kernel, Workshop
from benday.backends.device import Device
from benday.backends.executable import Executable
from benday.backends.store import StoreLayout
from benday.ir.access import Access, Value
from benday.ir.nodes import Check, Contraction, FusedKernel, Pointwise, ScatterNode
from benday.ir.target import Target
from benday.ir.types import FLOATS, Array, DType
from benday.planning.schedule import Entry, Operand, Schedule
from benday.planning.storage import Buffer
from benday.training.step import Program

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
    most_head_chunk_rows=2048,
    fewest_winograd_channels=NEVER,  # its transforms are bound by memory, which is what a card is short of
    fewest_winograd_tiles=NEVER,
    shortest_winograd_side=NEVER,
    library_types=FLOATS,
    fewest_library_multiplies=1 << 24,
    shortest_library_side=72,  # an adapter's products are bound by memory, and gain from an epilogue
    library_side_multiple=8,
    library_adds=True,
    rounds_operands_once=True,
    attention_keeps_statistics=True,
    fewest_kernels_to_join=256,  # each combination is one more kernel to compile
    recomputes_activations=True,
    deepest_side_product=32,
    joins_only_shallow_products=True,
    widest_joined_adapters=64,
    shortest_product_part=256,
    most_product_part_elements=1 << 18,
    decodes_blocks=True,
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
    streams_cheaply = False

    def compile(
        self, program: Program, schedule: Schedule, layout: StoreLayout, constants: Mapping[str, Array]
    ) -> Executable:
        """Return the executable. Of the frozen weights, it counts the copies that its kernels read."""
        executable = super().compile(program, schedule, layout, constants)
        sizes = {copy: copy.size(layout, constants) for copy in map(Copy.of, executable.borrowed.values())}
        stored_bytes, streamed = layout.state_bytes + sum(sizes.values()), StreamedWeights(sizes)
        region_bytes = streamed.region_bytes(unplaced_calls(executable, streamed)) if streamed.sizes else 0
        constant_bytes = sum(array.size for array in executable.constants.values())
        return replace(
            executable,
            stored_bytes=stored_bytes,
            total_bytes=stored_bytes + executable.arena_bytes + constant_bytes,
            streamable_bytes=max(sum(sizes[copy] for copy in streamed.sizes) - region_bytes, 0),
        )

    def launches(self, entries: Iterable[Entry]) -> Iterator[Launch]:
        """Yield each entry's launch, and build each distinct kernel only once.

        An operand of a built kernel is scratch memory, or a position among the entry's operands.
        """
        built: dict[Hashable, list[tuple[Launch, list[Operand | int]]]] = {}
        for entry in entries:
            placed, written = Placed(entry), entry.writes[0].buffer
            writes_temporary = written.space == "arena" or written.is_temporary
            attributes = entry.nodes[0].op.attributes if isinstance(entry.nodes[0], FusedKernel) else {}
            key = placed.description(), *map(self._alignment, placed.operands), writes_temporary, *attributes.items()
            if key not in built:
                built[key] = list(self._build(placed, writes_temporary))
            first, *rest = (
                replace(
                    launch, operands=[placed.operand_at(place) if isinstance(place, int) else place for place in places]
                )
                for launch, places in built[key]
            )
            if entry.joins_previous and not first.scratch_bytes:  # all launches have the same scratch memory
                first = replace(first, arguments=joining_previous(first.arguments))
            yield replace(first, then=rest)

    def _alignment(self, operand: Operand | None) -> int:
        return min(operand.alignment(self.target), WIDEST_MOVE) if operand else 0

    def alignments_of(self, placed: Placed) -> dict[tuple[Value, int], int]:
        """Return how many bytes each operand's address is surely a multiple of."""
        operands = filter(None, placed.operands)
        return {(operand.physical.value, operand.physical.offset): self._alignment(operand) for operand in operands}

    def _build(self, placed: Placed, writes_temporary: bool) -> Iterator[tuple[Launch, list[Operand | int]]]:
        workshop = Workshop(self.alignments_of(placed), self.low_precision)

        def place_of(pointer: Access) -> Operand | int:
            if pointer.value in workshop.scratch:
                return Operand(pointer, pointer, Buffer("scratch", address=workshop.scratch[pointer.value]))
            return placed.position_of(pointer)

        for kernel in self.kernels(workshop, placed, writes_temporary):
            launch = Launch(kernel.source, (), call_words(kernel), kernel.blocks, workshop.scratch_bytes)
            yield launch, list(map(place_of, kernel.pointers))

    def kernels(self, workshop: Workshop, placed: Placed, writes_temporary: bool) -> list[Kernel]:
        """Return the kernels that do an entry's work, in order."""
        nodes, stored = placed.nodes, placed.stored
        first = nodes[0]
        if isinstance(first, Check):
            return [check_kernel(first)]
        if isinstance(first, ScatterNode):
            return scatter_kernels(workshop, first)
        if isinstance(first, FusedKernel):
            return AttentionGrid(workshop, first).build() if "form" in first.op.attributes else [total_kernel(first)]
        assert isinstance(first, Pointwise)
        if len(stored) == 1 and (kernels := library_kernels(workshop, nodes, self.target, writes_temporary)):
            return kernels
        if any(isinstance(node, Contraction) for node in nodes):
            return product_kernels(workshop, nodes, stored)
        return [FusedGrid(workshop, nodes, stored).build()]

    def scratch(self, launches: Sequence[Launch]) -> tuple[int, int]:
        return max((launch.scratch_bytes for launch in launches), default=0), 0

    def open(self) -> Device:
        return open_device(self.card, self.local_rank, self.threads)
