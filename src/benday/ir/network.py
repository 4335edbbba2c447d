"""A model as the compiler sees it, whatever file it came from: declared inputs, and a function that emits its ops."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from benday.ir.graph import Graph, Tensor
from benday.ir.types import Array, DType

Dimension = int | str | None


class Signature(NamedTuple):
    """The declared type of an input or output. A dimension is a number, a symbol, or None if the file is silent."""

    dtype: DType | None
    shape: tuple[Dimension, ...] | None

    def __str__(self) -> str:
        dimensions = "..." if self.shape is None else ", ".join("?" if d is None else str(d) for d in self.shape)
        return f"{'unknown' if self.dtype is None else self.dtype.name}[{dimensions}]"


#: The input by which a merged decoder of the hub chooses between two graphs with different shapes.
CACHE_SWITCH = "use_cache_branch"
#: This prefix and the name of a state input, such as a KV cache, name the output that holds its next value.
NEXT = "next:"
BatchNorm = Literal["file", "train", "frozen"]


class ValuesNeededError(Exception):
    """The values of these inputs decide a shape, so the import must start again with them as constants."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = set(names)


@dataclass
class Mode:
    """The settings under which a network emits its ops: for training, for evaluation, or as its file defines it."""

    #: "file" runs the model as it is defined. The others turn dropout and batch statistics on or off.
    purpose: Literal["file", "train", "evaluate"]
    batch_norm: BatchNorm = "file"
    #: The inputs of the graph that can change between calls, so that no shape may depend on them.
    changing: frozenset[str] = frozenset()
    #: If it is not zero, a text model packs its rows into so many tokens.
    packed_length: int = 0
    #: Whether rows that begin alike have those tokens only once among the packed ones.
    shares_prefixes: bool = False
    #: Filled in by `forward`: the next value of each running statistic.
    statistics: dict[str, Tensor] = field(default_factory=dict)


Lookup = Callable[[str], Tensor]


class Network(Protocol):
    """What the compiler needs of a model, whether that is a tree of modules or an ONNX graph."""

    @property
    def inputs(self) -> Mapping[str, Signature]: ...

    @property
    def constants(self) -> Mapping[str, Array]:
        """The stored arrays that are not weights. The compiler may fold them."""

    @property
    def digest(self) -> str | None:
        """A hash of everything that decides what `forward` emits, or None if nothing can tell when that changes."""

    def dependents(self, names: Iterable[str]) -> set[str]:
        """Return the given names, and those of all tensors whose values or shapes follow from them."""

    def forward(
        self, graph: Graph, wanted: Sequence[str], mode: Mode, outer: Lookup, key: Callable[[], Tensor]
    ) -> Lookup:
        """Emit the ops that `wanted` needs, and return their tensors by name.

        `outer` gives the inputs, weights and constants, and `key` the random key.
        """
