"""Digests of an ONNX graph that do not depend on what its nodes and intermediate tensors are called."""

import hashlib
from collections import ChainMap
from collections.abc import Mapping
from typing import NamedTuple

import onnx
from onnx import numpy_helper

from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.protos import domain_of, opsets_of, read_names, subgraphs
from benday.formats.onnx.training_marks import read_mark
from benday.ir.arrays import digest_of_arrays


class Structure(NamedTuple):
    """Two digests of a graph. Both cover the names of its inputs and initializers, and neither covers any weight."""

    wiring: str  # each node's type, and what it reads
    attributes: str  # also each node's attributes and opset, and the values of Constant nodes


def structure_of(onnx_graph: OnnxGraph, adapter_sums: Mapping[str, str]) -> Structure:
    """Return the digests of the nodes that the model's outputs need.

    `adapter_sums` maps the output of each Add that joins an adapter to a layer to that adapter's name. The name then
    stands for all of the adapter's nodes.
    """
    hashers = (_Hasher(onnx_graph, adapter_sums, with_attributes) for with_attributes in (False, True))
    return Structure(*(hasher.digest() for hasher in hashers))


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


class _Hasher:
    """Identifies each tensor by a digest of the node that makes it, which covers the digests of that node's inputs."""

    def __init__(self, onnx_graph: OnnxGraph, adapter_sums: Mapping[str, str], with_attributes: bool) -> None:
        self._graph = onnx_graph.graph
        self._opsets = opsets_of(onnx_graph.skeleton)
        self._adapter_sums = adapter_sums
        self._with_attributes = with_attributes

    def digest(self) -> str:
        tensors: ChainMap[str, str] = ChainMap()
        return _digest(sorted(set(self._hash_nodes(self._graph, tensors, depth=0))))

    def _adapter_of(self, node: onnx.NodeProto) -> str | None:
        return self._adapter_sums.get(node.output[0]) if node.op_type == "Add" else None

    def _needed_nodes(self, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        needed, nodes = {info.name for info in graph.output}, []
        for node in reversed(graph.node):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(node.input[:1] if self._adapter_of(node) else read_names(node))
        return nodes[::-1]

    def _hash_nodes(self, graph: onnx.GraphProto, tensors: ChainMap[str, str], depth: int) -> list[str]:
        """Return the digest of each node, and add those of their outputs to `tensors`."""
        digests = []
        for node in self._needed_nodes(graph):
            operands = [tensors.get(name, name) for name in node.input]
            if adapter := self._adapter_of(node):
                digest = _digest("adapter", adapter, operands[0])
            else:
                bodies = [self._hash_body(body, tensors, depth + 1) for body in subgraphs(node)]
                settings = self._settings_of(node) if self._with_attributes else None
                digest = _digest(domain_of(node), node.op_type, operands, bodies, settings)
            digests.append(digest)
            tensors.update((name, f"{digest}:{position}") for position, name in enumerate(node.output) if name)
        return digests

    def _hash_body(self, body: onnx.GraphProto, outer: ChainMap[str, str], depth: int) -> str:
        """Return the digest of a loop's body or a branch, whose inputs and outputs count by position."""
        tensors = outer.new_child({info.name: _digest(depth, position) for position, info in enumerate(body.input)})
        tensors.update((tensor.name, self._hash_constant(tensor)) for tensor in body.initializer)
        self._hash_nodes(body, tensors, depth)
        return _digest([tensors.get(info.name, info.name) for info in body.output])

    def _hash_constant(self, tensor: onnx.TensorProto) -> str:
        return digest_of_arrays([numpy_helper.to_array(tensor)]) if self._with_attributes else "constant"

    def _settings_of(self, node: onnx.NodeProto) -> object:
        attributes: dict[str, object] = {}
        for attribute in node.attribute:
            if attribute.type == onnx.AttributeProto.TENSOR:
                attributes[attribute.name] = self._hash_constant(attribute.t)
            elif attribute.type != onnx.AttributeProto.GRAPH:
                attributes[attribute.name] = attribute.SerializeToString(deterministic=True)
        mark = read_mark(node)
        return sorted(attributes.items()), self._opsets.get(domain_of(node)), bool(mark), mark.get("fixed_row")
