"""The tensors that a module owns: its parameters and its buffers."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from benday.base.arguments import whole_number
from benday.base.errors import InputError, MismatchError, ModelError
from benday.ir.arrays import as_numbers, read_only
from benday.ir.encodings import EncodedMatrix, Encoding
from benday.ir.types import BFLOAT16, FLOAT16, FLOAT32, Array, DType, is_float
from benday.nn.context import calling_line, current_trace
from benday.nn.operations.sizes import concrete
from benday.nn.tensor import Tensor

_keys = itertools.count()
_seed, _draws = 0, itertools.count()


def manual_seed(seed: int) -> None:
    """Set the seed from which the next modules draw their initial weights. It is 0 at first."""
    global _seed, _draws
    _seed, _draws = whole_number("seed", seed, 0, 2**64 - 1), itertools.count()


def next_random_state() -> list[int]:
    """Return the seed of a NumPy generator that no earlier draw has had."""
    return [_seed, next(_draws)]


class StoredTensor(Tensor):
    """A tensor with values of its own. They are made when first needed, so a module that is loaded draws nothing.

    Its array is replaced and never changed, so models can share it. One of 16-bit floats is float32 to `forward`,
    and so is one of quantized blocks.
    """

    #: How its array stands for its values, if that holds quantized blocks.
    encoding: Encoding | None = None

    def __init__(self, data: Any) -> None:
        values = data.numpy() if isinstance(data, Tensor) else as_numbers("data", data)
        super().__init__(values.shape, FLOAT32 if is_float(values.dtype) else values.dtype)
        self.key = next(_keys)  # the same in a model's copy of the module
        self._values: Array | Callable[[], Array] | None = None
        self.copy_(values)

    @classmethod
    def empty(cls, *shape: int, dtype: DType = FLOAT32) -> Self:
        """Return one of that shape, which is zero until it is initialized or loaded."""
        if not all(isinstance(size, int | np.integer) and size >= 0 for size in shape):
            raise MismatchError(f"{calling_line()}: a layer cannot have the shape {list(shape)}. Give whole numbers.")
        tensor = cls(np.zeros((), dtype))
        tensor.shape = concrete(shape)
        return tensor.zero_()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy that the user makes is another weight, which starts from the same values."""
        clone = copy.copy(self)
        clone.key = next(_keys)
        return clone

    @property
    def values(self) -> Array:
        """The read-only values, in the type in which they are stored. Quantized blocks are decoded into float32."""
        return read_only(EncodedMatrix(self.stored, self.encoding).decoded()) if self.encoding else self.stored

    @property
    def stored(self) -> Array:
        """The read-only array as it is stored."""
        if callable(self._values):
            self._values = read_only(self._values())
        assert self._values is not None, "this copy of the module has no weights"
        return self._values

    def share(self, values: Array | None) -> Self:
        """Take an array of the right shape without copying it, or with None forget the values."""
        self._values = None if values is None else read_only(values)
        return self

    def share_blocks(self, matrix: EncodedMatrix) -> Self:
        """Take a quantized matrix of the right shape without copying it."""
        self.encoding = matrix.encoding
        return self.share(matrix.blocks)

    @property
    def data(self) -> Self:
        return self

    @data.setter
    def data(self, values: Any) -> None:
        self.overwritten_at = None  # `weight.data *= 2` assigns its result here
        self.copy_(values)

    def initialize(self, make: Callable[[tuple[int, ...]], Array]) -> Self:
        """Have the values come from a function of the shape, when they are first needed."""
        if current_trace.get():
            raise ModelError(
                f"{calling_line()}: forward cannot make or change a parameter or a buffer. Do that in __init__."
            )
        shape, dtype = concrete(self.shape), self.dtype
        self._values = lambda: np.asarray(make(shape), dtype)
        self.encoding = None
        return self

    def copy_(self, source: Any) -> Self:
        values = source.numpy() if isinstance(source, Tensor) else as_numbers("source", source)
        if values.shape != self.shape:
            raise InputError(f"A tensor of shape {list(self.shape)} cannot be set to {list(values.shape)}.")
        self.initialize(np.zeros)
        keeps_type = is_float(self.dtype) and values.dtype in (FLOAT16, BFLOAT16)
        return self.share(values.astype(values.dtype if keeps_type else self.dtype, order="C"))

    def fill_(self, value: float) -> Self:
        return self.initialize(lambda shape: np.full(shape, value, FLOAT32))

    def zero_(self) -> Self:
        return self.fill_(0)

    def uniform_(self, a: float = 0, b: float = 1) -> Self:
        state = next_random_state()
        return self.initialize(lambda shape: np.random.default_rng(state).random(shape, np.float32) * (b - a) + a)

    def normal_(self, mean: float = 0, std: float = 1) -> Self:
        state = next_random_state()
        return self.initialize(
            lambda shape: np.random.default_rng(state).standard_normal(shape, np.float32) * std + mean
        )

    def zero_rows_(self, rows: Sequence[int]) -> Self:
        unchanged = copy.copy(self)

        def with_zero_rows(shape: tuple[int, ...]) -> Array:
            values = unchanged.values.copy()
            values[list(rows)] = 0
            return values

        return self.initialize(with_zero_rows)


class Buffer(StoredTensor):
    """A tensor of a module that the optimizer does not change, such as a running mean."""

    persistent = True  # whether `state_dict` has it


class Parameter(StoredTensor):
    """A weight, which starts from a copy of `data`. Floats are float32."""

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data)
        if requires_grad and not is_float(self.dtype):
            raise InputError(f"{calling_line()}: a parameter of {self.dtype.name} cannot train. Give it floats.")
        self.requires_grad = requires_grad

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self
