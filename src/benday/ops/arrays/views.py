"""Ops that only change how a tensor is read."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from benday.ir.access import Access, Value
from benday.ir.definition import Attributes, Backward, Definition, Gradients, register
from benday.ir.graph import Op, Tensor
from benday.ir.layout_preferences import LayoutPreference, before_reshape
from benday.ir.types import BOOL, Array, Shape, Type, broadcast_shapes, require
from benday.ops.base import View
from benday.ops.compose import reshape, sum_to, transpose


def as_slices(ranges: Sequence[range]) -> tuple[slice, ...]:
    return tuple(
        slice(span[0], span.stop if span.stop >= 0 else None, span.step) if span else slice(0) for span in ranges
    )


def restrict(access: Access, ranges: Sequence[range]) -> Access:
    starts = [span.start if span else 0 for span in ranges]
    return access.slice(starts, [span.step if len(span) > 1 else 0 for span in ranges], tuple(map(len, ranges)))


@register
class Identity(View):
    """Returns its input unchanged."""

    domain = ""

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return arrays

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return backward.gradients

    def view(self, op: Op, access: Access) -> Access:
        return access

    def returns_operand(self, op: Op, position: int) -> bool:
        return True

    def passed_layout_preferences(
        self, op: Op, layout_preferences: Mapping[Tensor, LayoutPreference]
    ) -> Iterable[tuple[Tensor, LayoutPreference | None]]:
        return [(op.inputs[0], layout_preferences.get(op.output))]


@register
class Watch(Definition):
    """An identity that no pattern sees through. It marks a tensor whose gradient is wanted, until autodiff has run."""

    can_merge = False
    magnitude = "following"

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return backward.gradients


@register
class Detach(Definition):
    """An identity that passes no gradient back."""

    is_row_wise = True
    magnitude = "passed on"

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [None]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return op.inputs


@register
class Reshape(View):
    """Gives the same elements, in row-major order, a new `shape`."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        x, shape = inputs[0], attributes["shape"]
        require(math.prod(shape) == x.size, f"shape {list(x.shape)} cannot be reshaped to {list(shape)}")
        return [Type(shape, x.dtype)]

    def folds_for_free(self, op: Op) -> bool:
        array = np.asarray(op.inputs[0].value)
        return self.view(op, Access(Value("", array.dtype), array.shape, array.strides)) is not None

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return [arrays[0].reshape(op.output.shape)]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [reshape(backward.gradient, op.inputs[0].shape)]

    def view(self, op: Op, access: Access) -> Access | None:
        return access.reshape(op.output.shape)

    def returns_operand(self, op: Op, position: int) -> bool:
        return True

    def passed_layout_preferences(
        self, op: Op, layout_preferences: Mapping[Tensor, LayoutPreference]
    ) -> Iterable[tuple[Tensor, LayoutPreference | None]]:
        (x,), y = op.inputs, op.output
        return [(x, before_reshape(x.shape, y.shape, layout_preferences.get(y)))] if y.size else []


@register
class Transpose(View):
    """Permutes the axes by `perm`."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        x, permutation = inputs[0], attributes["perm"]
        require(sorted(permutation) == list(range(x.rank)), f"{list(permutation)} does not permute {x.rank} axes")
        return [Type(tuple(x.shape[axis] for axis in permutation), x.dtype)]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return [arrays[0].transpose(op.attributes["perm"])]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [transpose(backward.gradient, map(op.attributes["perm"].index, range(op.output.rank)))]

    def view(self, op: Op, access: Access) -> Access:
        return access.select(op.attributes["perm"])

    def returns_operand(self, op: Op, position: int) -> bool:
        return bool(op.attributes["perm"] == tuple(range(op.output.rank)))

    def passed_layout_preferences(
        self, op: Op, layout_preferences: Mapping[Tensor, LayoutPreference]
    ) -> Iterable[tuple[Tensor, LayoutPreference | None]]:
        preference = layout_preferences.get(op.output)
        return [(op.inputs[0], preference and preference.renamed(op.attributes["perm"], op.output.rank))]


@register
class Expand(View):
    """Broadcasts the input to `shape`."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        x, shape = inputs[0], attributes["shape"]
        require(broadcast_shapes(x.shape, shape) == shape, f"shape {list(x.shape)} does not expand to {list(shape)}")
        return [Type(shape, x.dtype)]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return [np.broadcast_to(arrays[0], op.output.shape)]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [sum_to(backward.gradient, op.inputs[0].shape)]

    def view(self, op: Op, access: Access) -> Access:
        return access.broadcast(op.output.shape)

    def returns_operand(self, op: Op, position: int) -> bool:
        return True


