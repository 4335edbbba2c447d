"""Which nodes cannot run or cannot train, and why. It needs no shapes, so it is known before anything compiles."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import onnx

import benday.importer.converters  # noqa: F401  (fills the table)
from benday.base.errors import ModelError
from benday.formats.onnx.functions import standard_function
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.protos import all_nodes, label_of, needed_nodes, opsets_of, read_names, signature_of, subgraphs
from benday.importer.converters.selections import DECIDED_BY
from benday.importer.node import TABULAR, converter_for
from benday.ir.types import SUPPORTED

DATA_DEPENDENT = "its shape depends on data"
SEQUENCES = "sequences and optional values are not supported"
#: These compute on integers, so no gradient reaches what comes before them.
INTEGER_OPS = {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"}
INTEGER_OPS |= {"DynamicQuantizeMatMul", "MatMulIntegerToFloat", "DynamicQuantizeLSTM", "QAttention", "QGemm"}
INTEGER_OPS |= {f"QLinear{name}" for name in ("Add", "Mul", "Sigmoid", "LeakyRelu", "Softmax", "Concat", "Where")}
INTEGER_OPS |= {"QLinearAveragePool", "QLinearGlobalAveragePool", "QEmbedLayerNormalization"}
#: Loading spells these forms of ai.onnx.ml's models in standard ops, so a node that is left has another.
LINEAR_FORMS = {
    "LinearClassifier": "with intercepts for each class, and the post_transform NONE, SOFTMAX or LOGISTIC",
    "LinearRegressor": "with no post_transform",
    "SVMClassifier": "with support_vectors, the kernel_type LINEAR, two classes, and no prob_a or post_transform",
    "SVMRegressor": "with support_vectors, the kernel_type LINEAR, and no one_class or post_transform",
}
USE_FLOAT_TWIN = "Train its float twin, usually model.onnx beside it, and quantize the result."


def is_built_in_domain(domain: str) -> bool:
    return domain in ("", "ai.onnx") or domain.startswith(("ai.onnx.", "com.microsoft"))


def is_standard(op_type: str) -> bool:
    return bool(onnx.defs.has(op_type))


def refusal(op_type: str, domain: str, opsets: Mapping[str, int]) -> str | None:
    """Return the reason why the op can never run, or None if it can."""
    if converter_for(domain, op_type):
        return None
    if domain == TABULAR and op_type in LINEAR_FORMS:
        return f"it is implemented only in the main graph, {LINEAR_FORMS[op_type]}"
    if "Sequence" in op_type or "Optional" in op_type:
        return SEQUENCES
    if op_type.startswith(("String", "Regex")) or op_type == "TfIdfVectorizer":
        return "strings are not supported"
    if op_type in ("NonMaxSuppression", "ImageDecoder"):
        return DATA_DEPENDENT
    if standard_function(op_type, opsets.get(domain, 0), domain):
        return None
    if not is_built_in_domain(domain):
        return "it is not implemented; define it with define_op, in a file for --plugin on the command line"
    return "it is not implemented" if onnx.defs.has(op_type, domain) or domain else "ONNX has no such op"


def _refusals(
    onnx_graph: OnnxGraph, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], from_data: set[str]
) -> Iterator[tuple[onnx.NodeProto, str]]:
    opsets = opsets_of(onnx_graph.skeleton)
    read_whole = {*outputs, *(name for node in nodes if node.op_type != "SequenceAt" for name in read_names(node))}
    splits = {name for node in nodes if node.op_type == "SplitToSequence" for name in node.output} - read_whole
    for node in nodes:
        if node.op_type in ("SplitToSequence", "SequenceAt") and splits.isdisjoint((*node.input, *node.output)):
            yield node, SEQUENCES
        elif reason := refusal(node.op_type, node.domain, opsets):
            yield node, reason
        elif node.op_type in DECIDED_BY and from_data.intersection(node.input[DECIDED_BY[node.op_type] :]):
            yield node, DATA_DEPENDENT
        for graph in subgraphs(node):
            yield from _refusals(onnx_graph, graph.node, (info.name for info in graph.output), from_data)
        if node.op_type not in ("Shape", "Size") and not from_data.isdisjoint(read_names(node)):
            from_data.update(node.output)


def unsupported_ops(onnx_graph: OnnxGraph) -> dict[str, tuple[str, list[str]]]:
    """Return, for each unsupported op type, the reason and the nodes that have it."""
    return _unsupported(onnx_graph, onnx_graph.graph.node)


def _unsupported(onnx_graph: OnnxGraph, nodes: Sequence[onnx.NodeProto]) -> dict[str, tuple[str, list[str]]]:
    found: dict[str, tuple[str, list[str]]] = {}
    for node, reason in _refusals(
        onnx_graph, nodes, onnx_graph.outputs, {*onnx_graph.inputs, *onnx_graph.parameter_names}
    ):
        found.setdefault(f"{node.domain}.{node.op_type}".lstrip("."), (reason, []))[1].append(label_of(node))
    return found


def integer_arithmetic(onnx_graph: OnnxGraph) -> str | None:
    """Return the message for someone who would train a model that is quantized for integer arithmetic, else None."""
    return _integer_arithmetic(onnx_graph.graph.node)


def _integer_arithmetic(nodes: Iterable[onnx.NodeProto]) -> str | None:
    node = next((node for node in all_nodes(nodes) if node.op_type in INTEGER_OPS), None)
    if node is None:
        return None
    return (
        f"The model is dynamically quantized or computes on integers ({node.op_type} node {label_of(node)!r}), so "
        f"gradients cannot pass through it. {USE_FLOAT_TWIN}"
    )


def check_supported(onnx_graph: OnnxGraph, wanted: Sequence[str], trains: bool) -> None:
    nodes, read = needed_nodes(onnx_graph.graph.node, wanted)
    if trains and (problem := _integer_arithmetic(nodes)):
        raise ModelError(problem)
    if found := _unsupported(onnx_graph, nodes):
        listed = "; ".join(
            f"{op_type} (node {names[0]!r}{f' and {len(names) - 1} more' if len(names) > 1 else ''}): {reason}"
            for op_type, (reason, names) in sorted(found.items())
        )
        raise ModelError(f"The model has unsupported ops: {listed}. Replace them, or export the model without them.")
    for info in (info for info in onnx_graph.graph.input if info.name in read):
        kind = (info.type.WhichOneof("value") or "tensor_type").removesuffix("_type")
        if (dtype := signature_of(info).dtype) is not None and dtype not in SUPPORTED:
            kind = "string" if dtype.hasobject else dtype.name
        if kind != "tensor":
            reader = next((f" of node {label_of(node)!r}" for node in nodes if info.name in read_names(node)), "")
            raise ModelError(
                f"The input {info.name!r}{reader} is of type {kind}, which is not "
                "supported. Export the model so that it takes tensors of numbers."
            )
