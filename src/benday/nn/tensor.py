"""The tensors that a `forward` computes with. They have PyTorch's methods, and record what is done to them."""

# To mypy, NumPy's operators overlap with the reflected ones here, though `__array_ufunc__` switches those off.
# mypy: disable-error-code="misc"

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from benday.base.errors import ModelError, suggest
from benday.ir.arrays import read_only
from benday.ir.types import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT32,
    INT64,
    SUPPORTED,
    Array,
    DType,
    is_float,
    normalize_axis,
    require,
)
from benday.nn.context import calling_line
from benday.nn.operations import elementwise, indexing, products, reductions, shapes
from benday.nn.operations.operation import Operation, TensorType
from benday.nn.operations.sizes import Shape, Size, SymbolicSize, as_size, is_same, product
from benday.nn.value import Value, checking

Number = builtins.int | builtins.float | builtins.bool
Dims = builtins.int | Sequence[builtins.int] | None
# In the class below, the methods `int`, `float` and `bool` hide Python's types.
Int = builtins.int
Float = builtins.float
Bool = builtins.bool


class MissingMethodError(ModelError, AttributeError):
    """A `forward` uses a part of PyTorch that `benday.nn` lacks."""


class ValuesAndIndices(NamedTuple):
    """The result of `max` or `min` along an axis."""

    values: Tensor
    indices: Tensor


