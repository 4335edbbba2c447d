"""The kinds of processor that a step can be exported for."""

import math
from dataclasses import dataclass, replace

from benday.backends.cpu.backend import TARGET, CpuBackend
from benday.backends.cpu.tuning import Blocks
from benday.base.errors import InputError, suggest
from benday.ir.target import Target
from benday.ir.types import BFLOAT16, DType


@dataclass(frozen=True)
class Processor:
    """A kind of processor to export for, with the planning limits and block sizes that suit it."""

    description: str
    #: It uses no vector types and no assembly.
    is_plain: bool = False
    target: Target = TARGET
    blocks: Blocks = Blocks()  # noqa: RUF009 (a tuple)

    def backend(self, threads: int, low_precision: DType | None) -> CpuBackend:
        return CpuBackend(threads, self.target, low_precision if low_precision == BFLOAT16 else None, self.blocks)


#: A packed block of columns takes 144 KiB, since a phone's cores have less second-level cache.
SMALLER_CACHES = Blocks(columns=96, low_precision_columns=192, widest=512, rows=264)
#: Nothing is copied or transformed to gain speed, and attention's kernel would need more scratch than its scores do.
LITTLE_MEMORY = replace(
    TARGET,
    alignment=8,
    fused_ops=(),
    fewest_winograd_channels=math.inf,
    shortest_product_part=math.inf,
    deepest_side_product=0,
    widest_joined_adapters=0,
    narrowest_group=1,
    most_rows_for_panels=0,
    fewest_head_logits=1 << 13,
    head_chunk_logits=1 << 12,
    fewest_head_chunk_rows=4,
    frozen_head_chunk_rows=0,
)
PROCESSORS = {
    "host": Processor("the processor that it is built on"),
    "aarch64": Processor("64-bit Arm processors, with NEON", blocks=SMALLER_CACHES),
    "portable": Processor("any processor", is_plain=True, blocks=SMALLER_CACHES),
    "microcontroller": Processor(
        "processors with little memory",
        is_plain=True,
        target=LITTLE_MEMORY,
        blocks=Blocks(depth=32, columns=32, widest=32, rows=24, strip=24, sums=32, kept_row=256),
    ),
}


def processor_named(name: str) -> Processor:
    if not isinstance(name, str) or name not in PROCESSORS:
        raise InputError(f"There is no target {name!r}. {suggest(str(name), PROCESSORS)}")
    return PROCESSORS[name]
