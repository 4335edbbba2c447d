"""A node of the graph that tracing builds: a leaf, or an operation on other nodes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from benday.base.errors import MismatchError, ModelError
from benday.ir.types import DType, RuleError
from benday.nn.context import SourceLine, calling_line, current_scope
from benday.nn.operations.operation import Operation
from benday.nn.operations.sizes import Shape

_numbers = itertools.count()


def next_number() -> int:
    """Return a number that is smaller than those of all later values."""
    return next(_numbers)


class Value:
    """A traced value, with a shape and a dtype but no numbers. `Tensor` adds PyTorch's methods to it."""

    #: The line of the `+=` or `inplace=True` with which PyTorch would have overwritten this value.
    overwritten_at: SourceLine | None = None
    #: The value whose memory this one would share in PyTorch, if it is a view.
    view_of: Value | None = None

    def __init__(
        self, shape: Shape, dtype: DType, operation: Operation | None = None, inputs: Sequence[Value] = ()
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self.operation, self.inputs = operation, inputs
        self.number = next_number()  # it is larger than those of its inputs
        self.scope, self.line = current_scope(), calling_line()

    def describe(self) -> str:
        return f"{self.dtype.name}{list(self.shape)}"

    def base(self) -> Value:
        """Return the value that would own this one's memory in PyTorch."""
        return self if self.view_of is None else self.view_of

    def refuse_if_overwritten(self) -> None:
        """Raise if PyTorch would have overwritten this value, since using it would then give other numbers."""
        if (line := self.base().overwritten_at) is not None:
            raise ModelError(
                f"{line}: PyTorch overwrites a tensor here, and that tensor or a view of its memory is used again "
                "later. Tensors never change in place in benday.nn, so assign the result to a new name and use that, "
                "or clone the tensor first."
            )


def ancestors(values: Iterable[Value]) -> list[Value]:
    """Return those values and all that they are computed from, each after its inputs."""
    found: dict[int, Value] = {}
    pending = list(values)
    while pending:
        value = pending.pop()
        if id(value) not in found:
            found[id(value)] = value
            pending += value.inputs
    return sorted(found.values(), key=lambda value: value.number)


def mismatch(subject: str, cause: object, operands: Sequence[Value], line: SourceLine, scope: str) -> MismatchError:
    """Return the error for an operation that cannot take its operands, which names the user's line and the shapes."""
    module = f" in the module {scope!r}" if scope else ""
    shapes = f" Its operands are {' and '.join(operand.describe() for operand in operands)}." if operands else ""
    return MismatchError(f"{line}: {subject} cannot run{module}: {str(cause).rstrip('.')}.{shapes}")


class checking:
    """A block in which a broken rule is reported at the user's line."""

    def __init__(self, subject: str, *operands: Value) -> None:
        self._subject, self._operands = subject, operands

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, RuleError):
            raise mismatch(self._subject, error, self._operands, calling_line(), current_scope()) from None
