"""Writes a schedule as an executable's commands, which are a list of 64-bit words.

An address is two words: the number of a base pointer, and an offset in bytes. The commands are

    KERNEL words source tasks number operand_count address... argument...
    REPEAT words count    address(iterations needed; its base is -1 if all are) binding_count binding... command...
    SPREAD words count    address(-1, the bytes of an iteration's workspace) binding_count binding... command...
    BRANCH words words_in_first_arm address(condition) binding_count binding... command... command...

where a binding (base, address, step) sets a base pointer to `address + iteration * step` for the commands within.
The first is that of the workspace. A spread is a repeat whose iterations may run side by side, each on one thread.
A transfer is two kernel commands for the host, whose arguments are its number and then START or WAIT.
"""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benday.backends.executable import ARENA, STATE, Borrowed, Transfer
from benday.ir.graph import FOLDING_LIMIT
from benday.ir.nodes import Node
from benday.ir.types import INT64, UINT8, Array
from benday.planning.schedule import Entry, Operand, Schedule
from benday.planning.storage import Buffer

KERNEL, REPEAT, BRANCH, SPREAD = range(4)
START, WAIT = range(2)


@dataclass(frozen=True, slots=True)
class Launch:
    """A kernel's source, and what one use of it is given."""

    source: str
    operands: Sequence[Operand]
    arguments: Sequence[int]  # words that the kernel reads, so that one source serves many shapes
    tasks: int = 1
    scratch_bytes: int = 0  # of each of the CPU's threads, or of a whole GPU
    then: Sequence["Launch"] = ()  # the kernels that finish its work


def kernel_words(
    source: int, tasks: int, number: int, addresses: Sequence[Sequence[int]], arguments: Sequence[int] = ()
) -> list[int]:
    body = [source, tasks, number, len(addresses), *(word for address in addresses for word in address), *arguments]
    return [KERNEL, len(body) + 2, *body]


