"""What the builders of all CUDA kernels share: threads, scratch memory and the frame around a kernel's text."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from benday.backends.codegen.c_source import indented, statements_text, stored_type
from benday.backends.codegen.rounding import multiplied_in
from benday.backends.codegen.syntax import TASK, Apply, Expression, Index, Statement, Variable, When, as_expression
from benday.backends.codegen.writer import Loop, Position, Writer, volume
from benday.base.sizes import ceil_divide, round_up
from benday.ir.access import Access, Value
from benday.ir.nodes import Function
from benday.ir.types import BFLOAT16, BOOL, FLOAT16, INT64, DType

#: As in native/kernel.cuh.
THREADS, WARP, PACK, CHECKING_THREADS, POSITION_BITS = 256, 32, 4, 8192, 40
WIDEST_MOVE = 16  # of one instruction, in bytes
ALIGNMENT = 256  # what the driver gives, and cuBLASLt asks of a workspace
#: About as many threads as the largest cards run at once. It is no card's own number, so that sums round alike on all.
BUSY_THREADS = 1 << 17
THREAD = Variable("thread")
KERNEL_NAME = "benday_kernel"
#: Of the function that does one block's work. Several such functions can share a kernel: see joining.py.
WORK_PARAMETERS = (
    "(const struct gate &gate, char *const *operands, const i64 *arguments, i64 task, i64 thread, char *shared)"
)


class Kernel(NamedTuple):
    """A CUDA kernel's source, with the grid size and the arguments of its launch."""

    source: str
    pointers: list[Access]  # where each operand begins
    blocks: int
    shared_bytes: int
    arguments: Sequence[int]
    #: If there are any, they describe the same work to cuBLASLt, whose pointers come first.
    library_words: Sequence[int] = ()


@dataclass
class Workshop:
    """What the kernels of one entry have in common."""

    #: For each operand's value and offset, a power of two that its address is a multiple of.
    alignments: Mapping[tuple[Value, int], int]
    low_precision: DType | None  # the type of mixed precision
    scratch: dict[Value, int] = field(default_factory=dict)
    scratch_bytes: int = 0

    def scratch_value(self, dtype: DType, size: int) -> Value:
        self.scratch[value := Value("scratch", dtype)] = self.scratch_bytes
        self.scratch_bytes += round_up(size * dtype.itemsize, ALIGNMENT)
        return value

    def is_aligned(self, access: Access, size: int) -> bool:
        """Return whether the access begins at a multiple of `size` bytes."""
        return access.value in self.scratch or self.alignments.get((access.value, access.offset), 0) >= size

    def has_packs(self, access: Access, run: Loop, others: Sequence[Loop]) -> bool:
        """Return whether `run` walks whole packs of `access`, wherever the other loops are."""
        is_aligned = self.is_aligned(access, min(PACK * access.value.dtype.itemsize, WIDEST_MOVE))
        steps = (run.extent, *(loop.strides[access] for loop in others if loop is not run))
        return is_aligned and run.strides[access] == 1 and not any(step % PACK for step in steps)

    def product_type(self, operands: Sequence[Access], result: Access) -> DType:
        """Return the type in which the operands are multiplied."""
        types = {operand.value.dtype for operand in operands}
        if len(types) == 1 and types <= {FLOAT16, BFLOAT16}:
            return types.pop()
        return multiplied_in([*operands, result], self.low_precision)


def calculated(template: str, *arguments: Index, dtype: DType = INT64) -> Expression:
    return Apply(Function(template), tuple(map(as_expression, arguments)), dtype)


def when(body: list[Statement], template: str, *arguments: Index) -> list[Statement]:
    """Open a condition at the end of `body`, and return the body inside it."""
    inner: list[Statement] = []
    body.append(When(calculated(template, *arguments, dtype=BOOL), inner))
    return inner


