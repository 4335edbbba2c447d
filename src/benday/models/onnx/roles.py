"""Which initializers are parameters, and what their modules called them. See docs/reference/onnx-models.md."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from benday.formats.onnx.editing import remove_producers
from benday.formats.onnx.graph import OnnxGraph, Role
from benday.formats.onnx.nodes import FileNode
from benday.formats.onnx.records import read_record, trusting, write_record
from benday.ir.types import is_float
from benday.models.onnx.constants import FROM_CONSTANT_NODE, Constants, is_layer_weight

METADATA_KEY = "benday.parameters"
METADATA_VERSION = 1
KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
NAME_SCOPES = "pkg.torch.onnx.name_scopes"
FX_NODE = "pkg.torch.onnx.fx_node"

#: By op type, the first input through which no parameter flows; the later ones are no different.
FIRST_INERT_INPUT = {
    **dict.fromkeys(("Shape", "Size", "IsNaN", "Sin", "Cos", "Range"), 0),
    **dict.fromkeys(("CastLike", "Resize", "Upsample", "Dropout", "QuantizeLinear", "DequantizeLinear"), 1),
    **dict.fromkeys(("MatMulNBits", "RotaryEmbedding", "STFT", "Pad", "OneHot"), 1),
    **dict.fromkeys(("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"), 1),  # class weights
    "GatherBlockQuantized": 1,
    "BatchNormalization": 3,
    "GroupQueryAttention": 5,
}
UNREACHED = "it reaches no output, except as a shape, a statistic, an angle or a scale"
GENERATED = re.compile(r"val_\d+(_\d+)?|onnx::.*|/.*|\d+")
BUFFER = re.compile(r"(^|[._])(running_mean|running_var|inv_freq|mask|masked_bias|cached|pe|position_ids)$")
#: What PyTorch calls each input of the ops that its exporters rename weights for.
INPUT_NAMES = {
    "Conv": ("", "weight", "bias"),
    "ConvTranspose": ("", "weight", "bias"),
    "Gemm": ("", "weight", "bias"),
    "LayerNormalization": ("", "weight", "bias"),
    "BatchNormalization": ("", "weight", "bias", "running_mean", "running_var"),
    "Add": ("bias", "bias"),
}


def _quoted_names(text: str) -> list[str]:
    """Return the items of a Python list of strings, as the exporters write one."""
    return re.findall(r"'([^']*)'", text)


def folded_sources(onnx_graph: OnnxGraph, metadata: dict[str, dict[str, str]]) -> dict[str, list[str]]:
    """Return, for each value that the exporter folded, the parameters that went into it."""
    arguments = " ".join(node.metadata.get(FX_NODE, "") for node in onnx_graph.nodes)
    prefixes = {name: prefix for prefix, name in re.findall(r"%([pbc])_(\w+)", arguments)}

    def is_parameter(source: str, siblings: list[str]) -> bool:
        if KIND in metadata.get(source, {}):
            return metadata[source][KIND] == "PARAMETER"
        if (traced := source.replace(".", "_").lower()) in prefixes:
            return bool(prefixes[traced] == "p")
        if GENERATED.fullmatch(source) or BUFFER.search(source):
            return False
        # The file no longer says. Values that the model computes have no dot, and come from generated constants.
        return "." in source or not any(map(GENERATED.fullmatch, siblings))

    found = {}
    for name, entries in metadata.items():
        if FOLDED_FROM in entries:
            sources = _quoted_names(entries[FOLDED_FROM])
            found[name] = [source for source in sources if is_parameter(source, sources)]
    return found


def module_name(node: FileNode, position: int) -> str | None:
    """Return the name that the parameter at a node's input had in its module, if the node says where it is from."""
    module = "".join(_quoted_names(node.metadata.get(NAME_SCOPES, ""))[-2:-1])
    if not module and node.name.startswith("/"):
        parts: list[str] = []
        for part in node.name.split("/")[1:-1]:  # a list's item repeats the list's name: layer/layer.0
            parts = [*parts[:-1], part] if parts and part.startswith(f"{parts[-1]}.") else [*parts, part]
        module = ".".join(parts)
    if node.op_type in ("LSTM", "GRU", "RNN"):
        names: tuple[str, ...] = ("", "weight_ih", "weight_hh", "bias")
    else:
        names = INPUT_NAMES.get(node.op_type, ())
    leaf = "".join(names[position : position + 1]) or "weight"
    return f"{module}.{leaf}" if module else None


def readers(onnx_graph: OnnxGraph) -> dict[str, list[tuple[FileNode, int]]]:
    found: dict[str, list[tuple[FileNode, int]]] = {}
    for node in onnx_graph.all_nodes:
        for position, name in enumerate(node.inputs):
            found.setdefault(name, []).append((node, position))
    return found