class Tensor(Value):
    """A value in a traced `forward`. It has a shape and a dtype, but no numbers."""

    __array_ufunc__ = None  # so that an array on the left defers to the operators below
    __hash__ = object.__hash__
    #: Where it runs is decided later. It is here for code such as `arange(n, device=x.device)`.
    device = "traced"

    def __repr__(self) -> str:
        kind = type(self).__name__ if type(self).__name__ in ("Parameter", "Buffer") else "Tensor"
        return f"<{kind} {self.describe()}>"

    def __deepcopy__(self, memo: dict[Int, Any]) -> Tensor:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        if name.endswith("_"):
            advice = f"Tensors never change in place, so assign the result of {name[:-1]}."
        else:
            advice = suggest(name, (known for known in dir(Tensor) if not known.startswith("_")))
        raise MissingMethodError(f"{calling_line()}: a tensor of benday.nn has no {name!r}. {advice}")

    def _refuse_values(self) -> NoReturn:
        with checking("Python", self):
            require(False, "a tensor has no values while forward is traced. Choose by them with functional.where")
        raise AssertionError

    __bool__ = __int__ = __float__ = item = tolist = _refuse_values

    def __setitem__(self, index: object, value: object) -> None:
        with checking("assignment", self):
            require(False, "tensors never change in place. Build the result with masked_fill, where or cat")

    def numpy(self) -> Array:
        """Return the values of a tensor that follows from constants, parameters and buffers alone."""
        from benday.nn.evaluation import evaluate

        return evaluate(self)

    # Shape

    @property
    def ndim(self) -> Int:
        return len(self.shape)

    def dim(self) -> Int:
        return self.ndim

    def size(self, dim: Int | None = None) -> Any:
        return self.shape if dim is None else self.shape[self.axis(dim)]

    def numel(self) -> Size:
        return product(self.shape)

    def __len__(self) -> Int:
        with checking("len", self):
            return Int(self.size(0))

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self.unbind())

    def axis(self, dim: Int, extra: Int = 0) -> Int:
        """Return `dim` counted from the front, in a tensor with `extra` more axes."""
        with checking(f"dim={dim}", self):
            return normalize_axis(Int(as_size(dim)), self.ndim + extra)

    def _axes(self, dim: Dims) -> tuple[Int, ...]:
        dims = dim if isinstance(dim, Sequence) else () if dim is None else (dim,)
        return tuple(sorted({self.axis(one) for one in dims} if dims else range(self.ndim)))

    def reshape(self, *shape: Size | Sequence[Size]) -> Tensor:
        with checking("reshape", self):
            sizes = sizes_in(shape)
            unknown = [axis for axis, size in enumerate(sizes) if is_same(size, -1)]
            require(len(unknown) <= 1, "only one size may be -1")
            if unknown:
                count, others = self.numel(), -product(sizes)
                if is_same(count, 0) and is_same(others, 0):  # a rank's batch may have no rows
                    count, others = (product(n for n in of if not is_same(n, 0)) for of in (self.shape, sizes))
                    others = -others
                is_whole = not isinstance(count, Int) or not isinstance(others, Int) or (others and not count % others)
                require(is_whole, f"its {count} elements do not make the shape {list(sizes)}")
                sizes = shapes.with_size(sizes, unknown[0], count // others)
        return self if _is_same_shape(sizes, self.shape) else apply(shapes.Reshape(sizes), self)

    view = reshape

    def reshape_as(self, other: Tensor) -> Tensor:
        return self.reshape(other.shape)

    view_as = reshape_as

    def flatten(self, start_dim: Int = 0, end_dim: Int = -1) -> Tensor:
        if not self.ndim:
            return self.reshape(1)
        start, end = self.axis(start_dim), self.axis(end_dim) + 1
        with checking("flatten", self):
            require(start < end, "start_dim comes after end_dim")
        return self.reshape(*self.shape[:start], product(self.shape[start:end]), *self.shape[end:])

    def unflatten(self, dim: Int, sizes: Sequence[Size]) -> Tensor:
        axis = self.axis(dim)
        inferred = [self.shape[axis] // -product(sizes) if is_same(size, -1) else size for size in sizes]
        return self.reshape(*self.shape[:axis], *inferred, *self.shape[axis + 1 :])

    def unsqueeze(self, dim: Int) -> Tensor:
        axis = self.axis(dim, extra=1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def squeeze(self, dim: Dims = None) -> Tensor:
        axes = self._axes(dim)
        return self.reshape([n for axis, n in enumerate(self.shape) if not (axis in axes and is_same(n, 1))])

    def permute(self, *dims: Int | Sequence[Int]) -> Tensor:
        order = tuple(self.axis(Int(dim)) for dim in sizes_in(dims))
        return self if order == tuple(range(self.ndim)) else apply(shapes.Permute(order), self)

    def transpose(self, dim0: Int, dim1: Int) -> Tensor:
        order = list(range(self.ndim))
        order[self.axis(dim0)], order[self.axis(dim1)] = self.axis(dim1), self.axis(dim0)
        return self.permute(order)

    def t(self) -> Tensor:
        return self.permute(range(self.ndim)[::-1])

    T = property(t)

    @property
    def mT(self) -> Tensor:
        return self.transpose(-2, -1)

    def expand(self, *sizes: Size | Sequence[Size]) -> Tensor:
        with checking("expand", self):
            given = sizes_in(sizes)
            old = (*[1] * (len(given) - self.ndim), *self.shape)
        shape = tuple(old[axis] if is_same(size, -1) else size for axis, size in enumerate(given))
        return self if _is_same_shape(shape, self.shape) else apply(shapes.Expand(shape), self)

    def expand_as(self, other: Tensor) -> Tensor:
        return self.expand(other.shape)

    def repeat(self, *repeats: Size | Sequence[Size]) -> Tensor:
        with checking("repeat", self):
            counts = sizes_in(repeats)
            require(len(counts) >= self.ndim, "it needs a count for each axis")
        x = self.reshape(*[1] * (len(counts) - self.ndim), *self.shape)
        for axis, count in enumerate(counts):
            if not is_same(count, 1):
                x = x.unsqueeze(axis).expand(*x.shape[:axis], count, *x.shape[axis:]).flatten(axis, axis + 1)
        return x.clone()

    def repeat_interleave(self, repeats: Size, dim: Int | None = None) -> Tensor:
        x, axis = (self.flatten(), 0) if dim is None else (self, self.axis(dim))
        copies = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], repeats, *x.shape[axis + 1 :])
        return copies.flatten(axis, axis + 1).clone()

    def contiguous(self) -> Tensor:
        """Return the tensor itself. The compiler chooses the layout in memory."""
        return self

    def clone(self) -> Tensor:
        """Return an equal tensor, which `+=` and `inplace=True` can replace while this one stays in use."""
        copy = apply(shapes.Reshape(self.shape), self)
        copy.view_of = None
        return copy

    # Parts

    def __getitem__(self, index: Any) -> Tensor:
        from benday.nn.subscripts import subscript

        return subscript(self, index)

    def narrow(self, dim: Int, start: Size, length: Size) -> Tensor:
        axis = self.axis(dim)
        size = self.shape[axis]
        start = start + size if isinstance(start, Int) and start < 0 else start
        with checking("narrow", self):
            is_outside = any(isinstance(count, Int) and count < 0 for count in (start, length, size - start - length))
            require(not is_outside, f"axis {axis} has no {length} elements from position {start}")
        return self if is_same(length, size) else apply(shapes.Slice(axis, start, length), self)

    def select(self, dim: Int, index: Size) -> Tensor:
        return self.narrow(dim, index, 1).squeeze(dim)

    def split(self, split_size_or_sections: Size | Sequence[Size], dim: Int = 0) -> tuple[Tensor, ...]:
        size, given = self.size(dim), split_size_or_sections
        with checking("split", self):
            if isinstance(given, Sequence):
                sizes = list(given)
                require(is_same(sum(sizes), size), f"the sizes {sizes} do not add up to {size}")
            else:
                require(given > 0, "the size of a part must be positive")
                whole_parts, rest = Int(size // given), size % given
                sizes = [given] * whole_parts if is_same(rest, 0) else [*[given] * whole_parts, rest]
        return tuple(self.narrow(dim, sum(sizes[:number]), length) for number, length in enumerate(sizes))

    def chunk(self, chunks: Int, dim: Int = 0) -> tuple[Tensor, ...]:
        return self.split((self.size(dim) + chunks - 1) // chunks, dim)

    def unbind(self, dim: Int = 0) -> tuple[Tensor, ...]:
        with checking("unbind", self):
            count = Int(self.size(dim))
        return tuple(self.select(dim, index) for index in range(count))

    def flip(self, *dims: Int | Sequence[Int]) -> Tensor:
        x = self
        for dim in sizes_in(dims):
            x = apply(shapes.Flip(self.axis(Int(dim))), x)
        return x

    def index_select(self, dim: Int, index: Operand) -> Tensor:
        return apply(indexing.IndexSelect(self.axis(dim)), self, as_tensor(index))

    def gather(self, dim: Int, index: Tensor) -> Tensor:
        with checking("gather", self, index):
            require(index.ndim == self.ndim, "the index needs as many axes as the tensor")
        positions = [arange(size).reshape(size, *[1] * (self.ndim - axis - 1)) for axis, size in enumerate(index.shape)]
        positions[self.axis(dim)] = index
        return self[tuple(positions)]

    # Types

    def to(
        self, target: DTypeLike | Tensor | None = None, *, dtype: DTypeLike | None = None, device: str | None = None
    ) -> Tensor:
        """Convert to a NumPy dtype, or to that of another tensor. A tensor's `device` changes nothing."""
        wanted = target.dtype if isinstance(target, Tensor) else dtype if dtype is not None else target
        if wanted is None or (isinstance(wanted, str) and wanted == self.device):
            return self
        checked = checked_dtype(wanted)
        return self if checked == self.dtype else apply(elementwise.Cast(checked), self)

    def type_as(self, other: Tensor) -> Tensor:
        return self.to(other)

    def float(self) -> Tensor:
        return self.to(FLOAT32)

    def long(self) -> Tensor:
        return self.to(INT64)

    def int(self) -> Tensor:
        return self.to(INT32)

    def bool(self) -> Tensor:
        return self.to(BOOL)

    def detach(self) -> Tensor:
        return apply(elementwise.Detach(), self) if is_float(self.dtype) else self

    def _as_float(self) -> Tensor:
        return self if is_float(self.dtype) else self.float()

    def _as_number(self) -> Tensor:
        return self.long() if self.dtype == BOOL else self

    # Arithmetic

    def __add__(self, other: Operand) -> Tensor:
        left, right = promoted(self, other)
        return _map("Or" if left.dtype == BOOL else "Add", left, right)

    def __mul__(self, other: Operand) -> Tensor:
        left, right = promoted(self, other)
        return _map("And" if left.dtype == BOOL else "Mul", left, right)

    __radd__ = __add__
    __rmul__ = __mul__

    def __sub__(self, other: Operand) -> Tensor:
        return _map("Sub", *promoted(self._as_number(), other))

    def __rsub__(self, other: Operand) -> Tensor:
        return _map("Sub", *promoted(other, self._as_number()))

    def __truediv__(self, other: Operand) -> Tensor:
        return _map("Div", *(operand._as_float() for operand in promoted(self, other)))

    def __iadd__(self, other: Operand) -> Tensor:
        return overwrite(self, self + other)

    def __isub__(self, other: Operand) -> Tensor:
        return overwrite(self, self - other)

    def __imul__(self, other: Operand) -> Tensor:
        return overwrite(self, self * other)

    def __itruediv__(self, other: Operand) -> Tensor:
        return overwrite(self, self / other)

    def __ifloordiv__(self, other: Operand) -> Tensor:
        return overwrite(self, self // other)

    def __imod__(self, other: Operand) -> Tensor:
        return overwrite(self, self % other)

    def __ipow__(self, other: Operand) -> Tensor:
        return overwrite(self, self**other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return promoted(other, self)[0] / self

    def __floordiv__(self, other: Operand) -> Tensor:
        left, right = promoted(self._as_number(), other)
        return (left / right).floor() if is_float(left.dtype) else apply(elementwise.FloorDivide(), left, right)

    def __mod__(self, other: Operand) -> Tensor:
        return self - self // other * other

    def __pow__(self, other: Operand) -> Tensor:
        return _map("Pow", *promoted(self._as_number(), other))

    def __rpow__(self, other: Operand) -> Tensor:
        return _map("Pow", *promoted(other, self._as_number()))

    def __matmul__(self, other: Operand) -> Tensor:
        return apply(products.MatMul(), self, as_tensor(other))

    def __rmatmul__(self, other: Operand) -> Tensor:
        return as_tensor(other) @ self

    def __neg__(self) -> Tensor:
        return _map("Neg", self._as_number())

    def __abs__(self) -> Tensor:
        return _map("Abs", self)

    pow, matmul, abs = __pow__, __matmul__, __abs__

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return _map("Equal", *promoted(self, other))

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return ~(self == other)

    def __lt__(self, other: Operand) -> Tensor:
        return _map("Less", *promoted(self._as_number(), other))

    def __le__(self, other: Operand) -> Tensor:
        return _map("LessOrEqual", *promoted(self._as_number(), other))

    def __gt__(self, other: Operand) -> Tensor:
        return _map("Greater", *promoted(self._as_number(), other))

    def __ge__(self, other: Operand) -> Tensor:
        return _map("GreaterOrEqual", *promoted(self._as_number(), other))

    eq, ne = __eq__, __ne__

    def __and__(self, other: Operand) -> Tensor:
        return _map("And", *promoted(self, other))

    def __or__(self, other: Operand) -> Tensor:
        return _map("Or", *promoted(self, other))

    def __xor__(self, other: Operand) -> Tensor:
        return _map("Xor", *promoted(self, other))

    def __iand__(self, other: Operand) -> Tensor:
        return overwrite(self, self & other)

    def __ior__(self, other: Operand) -> Tensor:
        return overwrite(self, self | other)

    def __ixor__(self, other: Operand) -> Tensor:
        return overwrite(self, self ^ other)

    def __invert__(self) -> Tensor:
        return _map("Not", self)

    def exp(self) -> Tensor:
        return _map("Exp", self._as_float())

    def expm1(self) -> Tensor:
        return _map("Expm1", self._as_float())

    def log(self) -> Tensor:
        return _map("Log", self._as_float())

    def log1p(self) -> Tensor:
        return _map("Log1p", self._as_float())

    def sqrt(self) -> Tensor:
        return _map("Sqrt", self._as_float())

    def rsqrt(self) -> Tensor:
        return 1 / self.sqrt()

    def square(self) -> Tensor:
        return self * self

    def sin(self) -> Tensor:
        return _map("Sin", self._as_float())

    def cos(self) -> Tensor:
        return _map("Cos", self._as_float())

    def tanh(self) -> Tensor:
        return _map("Tanh", self._as_float())

    def sigmoid(self) -> Tensor:
        return _map("Sigmoid", self._as_float())

    def erf(self) -> Tensor:
        return _map("Erf", self._as_float())

    def relu(self) -> Tensor:
        return _map("Relu", self)

    def floor(self) -> Tensor:
        return _map("Floor", self) if is_float(self.dtype) else self

    def maximum(self, other: Operand) -> Tensor:
        return _map("Max", *promoted(self, other))

    def minimum(self, other: Operand) -> Tensor:
        return _map("Min", *promoted(self, other))

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Tensor:
        """Limit the values. One that equals a bound keeps its gradient."""
        x = self if min is None else where(self < min, min, self)
        return x if max is None else where(x > max, max, x)

    def masked_fill(self, mask: Operand, value: Operand) -> Tensor:
        return where(mask, as_tensor(value).to(self), self)

    def _diagonals(self) -> Tensor:
        return arange(self.size(-1)) - arange(self.size(-2)).unsqueeze(1)

    def tril(self, diagonal: Size = 0) -> Tensor:
        return self.masked_fill(self._diagonals() > diagonal, 0)

    def triu(self, diagonal: Size = 0) -> Tensor:
        return self.masked_fill(self._diagonals() < diagonal, 0)

    # Reductions

    def _reduce(self, op_type: str, dim: Dims, keepdim: Bool) -> Tensor:
        return apply(reductions.Reduce(op_type, self._axes(dim), keepdim), self) if self.ndim else self

    def sum(self, dim: Dims = None, keepdim: Bool = False) -> Tensor:
        return (self if is_float(self.dtype) else self.long())._reduce("ReduceSum", dim, keepdim)

    def mean(self, dim: Dims = None, keepdim: Bool = False) -> Tensor:
        return self._reduce("ReduceMean", dim, keepdim)

    def var(self, dim: Dims = None, unbiased: Bool = True, keepdim: Bool = False, correction: Int = 1) -> Tensor:
        count = product(self.shape[axis] for axis in self._axes(dim))
        squares = (self - self.mean(dim, keepdim=True)).square().sum(dim, keepdim)
        return squares / (count - correction if unbiased else count)

    def std(self, dim: Dims = None, unbiased: Bool = True, keepdim: Bool = False, correction: Int = 1) -> Tensor:
        return _root(self.var(dim, unbiased, keepdim, correction), 2)

    def norm(self, p: Float = 2, dim: Dims = None, keepdim: Bool = False) -> Tensor:
        if p == np.inf:
            return self.abs().amax(dim, keepdim)
        return _root((self.square() if p == 2 else self.abs() ** p).sum(dim, keepdim), p)

    def amax(self, dim: Dims = None, keepdim: Bool = False) -> Tensor:
        return self._as_number()._reduce("ReduceMax", dim, keepdim).to(self)

    def amin(self, dim: Dims = None, keepdim: Bool = False) -> Tensor:
        return self._as_number()._reduce("ReduceMin", dim, keepdim).to(self)

    def any(self, dim: Dims = None, keepdim: Bool = False) -> Tensor:
        return self.bool().amax(dim, keepdim)

    def all(self, dim: Dims = None, keepdim: Bool = False) -> Tensor:
        return self.bool().amin(dim, keepdim)

    def _position_of_extreme(self, dim: Int | None, keepdim: Bool, largest: Bool) -> Tensor:
        if dim is None:
            return self.flatten()._position_of_extreme(0, False, largest).reshape([1] * self.ndim if keepdim else [])
        positions = apply(reductions.ArgMax(self.axis(dim), largest), self._as_number())
        return positions if keepdim else positions.squeeze(dim)

    def argmax(self, dim: Int | None = None, keepdim: Bool = False) -> Tensor:
        return self._position_of_extreme(dim, keepdim, largest=True)

    def argmin(self, dim: Int | None = None, keepdim: Bool = False) -> Tensor:
        return self._position_of_extreme(dim, keepdim, largest=False)

    def _values_at(self, dim: Int, indices: Tensor, keepdim: Bool) -> ValuesAndIndices:
        values = self.gather(dim, indices)
        return (
            ValuesAndIndices(values, indices)
            if keepdim
            else ValuesAndIndices(values.squeeze(dim), indices.squeeze(dim))
        )

    def max(self, dim: Int | None = None, keepdim: Bool = False) -> Any:
        """Return the largest element or, along `dim`, the largest values and their indices."""
        return self.amax() if dim is None else self._values_at(dim, self.argmax(dim, keepdim=True), keepdim)

    def min(self, dim: Int | None = None, keepdim: Bool = False) -> Any:
        """Return the smallest element or, along `dim`, the smallest values and their indices."""
        return self.amin() if dim is None else self._values_at(dim, self.argmin(dim, keepdim=True), keepdim)

    def cumsum(self, dim: Int) -> Tensor:
        return apply(reductions.CumSum(self.axis(dim)), self if is_float(self.dtype) else self.long())

    def softmax(self, dim: Int) -> Tensor:
        return apply(reductions.Softmax(self.axis(dim)), self)

    def log_softmax(self, dim: Int) -> Tensor:
        return apply(reductions.Softmax(self.axis(dim), log=True), self)

    def logsumexp(self, dim: Dims, keepdim: Bool = False) -> Tensor:
        largest = self.amax(dim, keepdim=True).detach()
        shift = largest.masked_fill(largest.abs() == np.inf, 0)
        result = (self - shift).exp().sum(dim, keepdim=True).log() + shift
        return result if keepdim else result.squeeze(dim)


class Constant(Tensor):
    """A tensor whose numbers are known while tracing."""

    def __init__(self, values: Array) -> None:
        super().__init__(values.shape, values.dtype)
        self.values = read_only(values)


class Input(Tensor):
    """An input of the model, which each batch gives by this name."""

    def __init__(self, name: str, shape: Shape, dtype: DType) -> None:
        super().__init__(shape, dtype)
        self.name = name


Operand = Tensor | Number | SymbolicSize | Array


def apply(operation: Operation, *inputs: Tensor) -> Tensor:
    """Record an operation on those tensors, and return its result."""
    for operand in inputs:
        operand.refuse_if_overwritten()
    with checking(operation.describe(), *inputs):
        shape, dtype = operation.output_type([TensorType(x.shape, x.dtype) for x in inputs])
    result = Tensor(shape, dtype, operation, inputs)
    if operation.is_view:
        result.view_of = inputs[0].base()
    return result


def overwrite(input: Tensor, result: Tensor, inplace: Bool = True) -> Tensor:
    """Return `result`. Where PyTorch would write it over `input`, any later use of that memory is refused."""
    if inplace and result is not input:
        input.base().overwritten_at = calling_line()
    return result


def _map(op_type: str, *inputs: Tensor) -> Tensor:
    return apply(elementwise.Elementwise(op_type), *inputs)


def _root(x: Tensor, degree: Float) -> Tensor:
    """Return the root, with a gradient of zero at zero, as PyTorch's norms have."""
    is_zero = x == 0
    positive = x.masked_fill(is_zero, 1)
    return (positive.sqrt() if degree == 2 else positive ** (1 / degree)).masked_fill(is_zero, 0)


def _is_same_shape(shape: Shape, other: Shape) -> Bool:
    return len(shape) == len(other) and all(map(is_same, shape, other))


def sizes_in(arguments: Sequence[Any]) -> Shape:
    """Return the sizes of a call such as `reshape(2, 3)` or `reshape((2, 3))`."""
    is_nested = len(arguments) == 1 and isinstance(arguments[0], Sequence)
    return tuple(map(as_size, arguments[0] if is_nested else arguments))


def checked_dtype(dtype: DTypeLike) -> DType:
    with checking("the conversion"):
        try:
            checked = np.dtype(dtype)
        except TypeError:
            checked = np.dtype(object)
        require(checked in SUPPORTED, f"{dtype!r} is no supported type. Give one of NumPy's, such as np.float32")
    return checked


def as_tensor(data: Any, dtype: DTypeLike | None = None) -> Tensor:
    """Return a tensor as it is, and anything else as a constant. Floats become float32 unless `dtype` is given."""
    if isinstance(data, SymbolicSize):
        data = apply(elementwise.SizeAsTensor(data))
    if isinstance(data, Tensor):
        return data.to(dtype)
    with checking("making a tensor"):
        values = np.array(data)
        require(values.dtype in SUPPORTED, f"{type(data).__name__} is no tensor, number or array of numbers")
    usual = FLOAT32 if values.dtype == FLOAT64 else values.dtype
    with np.errstate(over="ignore"):
        return Constant(values.astype(usual if dtype is None else checked_dtype(dtype), copy=False))


def _category(dtype: DType) -> Int:
    return 2 if is_float(dtype) else 0 if dtype == BOOL else 1


def promoted(*operands: Operand) -> list[Tensor]:
    """Return the operands as tensors of one type, by PyTorch's rules.

    Floats win over integers, and those over booleans. Among equals the wider type wins, but a scalar has no say.
    """
    tensors = list(map(as_tensor, operands))
    ranks = [
        (_category(x.dtype), x.ndim > 0, isinstance(given, Tensor), x.dtype.itemsize)
        for given, x in zip(operands, tensors, strict=True)
    ]
    dtype = tensors[ranks.index(max(ranks))].dtype
    return [as_tensor(operand, dtype) for operand in operands]


def where(condition: Operand, input: Operand, other: Operand) -> Tensor:
    """Return `input` where the condition holds, and `other` elsewhere."""
    return _map("Where", as_tensor(condition), *promoted(input, other))


def arange(count: Size) -> Tensor:
    return apply(elementwise.Arange(count))