@register
class Slice(View):
    """A strided slice. `ranges` holds, for each axis, the positions to keep."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        x, ranges = inputs[0], attributes["ranges"]
        for span, extent in zip(ranges, x.shape, strict=True):
            require(not span or (0 <= span[0] < extent and 0 <= span[-1] < extent), f"{span} exceeds extent {extent}")
        return [Type(tuple(map(len, ranges)), x.dtype)]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return [arrays[0][as_slices(op.attributes["ranges"])]]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        x, ranges = op.inputs[0], op.attributes["ranges"]
        if x.shape == op.output.shape:  # it only reverses axes
            return [backward.gradient.apply("Slice", ranges=ranges)]
        return [backward.gradient.apply("Pad", shape=x.shape, ranges=ranges, value=0)]

    def view(self, op: Op, access: Access) -> Access:
        return restrict(access, op.attributes["ranges"])

    def returns_operand(self, op: Op, position: int) -> bool:
        return bool(op.attributes["ranges"] == tuple(map(range, op.output.shape)))


@register
class Windows(View):
    """Sliding windows over the last axes: [..., *space] becomes [..., *positions, *kernel].

    Only decompositions make it, after autodiff, so it needs no gradient.
    """

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        x, positions, kernel = inputs[0], attributes["positions"], attributes["kernel"]
        return [Type((*x.shape[: -len(kernel)], *positions, *kernel), x.dtype)]

    @staticmethod
    def _strides(op: Op, strides: Shape) -> Shape:
        rank = len(op.attributes["kernel"])
        factors = (*op.attributes["strides"], *op.attributes["dilations"])
        return (
            *strides[:-rank],
            *(stride * factor for stride, factor in zip(strides[-rank:] * 2, factors, strict=True)),
        )

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        strides = self._strides(op, arrays[0].strides)
        return [np.lib.stride_tricks.as_strided(arrays[0], op.output.shape, strides, writeable=False)]

    def view(self, op: Op, access: Access) -> Access:
        shape = op.output.shape
        return Access(access.value, shape, self._strides(op, access.strides), access.offset).broadcast(shape)


@register
class RowMajor(View):
    """The input in row-major order in memory: from its producer if that meets the preference, and else by a copy.

    Only decompositions make it, after autodiff, so it needs no gradient.
    """

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return arrays

    def view(self, op: Op, access: Access) -> Access | None:
        moving = [axis for axis in access.order if access.shape[axis] > 1 and access.strides[axis]]
        return access if moving == sorted(moving) or not access.in_memory else None

    def passed_layout_preferences(
        self, op: Op, layout_preferences: Mapping[Tensor, LayoutPreference]
    ) -> Iterable[tuple[Tensor, LayoutPreference | None]]:
        return [(op.inputs[0], LayoutPreference.exactly(op.output.shape, range(op.output.rank)))]


@register
class Diagonals(View):
    """Matrices of `shape` that are constant along each diagonal, from a mask with an element for each of those.

    The first element is that of the last row and the first column.
    """

    can_fold = False

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        x, shape = inputs[0], attributes["shape"]
        require(x.type == Type((sum(shape[-2:]) - 1,), BOOL), f"{x.type} is no mask of the diagonals of {list(shape)}")
        return [Type(shape, BOOL)]

    def folds_for_free(self, op: Op) -> bool:
        return False  # as a constant, it would be stored whole

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        rows = np.lib.stride_tricks.sliding_window_view(arrays[0], op.output.shape[-1])[::-1]
        return [np.broadcast_to(rows, op.output.shape)]

    def view(self, op: Op, access: Access) -> Access:
        (rows, columns), (stride,) = op.output.shape[-2:], access.strides
        matrix = Access(access.value, (rows, columns), (-stride, stride), access.offset + (rows - 1) * stride)
        return matrix.broadcast(op.output.shape)


@register
class Iota(Definition):
    """The numbers 0, 1, 2, ... in row-major order. Kernels work them out from their loop counters."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type(attributes["shape"], attributes["dtype"])]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return [np.arange(op.output.size).reshape(op.output.shape)]

    @staticmethod
    def access(op: Op) -> Access:
        return Access.dense(Value(op.output.name, op.output.dtype, "index"), op.output.shape)
