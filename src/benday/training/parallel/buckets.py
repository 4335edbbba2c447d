"""Packs tensors into one flat vector for a collective, and finds them in it again."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from benday.base.sizes import round_up
from benday.ir.graph import Graph, Tensor
from benday.ir.types import DType, Shape, Type
from benday.ops.compose import full, reshape, transpose

#: Above any that a user would set, so that gradients are made in the bucket and never copied there.
PLACEMENT_PRIORITY = 1e30

OVERFILL = 1.125


def flatten(tensor: Tensor, order: Sequence[int]) -> Tensor:
    return reshape(transpose(tensor, order), [tensor.size])


def unflatten(flat: Tensor, shape: Shape, order: Sequence[int]) -> Tensor:
    return transpose(reshape(flat, [shape[axis] for axis in order]), map(order.index, range(len(shape))))


def join(graph: Graph, parts: Mapping[str, Tensor], length: int, dtype: DType) -> Tensor:
    """Return a bucket with the vectors end to end, and then zeros up to `length`."""
    padding = full(graph, (length - sum(part.size for part in parts.values()),), 0, dtype)
    op = graph.add_op("Bucket", [*parts.values(), padding], {"axis": 0, "members": (*parts, None)})
    op.priorities = {"BucketInplace": PLACEMENT_PRIORITY}
    return op.output


def part_of(bucket: Tensor, member: str, span: range) -> Tensor:
    return bucket.apply("Unbucket", ranges=(span,), member=member)


@dataclass(frozen=True)
class Layout:
    """Where each tensor of one type lies in a bucket, whose length is a multiple of the number of ranks."""

    dtype: DType
    spans: dict[str, range]
    length: int

    @staticmethod
    def of(types: Mapping[str, Type], ranks: int = 1, most_bytes: float = math.inf) -> list[Layout]:
        """Sort tensors into buckets, and return those in the order of their first members.

        A large tensor counts as `most_bytes`, and a bias may still join it.
        """
        buckets: list[tuple[DType, dict[str, range]]] = []
        latest: dict[DType, tuple[dict[str, range], int, float]] = {}
        for name, (shape, dtype) in types.items():
            (spans, end, filled), size = latest.get(dtype, ({}, 0, 0)), math.prod(shape)
            counted = min(size * dtype.itemsize, most_bytes)
            if not spans or filled + counted > most_bytes * OVERFILL:
                spans, end, filled = {}, 0, 0
                buckets.append((dtype, spans))
            spans[name], latest[dtype] = range(end, end + size), (spans, end + size, filled + counted)
        return [Layout(dtype, spans, round_up(sum(map(len, spans.values())), ranks)) for dtype, spans in buckets]

    @property
    def size(self) -> int:
        """The bucket's size in bytes."""
        return self.length * self.dtype.itemsize

    def member(self, bucket: Tensor, name: str, shape: Shape, order: Sequence[int]) -> Tensor:
        return unflatten(part_of(bucket, name, self.spans[name]), shape, order)

    def shard(self, rank: int, ranks: int) -> range:
        return range(self.length // ranks * rank, self.length // ranks * (rank + 1))

    def piece(self, name: str, shard: range) -> range:
        """Return the elements of a tensor, in its own flat numbering, that lie in the shard."""
        span = self.spans[name]
        start, stop = (min(max(edge - span.start, 0), len(span)) for edge in (shard.start, shard.stop))
        return range(start, stop)


def all_reduce(tensors: Mapping[str, Tensor], orders: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """Return each tensor's sum over the ranks. `orders` has the layouts of those that are not in row-major order."""
    summed: dict[str, Tensor] = {}
    for layout in Layout.of({name: tensor.type for name, tensor in tensors.items()}):
        own = {name: orders.get(name, range(tensors[name].rank)) for name in layout.spans}
        flat = {name: flatten(tensors[name], order) for name, order in own.items()}
        bucket = join(_graph_of(flat.values()), flat, layout.length, layout.dtype).apply("AllReduce")
        summed |= {name: layout.member(bucket, name, tensors[name].shape, order) for name, order in own.items()}
    return {name: summed[name] for name in tensors}


def _graph_of(tensors: Iterable[Tensor]) -> Graph:
    return next(iter(tensors)).graph
