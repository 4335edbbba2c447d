"""In-place priorities, kept in a node's metadata so that they survive saving."""

import json
from collections.abc import Mapping

import onnx

from benday.base.errors import InputError, ModelError, suggest
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.protos import all_nodes, label_of, metadata_of, set_metadata
from benday.ir.definition import DEFINITIONS
from benday.ir.variants import checked_priorities

KEY = "benday.inplace"
VERSION = 1
#: The ONNX ops that become one of ours under another name.
IMPORTED_AS = {"Flatten": "Reshape", "Squeeze": "Reshape", "Unsqueeze": "Reshape", "Split": "Slice", "CastLike": "Cast"}


def _checked(node: onnx.NodeProto, priorities: object) -> dict[str, float]:
    op_type = IMPORTED_AS.get(node.op_type, node.op_type)
    variants = DEFINITIONS[op_type].variant_names(op_type) if op_type in DEFINITIONS and not node.domain else []
    return checked_priorities(f"The {node.op_type} node {label_of(node)!r}", variants, priorities)


def read_priorities(node: onnx.NodeProto) -> dict[str, dict[str, float]]:
    """Return the in-place priorities in a node's metadata, by the name of the output."""
    if KEY not in metadata_of(node):
        return {}
    try:
        stored = json.loads(metadata_of(node)[KEY])
        if stored["version"] > VERSION:
            raise ModelError(
                f"The {KEY} metadata of {label_of(node)!r} has version {stored['version']}. Upgrade Benday."
            )
        return {node.output[int(position)]: _checked(node, chosen) for position, chosen in stored["outputs"].items()}
    except (ValueError, TypeError, LookupError, AttributeError, InputError) as error:
        raise ModelError(
            f"The {KEY} metadata of {label_of(node)!r} is damaged ({error}). Delete that entry."
        ) from error


def write_priorities(onnx_graph: OnnxGraph, tensor: str, priorities: Mapping[str, float]) -> None:
    producers = {name: node for node in all_nodes(onnx_graph.graph.node) for name in node.output if name}
    if tensor not in producers:
        raise InputError(f"No node of the model produces {tensor!r}. {suggest(str(tensor), producers)}")
    node = producers[tensor]
    known = read_priorities(node)
    known[tensor] = known.get(tensor, {}) | _checked(node, priorities)
    by_position = {list(node.output).index(name): chosen for name, chosen in known.items()}
    set_metadata(node, KEY, json.dumps({"version": VERSION, "outputs": by_position}))
