"""From calls to launches. Calls that the plan lets run side by side become one launch of a kernel that has them all.

Such a kernel's arguments begin with the number of its members, and a row for each: the block at which it ends, which
function it runs, and where its operands and its arguments begin. Each block looks its member up there.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

from benday.backends.cuda.library import LIBRARY_POINTERS
from benday.backends.cuda.unrolling import OPENING_SOURCES, Call
from benday.backends.cuda.writer import WORK_PARAMETERS, kernel_source

#: The room for operands and for arguments in a joined kernel's parameter. CUDA allows 32,764 bytes.
PARAMETER_SIZES = (96, 400), (2400, 1688)
#: More functions would take long to compile.
MOST_FUNCTIONS = 8
MOST_BLOCKS = 2**31 - 1
ROW_WORDS = 4


class Grid(NamedTuple):
    """One launch of one of our own kernels."""

    source: str
    blocks: int
    shared_bytes: int
    parameters: list[int]  # the members of `struct parameters`, but for the gate's address


def runs_of(calls: Sequence[Call], sequences: range) -> Iterator[range]:
    """Cut a range of kernel calls into those that share a launch."""
    start, (most_operands, most_arguments) = sequences.start, PARAMETER_SIZES[-1]
    operands, arguments, blocks, functions = 0, 1, 0, set[int]()
    for sequence in sequences:
        call = calls[sequence]
        operands, arguments = operands + len(call.addresses), arguments + ROW_WORDS + len(call.arguments)
        blocks, functions = blocks + call.blocks, functions | {call.source}
        fits = operands <= most_operands and arguments <= most_arguments and blocks <= MOST_BLOCKS
        may_join = call.joins_previous and not calls[start].library_words
        if sequence > start and not (may_join and fits and len(functions) <= MOST_FUNCTIONS):
            yield range(start, sequence)
            start, operands, arguments = sequence, len(call.addresses), 1 + ROW_WORDS + len(call.arguments)
            blocks, functions = call.blocks, {call.source}
    if sequences:
        yield range(start, sequences.stop)


def grid_of(calls: Sequence[Call], run: range, sources: Sequence[str]) -> Grid:
    """Return the launch of a run of calls. For a call to the library, it is that of the kernel which stands by."""
    members, texts = calls[run.start : run.stop], [*sources, *OPENING_SOURCES]
    first, gate = members[0], [*members[0].gate, run.start]
    if len(members) == 1:
        addresses = first.addresses[LIBRARY_POINTERS if first.library_words else 0 :]
        return Grid(texts[first.source], first.blocks, first.shared_bytes, [*gate, *addresses, *first.arguments])

    functions = sorted({texts[call.source] for call in members})
    rows, operands, arguments, blocks = [len(members)], list[int](), list[int](), 0
    for call in members:
        blocks += call.blocks
        first_argument = 1 + ROW_WORDS * len(members) + len(arguments)
        rows += [blocks, functions.index(texts[call.source]), len(operands), first_argument]
        operands += call.addresses
        arguments += call.arguments
    arguments = rows + arguments
    sizes = next(room for room in PARAMETER_SIZES if len(operands) <= room[0] and len(arguments) <= room[1])
    operands += [0] * (sizes[0] - len(operands))
    arguments += [0] * (sizes[1] - len(arguments))
    shared_bytes = max(call.shared_bytes for call in members)
    return Grid(
        _joined_source(tuple(functions), shared_bytes, sizes), blocks, shared_bytes, [*gate, *operands, *arguments]
    )


@cache
def _joined_source(sources: tuple[str, ...], shared_bytes: int, sizes: tuple[int, int]) -> str:
    headers = [header for source in sources for header in re.findall(r'(?m)^#include "(.+)"$', source)]
    functions, cases = [], []
    for number, source in enumerate(sources):
        body = source.partition(WORK_PARAMETERS)[2].partition("\n}\n")[0]
        functions.append(f"INLINE void work_{number}{WORK_PARAMETERS}{body}\n}}\n")
        given = "given.gate, given.operands + own.first_operand, given.arguments + own.first_argument"
        cases.append(
            f"    if (own.function == {number}) work_{number}({given}, own.task, threadIdx.x, block_memory);\n"
        )
    body = "    const member own = member_of(given.arguments, blockIdx.x);\n" + "".join(cases)
    return kernel_source(headers, shared_bytes, "\n".join(functions), sizes, body)
