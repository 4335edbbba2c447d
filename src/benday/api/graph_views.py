"""The read-only view of the IR that users' patterns see, and the public searches over it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, get_args

from benday.base.errors import InputError
from benday.ir import traversal
from benday.ir.arrays import read_only
from benday.ir.graph import Context, Graph, Op, Phase, Tensor
from benday.ir.types import Array, DType, Shape


class TensorView:
    """A read-only view of a tensor in the graph, as a pattern sees it."""

    __slots__ = ("_tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property
    def name(self) -> str:
        return self._tensor.name

    @property
    def shape(self) -> Shape:
        return self._tensor.shape

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    @property
    def producer(self) -> OpView | None:
        return op_view(self._tensor.producer) if self._tensor.producer else None

    @property
    def consumers(self) -> tuple[OpView, ...]:
        return tuple(map(op_view, self._tensor.consumers))

    @property
    def is_parameter(self) -> bool:
        return self._tensor.is_parameter

    @property
    def constant_value(self) -> Array | None:
        return None if self._tensor.value is None else read_only(self._tensor.value)

    def __repr__(self) -> str:
        return repr(self._tensor)


class OpView:
    """A read-only view of an op in the graph, as a pattern sees it."""

    __slots__ = ("_op",)

    def __init__(self, op: Op) -> None:
        self._op = op

    @property
    def type(self) -> str:
        return self._op.type

    @property
    def name(self) -> str:
        return self._op.name

    @property
    def inputs(self) -> tuple[TensorView, ...]:
        return tuple(map(tensor_view, self._op.inputs))

    @property
    def outputs(self) -> tuple[TensorView, ...]:
        return tuple(map(tensor_view, self._op.outputs))

    @property
    def attributes(self) -> Mapping[str, Any]:
        return MappingProxyType(
            {key: attribute for key, attribute in self._op.attributes.items() if not isinstance(attribute, Graph)}
        )

    @property
    def inplace_priorities(self) -> Mapping[str, float]:
        return MappingProxyType(self._op.priorities)

    @property
    def phase(self) -> Phase:
        return self._op.scope.phase

    @property
    def context(self) -> Context:
        return self._op.scope.context

    def __repr__(self) -> str:
        return f"<{self._op!r}>"


def tensor_view(tensor: Tensor) -> TensorView:
    """Return the tensor's view. It is always the same object, so that patterns can compare with `is`."""
    if not isinstance(tensor.wrapper, TensorView):
        tensor.wrapper = TensorView(tensor)
    return tensor.wrapper


def op_view(op: Op) -> OpView:
    if not isinstance(op.wrapper, OpView):
        op.wrapper = OpView(op)
    return op.wrapper


def tensor_behind(view: object) -> Tensor:
    if not isinstance(view, TensorView):
        raise InputError(f"{view!r} is not a tensor of the graph. For a number or an array, use rewriter.constant.")
    return view._tensor


def op_behind(view: object) -> Op:
    if not isinstance(view, OpView):
        raise InputError(f"{view!r} is not an op of the graph.")
    return view._op


def _check_choice(name: str, value: object, choices: Any) -> None:
    if value not in get_args(choices):
        raise InputError(f"{name} is {value!r}. Choose from {', '.join(map(repr, get_args(choices)))}.")


def traverse(
    starts: TensorView | Iterable[TensorView],
    *,
    direction: traversal.Direction = "forward",
    order: traversal.Order = "breadth",
    follow: Callable[[OpView, TensorView, TensorView], object] | None = None,
    visit: Callable[[TensorView], object] | None = None,
) -> Iterator[TensorView]:
    """Yields each tensor that can be reached from `starts`, those included, once.

    `follow(op, current, neighbour)` says whether to cross an edge. If `visit(tensor)` returns False, the walk does not
    go on from that tensor.
    """
    _check_choice("direction", direction, traversal.Direction)
    _check_choice("order", order, traversal.Order)
    reached = traversal.traverse(
        [tensor_behind(start) for start in (starts if isinstance(starts, Iterable) else [starts])],
        direction,
        order,
        (lambda op, here, there: follow(op_view(op), tensor_view(here), tensor_view(there))) if follow else None,
        (lambda tensor: visit(tensor_view(tensor))) if visit else None,
    )
    return map(tensor_view, reached)


def _search(search: Any, tensor: TensorView, type: str | Iterable[str], context: Context | None) -> list[OpView]:
    if context is not None:
        _check_choice("context", context, Context)
    return [
        op_view(op) for op in search(tensor_behind(tensor), {type} if isinstance(type, str) else set(type), context)
    ]


def find_consumers(tensor: TensorView, type: str | Iterable[str], *, context: Context | None = None) -> list[OpView]:
    """Return the ops of `type` that read `tensor`, nearest first.

    The search looks through views and the optimizer's parts.
    """
    return _search(traversal.find_consumers, tensor, type, context)


def find_producers(tensor: TensorView, type: str | Iterable[str], *, context: Context | None = None) -> list[OpView]:
    """Return the ops of `type` that `tensor` comes from, nearest first.

    The search looks through views and the optimizer's parts.
    """
    return _search(traversal.find_producers, tensor, type, context)


def weight_of(tensor: TensorView) -> TensorView | None:
    """Return the parameter that `tensor` is, or is a view or a cast of. Return None if there is none."""
    weight = traversal.weight_of(tensor_behind(tensor))
    return tensor_view(weight) if weight else None
