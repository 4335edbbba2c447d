"""An executable's commands as a straight line of launches, which is all that a graph can hold.

Every iteration of a loop and both arms of a branch are in the line. Where the data decides what runs, a small kernel
writes that into words of the gate (see native/kernel.cuh), which the launches within then consult.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benday.backends.codegen.syntax import ZERO, Do, Statement, load
from benday.backends.commands import KERNEL, REPEAT
from benday.backends.cuda.writer import THREAD, GridWriter, Kernel, when
from benday.base.errors import ModelError
from benday.ir.access import Access, Value
from benday.ir.types import BOOL, INT64, DType

#: Each takes the driver some kilobytes, and some microseconds to capture.
MOST_LAUNCHES = 500_000


def _opening(dtype: DType) -> str:
    writer, body = GridWriter(), list[Statement]()
    decision = load(writer.operand(Access(Value("decision", dtype), (), ())), ZERO)
    template = "gate.words[{0}] = {1}, gate.words[{0} + 1] = !{1}"
    when(body, "{0} == 0", THREAD).append(Do(template, [writer.argument(0), decision]))
    return writer.kernel(body).source


#: For a loop and for a branch. Their numbers are -2 and -1.
OPENING_SOURCES = _opening(INT64), _opening(BOOL)


class Call(NamedTuple):
    """One kernel launch of an unrolled step, with its addresses resolved."""

    source: int
    blocks: int
    number: int  # of the executable's launch
    addresses: list[int]
    words: Sequence[int]  # for a kernel, those of `call_words`
    gate: tuple[int, int]  # the word that counts the iterations which may run, and this one's number

    @property
    def shared_bytes(self) -> int:
        return self.words[1]

    @property
    def library_words(self) -> Sequence[int]:
        return self.words[3 : 3 + self.words[2]]

    @property
    def arguments(self) -> Sequence[int]:
        return self.words[3 + self.words[2] :]

    @property
    def joins_previous(self) -> bool:
        """Whether it may share a launch with the call before it."""
        return bool(self.words[0])


def call_words(kernel: Kernel) -> list[int]:
    """Return what a command tells of a kernel, beside its source, its blocks and its operands.

    The first word is zero, until `joining_previous` sets it.
    """
    return [0, kernel.shared_bytes, len(kernel.library_words), *kernel.library_words, *kernel.arguments]


def joining_previous(words: Sequence[int]) -> list[int]:
    """Return the words of the same call, marked as one that may share a launch with the call before it."""
    return [1, *words[1:]]


class Unrolled:
    """The flat list of `calls` that an executable's commands unroll into."""

    def __init__(self, commands: Sequence[int], bases: list[int]) -> None:
        self._commands, self._bases = commands, bases
        self.gate_words = 1  # the first is the fault's
        if self._count(0, len(commands)) > MOST_LAUNCHES:
            raise ModelError(
                f"With its loops written out, this step has more than {MOST_LAUNCHES:,} launches, which is too many "
                "for one CUDA graph. Use shorter sequences, fewer micro-batches or a lower trip count, or device='cpu'."
            )
        self.calls = list(self._walk(0, len(commands), (0, 0)))

    def _starts(self, at: int, end: int) -> Iterator[int]:
        while at < end:
            yield at
            at += self._commands[at + 1]

    def _count(self, first: int, end: int) -> int:
        total = 0
        for at in self._starts(first, end):
            kind, size, count, _, _, bindings = self._commands[at : at + 6]
            inner = 0 if kind == KERNEL else self._count(at + 6 + 4 * bindings, at + size)
            total += 1 + inner * (count if kind == REPEAT else 1)
        return total

    def _walk(self, first: int, end: int, gate: tuple[int, int]) -> Iterator[Call]:
        commands, bases = self._commands, self._bases
        for at in self._starts(first, end):
            if commands[at] == KERNEL:
                _, size, source, blocks, number, count = commands[at : at + 6]
                rest = commands[at + 6 : at + size]
                addresses = [bases[rest[2 * n]] + rest[2 * n + 1] for n in range(count)]
                yield Call(source, blocks, number, addresses, rest[2 * count :], gate)
                continue
            kind, size, count, base, offset, bindings = commands[at : at + 6]
            body, word = at + 6 + 4 * bindings, self.gate_words
            if base >= 0:
                self.gate_words += 2
                yield Call(-2 if kind == REPEAT else -1, 1, -1, [bases[base] + offset], (0, 0, 0, word), gate)
            for iteration in range(count if kind == REPEAT else 1):
                for binding in range(at + 6, body, 4):
                    bound, to, start, step = commands[binding : binding + 4]
                    bases[bound] = bases[to] + start + iteration * step
                if kind == REPEAT:
                    yield from self._walk(body, at + size, (word, iteration) if base >= 0 else gate)
                else:
                    yield from self._walk(body, body + count, (word, 0))
                    yield from self._walk(body + count, at + size, (word + 1, 0))
