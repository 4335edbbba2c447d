"""Where an update finds the optimizer's tensors and leaves their next values: in the state, or in a file."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from benday.base.sizes import ceil_divide, round_up
from benday.ir.graph import Tensor
from benday.ops.compose import concat, split, zeros_like
from benday.training.parallel.buckets import flatten, unflatten
from benday.training.step_spec import StateKey, StepSpec

#: An offloaded update goes in chunks of about this fraction of the weights, and within these numbers of elements.
CHUNKS, SMALLEST_CHUNK, LARGEST_CHUNK = 32, 1 << 12, 1 << 22
WHOLE_VECTORS = 64


class Moments:
    """Reads and writes optimizer state that lies in the weight store, so that each weight is updated in one part."""

    def __init__(self, state: Callable[[StateKey], Tensor]) -> None:
        self._state = state
        self.following: dict[StateKey, Tensor] = {}

    def cut(self, name: str, tensor: Tensor) -> list[Tensor]:
        """Split a weight or its gradient into the parts in which it is updated."""
        return [tensor]

    def join(self, name: str, parts: Sequence[Tensor]) -> Tensor:
        return parts[0]

    def read(self, key: StateKey, weights: Sequence[Tensor]) -> list[Tensor]:
        """Return the optimizer state `key`, with a part for each of the weight's parts."""
        return [self._state(key)]

    def write(self, key: StateKey, parts: Sequence[Tensor]) -> None:
        self.following[key] = parts[0]


class OffloadedMoments(Moments):
    """Reads and writes optimizer state that lies in a file, in chunks.

    A weight that fits a chunk stays whole, so that its update still fuses with its gradient's product.
    """

    def __init__(self, state: Callable[[StateKey], Tensor], step_spec: StepSpec) -> None:
        super().__init__(state)
        self._step_spec, self._types = step_spec, {key[1]: step_spec.state[key] for key in step_spec.state_tensors}
        chunk = sum(math.prod(tensor_type.shape) for tensor_type in self._types.values()) // CHUNKS
        self._chunk = min(max(chunk, SMALLEST_CHUNK), LARGEST_CHUNK)
        self._slots = max((len(group.state_tensors) for group in step_spec.groups), default=0)

    def _order(self, name: str) -> Sequence[int]:
        return [0] if self._step_spec.shards_optimizer else self._step_spec.order_of(name)

    def cut(self, name: str, tensor: Tensor) -> list[Tensor]:
        if tensor.size <= self._chunk or name not in self._types:
            return [tensor]
        size = round_up(ceil_divide(tensor.size, ceil_divide(tensor.size, self._chunk)), WHOLE_VECTORS)
        sizes = [min(size, tensor.size - start) for start in range(0, tensor.size, size)]
        return split(flatten(tensor, self._order(name)), 0, sizes)

    def join(self, name: str, parts: Sequence[Tensor]) -> Tensor:
        return parts[0] if len(parts) == 1 else unflatten(concat(parts, 0), self._types[name].shape, self._order(name))

    def _transfers(
        self, key: StateKey, parts: Sequence[Tensor]
    ) -> Iterator[tuple[Tensor, Sequence[int], dict[str, object]]]:
        """Yield each part, with its order in the file and the attributes of its ops."""
        order = self._order(key[1]) if len(parts) == 1 else [0]
        for part, start in zip(parts, accumulate((part.size for part in parts), initial=0), strict=False):
            yield part, order, {"subject": (*key, start), "window": self._slots * self._chunk * part.dtype.itemsize}

    def read(self, key: StateKey, weights: Sequence[Tensor]) -> list[Tensor]:
        return [
            unflatten(part.graph.emit("Fetch", length=part.size, dtype=part.dtype, **where), part.shape, order)
            if part.size
            else zeros_like(part)
            for part, order, where in self._transfers(key, weights)
        ]

    def write(self, key: StateKey, parts: Sequence[Tensor]) -> None:
        for part, order, where in self._transfers(key, parts):
            if part.size:
                flatten(part, order).apply("Store", **where)
