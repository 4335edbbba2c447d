"""The loop IR. A back end needs to print only what is in this file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from benday.ir.nodes import Function
from benday.ir.types import INT64, DType


class Expression:
    """The base class of the loop IR's expressions. Its arithmetic is for indices, and folds what it can."""

    __slots__ = ()
    dtype: DType

    def __add__(self, other: Index) -> Expression:
        other = as_expression(other)
        if self == ZERO:
            return other
        return self if other == ZERO else _index("{0} + {1}", self, other)

    def __sub__(self, other: Index) -> Expression:
        return self if as_expression(other) == ZERO else _index("{0} - {1}", self, other)

    def __mul__(self, factor: Index) -> Expression:
        factor = as_expression(factor)
        if isinstance(self, Number) and isinstance(factor, Number):
            return Number(self.value * factor.value)
        if ZERO in (self, factor):
            return ZERO
        if factor == ONE:
            return self
        if self == ONE:
            return factor
        return _index("{0} * {1}", self, factor)

    def at_most(self, limit: Index) -> Expression:
        return _index("{0} < {1} ? {0} : {1}", self, limit)

    def equals(self, other: Index) -> Expression:
        return _index("{0} == {1}", self, other)


Index = Expression | int


@dataclass(frozen=True, slots=True)
class Number(Expression):
    """A literal number."""

    value: Any
    dtype: DType = INT64


@dataclass(frozen=True, slots=True)
class Variable(Expression):
    """A named scalar, such as a loop's counter or the result of a `Let`."""

    name: str
    dtype: DType = INT64


@dataclass(frozen=True, slots=True)
class Memory:
    """An array that a kernel can index: an operand, or one that it declares."""

    name: str
    dtype: DType


@dataclass(frozen=True, slots=True)
class Load(Expression):
    """The element of `memory` at `index`."""

    memory: Memory
    index: Expression
    dtype: DType


@dataclass(frozen=True, slots=True)
class Address(Expression):
    """A pointer, to pass to a `Call`."""

    memory: Memory
    index: Expression
    dtype: DType = INT64


@dataclass(frozen=True, slots=True)
class Apply(Expression):
    """The result of applying a scalar function to `arguments`, converted to `dtype`."""

    function: Function
    arguments: tuple[Expression, ...]
    dtype: DType


@dataclass(frozen=True, slots=True)
class Lambda(Expression):
    """A function to pass to a `Do`, which sees the names around it. Only C++ has them."""

    parameters: Sequence[Variable]
    body: Sequence[Statement]
    result: Expression | None = None
    dtype: DType = INT64


ZERO = Number(0)
ONE = Number(1)
TASK = Variable("task")
ARGUMENTS = Memory("arguments", INT64)


def as_expression(index: Index) -> Expression:
    return Number(index) if isinstance(index, int) else index


def _index(template: str, *arguments: Index) -> Expression:
    return Apply(Function(template), tuple(map(as_expression, arguments)), INT64)


def choice(condition: Expression, yes: Expression, no: Expression) -> Expression:
    return Apply(Function("{0} ? {1} : {2}"), (condition, yes, no), no.dtype)


def load(memory: Memory, index: Expression) -> Load:
    return Load(memory, index, memory.dtype)


@dataclass(frozen=True, slots=True)
class Let:
    """Define a variable, which never changes afterwards."""

    variable: Variable
    value: Expression


@dataclass(frozen=True, slots=True)
class Store:
    """Write `value` to the element of `memory` at `index`."""

    memory: Memory
    index: Expression
    value: Expression


@dataclass(frozen=True, slots=True)
class Declare:
    """An array of `size` elements on the stack, or else in the thread's scratch memory at byte `offset`."""

    memory: Memory
    size: int | None = None
    offset: Index = 0


@dataclass(frozen=True, slots=True)
class For:
    """A loop that counts `variable` from `start` up to, but not including, `stop`."""

    variable: Variable
    start: Index
    stop: Index
    body: Sequence[Statement]
    step: Index = 1
    vector: bool = False  # a promise that the iterations are independent
    unrolled: int = 0  # how many iterations CUDA's compiler is to write out
    lanes: int = 0  # of a vector loop, where the compiler's own choice would be too many


@dataclass(frozen=True, slots=True)
class When:
    """Run `body` only if `condition` holds."""

    condition: Expression
    body: Sequence[Statement]


@dataclass(frozen=True, slots=True)
class Call:
    """Call a routine of the matmul core, in its version for `dtype`."""

    routine: Literal["pack", "multiply", "complete", "multiply_gemv", "decode"]
    dtype: DType
    arguments: Sequence[Index]


@dataclass(frozen=True, slots=True)
class Do:
    """A statement in the back end's own terms, with `{0}` for an argument."""

    template: str
    arguments: Sequence[Index] = ()


@dataclass(frozen=True, slots=True)
class Fail:
    """Stop the step, and report the element at fault."""

    position: Expression
    value: Expression


Statement = Let | Store | Declare | For | When | Call | Do | Fail


@dataclass(frozen=True, slots=True)
class Procedure:
    """A kernel. It runs once for each `TASK` below `tasks`, in any order and on any thread."""

    operands: Sequence[Memory]
    arguments: Sequence[int]
    body: Sequence[Statement]
    tasks: int = 1
    scratch_bytes: int = 0
