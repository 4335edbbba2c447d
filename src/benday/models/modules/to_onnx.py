"""A module tree as an ONNX model, with the records by which Benday can go on training or generate from that."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from benday.formats.onnx.graph import OnnxGraph, Role
from benday.ir.types import FLOAT32
from benday.models.adapters import LORA_BASE, TokenRows
from benday.models.modules.layers import adapted_layers, lora_modules, set_token_rows, token_row_modules
from benday.models.modules.onnx_nodes import Exporter
from benday.models.modules.traced import TracedModule
from benday.models.modules.weights import Kind, kinds_of
from benday.models.onnx import lora, token_rows
from benday.nn.adapters.lora import DoraLinear
from benday.nn.module import copy_module, join_names
from benday.nn.operations.sizes import concrete
from benday.nn.parameter import StoredTensor


def graph_of(traced: TracedModule, roles: Mapping[str, Role], must_train: bool) -> OnnxGraph:
    """Return the graph and its initializers, whose arrays are zeros that take no memory."""
    tensors, kinds = dict(traced.module.named_tensors(StoredTensor)), kinds_of(traced.module)
    tables = token_row_modules(traced.module)
    if tables:  # they are added to the graph afterwards, in the form that can be taken out of it again
        set_token_rows(module := copy_module(traced.module), [])
        traced = replace(traced, module=module)
    exporter = Exporter(traced, must_train)
    onnx_graph = exporter.onnx_graph(traced.outputs)
    for name, role in roles.items():
        if name not in tables:
            zeros = np.broadcast_to(np.zeros((), tensors[name].dtype), concrete(tensors[name].shape))
            onnx_graph.add_initializer(name, zeros, role)

    layers, adapters = {layer.name: layer for layer in adapted_layers(traced)}, []
    for name, module in lora_modules(traced.module):
        if isinstance(module, DoraLinear):  # its nodes are ordinary ones, which nothing merges
            continue
        down, up = (join_names(name, f"lora_{side}{module.suffix}") for side in "AB")
        weight = layers[name].weight if layers[name].is_stored_plainly else None
        sums = exporter.adapter_sums.get(down, [])
        adapters.append(
            lora.Adapter(weight, down, up, module.scale, layers[name].is_transposed, sums, experts=layers[name].experts)
        )
    if adapters:
        was_trainable = (name for name, role in roles.items() if role.trains or role.reason == LORA_BASE)
        lora.write_adapters(onnx_graph, [name for name in was_trainable if kinds[name] is Kind.PARAMETER], adapters)
    for name, (table, layer) in tables.items():
        changes = np.zeros(concrete(tensors[name].shape), FLOAT32)
        token_rows.attach_token_rows(onnx_graph, TokenRows(table, layer.tokens, changes))
    return onnx_graph
