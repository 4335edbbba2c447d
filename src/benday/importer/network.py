"""An ONNX model as the `Network` that training and the pipeline are handed."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.own_functions import uses_own_ops
from benday.formats.onnx.protos import needed_nodes, opsets_of, read_names
from benday.importer.importer import Importer
from benday.ir.arrays import digest_of_arrays
from benday.ir.graph import Graph, Tensor
from benday.ir.network import Lookup, Mode, Signature
from benday.ir.types import Array


class OnnxNetwork:
    """A `Network` that emits its ops by importing the nodes of an ONNX graph."""

    def __init__(self, onnx_graph: OnnxGraph) -> None:
        """Wrap `onnx_graph`, whose arrays are taken as the constants, so it must come without those of the weights."""
        self._onnx_graph = onnx_graph

    @property
    def inputs(self) -> Mapping[str, Signature]:
        return self._onnx_graph.inputs

    @property
    def constants(self) -> Mapping[str, Array]:
        return self._onnx_graph.arrays

    @cached_property
    def digest(self) -> str:
        skeleton = self._onnx_graph.skeleton.SerializeToString(deterministic=True)
        return hashlib.sha256(skeleton).hexdigest() + digest_of_arrays(
            map(self.constants.__getitem__, sorted(self.constants))
        )

    @property
    def uses_own_ops(self) -> bool:
        return uses_own_ops(self._onnx_graph)

    def dependents(self, names: Iterable[str]) -> set[str]:
        found = set(names)
        for node in self._onnx_graph.graph.node:
            found.update(node.output if found.intersection(read_names(node)) else ())
        return found

    def forward(
        self, graph: Graph, wanted: Sequence[str], mode: Mode, outer: Lookup, key: Callable[[], Tensor]
    ) -> Lookup:
        importer = Importer(graph, opsets_of(self._onnx_graph.skeleton), mode, outer, key)
        importer.run(needed_nodes(self._onnx_graph.graph.node, wanted)[0])
        return importer.__getitem__
