"""State that layers keep from one step of generation to the next."""

from typing import NamedTuple

from benday.ir.network import NEXT
from benday.ir.types import FLOAT32, DType
from benday.nn.context import current_scope
from benday.nn.module import join_names
from benday.nn.operations.kv_cache import (
    CachedAttention,
    CheckedIndex,
    RowsOfCache,
    StoreInCache,
    StoreRows,
    VectorCodes,
    VectorScales,
)
from benday.nn.operations.sizes import Shape
from benday.nn.tensor import Input, Tensor, apply


class CacheFormat(NamedTuple):
    """How a KV cache is stored. `ops/layers/kv_cache.py` has the details."""

    is_16_bit: bool = False
    key_panel: int = 1


class Cache:
    """A layer asks for state by a name of its own. The runtime keeps it, starting from zeros.

    The state has a row for each sequence, with room for `capacity` tokens. `sizes` has those as its first two axes.
    `rows` has the row of each of the batch's entries, and `slots`, [batch, tokens], the places of this step's tokens.
    """

    def __init__(self, sizes: Tensor, rows: Tensor, slots: Tensor, format: CacheFormat) -> None:
        self.rows, self.slots = apply(CheckedIndex(0), rows, sizes), apply(CheckedIndex(1), slots, sizes)
        self.row_count, self.capacity, self._format = sizes.shape[0], sizes.shape[1], format
        #: The further outputs of the step: the next value of each piece of state.
        self.updates: dict[str, Tensor] = {}
        self._scales: dict[int, Tensor] = {}  # by the id of the codes that they belong to
        self._states: dict[str, Tensor] = {}  # all rows of each that `state` has read

    def read(self, name: str, row_shape: Shape, dtype: DType = FLOAT32) -> Tensor:
        """Return all rows of the running module's state of that name, as the last step left it."""
        return Input(join_names(current_scope(), name), (self.row_count, *row_shape), dtype)

    def write(self, name: str, value: Tensor) -> Tensor:
        self.updates[NEXT + join_names(current_scope(), name)] = value
        return value

    def state(self, name: str, row_shape: Shape) -> Tensor:
        """Return the batch's rows of a state that has no slot for each token, such as a recurrence's.

        A new sequence finds there what its row last held, so the layer must ignore that at position 0.
        """
        self._states[join_names(current_scope(), name)] = whole = self.read(name, row_shape)
        return apply(RowsOfCache(), whole, self.rows)

    def set_state(self, name: str, new: Tensor) -> None:
        """Replace the rows that `state` has returned."""
        self.write(name, apply(StoreRows(), self._states[join_names(current_scope(), name)], self.rows, new))

    def append(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add this step's keys and values, [batch, heads, tokens, features].

        Return all keys and values as they are stored, which only the layout's `attend` can read.
        """
        return self._appended("keys", keys, self._format.key_panel), self._appended("values", values, 1)

    def _appended(self, name: str, new: Tensor, panel: int) -> Tensor:
        if not self._format.is_16_bit:
            return self._stored(name, new, panel)
        scales = apply(VectorScales(), new)
        codes = self._stored(name, apply(VectorCodes(), new, scales), panel)
        self._scales[id(codes)] = self._stored(f"scales_of_{name}", scales, 1)
        return codes

    def _stored(self, name: str, new: Tensor, panel: int) -> Tensor:
        old = self.read(name, (new.shape[1], self.capacity, *new.shape[3:]), new.dtype)
        return self.write(name, apply(StoreInCache(panel), old, new, self.rows, self.slots))

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        last_seen: Tensor,
        scale: float,
        softcap: float,
        window: int | None,
        bias: Tensor | None,
    ) -> Tensor:
        """Return attention to the keys and values that `append` gave, as [batch, heads, tokens, features].

        Each token sees its slot in `last_seen`, and a `window` of those before it.
        """
        operands = {"queries": queries, "keys": keys, "values": values, "rows": self.rows, "slots": last_seen}
        if self._format.is_16_bit:
            operands |= {"key_scales": self._scales[id(keys)], "value_scales": self._scales[id(values)]}
        if bias is not None:
            operands["bias"] = bias
        operation = CachedAttention(tuple(operands), scale, softcap, window, self._format.key_panel)
        return apply(operation, *operands.values())

    def keep(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return an encoder's keys and values from the cache, where a call before the first step has put them."""
        return self._kept("keys", keys), self._kept("values", values)

    def _kept(self, name: str, new: Tensor) -> Tensor:
        kept = self.state(name, new.shape[1:])
        self.set_state(name, new)
        return kept
