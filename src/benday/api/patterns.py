"""Users' patterns: they see a read-only view of the graph, and run as rules like those built in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from benday.api.graph_views import OpView, TensorView, op_behind, op_view, tensor_behind, tensor_view
from benday.base.errors import InputError, suggest
from benday.formats.onnx.limits import NEWEST_OPSET
from benday.importer.importer import convert_op
from benday.importer.node import converted_ops
from benday.importer.support import refusal
from benday.ir.definition import DEFINITIONS
from benday.ir.graph import Op, Tensor, ancestors
from benday.ir.types import SUPPORTED, require
from benday.patterns.edit import Edit
from benday.patterns.rule import Level, Rule


class Pattern:
    """The base class of a graph rewrite of your own, which is rooted at one op. Its name is its class's name."""

    #: The lowest level that includes it, if it comes from a plugin.
    level: ClassVar[Level] = "default"

    @property
    def name(self) -> str:
        return type(self).__name__

    def matches(self, op: OpView) -> bool:
        """Return whether to apply the pattern at `op`. This must become false once it has been applied."""
        raise NotImplementedError("a pattern must define matches(op)")

    def touches(self, op: OpView) -> Iterable[TensorView]:
        """Return the tensors that the pattern would remove or change.

        If one is a requested output, the pattern is not applied.
        """
        return ()

    def apply(self, op: OpView, rewriter: Rewriter) -> None:
        """Rewrite the graph at `op`, with the rewriter's `op`, `constant`, `replace` and `prefer_inplace`."""
        raise NotImplementedError("a pattern must define apply(op, rewriter)")


class _Ops:
    """The namespace `rewriter.op`, in which each attribute adds an op of that type."""

    def __init__(self, emit: Callable[..., Any]) -> None:
        self._emit = emit

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return partial(self._emit, op_type)


class Rewriter:
    """How a pattern edits the graph. New ops take the name, phase and context of the op that matched."""

    def __init__(self, edit: Edit) -> None:
        self._edit = edit
        #: `op.TYPE(*inputs, **attributes)` adds any supported ONNX op, or one of the graph's own, and returns its
        #: first output.
        self.op = _Ops(self._emit)

    def _emit(self, op_type: str, /, *operands: Any, **attributes: Any) -> TensorView:
        if op_type not in DEFINITIONS and "domain" not in attributes and refusal(op_type, "", {"": NEWEST_OPSET}):
            raise InputError(
                f"There is no op {op_type!r}. {suggest(op_type, [*DEFINITIONS, *(t for _, t in converted_ops())])}"
            )
        inputs = [None if operand is None else tensor_behind(operand) for operand in operands]
        return tensor_view(convert_op(self._edit.graph, op_type, inputs, attributes))

    def constant(self, array: ArrayLike) -> TensorView:
        """Add a constant tensor to the graph and return it. Python floats become float32."""
        value = np.array(array)
        if value.dtype == np.float64 and not isinstance(array, np.ndarray | np.generic):
            value = value.astype(np.float32)
        require(value.dtype in SUPPORTED, f"a constant cannot hold {value.dtype.name}")
        return tensor_view(self._edit.graph.constant(value))

    def replace(self, op: OpView, *tensors: TensorView) -> None:
        """Make the readers of the op's outputs read `tensors`, which must have the same shapes and types."""
        old, new = op_behind(op), [tensor_behind(tensor) for tensor in tensors]
        self._check_acyclic(old, new)
        self._edit.replace(old, new)

    def _check_acyclic(self, op: Op, tensors: list[Tensor]) -> None:
        readers = {reader for output in op.outputs for reader in output.consumers} - set(self._edit.made())
        start = op.scope.position or 0
        upstream = ancestors(tensors, within=lambda upstream_op: (upstream_op.scope.position or 0) >= start)
        require(readers.isdisjoint(upstream), "its replacement depends on the op's own readers, which makes a cycle")

    def prefer_inplace(self, op: OpView, priorities: Mapping[str, float]) -> None:
        """Set priorities for the op's in-place variants. Zero or less forbids one."""
        self._edit.prefer_inplace(op_behind(op), priorities)


class UserRule(Rule):
    """Adapts a user's `Pattern` to the `Rule` interface of the built-in patterns."""

    goes_first = True

    def __init__(self, pattern: Pattern) -> None:
        self.pattern, self.level = pattern, pattern.level

    @property
    def name(self) -> str:
        return self.pattern.name

    def rewrite(self, op: Op, edit: Edit) -> None:
        view = op_view(op)
        if self.pattern.matches(view) and not any(_is_requested(tensor_behind(t)) for t in self.pattern.touches(view)):
            self.pattern.apply(view, Rewriter(edit))


def _is_requested(tensor: Tensor) -> bool:
    return tensor.is_requested or any(
        op is not None and op.type == "Watch" for op in (tensor.producer, *tensor.consumers)
    )
