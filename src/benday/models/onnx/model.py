"""An ONNX graph as a `Model`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from benday.formats.onnx.graph import OnnxGraph, Role
from benday.formats.onnx.own_functions import uses_own_ops, with_functions
from benday.importer.network import OnnxNetwork
from benday.importer.priorities import write_priorities
from benday.importer.support import check_supported
from benday.ir.network import Signature
from benday.ir.types import Array
from benday.models.adapters import ArrayOf, Factors, LinearLayer, LoraSettings, Quantized, TokenRows
from benday.models.model import Model
from benday.models.onnx import analysis, labels, layers, lora, quantizing, token_rows


class OnnxModel(Model):
    """A `Model` that is an ONNX graph. Its adapters and quantization are edits to a copy of that graph."""

    def __init__(self, onnx_graph: OnnxGraph) -> None:
        self.onnx_graph = onnx_graph

    @property
    def inputs(self) -> dict[str, Signature]:
        return self.onnx_graph.inputs

    @property
    def outputs(self) -> dict[str, Signature]:
        return self.onnx_graph.outputs

    def prefer_inplace(self, tensor: str, priorities: Mapping[str, float]) -> None:
        write_priorities(self.onnx_graph, getattr(tensor, "name", tensor), priorities)

    # Weights

    @property
    def arrays(self) -> dict[str, Array]:
        return self.onnx_graph.arrays

    @property
    def roles(self) -> dict[str, Role]:
        return self.onnx_graph.roles

    @property
    def low_precision_names(self) -> frozenset[str]:
        return self.onnx_graph.low_precision_names

    @property
    def frozen_weight_names(self) -> list[str]:
        of_quantized = quantizing.table_names(self.onnx_graph) | quantizing.embedding_names(self.onnx_graph)
        return [*lora.base_names(self.onnx_graph), *sorted(of_quantized)]

    @property
    def statistics_names(self) -> list[str]:
        return self.onnx_graph.statistics_names

    @property
    def filter_names(self) -> set[str]:
        return self.onnx_graph.filter_names

    def with_arrays(self, arrays: Mapping[str, Array]) -> OnnxModel:
        return OnnxModel(replace(self.onnx_graph.copy(), arrays=dict(arrays)))

    # The computation

    @property
    def declared_inputs(self) -> dict[str, Signature]:
        return self.onnx_graph.declared_inputs

    @property
    def tensor_names(self) -> list[str]:
        return self.onnx_graph.tensor_names

    def sources_of(self, names: Iterable[str]) -> set[str]:
        return self.onnx_graph.sources_of(names)

    def in_order_of_use(self, names: Collection[str]) -> list[str]:
        read = (name for node in self.onnx_graph.all_nodes for name in node.inputs if name in names)
        return list(dict.fromkeys((*read, *names)))

    def network(self, weights: Collection[str]) -> OnnxNetwork:
        return OnnxNetwork(labels.with_numbered_texts(self.onnx_graph.without_arrays(weights)))

    def check_supported(self, wanted: Iterable[str], trains: bool) -> None:
        check_supported(self.onnx_graph, list(wanted), trains=trains)

    def check_exportable(self) -> None:
        if uses_own_ops(self.onnx_graph):
            with_functions(self.onnx_graph)

    def text_tensors(self) -> dict[str, Array]:
        return labels.text_tensors(self.onnx_graph)

    def computes_in_float16(self, tensors: Collection[str]) -> bool:
        return analysis.computes_in_float16(self.onnx_graph, tensors)

    @property
    def has_attention(self) -> bool:
        return analysis.has_attention(self.onnx_graph)

    def batch_norms(self) -> list[bool]:
        return analysis.batch_norms(self.onnx_graph)

    def closing_bias(self, output: str, width: int) -> str | None:
        return analysis.closing_bias(self.onnx_graph, output, width)

    def hidden_layers(self) -> list[LinearLayer]:
        return list(layers.hidden_layers(self.onnx_graph))

    def output_head(self, logits: str) -> LinearLayer | None:
        return analysis.output_head(self.onnx_graph, logits)

    def embedding_table(self, ids: str) -> str | None:
        return analysis.embedding_table(self.onnx_graph, ids)

    def own_classifier(self) -> labels.Classifier | None:
        return labels.own_classifier(self.onnx_graph)

    def scores_behind(self, label: str) -> str | None:
        return analysis.scores_behind(self.onnx_graph, label)

    # Adapters and quantization

    def with_adapters(self, settings: LoraSettings, spared: Collection[str] = ()) -> OnnxModel:
        return OnnxModel(lora.add_adapters(self.onnx_graph, settings, spared))

    def adapters(self, array_of: ArrayOf) -> list[Factors]:
        return lora.factors_of(self.onnx_graph, array_of)

    @property
    def adapter_scales(self) -> dict[str, float]:
        return {adapter.down: adapter.scale for adapter in lora.recorded_adapters(self.onnx_graph)}

    @property
    def adapted_names(self) -> list[str]:
        return lora.adapted_names(self.onnx_graph)

    def merged_weights(self, array_of: ArrayOf) -> ArrayOf:
        return lora.merge_adapters(self.onnx_graph.copy(), array_of)

    def quantized(self, bits: int, block: int, spared: Collection[str] = (), is_blank: bool = False) -> OnnxModel:
        return OnnxModel(quantizing.quantized(self.onnx_graph, bits, block, spared, is_blank))

    def quantized_weights(self, array_of: ArrayOf) -> dict[str, Quantized]:
        return quantizing.quantized_weights(self.onnx_graph, array_of)

    def with_token_rows(self, tables: Iterable[TokenRows]) -> OnnxModel:
        onnx_graph = token_rows.without_token_rows(self.onnx_graph)
        for rows in tables:
            token_rows.attach_token_rows(onnx_graph, rows)
        return OnnxModel(onnx_graph)

    def token_rows(self, array_of: ArrayOf) -> list[TokenRows]:
        return token_rows.token_rows_of(self.onnx_graph, array_of)

    @property
    def trainable_tokens(self) -> dict[str, list[int]]:
        return {entry.parameter: entry.tokens for entry in token_rows.recorded_tables(self.onnx_graph)}

    # Where it came from

    @property
    def load_warnings(self) -> list[str]:
        return self.onnx_graph.load_warnings

    @property
    def repairs(self) -> list[str]:
        return self.onnx_graph.repairs

    @property
    def lost_gradients(self) -> tuple[str, ...]:
        return self.onnx_graph.lost_gradients

    def file_beside(self, name: str) -> Path | None:
        return self.onnx_graph.file_beside(name)

    @property
    def metadata(self) -> Mapping[str, str]:
        return self.onnx_graph.metadata

    def set_metadata(self, key: str, value: str) -> None:
        self.onnx_graph.set_metadata(key, value)

    def to_onnx(self, must_train: bool = False) -> OnnxGraph:
        return self.onnx_graph.copy()
