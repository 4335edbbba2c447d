"""Reductions over `axes`, which are sorted and not negative."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from benday.ir.access import Access, Value
from benday.ir.definition import DEFINITIONS, Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.nodes import COPY, Map, Node, Reduce
from benday.ir.types import Array, DType, Shape, Type, highest, lowest, require, widened
from benday.ops.arrays.elementwise import TABLE
from benday.ops.base import Primitive
from benday.ops.compose import cast, expand, extent_of, iota, reduce, reshape, total, where, widen


def kept_shape(op: Op) -> Shape:
    """Return the output's shape with the reduced axes left in."""
    return tuple(1 if axis in op.attributes["axes"] else extent for axis, extent in enumerate(op.inputs[0].shape))


def _infer(x: Tensor, attributes: Attributes) -> Sequence[Type]:
    axes, keep = attributes["axes"], attributes["keepdims"]
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape) if keep or axis not in axes)
    return [Type(shape, x.dtype)]


@dataclass
class Reduction(Primitive):
    """A sum, product, maximum or minimum over `axes`."""

    combine: str  # the elementwise op that joins two partial results
    numpy: np.ufunc
    identity: Callable[[DType], float]
    #: (gradient, output, input, axes) to the input's gradient; the first two keep the reduced axes.
    derivative: Callable[[Tensor, Tensor, Tensor, Shape], Tensor]

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return _infer(inputs[0], attributes)

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        dtype = widened(op.output.dtype)
        result = self.numpy.reduce(arrays[0].astype(dtype), op.attributes["axes"], dtype, initial=self.identity(dtype))
        return [np.reshape(result, op.output.shape)]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        g, y = (reshape(tensor, kept_shape(op)) for tensor in (backward.gradient, op.output))
        return [expand(self.derivative(g, y, op.inputs[0], op.attributes["axes"]), op.inputs[0].shape)]

    def decompose(self, op: Op) -> Sequence[Tensor] | None:
        x = op.inputs[0]
        if widened(x.dtype) == x.dtype:
            return None
        return [cast(widen(x).apply(op.type, **op.attributes), x.dtype)]

    @staticmethod
    def _output_axes(op: Op) -> list[int]:
        """Return the input axis behind each axis of the output."""
        reduced = () if op.attributes["keepdims"] else op.attributes["axes"]
        return [axis for axis in range(op.inputs[0].rank) if axis not in reduced]

    def order(self, op: Op, reads: Sequence[Access], output: int) -> list[int]:
        return reads[0].select(self._output_axes(op)).order

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        (read,), (write,), dtype = reads, writes, op.output.dtype
        if not read.size:
            nothing = Access(Value("identity", dtype, "literal", self.identity(dtype)), (), ())
            return [Map(op, [nothing.broadcast(write.shape)], [write], COPY)]
        sources = {axis: position for position, axis in enumerate(self._output_axes(op))}
        spread = write.arrange(read.shape, [sources.get(axis) for axis in range(len(read.shape))])
        if read.size == write.size:
            return [Map(op, [read], [spread], COPY)]
        return [Reduce(op, [read], [spread], TABLE[self.combine].function(dtype), self.identity(dtype))]

    def returns_operand(self, op: Op, position: int) -> bool:
        return True


def _extremum_derivative(g: Tensor, y: Tensor, x: Tensor, axes: Shape) -> Tensor:
    """Return the input's gradient for a maximum or a minimum. Ties share it equally."""
    chosen = x.apply("Equal", y)
    return where(chosen, g / total(cast(chosen, x.dtype), axes), 0)


def _product_derivative(g: Tensor, y: Tensor, x: Tensor, axes: Shape) -> Tensor:
    """Return the input's gradient for a product, by multiplying the other elements without dividing by a zero."""
    is_zero = x.apply("Equal", 0)
    ones_for_zeros = where(is_zero, 1, x)
    zeros_among_others = total(cast(is_zero, x.dtype), axes) - cast(is_zero, x.dtype)
    others = reduce("ReduceProd", ones_for_zeros, axes) / ones_for_zeros
    return where(zeros_among_others.apply("Equal", 0), g * others, 0)


DEFINITIONS.update(
    ReduceSum=Reduction("Add", np.add, lambda _: 0, lambda g, y, x, axes: g),
    ReduceProd=Reduction("Mul", np.multiply, lambda _: 1, _product_derivative),
    ReduceMax=Reduction("Max", np.maximum, lowest, _extremum_derivative),
    ReduceMin=Reduction("Min", np.minimum, highest, _extremum_derivative),
)


@register
class ReduceMean(Definition):
    """The mean over `axes`, computed in at least float32."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return _infer(inputs[0], attributes)

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        x = op.inputs[0]
        share = cast(widen(backward.gradient) / extent_of(x, op.attributes["axes"]), x.dtype)
        return [expand(reshape(share, kept_shape(op)), x.shape)]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        x = op.inputs[0]
        return [cast(widen(x).apply("ReduceSum", **op.attributes) / extent_of(x, op.attributes["axes"]), x.dtype)]

    def returns_operand(self, op: Op, position: int) -> bool:
        return True


def best_position(
    x: Tensor, axis: int, largest: bool = True, last: bool = False, among: Tensor | None = None
) -> Tensor:
    """Return the position of the best element along `axis`, of those in `among`.

    The result keeps the axis. A NaN beats all numbers.
    """
    require(x.shape[axis], f"axis {axis} is empty")
    x = where(among, x, lowest(x.dtype) if largest else highest(x.dtype)) if among else x
    is_best = x.apply("Equal", reduce("ReduceMax" if largest else "ReduceMin", x, [axis])).apply("Or", x.apply("IsNaN"))
    is_best = is_best.apply("And", among) if among else is_best
    places = where(is_best, iota(x.graph, x.shape, axis), 0 if last else x.shape[axis] - 1)
    return reduce("ReduceMax" if last else "ReduceMin", places, [axis])
