"""Writes a schedule as the table of 64-bit words that native/driver.c walks.

An address is a place: the number of a base pointer, and an offset in bytes. The entries are

    KERNEL words function tasks number operand_count place...
    REPEAT words count    place(iterations needed; its base is -1 if all are) binding_count binding... entry...
    BRANCH words words_in_first_arm place(condition) binding_count binding... entry... entry...

where a binding (base, place, step) sets a base pointer to `place + iteration * step` for the entries within.
"""

from collections.abc import Mapping, Sequence

from benday.ir.types import Array
from benday.planning.schedule import Entry, Operand, Schedule

KERNEL, REPEAT, BRANCH = range(3)
ARENA, STATE = range(2)


def kernel_words(function: int, tasks: int, number: int, places: Sequence[Sequence[int]]) -> list[int]:
    body = [function, tasks, number, len(places), *(word for place in places for word in place)]
    return [KERNEL, len(body) + 2, *body]


class Table:
    def __init__(self, schedule: Schedule, functions: Mapping[Entry, int]) -> None:
        self._functions = functions
        self.base_count = 2
        self.constants: dict[int, Array] = {}  # by the base that points at each
        self.kernels: list[Entry] = []  # by number
        self.words = self._entries(schedule, ARENA, [])

    def _new_base(self) -> int:
        self.base_count += 1
        return self.base_count - 1

    def _entries(self, schedule: Schedule, arena: int, arguments: list[int]) -> list[int]:
        constant_bases: dict[object, int] = {}

        def place(operand: Operand) -> list[int]:
            buffer = operand.buffer
            if buffer.space == "constant":
                if buffer not in constant_bases:
                    constant_bases[buffer] = self._new_base()
                    self.constants[constant_bases[buffer]] = buffer.key
                return [constant_bases[buffer], operand.byte_offset]
            base = arguments[buffer.key] if buffer.space == "operand" else arena if buffer.space == "arena" else STATE
            return [base, operand.byte_offset]

        words: list[int] = []
        for entry in schedule.entries:
            if entry in self._functions:
                places = [place(operand) for operand in entry.operands]
                words += kernel_words(
                    self._functions[entry], entry.procedure.tasks if entry.procedure else 1, len(self.kernels), places
                )
                self.kernels.append(entry)
            elif entry.bodies:
                workspace, *bases = (self._new_base() for _ in range(len(entry.arguments) + 1))
                bindings = [workspace, arena, entry.workspace.address if entry.workspace else 0, 0]
                for base, argument in zip(bases, entry.arguments, strict=True):
                    bindings += [base, *place(argument.operand), argument.step]
                arms = [self._entries(each, workspace, bases) for each in entry.bodies]
                kind = REPEAT if entry.kind == "repeat" else BRANCH
                needed = place(entry.needed) if entry.needed else [-1, 0]
                body = [entry.count, *needed] if kind == REPEAT else [len(arms[0]), *place(entry.reads[0])]
                body += [len(bases) + 1, *bindings, *(word for arm in arms for word in arm)]
                words += [kind, len(body) + 2, *body]
        return words
