"""Outputs that are labels, looked up in a table of classes that the model holds, as skl2onnx writes them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.nodes import FileNode
from benday.ir.types import Array, is_float

LOOKUPS = ("Gather", "ArrayFeatureExtractor")
PASSING = ("Identity", "Reshape", "Flatten", "Squeeze", "Cast")


@dataclass(frozen=True)
class Classifier:
    """The classes that a model names itself, and the tensor that ranks them."""

    labels: list[str]  # in the order of the scores
    scores: str  # the tensor with one for each class


def origin_of(name: str, producers: Mapping[str, FileNode], through: tuple[str, ...] = PASSING) -> str:
    while (node := producers.get(name)) and node.op_type in through:
        name = node.inputs[0]
    return name


def own_classifier(onnx_graph: OnnxGraph) -> Classifier | None:
    """Return the model's own classifier, if an output is the label of each row's best score."""
    producers = onnx_graph.producers
    for output in onnx_graph.outputs:
        lookup = producers.get(origin_of(output, producers))
        if not lookup or lookup.op_type not in LOOKUPS or len(lookup.inputs) != 2:
            continue
        table, best = onnx_graph.arrays.get(lookup.inputs[0]), producers.get(origin_of(lookup.inputs[1], producers))
        if table is not None and table.ndim == 1 and not is_float(table.dtype) and best and best.op_type == "ArgMax":
            return Classifier(_texts(table), next(_shown_scores(onnx_graph, producers, best.inputs[0]), best.inputs[0]))
    return None


def _shown_scores(onnx_graph: OnnxGraph, producers: Mapping[str, FileNode], ranked: str) -> Iterator[str]:
    """Yield the outputs that have a number for each class, such as the probabilities where the logits are ranked."""
    for name, (dtype, shape) in onnx_graph.outputs.items():
        node = producers.get(origin_of(name, producers))
        if not node or ranked not in onnx_graph.sources_of([name]):
            continue
        if node.op_type == "ZipMap":
            yield node.inputs[0]
        elif node.op_type not in (*LOOKUPS, "Slice") and dtype and is_float(dtype) and len(shape or "??") == 2:
            yield name


def text_tensors(onnx_graph: OnnxGraph) -> dict[str, Array]:
    """Map each tensor that only holds entries of an initializer of strings, itself included, to those entries.

    Kernels have no strings, so they work on the entries' numbers. A table that anything else reads is left out.
    """
    tables = {name for name, array in onnx_graph.arrays.items() if array.dtype.hasobject}
    sources = {name: name for name in tables}
    for node in onnx_graph.all_nodes if tables else ():
        for position, table in ((n, sources[name]) for n, name in enumerate(node.inputs) if name in sources):
            if position or node.op_type not in (*LOOKUPS, *PASSING) or node.op_type == "Cast":
                tables.discard(table)
            sources.update(dict.fromkeys(node.outputs, table))
    texts = {table: np.array(_texts(onnx_graph.arrays[table]), str) for table in tables}
    return {name: texts[table] for name, table in sources.items() if table in tables}


def with_numbered_texts(onnx_graph: OnnxGraph) -> OnnxGraph:
    """Return the graph for the compiler, in which each table of `text_tensors` holds the numbers of its entries."""
    tables = {name: onnx_graph.arrays[name] for name in text_tensors(onnx_graph) if name in onnx_graph.arrays}
    numbered = {name: np.arange(table.size).reshape(table.shape) for name, table in tables.items()}
    return replace(onnx_graph, arrays=onnx_graph.arrays | numbered)


def _texts(table: Array) -> list[str]:
    return [
        entry.decode(errors="replace") if isinstance(entry, bytes) else str(entry) for entry in table.ravel().tolist()
    ]