def power_of_two(least: int, low: int, high: int) -> int:
    return min(max(1 << (max(least, 1) - 1).bit_length(), low), high)


class GridWriter(Writer):
    """The `Writer` of a CUDA kernel, in which a task is a block of THREADS threads."""

    def __init__(self) -> None:
        super().__init__()
        self.shared_bytes, self.preface = 0, ""
        self.headers: list[str] = []
        #: On one processor. It bounds the registers; left to itself, the compiler spills some to fit more blocks.
        self.blocks_at_once = 1

    def each_thread(self, body: list[Statement], loops: Sequence[Loop]) -> tuple[list[Statement], Position]:
        """Give each point of the loops a thread, and return that thread's body and position."""
        self.tasks, number = ceil_divide(volume(loops), THREADS), self.let(body, TASK * THREADS + THREAD)
        inner = when(body, "{0} < {1}", number, self.argument(volume(loops)))
        return inner, self.unravel(inner, number, loops)

    def each_block(self, body: list[Statement], loops: Sequence[Loop]) -> Position:
        self.tasks = volume(loops)
        return self.unravel(body, TASK, loops)

    def each_team(
        self, body: list[Statement], loops: Sequence[Loop], team: int, are_neighbours: bool = True
    ) -> tuple[Position, Expression, Expression]:
        """Give each point of the loops a team of threads.

        Returns the point, the thread's number in the team, and whether the team has a point of its own.
        Teams past the end stand at the last point, since they must still meet the others at barriers.
        """
        teams, count = THREADS // team, self.argument(volume(loops))
        self.tasks = ceil_divide(volume(loops), teams)
        major, minor = (calculated(f"(i32){{0}} {sign} {team if are_neighbours else teams}", THREAD) for sign in "/%")
        own, member = (major, minor) if are_neighbours else (minor, major)
        number = self.let(body, TASK * teams + own)
        position = self.unravel(body, self.let(body, number.at_most(count - 1)), loops)
        return position, self.let(body, member), self.let(body, calculated("{0} < {1}", number, count))

    def kernel(self, body: list[Statement]) -> Kernel:
        types = {memory.name: stored_type(memory.dtype) for memory in self.operands.values()}
        pointers = (f"{types[name]} *const {name} = ({types[name]} *)operands[{n}];" for n, name in enumerate(types))
        text, arguments = indented(pointers) + statements_text([*self.declarations, *body]), self.arguments or [0]
        has_low_precision = re.search(r"f16\b|float16", text + self.preface)
        headers = ["kernel.cuh", *(["low_precision.cuh"] if has_low_precision else []), *self.headers]
        work = f"{self.preface}\nINLINE void work{WORK_PARAMETERS} {{\n{text}}}\n"
        call = "    work(given.gate, given.operands, given.arguments, blockIdx.x, threadIdx.x, block_memory);\n"
        sizes = len(self.operands), len(arguments)
        source = kernel_source(headers, self.shared_bytes, work, sizes, call, self.blocks_at_once)
        return Kernel(source, list(self.operands), self.tasks, self.shared_bytes, arguments)


def kernel_source(
    headers: Sequence[str],
    shared_bytes: int,
    functions: str,
    sizes: tuple[int, int],
    body: str,
    blocks_at_once: int = 1,
) -> str:
    """Return the text of a kernel whose parameter has room for `sizes` operands and arguments."""
    lines = [
        f"constexpr int SHARED_BYTES = {shared_bytes};",
        *(f'#include "{header}"' for header in dict.fromkeys(headers)),
        functions,
        f'extern "C" __global__ void __launch_bounds__(THREADS, {blocks_at_once})',
        f"{KERNEL_NAME}(const __grid_constant__ parameters<{sizes[0]}, {sizes[1]}> given) {{",
        "    if (!given.gate.is_open()) return;",
        "    extern __shared__ __align__(128) char block_memory[];",
        f"{body}}}\n",
    ]
    return "\n".join(lines)