def _reaching_outputs(onnx_graph: OnnxGraph) -> set[str]:
    reached = set(onnx_graph.outputs)

    def visit(nodes: Iterable[FileNode]) -> None:
        for node in reversed(list(nodes)):
            if reached.intersection(node.outputs):
                reached.update(filter(None, node.inputs[: FIRST_INERT_INPUT.get(node.op_type)]))
                reached.update(node.inputs[5:6] if node.op_type == "MatMulNBits" else ())  # its bias
                for inner, outputs in node.bodies:
                    reached.update(outputs)
                    visit(inner)

    visit(onnx_graph.nodes)
    return reached


def lift_constant_weights(onnx_graph: OnnxGraph) -> list[str]:
    """Turn the Constant nodes that hold weights, as in Paddle2ONNX's files, into initializers, and return their names.

    If the layers have initializers already, such a node is a fixed filter or basis, and stays.
    """
    uses = readers(onnx_graph)
    if any(is_layer_weight(uses.get(name, ())) for name in onnx_graph.arrays):
        return []
    values = {node.outputs[0]: node.attribute("value") for node in onnx_graph.nodes if node.op_type == "Constant"}
    found = {
        name: value for name, value in values.items() if value is not None and value.ndim and is_float(value.dtype)
    }
    found = {name: array for name, array in found.items() if name not in onnx_graph.outputs}
    if not any(is_layer_weight(uses.get(name, ())) for name in found if not FROM_CONSTANT_NODE.fullmatch(name)):
        return []
    remove_producers(onnx_graph, found)
    for name, array in found.items():
        onnx_graph.add_initializer(name, array)
    onnx_graph.repairs.append(f"Made initializers of {len(found):,} Constant nodes, which hold this model's weights.")
    return list(found)


def decide_roles(onnx_graph: OnnxGraph) -> dict[str, Role]:

    metadata = onnx_graph.initializer_metadata
    folded = folded_sources(onnx_graph, metadata)
    reached, uses = _reaching_outputs(onnx_graph), readers(onnx_graph)
    constants, demoted = Constants(onnx_graph, uses), set()
    marks_parameters = any(KIND in entries for entries in metadata.values())

    def verdict(name: str) -> tuple[bool, str]:
        array = onnx_graph.arrays[name]
        if not is_float(array.dtype):
            return False, "not a float"
        if KIND in metadata[name]:
            return metadata[name][KIND] == "PARAMETER", f"the exporter marks it as a {metadata[name][KIND].lower()}"
        if name in folded and not folded[name]:
            return False, "the exporter folded it from constants"
        if name in folded and array.size < 2**24 and not np.all(np.abs(array.astype(np.float64)) < 1e30):
            return False, "the exporter folded it, and it holds the values of a mask"
        if name in folded:
            return True, f"the exporter folded it from {', '.join(folded[name])}"
        if marks_parameters and GENERATED.fullmatch(name):
            return False, "the exporter marks parameters, and not this"
        if name not in reached:
            return False, UNREACHED
        if not array.ndim:
            return False, "a scalar, taken to be a constant"
        if reason := constants.reason(name):
            demoted.add(name)
            return False, reason
        return True, "a float tensor that reaches an output"

    def aliases(name: str) -> Iterator[str]:
        yield from folded.get(name, ())
        if name not in folded and GENERATED.fullmatch(name):
            yield from filter(None, (module_name(node, position) for node, position in uses.get(name, ())))

    return {
        name: Role(*verdict(name), tuple(dict.fromkeys(aliases(name))), name in demoted) for name in onnx_graph.arrays
    }


def write_roles(onnx_graph: OnnxGraph) -> None:
    aliases = {name: role.aliases for name, role in onnx_graph.roles.items() if role.aliases}
    write_record(
        onnx_graph, METADATA_KEY, METADATA_VERSION, {"parameters": onnx_graph.parameter_names, "aliases": aliases}
    )


def read_roles(onnx_graph: OnnxGraph) -> bool:
    """Set the graph's roles from its metadata. Return false if that has none."""
    if (record := read_record(onnx_graph, METADATA_KEY, METADATA_VERSION)) is None:
        return False
    with trusting(METADATA_KEY):
        parameters, aliases = set(record["parameters"]), record["aliases"]
        for name in onnx_graph.arrays:
            reason = f"the file's metadata {'lists' if name in parameters else 'does not list'} it"
            onnx_graph.roles[name] = Role(
                name in parameters and is_float(onnx_graph.arrays[name].dtype),
                reason,
                tuple(map(str, aliases.get(name, ()))),
            )
    if lost := parameters - set(onnx_graph.arrays):
        onnx_graph.load_warnings.append(
            f"The metadata lists {len(lost)} parameters that the file no longer has, such as {min(map(str, lost))}. "
            f"If another tool has renamed them, delete the {METADATA_KEY} entry."
        )
    return True
