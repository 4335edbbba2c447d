"""Small questions about ONNX's protobuf messages."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from benday.base.errors import ModelError
from benday.ir.network import Signature
from benday.ir.types import DType

GRAPH_ATTRIBUTE = onnx.AttributeProto.GRAPH


def numpy_dtype(code: int) -> DType | None:
    return helper.tensor_dtype_to_np_dtype(code) if code in helper.get_all_tensor_dtypes() else None


def signature_of(info: onnx.ValueInfoProto) -> Signature:
    tensor = info.type.tensor_type
    dimensions = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None for d in tensor.shape.dim
    )
    return Signature(numpy_dtype(tensor.elem_type), dimensions if tensor.HasField("shape") else None)


def domain_of(message: onnx.NodeProto | onnx.OperatorSetIdProto | onnx.FunctionProto) -> str:
    return "" if message.domain == "ai.onnx" else message.domain


def opsets_of(owner: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def label_of(node: onnx.NodeProto) -> str:
    """Return the node's name for messages. Many files leave nodes unnamed, but every node names an output."""
    return node.name or next(filter(None, node.output), node.op_type)


def metadata_of(message: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in message.metadata_props}


def set_metadata(message: Any, key: str, value: str) -> None:
    entry = next((entry for entry in message.metadata_props if entry.key == key), None)
    (entry or message.metadata_props.add(key=key)).value = value


def attribute_value(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.STRING:
        return value.decode(errors="replace")
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    return numpy_helper.to_array(value) if attribute.type == onnx.AttributeProto.TENSOR else value


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    attributes = node.attribute
    return [attribute.g for attribute in attributes[:] if attribute.type == GRAPH_ATTRIBUTE] if attributes else []


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield the nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """Return the graph, and then all subgraphs within it."""
    return [graph, *(inner for node in all_nodes(graph.node) for inner in subgraphs(node))]


def captured_names(node: onnx.NodeProto) -> list[str]:
    """Return the names of the tensors that the node's subgraphs take from the enclosing graphs."""
    names: dict[str, None] = {}
    for graph in subgraphs(node):
        own = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        read = [*(name for inner in graph.node for name in read_names(inner)), *(info.name for info in graph.output)]
        names.update((name, None) for name in read if name not in own)
    return list(names)


def read_names(node: onnx.NodeProto) -> list[str]:
    return [*filter(None, node.input[:]), *captured_names(node)]


def needed_nodes(nodes: Sequence[onnx.NodeProto], wanted: Iterable[str]) -> tuple[list[onnx.NodeProto], set[str]]:
    """Return those of the sorted `nodes` that `wanted` depends on, and every name that they read or that is wanted."""
    names, kept = set(wanted), []
    for node in reversed(nodes):
        if names.intersection(node.output[:]):
            kept.append(node)
            names.update(read_names(node))
    return kept[::-1], names


def tensor_names(graph: onnx.GraphProto) -> list[str]:
    produced = (name for node in graph.node for name in node.output if name)
    return [*(info.name for info in graph.input), *(tensor.name for tensor in graph.initializer), *produced]


def rename_tensor(graph: onnx.GraphProto, old: str, new: str) -> None:
    """Rename a tensor wherever a node or an output names it, in subgraphs too."""
    for subgraph in all_graphs(graph):
        for names in (side for node in subgraph.node for side in (node.input, node.output)):
            names[:] = [new if name == old else name for name in names]
        for info in (*subgraph.output, *subgraph.value_info):
            info.name = new if info.name == old else info.name


def replace_all(field: Any, messages: Iterable[Any]) -> None:
    """Make a repeated field hold `messages`, which may be its own."""
    kept = list(messages)
    del field[:]
    field.extend(kept)


def sort_nodes(graph: onnx.GraphProto) -> None:
    """Put the nodes in topological order, keeping the file's where it is one."""
    known = {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    nodes = list(graph.node)
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in known or name in producers:
                raise ModelError(f"The tensor {name!r} is defined twice, again by {label_of(node)!r}. Rename one.")
            producers[name] = position
    for info in graph.output:
        if info.name not in known and info.name not in producers:
            raise ModelError(f"Nothing in the model produces its output {info.name!r}. Export the model again.")
    order: dict[int, None] = {}
    open_nodes: set[int] = set()
    stack = [(position, False) for position in reversed(range(len(nodes)))]
    while stack:
        position, finished = stack.pop()
        if finished:
            order[position] = None
        elif position not in order:
            node = nodes[position]
            if position in open_nodes:
                raise ModelError(f"The node {label_of(node)!r} depends on itself: the graph has a cycle. Remove it.")
            open_nodes.add(position)
            stack.append((position, True))
            for name in read_names(node):
                if name in producers:
                    stack.append((producers[name], False))
                elif name not in known:
                    raise ModelError(f"The node {label_of(node)!r} reads {name!r}, which nothing defines. Define it.")
    if list(order) != list(range(len(nodes))):
        replace_all(graph.node, (nodes[position] for position in order))
