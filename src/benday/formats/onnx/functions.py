"""Function bodies: a model's own, which loading inlines, and the standard's, which stand in for converters."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import count, zip_longest

import onnx
from onnx import helper

from benday.base.errors import ModelError
from benday.formats.onnx.limits import DEEPEST_NESTING, MOST_NODES, LimitError
from benday.formats.onnx.own_ops import HAS_GRADIENT, own_op_of
from benday.formats.onnx.protos import all_nodes, domain_of, label_of, opsets_of, replace_all, subgraphs
from benday.ir.types import Type, require

Key = tuple[str, str, str]


def instantiate(
    function: onnx.FunctionProto, call: onnx.NodeProto, prefix: str, defaults: Iterable[onnx.AttributeProto] = ()
) -> list[onnx.NodeProto]:
    """Return the function's nodes with the call's tensors and attributes. Its own names get the prefix."""
    names = {"": "", **dict(zip_longest(function.input, call.input[: len(function.input)], fillvalue=""))}
    attributes = {attribute.name: attribute for attribute in (*defaults, *function.attribute_proto, *call.attribute)}
    copy = onnx.GraphProto(node=function.node)
    for formal, actual in zip(function.output, call.output, strict=False):
        if actual and formal in names:
            copy.node.add(op_type="Identity", input=[formal], output=[actual := f"\0{actual}"])
            names[actual] = actual[1:]
        elif actual:
            names[formal] = actual

    def renamed(name: str) -> str:
        return names.get(name, f"{prefix}/{name}")

    for node in all_nodes(copy.node):
        node.name = f"{prefix}/{label_of(node)}"
        node.input[:], node.output[:] = list(map(renamed, node.input)), list(map(renamed, node.output))
        for attribute in [attribute for attribute in node.attribute if attribute.ref_attr_name]:
            own, given = attribute.name, attributes.get(attribute.ref_attr_name)
            node.attribute.remove(attribute)
            if given:
                node.attribute.append(given)
                node.attribute[-1].name = own
        for graph in subgraphs(node):
            for info in (*graph.input, *graph.output, *graph.value_info):
                info.name = renamed(info.name)
            for tensor in graph.initializer:
                tensor.name = renamed(tensor.name)
    return list(copy.node)


def _called(node: onnx.NodeProto) -> Key:
    return domain_of(node), node.op_type, node.overload


def check_extent(proto: onnx.ModelProto) -> None:
    """Raise if the model would be too large or too deeply nested with its functions inlined, without inlining them."""
    functions = {(domain_of(function), function.name, function.overload): function for function in proto.functions}

    @cache
    def size_of(key: Key, depth: int) -> int:
        return size(functions[key].node, depth, f"The function {key[1]!r}")

    def size(nodes: Sequence[onnx.NodeProto], depth: int, subject: str) -> int:
        if depth > DEEPEST_NESTING:
            raise LimitError(f"{subject} calls itself, or is nested in more graphs and functions", DEEPEST_NESTING)
        found = len(nodes)
        for node in nodes if len(nodes) <= MOST_NODES else ():
            found += size_of(_called(node), depth + 1) if _called(node) in functions else 0
            found += sum(size(graph.node, depth + 1, f"The node {label_of(node)!r}") for graph in subgraphs(node))
        if found > MOST_NODES:
            raise LimitError(f"{subject} has more nodes, with its functions expanded,", MOST_NODES)
        return found

    size(proto.graph.node, 0, "The model")


def inline_local_functions(proto: onnx.ModelProto) -> list[str]:
    """Inline the model's functions, so that the rules about parameters, statistics and dropout see through them.

    A user's op stays, if it is defined.
    Returns the names of those that have lost their own gradient.
    """
    lost: dict[str, None] = {}
    functions, numbers = (
        {(domain_of(function), function.name, function.overload): function for function in proto.functions},
        count(),
    )

    def inlined(nodes: Iterable[onnx.NodeProto]) -> Iterable[onnx.NodeProto]:
        for node in nodes:
            if own_op_of(node):
                node.ClearField("overload")
                yield node
                continue
            if (function := functions.get(_called(node))) is None:
                for graph in subgraphs(node):
                    replace_all(graph.node, inlined(graph.node))
                yield node
                continue
            if len(node.input) > len(function.input) or len(node.output) > len(function.output):
                raise ModelError(f"The node {label_of(node)!r} has more inputs or outputs than {function.name!r}.")
            if function.doc_string == HAS_GRADIENT:
                lost[function.name] = None
            yield from inlined(instantiate(function, node, f"{label_of(node)}.{next(numbers)}"))

    if functions:
        replace_all(proto.graph.node, inlined(proto.graph.node))
        for entry in (entry for function in proto.functions for entry in function.opset_import):
            if domain_of(entry) not in opsets_of(proto):
                proto.opset_import.append(entry)
        del proto.functions[:]
    return list(lost)


@cache
def standard_function(op_type: str, opset: int, domain: str) -> onnx.defs.OpSchema | None:
    """Return the op's schema if that has a body, or else the first later one that has: bodies came late to old ops."""
    if onnx.defs.has(op_type, opset, domain):
        for version in range(opset, max(opset, onnx.defs.get_schema(op_type, domain).since_version) + 1):
            schema = onnx.defs.get_schema(op_type, version, domain)
            if schema.has_function or schema.has_context_dependent_function:  # type: ignore[attr-defined]
                return schema
    return None


def standard_body(
    schema: onnx.defs.OpSchema, call: onnx.NodeProto, types: Sequence[Type | None]
) -> tuple[list[onnx.NodeProto], Mapping[str, int]]:
    """Return the nodes that stand for a call with inputs of these types, and the opsets that they are written in."""
    call = onnx.NodeProto.FromString(call.SerializeToString())
    given = {attribute.name for attribute in call.attribute}
    defaults = [attribute.default_value for name, attribute in schema.attributes.items() if name not in given]
    call.attribute.extend(default for default in defaults if default.type)
    if schema.has_context_dependent_function:  # type: ignore[attr-defined]
        described = [
            helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(tensor_type.dtype), tensor_type.shape)
            if tensor_type
            else onnx.TypeProto()
            for tensor_type in types
        ]
        version = max(schema.context_dependent_function_opset_versions)  # type: ignore[attr-defined]
        content = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            version, call.SerializeToString(), [type_proto.SerializeToString() for type_proto in described]
        )
    else:
        content = schema.get_function_with_opset_version(max(schema.function_opset_versions))  # type: ignore[attr-defined]
    require(content, "ONNX does not define it for these attributes and types")
    function = onnx.FunctionProto.FromString(content)
    return instantiate(function, call, "\0"), {"": onnx.defs.onnx_opset_version()} | opsets_of(function)
