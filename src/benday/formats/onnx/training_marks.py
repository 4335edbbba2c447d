"""What a node does in training alone, which ONNX has no word for. It is kept in the node's metadata.

A marked Dropout is on, a marked BatchNormalization uses the batch's statistics as PyTorch does, a marked Gather
passes no gradient to its `fixed_row`, and an Identity that is marked to `detach` passes none at all.
"""

import json
from collections.abc import Mapping
from typing import Any

import onnx

from benday.base.errors import ModelError
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.protos import all_nodes, metadata_of, replace_all, set_metadata

KEY, VERSION = "benday.training", 1


def mark_nodes(onnx_graph: OnnxGraph, marks: Mapping[str, Mapping[str, object]]) -> None:
    """Give the nodes with those first outputs a mark with those settings."""
    for node in all_nodes(onnx_graph.graph.node):
        if node.output and node.output[0] in marks:
            set_metadata(node, KEY, json.dumps({"version": VERSION, **marks[node.output[0]]}))


def read_mark(node: onnx.NodeProto) -> dict[str, Any]:
    mark: dict[str, Any] = json.loads(metadata_of(node).get(KEY, "{}"))
    if mark.get("version", VERSION) > VERSION:
        raise ModelError(f"The model's {KEY} metadata has version {mark['version']}. Upgrade Benday.")
    return mark


def remove_mark(node: onnx.NodeProto) -> None:
    replace_all(node.metadata_props, (prop for prop in node.metadata_props if prop.key != KEY))
