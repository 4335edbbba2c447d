"""What primitive ops lower to: small computations over accesses, which planning groups into kernels."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from benday.base.errors import Error, InputError, NonFiniteError
from benday.ir.access import Access
from benday.ir.encodings import Encoding
from benday.ir.graph import Graph, Op
from benday.ir.types import Shape


class Function(NamedTuple):
    """A scalar function. In its C template, `{0}` is an argument and `{t}` the suffix of the first one's type."""

    template: str
    cost: int = 1  # in additions, roughly


COPY = Function("{0}")
Role = Literal["arrival", "departure", "joint", "agreement"]


class Failure(NamedTuple):
    """What to tell the user when a check fails. The template has `{value}`, and `{at}` for the place in `shape`."""

    template: str
    shape: Shape = ()
    is_non_finite: bool = False

    @property
    def general(self) -> str:
        """The message without the value or the place, for callers that have neither."""
        return re.sub(r"the value {value:[^}]*}{at}", "a bad value", self.template).format(value="not finite")

    def error(self, position: int, value: float) -> Error:
        place = [int(index) for index in np.unravel_index(position, self.shape)] if self.shape else []
        message = self.template.format(value=value, at=f" at {place}" if place else "")
        return NonFiniteError(message) if self.is_non_finite else InputError(message)


@dataclass(eq=False, slots=True)
class Node:
    """The base of lowered computations: the op that one comes from, and the accesses that it reads and writes."""

    op: Op
    reads: list[Access]
    writes: list[Access]
    #: (read, write) positions that must share storage: the node changes only part of what it writes.
    ties: list[tuple[int, int]] = field(default_factory=list, kw_only=True)

    @property
    def write(self) -> Access:
        return self.writes[0]

    @property
    def operation(self) -> tuple[Any, ...]:
        """The fields that a subclass adds: all that defines the node beside its op, its accesses and its ties."""
        return tuple([getattr(self, name) for name in self.__match_args__[len(Node.__match_args__) :]])

    def with_accesses(self, change: Callable[[Access], Access]) -> Self:
        reads, writes = list(map(change, self.reads)), list(map(change, self.writes))
        return type(self)(self.op, reads, writes, *self.operation, ties=self.ties)


@dataclass(eq=False, slots=True)
class Pointwise(Node):
    """A node whose accesses begin with the axes of one domain, so that it can share loops with others."""


@dataclass(eq=False, slots=True)
class Map(Pointwise):
    """An elementwise function: write = function(*reads)."""

    function: Function


@dataclass(eq=False, slots=True)
class Move(Map):
    """A copy into part of a value, or into a place that is given. It vanishes if its source can live there."""


@dataclass(eq=False, slots=True)
class Reduce(Pointwise):
    """Combines the read along the axes on which the write does not move."""

    function: Function
    identity: float


@dataclass(eq=False, slots=True)
class GatherNode(Pointwise):
    """A gather: write = table[..., index], where the table has one more axis than the domain."""


class Grouping(NamedTuple):
    """How a product's last read, a vector of offsets, cuts it into groups whose sizes are known only when it runs.

    A group of "rows" has a matrix of its own, along one more axis of the right operand. A group of the "depth" has a
    result of its own, and the read has its two bounds at each place of that result.
    """

    axis: Literal["rows", "depth"]
    longest: int  # no group has more


@dataclass(eq=False, slots=True)
class Contraction(Pointwise):
    """The sum of left * right over the axes that follow the domain's."""

    grouping: Grouping | None = field(default=None, kw_only=True)

    @property
    def operation(self) -> tuple[Any, ...]:
        return *super(Contraction, self).operation, self.grouping

    def with_accesses(self, change: Callable[[Access], Access]) -> Self:
        return replace(self, reads=list(map(change, self.reads)), writes=list(map(change, self.writes)))

    @property
    def tables(self) -> list[Access]:
        """The reads that hold a quantized or packed matrix."""
        return self.reads[2:-1] if self.grouping else self.reads[2:]

    @property
    def depth(self) -> int:
        return math.prod(self.reads[0].shape[len(self.write.shape) :])

    @property
    def is_plain(self) -> bool:
        """Whether it reads both operands as they are, and no tables of a quantized or packed matrix."""
        return not self.tables


