"""Rows of tokens, and what attention and pooling derive from their length and mask."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from benday.models.builder import Builder, Symbol

#: Added to the scores of padding. It is finite, so that a query which sees nothing else has no NaN.
HIDDEN = -1e30
#: The least and the most that a key's position may exceed its query's by.
Band = tuple[int | None, int | None]
CAUSAL: Band = (None, 0)


class Ops:
    """`Builder.op`, for the ops with one output."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __getattr__(self, op_type: str) -> Callable[..., Symbol]:
        made: Callable[..., Symbol] = getattr(self._builder.op, op_type)
        return made


class Tokens:
    def __init__(self, ids: Symbol, mask: Symbol | None = None) -> None:
        self.ids, self.mask, self._op = ids, mask, Ops(ids.builder)
        self._visible: dict[Band, Symbol] = {}

    @cached_property
    def length(self) -> Symbol:
        return self._op.Gather(self._op.Shape(self.ids), 1)

    @cached_property
    def positions(self) -> Symbol:
        return self._op.Range(0, self.length, 1)

    @cached_property
    def ahead(self) -> Symbol:
        """[query, key]: by how much the key's position exceeds the query's."""
        return self.positions - self._op.Unsqueeze(self.positions, axes=[1])

    @cached_property
    def is_real(self) -> Symbol:
        return self._op.Cast(self.mask, to=bool)

    @cached_property
    def padding(self) -> Symbol | None:
        """A bias for the scores of attention to these tokens."""
        bias = self.mask and self._op.Where(self.is_real, np.float32(0), np.float32(HIDDEN))
        return bias and self._op.Unsqueeze(bias, axes=[1, 2])

    def visible(self, band: Band) -> Symbol:
        if band not in self._visible:
            least, most = band
            is_near = self.ahead <= most
            self._visible[band] = is_near if least is None else self._op.And(is_near, self.ahead >= least)
        return self._visible[band]

    def by_head(self, positions: Symbol) -> Symbol:
        """Shaped to meet [batch, head, length, half, feature]."""
        return self._op.Reshape(positions, [-1, 1, 1])

    def running_total(self, counts: Symbol) -> Symbol:
        """Along each row."""
        return self._op.CumSum(counts, 1)

    def other_than(self, token: int) -> Symbol:
        return self._op.Not(self._op.Equal(self.ids, token))

    def at(self, x: Symbol, preference: Symbol, last: bool = True) -> Symbol:
        """In each row, the features of the last token, or the first, among those that are most preferred."""
        place = self._op.ArgMax(self._op.Cast(preference, to=np.int32), axis=1, select_last_index=int(last))
        return self._op.GatherND(x, place, batch_dims=1)

    @cached_property
    def shares(self) -> Symbol:
        """[batch, length, 1]: one for a token, and zero for padding."""
        return self._op.Unsqueeze(self._op.Cast(self.is_real, to=np.float32), axes=[2])

    def total(self, x: Symbol) -> Symbol:
        return self._op.ReduceSum(x * self.shares, axes=[1], keepdims=0)

    def mean(self, x: Symbol) -> Symbol:
        return self.total(x) / self._op.Max(self.total(self.shares), 1)
