"""The ops that can stop a step: they guard reads at positions from data, and the commit point."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from benday.ir.access import Access
from benday.ir.definition import Attributes, Backward, Gradients, register
from benday.ir.graph import Op, Tensor, ancestors
from benday.ir.nodes import COPY, Check, Failure, Function, Node
from benday.ir.types import INT64, Array, Type, is_float, require
from benday.ops.base import Primitive
from benday.ops.compose import cast


class Checked(Primitive):
    """An op that can stop the step. All of them run before any state changes."""

    can_repeat = False

    @abstractmethod
    def failure(self, op: Op) -> Failure: ...


def _as_text(words: str) -> str:
    """Escape the braces in `words`, such as those in a user's name for a tensor, for use in a message template."""
    return words.replace("{", "{{").replace("}", "}}")


@register
class CheckIndex(Checked):
    """Checks that indices run from `low` up to `limit`, and counts negative ones from the end.

    One equal to `ignore` becomes zero.

    `subject` says in the user's terms what the indices are, and `remedy` what to do about a bad one.
    """

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type(inputs[0].shape, INT64)]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        index, limit = arrays[0], op.attributes["limit"]
        ignored = index == op.attributes["ignore"]
        faults = np.flatnonzero(((index < op.attributes["low"]) | (index >= limit)) & ~ignored)
        if faults.size:
            require(False, str(self.failure(op).error(int(faults[0]), float(index.flat[faults[0]]))))
        return [np.where(ignored, 0, np.where(index < 0, index + limit, index))]

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        low, limit, ignore = (op.attributes[key] for key in ("low", "limit", "ignore"))
        counted = "1" if ignore is None else f"{{0}} != {ignore:d}LL"
        fails = Function(f"{counted} && ({{0}} < {low:d} || {{0}} >= {limit:d})")
        result = Function(f"!({counted}) ? 0 : {{0}} < 0 ? {{0}} + {limit:d} : {{0}}")
        return [Check(op, list(reads), list(writes), fails, result, self.failure(op))]

    def failure(self, op: Op) -> Failure:
        low, limit, subject, remedy = (op.attributes[key] for key in ("low", "limit", "subject", "remedy"))
        problem = f"has the value {{value:.0f}}{{at}}, outside the range {low} to {limit - 1}"
        return Failure(f"{_as_text(subject)} {problem}. {_as_text(remedy)}", op.output.shape)


def checked_index(index: Tensor, limit: int) -> Tensor:
    """Return ONNX's indices into an axis of `limit` elements, checked and made non-negative."""
    require(not is_float(index.dtype), f"its indices are {index.dtype.name}, not integers")
    return cast(index, INT64).apply(
        "CheckIndex",
        low=-limit,
        limit=limit,
        ignore=None,
        subject=f"The index {index.name!r}{_origin(index)} of node {index.graph.scope.name!r}",
        remedy=f"The axis that it indexes has {limit} entries: check that the data was made for this model.",
    )


def _origin(index: Tensor) -> str:
    operands = (tensor for op in ancestors([index]) for tensor in op.inputs)
    names = {tensor.name for tensor in operands if not tensor.producer and tensor.names and tensor.value is None}
    return f" (from {', '.join(map(repr, sorted(names)[:3]))})" if names else ""


@register
class CheckFinite(Checked):
    """Passes its input on, or stops the step at a NaN or an infinity. `message` says so, with {value} filled in."""

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return arrays

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        return [Check(op, list(reads), list(writes), Function("!({0} - {0} == 0)"), COPY, self.failure(op))]

    def failure(self, op: Op) -> Failure:
        return Failure(op.attributes["message"], is_non_finite=True)


@register
class CheckFraction(Checked):
    """Passes its input on, or stops the step at a number outside 0 to 1. `subject` names the input."""

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return arrays

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return backward.gradients

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        return [Check(op, list(reads), list(writes), Function("{0} < 0 || {0} > 1"), COPY, self.failure(op))]

    def failure(self, op: Op) -> Failure:
        subject = _as_text(op.attributes["subject"])
        return Failure(f"{subject} has the value {{value:g}}{{at}}. Give labels from 0 to 1.", op.output.shape)


def check_finite(x: Tensor, subject: str) -> Tensor:
    remedy = "Look for NaN or infinite values in the batch, or lower the learning rate."
    return x.apply("CheckFinite", message=f"{subject} is {{value}}, so this step changed no weight. {remedy}")