def products_in(nodes: Iterable[Node]) -> list[Contraction]:
    """Return a kernel's products. The first is its main one, which is not plain or else the deepest."""
    products = (node for node in nodes if isinstance(node, Contraction))
    return sorted(products, key=lambda product: (product.is_plain, -product.depth))


@dataclass(eq=False, slots=True)
class RoundedProduct(Contraction):
    """A product that mixed precision may round the operands of, even if it reads and writes float32."""


@dataclass(eq=False, slots=True)
class PackedProduct(Contraction):
    """Its right operand is an index into a matrix that `PackMatrix` has packed, which is the third read."""

    rows: int
    rounds: bool  # as a `RoundedProduct` does


@dataclass(eq=False, slots=True)
class PackMatrix(Node):
    """Packs a matrix of [depth, columns] for a `PackedProduct` that has the same fields."""

    rows: int
    rounds: bool


@dataclass(eq=False, slots=True)
class WinogradProduct(Contraction):
    """A product of a bfloat16 convolution's transformed tiles. They are float32, and may be rounded to int16."""


@dataclass(eq=False, slots=True)
class BlockProduct(Contraction):
    """Its right operand is an index into a quantized matrix, whose tables are the further reads."""

    #: Whether it may round its left operand to int8, and take integer dot products with the codes.
    rounds_activations: bool


@dataclass(eq=False, slots=True)
class NBitsProduct(BlockProduct):
    """A product with a matrix of codes, scales and zero points, as `ops/layers/quantized.py` defines it."""

    bits: int
    block: int


@dataclass(eq=False, slots=True)
class GgufProduct(BlockProduct):
    """A product with a matrix of GGUF's blocks, which is a single table of bytes."""

    encoding: Encoding


@dataclass(eq=False, slots=True)
class ScatterNode(Node):
    """A scatter: write[..., index] = function(write[..., index], update).

    Its reads are the write's old value, the index and the update.
    """

    function: Function


@dataclass(eq=False, slots=True)
class WinogradTransform(Node):
    """Computes matrix @ read @ matrix.T over the last two axes, for a matrix so small that it is written out."""

    matrix: tuple[tuple[float, ...], ...]


@dataclass(eq=False, slots=True)
class CachedAttentionNode(Node):
    """Attention to a KV cache, as `ops/layers/kv_cache.py` defines it. `roles` names the reads."""

    roles: tuple[str, ...]
    scale: float
    cap: float
    window: int


@dataclass(eq=False, slots=True)
class Check(Node):
    """Copies its read, and stops the step at the first element for which `fails` holds."""

    fails: Function
    function: Function
    failure: Failure


@dataclass(eq=False, slots=True)
class FusedKernel(Node):
    """An op that the target has a kernel for. Its accesses are those of the op's operands and outputs."""

    #: (read, write) positions that may share storage: the kernel reads each element before it writes that place.
    overwritable: Sequence[tuple[int, int]] = ()

    @property
    def pairs(self) -> list[tuple[Access, Access]]:
        return [(self.reads[read], self.writes[write]) for read, write in self.overwritable]


@dataclass(eq=False, slots=True)
class Exchange(Node):
    """A transfer, which the host runs beside the kernels. ops/step/transfers.py describes the roles."""

    role: Role


@dataclass(eq=False, slots=True)
class Binding:
    """Where an input or output of a region lies: in one of its node's accesses."""

    side: Literal["read", "write"]
    position: int
    sliced: bool = False  # the access has a leading axis that the iterations walk


@dataclass(eq=False, slots=True)
class Control(Node):
    """Runs `regions[0]` `count` times or, with no count, the region that the first read chooses."""

    regions: list[Graph]
    inputs: list[Binding]
    outputs: list[Binding]
    count: int | None = None
    needed: Access | None = None  # the loop may stop after so many iterations


def reduced_axes(nodes: Sequence[Node]) -> frozenset[int]:
    for node in nodes:
        if isinstance(node, Reduce):
            return node.write.repeated_axes
    return frozenset()
