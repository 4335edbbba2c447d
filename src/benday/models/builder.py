"""Builds ordinary ONNX models, or extends them, from Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from benday.base.errors import InputError
from benday.formats.onnx.assembly import Assembler
from benday.formats.onnx.graph import Role
from benday.formats.onnx.own_ops import Body
from benday.ir.network import Dimension, Signature
from benday.ir.types import DType, is_float
from benday.models.model import Model, require_model
from benday.models.onnx.model import OnnxModel


def _operator(op_type: str, reflected: bool = False) -> Callable[[Symbol, Any], Symbol]:
    return lambda self, other: self.builder._add_node(op_type, *((other, self) if reflected else (self, other)))


class Symbol:
    """A tensor of the model under construction."""

    __array_ufunc__ = None  # so that an array on the left defers to the operators below

    def __init__(self, builder: Builder, name: str) -> None:
        self.builder, self.name = builder, name

    @property
    def dtype(self) -> DType | None:
        return self.builder._assembler.signature(self.name).dtype

    @property
    def shape(self) -> tuple[Dimension, ...] | None:
        return self.builder._assembler.signature(self.name).shape

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", reflected=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")

    def __neg__(self) -> Any:
        return self.builder._add_node("Neg", self)

    def __abs__(self) -> Any:
        return self.builder._add_node("Abs", self)

    def __repr__(self) -> str:
        return self.builder._assembler.describe(self.name)


class _Ops:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return partial(self._builder._add_node, op_type)


class Builder:
    """Starts a model, or extends a copy of `model`.

    `builder.op.TYPE(*inputs, name=None, outputs=None, **attributes)` adds any ONNX op. An input may be a tensor, a
    number, a list, an array or None, and may be given by its name in the specification, so `axes=[1]` works at every
    opset. `name` names the output, or is a list of names; `outputs` says how many there are. It also adds the
    ops of `define_op`, and `domain` chooses one whose name is taken.
    """

    def __init__(self, model: Model | None = None, *, opset: int | None = None) -> None:
        self._assembler = Assembler(None if model is None else require_model(model).to_onnx(must_train=True), opset)

    @property
    def op(self) -> _Ops:
        """Made on each use: a stored one would close a cycle, and keep the weights in memory until a collection."""
        return _Ops(self)

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[Dimension]) -> Symbol:
        """Add an input. A dimension that is a string or None is dynamic."""
        self._assembler.add_input(name, dtype, shape)
        return Symbol(self, name)

    def parameter(self, name: str, array: ArrayLike) -> Symbol:
        """Add a weight that trains, starting from a copy of `array`. Python numbers become float32."""
        values = np.array(array, None if isinstance(array, np.ndarray | np.generic) else np.float32)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if not is_float(values.dtype):
            raise InputError(f"The parameter {name!r} is {values.dtype.name}. Convert it to float32.")
        self._assembler.add_initializer(name, values, Role(True, "made by Builder.parameter"))
        return Symbol(self, name)

    def __getitem__(self, name: str) -> Symbol:
        return Symbol(self, self._assembler.known(name))

    def build(self, *outputs: Symbol | str) -> OnnxModel:
        """Return the model so far, with these outputs. With none, it keeps those of the model that it extends."""
        names = dict.fromkeys(self._own(self[output] if isinstance(output, str) else output) for output in outputs)
        onnx_graph = self._assembler.finished(names)
        if not onnx_graph.outputs:
            raise InputError("A model needs an output. Pass at least one tensor to build.")
        for name in onnx_graph.statistics_names:
            onnx_graph.roles[name] = replace(onnx_graph.roles[name], trains=False, reason="a running statistic")
        return OnnxModel(onnx_graph)

    def _own(self, symbol: Symbol) -> str:
        if not isinstance(symbol, Symbol) or symbol.builder is not self:
            raise InputError(f"{symbol!r} is not a tensor of this builder. Look it up by name: builder['name'].")
        return symbol.name

    def _add_node(self, op_type: str, /, *operands: Any, **settings: Any) -> Any:
        def plain(value: Any) -> Any:
            return self._own(value) if isinstance(value, Symbol) else value

        named = {key: plain(value) for key, value in settings.items()}
        symbols = tuple(
            Symbol(self, name) for name in self._assembler.add_node(op_type, *map(plain, operands), **named)
        )
        return symbols[0] if len(symbols) == 1 else symbols


def traced(
    function: Callable[[Builder, Sequence[Symbol | None]], Sequence[Symbol | None]],
    operands: Sequence[Signature | None],
    opset: int | None,
) -> Body:
    """What the function builds from tensors of those types."""
    builder = Builder(opset=opset)
    names = [f"input_{position}" if signature else "" for position, signature in enumerate(operands)]
    for name, signature in zip(names, operands, strict=True):
        if signature:
            builder._assembler.add_operand(name, signature)
    results = function(builder, [Symbol(builder, name) if name else None for name in names])
    return builder._assembler.as_body(names, [builder._own(result) if result else "" for result in results])