def kernels_in(words: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Yield the launch's number and the source's number of each kernel command, also inside loops and branches."""
    start = 0
    while start < len(words):
        if words[start] == KERNEL:
            _, length, source, _, number = words[start : start + 5]
            yield number, source
            start += length
        else:  # its own commands follow its bindings
            binding_count = words[start + 5]
            start += 6 + 4 * binding_count


def with_commands_before(commands: Array, added: Mapping[int, Sequence[int]]) -> Array:
    """Return the commands with more words before some launches, which `added` has by their numbers.

    A spread that gets any becomes a repeat, so that they run one at a time and on the leading thread.
    """
    pending = dict(added)

    def rewritten(words: list[int]) -> list[int]:
        result: list[int] = []
        start = 0
        while start < len(words):
            kind, length = words[start : start + 2]
            command, start = words[start : start + length], start + length
            if kind == KERNEL:
                result += [*pending.pop(command[4], ()), *command]
                continue
            _, _, count, base, offset, binding_count = command[:6]
            bindings, body = command[6 : 6 + 4 * binding_count], command[6 + 4 * binding_count :]
            if kind == BRANCH:
                first_arm = rewritten(body[:count])
                count, new_body = len(first_arm), first_arm + rewritten(body[count:])
            else:
                new_body = rewritten(body)
            if kind == SPREAD and new_body != body:
                kind = REPEAT
            result += [kind, length + len(new_body) - len(body), count, base, offset, binding_count, *bindings]
            result += new_body
        return result

    return np.array(rewritten(commands.tolist()), INT64)


def _transfer(entry: Entry) -> Transfer:
    op, sides = entry.nodes[0].op, [[operand.physical for operand in side] for side in (entry.reads, entry.writes)]
    dtype = (op.inputs or op.outputs)[0].dtype
    assert all(access.is_packed and access.value.dtype == dtype for side in sides for access in side)
    source_length, target_length = (sum(access.size for access in side) for side in sides)
    return Transfer(op.type, dtype, source_length, target_length, op.attributes.get("subject", ()))


class CommandWriter:
    """Encodes a schedule as command words, and collects the sources, transfers and constants that they refer to."""

    def __init__(
        self,
        launches: Mapping[Entry, Launch],
        spreads: Mapping[Entry, Launch],
        stored: Mapping[str, Array],
        scratch_start: int,
    ) -> None:
        self._spreads = spreads
        self._launches, self._numbers, self._scratch_start = launches, itertools.count(), scratch_start
        self._large = {
            name: array for name, array in stored.items() if array.size > FOLDING_LIMIT and array.flags.c_contiguous
        }
        self._bases: dict[Hashable, int] = {}
        texts = dict.fromkeys(part.source for launch in launches.values() for part in (launch, *launch.then))
        self.sources = {text: number for number, text in enumerate(texts)}
        self.transfers: list[Transfer] = []
        self._started: dict[Node, tuple[int, int, list[list[int]]]] = {}
        self.borrowed: dict[int, Borrowed] = {}
        self.constants: dict[int, Array] = {}
        self.base_count = 2

    def _new_base(self) -> int:
        self.base_count += 1
        return self.base_count - 1

    def _read_only_base(self, buffer: Buffer) -> int:
        identity = buffer.key if buffer.space == "frozen" else (buffer.key.ctypes.data, buffer.size)
        if identity not in self._bases:
            base = self._bases[identity] = self._new_base()
            if buffer.space == "frozen":
                slot, name = buffer.key
                self.borrowed[base] = Borrowed(name, rounded_to="" if slot == "weight" else slot)
            elif borrowed := self._source_of(buffer.key):
                self.borrowed[base] = borrowed
            else:
                self.constants[base] = np.require(buffer.key, requirements="A").reshape(-1).view(UINT8)
        return self._bases[identity]

    def _source_of(self, array: Array) -> Borrowed | None:
        """Return the stored array that a large constant is a part of, with its offset there, or None."""
        for name, whole in self._large.items() if array.size > FOLDING_LIMIT else ():
            if 0 <= (offset := array.ctypes.data - whole.ctypes.data) <= whole.nbytes - array.nbytes:
                return Borrowed(name, offset)
        return None

    def _host_words(self, transfer: int, launch: int, vectors: list[list[int]], stage: int) -> list[int]:
        return kernel_words(len(self.sources), 1, launch, vectors, [transfer, stage])

    def commands(self, schedule: Schedule, arena: int, arguments: list[int]) -> list[int]:
        def address(operand: Operand) -> list[int]:
            buffer = operand.buffer
            if buffer.space in ("frozen", "constant"):
                return [self._read_only_base(buffer), operand.byte_offset]
            if buffer.space == "scratch":
                return [ARENA, self._scratch_start + operand.byte_offset]
            base = arguments[buffer.key] if buffer.space == "operand" else arena if buffer.space == "arena" else STATE
            return [base, operand.byte_offset]

        words: list[int] = []
        for entry in schedule.entries:
            if launch := self._launches.get(entry):
                number = next(self._numbers)
                for part in (launch, *launch.then):
                    addresses = list(map(address, part.operands))
                    words += kernel_words(self.sources[part.source], part.tasks, number, addresses, part.arguments)
            elif entry.awaited:
                words += self._host_words(*self._started.pop(entry.awaited), WAIT)
            elif entry.kind in ("collective", "transfer"):
                vectors = [address(side[0]) if side else [ARENA, 0] for side in (entry.reads, entry.writes)]
                self._started[entry.nodes[0]] = len(self.transfers), next(self._numbers), vectors
                self.transfers.append(_transfer(entry))
                words += self._host_words(*self._started[entry.nodes[0]], START)
            elif entry.bodies:
                workspace, *bases = (self._new_base() for _ in range(len(entry.arguments) + 1))
                bindings = [workspace, arena, entry.workspace.address if entry.workspace else 0, 0]
                for base, argument in zip(bases, entry.arguments, strict=True):
                    bindings += [base, *address(argument.operand), argument.step]
                arms = [self.commands(body, workspace, bases) for body in entry.bodies]
                kind = REPEAT if entry.kind == "repeat" else BRANCH
                needed = address(entry.needed) if entry.needed else [-1, 0]
                if spread := self._spreads.get(entry):
                    kind, needed = SPREAD, [-1, *spread.arguments]
                body = [entry.count, *needed] if kind != BRANCH else [len(arms[0]), *address(entry.reads[0])]
                body += [len(bases) + 1, *bindings, *(word for arm in arms for word in arm)]
                words += [kind, len(body) + 2, *body]
        return words
