"""A tree of modules as a `Model`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from benday.base.errors import ModelError
from benday.base.files import PathLike
from benday.base.options import option
from benday.formats.onnx.graph import OnnxGraph, Role
from benday.formats.pretrained import Pretrained
from benday.importer.priorities import write_priorities
from benday.ir.arrays import read_only
from benday.ir.encodings import EncodedMatrix, Encoding
from benday.ir.network import Signature
from benday.ir.types import Array, is_float
from benday.models import adapters
from benday.models.adapters import ArrayOf, Factors, LinearLayer, LoraSettings, Quantized, TokenRows
from benday.models.generation_record import write_origin
from benday.models.model import Model
from benday.models.modules import layers
from benday.models.modules.merging import MergedWeights, adapter_factors, quantized_weight
from benday.models.modules.to_onnx import graph_of
from benday.models.modules.traced import ModuleNetwork, TracedModule
from benday.models.modules.weights import Kind, kinds_of, weights_of
from benday.nn import Module
from benday.nn.adapters.lora import MAGNITUDES
from benday.nn.adapters.quantized import QuantizedGroupedLinear
from benday.nn.layers.normalization import BatchNorm
from benday.nn.module import copy_module, join_names
from benday.nn.operations import attention, indexing, normalization, reductions, spatial
from benday.nn.operations.elementwise import Elementwise
from benday.nn.operations.shapes import Reshape
from benday.nn.value import Value, ancestors


@dataclass(eq=False, repr=False)
class ModuleModel(Model):
    """It keeps the tree and its weights apart, so that a trainer's copy can do without the weights."""

    traced: TracedModule
    _arrays: dict[str, Array] = field(default_factory=dict)
    _roles: dict[str, Role] = field(default_factory=dict)
    _low_precision_names: frozenset[str] = frozenset()
    _pretrained: Pretrained | None = None
    _warnings: list[str] = field(default_factory=list)
    _metadata: dict[str, str] = field(default_factory=dict)
    _priorities: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[str, Signature]:
        return dict(self.traced.all_inputs)

    @property
    def outputs(self) -> dict[str, Signature]:
        return dict(self.traced.outputs)

    def prefer_inplace(self, tensor: str, priorities: Mapping[str, float]) -> None:
        write_priorities(self.to_onnx(must_train=True), tensor, priorities)  # which checks the names
        self._priorities[tensor] = self._priorities.get(tensor, {}) | dict(priorities)

    # The tree

    def to_module(self) -> Module:
        """Return a copy of the tree with its weights, to be changed and given to `with_module`."""
        module = copy_module(self.traced.module, self._arrays)
        for name, parameter in module.named_parameters():
            parameter.requires_grad = self._roles[name].trains
        return module

    def with_module(self, module: Module, why_frozen: str = "it does not require a gradient") -> ModuleModel:
        """Return the model of a changed tree. `why_frozen` is the reason for parameters that no longer train."""
        traced = replace(self.traced, module=copy_module(module))
        arrays, roles, low_precision = weights_of(module, traced, self._roles, why_frozen, bool(self._pretrained))
        return replace(self.with_arrays(arrays), traced=traced, _roles=roles, _low_precision_names=low_precision)

    def with_traced(self, traced: TracedModule) -> ModuleModel:
        """Return the same tree and weights, called in another way."""
        return replace(self.copy(), traced=traced)

    def with_pretrained(self, pretrained: Pretrained) -> ModuleModel:
        return replace(self.copy(), _pretrained=pretrained)

    def _operations(self, kind: type) -> list[Any]:
        """Return the values of a training step that an operation of that class makes."""
        return [value for value in self.traced.training.values if isinstance(value.operation, kind)]

    # Weights

    @property
    def arrays(self) -> dict[str, Array]:
        return self._arrays

    @property
    def roles(self) -> dict[str, Role]:
        return self._roles

    @property
    def low_precision_names(self) -> frozenset[str]:
        return self._low_precision_names

    @property
    def frozen_weight_names(self) -> list[str]:
        kinds = kinds_of(self.traced.module)
        return [name for name, role in self._roles.items() if not role.trains and kinds[name] is not Kind.BUFFER]

    @property
    def encodings(self) -> dict[str, Encoding]:
        return {name: weight.encoding for name, weight in self.traced.module.named_parameters() if weight.encoding}

    def _quantized_experts(self) -> dict[str, QuantizedGroupedLinear]:
        modules = layers.quantized_modules(self.traced.module).items()
        return {f"{name}.weight": layer for name, layer in modules if isinstance(layer, QuantizedGroupedLinear)}

    @property
    def names_without_onnx_form(self) -> list[str]:
        """The weights that ONNX can hold only as floats: those in GGUF's blocks, and quantized experts."""
        return [*self.encodings, *self._quantized_experts()]

    def decoding(self, array_of: ArrayOf) -> ArrayOf:
        """Return a function like `array_of` that gives float32 values for `names_without_onnx_form`."""
        encodings, experts = self.encodings, self._quantized_experts()

        def values_of(name: str) -> Array:
            if name in experts:
                return quantized_weight(name.removesuffix(".weight"), experts[name], array_of).decoded()
            return EncodedMatrix(array_of(name), encodings[name]).decoded() if name in encodings else array_of(name)

        return values_of

    def dequantized(self, with_values: bool = True) -> ModuleModel:
        """Return the model with float32 weights for `names_without_onnx_form`. Those train, unless it has adapters.

        Unless it comes `with_values`, their arrays are left out.
        """
        if not (names := self.names_without_onnx_form):
            return self
        module = copy_module(self.traced.module)
        layers.dequantize_experts(module)
        for weight in module.parameters():
            weight.encoding = None
        kinds, trains = kinds_of(module), not self.adapter_scales
        roles = {name: role for name, role in self._roles.items() if name in kinds}
        for name in names:
            aliases = roles[name].aliases if name in roles else ()
            roles[name] = Role(trains, Kind.PARAMETER.value if trains else adapters.LORA_BASE, aliases)
        arrays = {name: array for name, array in self._arrays.items() if name in roles and name not in names}
        if with_values:
            values_of = self.decoding(self._arrays.__getitem__)
            arrays |= {name: read_only(values_of(name)) for name in names}
        return replace(self.with_arrays(arrays), traced=replace(self.traced, module=module), _roles=roles)

    @property
    def statistics_names(self) -> list[str]:
        leaf_names = self.traced.training.leaf_names
        names = [leaf_names[id(x)] for value in self._operations(normalization.BatchNorm) for x in value.inputs[3:]]
        if self.traced.branch:  # another branch may have further layers
            layers_with_statistics = (
                module for module in self.traced.module.modules() if isinstance(module, BatchNorm)
            )
            keys = {x.key for layer in layers_with_statistics for x in layer.buffers() if is_float(x.dtype)}
            names += [name for name, buffer in self.traced.module.named_buffers() if buffer.key in keys]
        return list(dict.fromkeys(names))

    @property
    def filter_names(self) -> set[str]:
        leaf_names = self.traced.training.leaf_names
        return {leaf_names.get(id(value.inputs[1]), "") for value in self._operations(spatial.Conv)} - {""}

    def with_arrays(self, arrays: Mapping[str, Array]) -> ModuleModel:
        return replace(
            self,
            _arrays=dict(arrays),
            _warnings=list(self._warnings),
            _metadata=dict(self._metadata),
            _priorities=dict(self._priorities),
        )

    # The computation

    @property
    def tensor_names(self) -> list[str]:
        return list(
            dict.fromkeys([*self.inputs, *self._roles, *self.traced.inference.named, *self.traced.training.named])
        )

    def sources_of(self, names: Iterable[str]) -> set[str]:
        return {*names, *self.tensor_names} if self.traced.branch else self.traced.sources_of(names)

    def in_order_of_use(self, names: Collection[str]) -> list[str]:
        return list(dict.fromkeys([*(name for name in self.traced.leaf_names if name in names), *names]))

    def network(self, weights: Collection[str]) -> ModuleNetwork:
        return ModuleNetwork(self.traced, self.without_arrays(weights).arrays, dict(self._priorities))

    @property
    def can_pack(self) -> bool:
        return self.traced.packed_call is not None

    def can_share_prefixes(self, is_training: bool) -> bool:
        return self.traced.can_share_prefixes(is_training)

    @property
    def auxiliary_losses(self) -> dict[str, float]:
        return dict(self._pretrained.auxiliary_losses) if self._pretrained else {}

    @property
    def has_attention(self) -> bool:
        inner_softmaxes = [value for value in self._operations(reductions.Softmax) if len(value.shape) > 2]
        return bool(self._operations(attention.Attention) or inner_softmaxes)

    @property
    def pads_attention(self) -> bool:
        """Whether its attention has a bias for each pair of positions, so that it takes packed rows padded."""
        return any("bias" in value.operation.operands for value in self._operations(attention.Attention))

    def batch_norms(self) -> list[bool]:
        return [value.operation.uses_batch_statistics for value in self._operations(normalization.BatchNorm)]

    def closing_bias(self, output: str, width: int) -> str | None:
        trace, value = self.traced.inference, self._before_reshapes(output)
        for term in value.inputs if value.operation == Elementwise("Add") else ():
            name = trace.leaf_names.get(id(term), "")
            if name in self.parameter_names and self._arrays[name].size == width and len(trace.readers[name]) == 1:
                return name
        return None

    def hidden_layers(self) -> list[LinearLayer]:
        inner = layers.inner_layers(layers.linear_layers(self.traced))
        return [layer for layer in inner if not layer.is_shared and not layer.experts]

    def output_head(self, logits: str) -> LinearLayer | None:
        if self.traced.branch:
            return None
        sources, adapted = self.sources_of([logits]), dict(layers.lora_modules(self.traced.module))
        behind_logits = [layer for layer in layers.linear_layers(self.traced) if layer.weight in sources]
        return behind_logits[-1] if behind_logits and behind_logits[-1].name not in adapted else None

    def embedding_table(self, ids: str) -> str | None:
        trace = self.traced.inference
        for value in (value for value in trace.values if isinstance(value.operation, indexing.IndexSelect)):
            table, indices = value.inputs
            is_of_ids = any(trace.leaf_names.get(id(source)) == ids for source in ancestors([indices]))
            if is_of_ids and trace.leaf_names.get(id(table)) in self._roles:
                return trace.leaf_names[id(table)]
        return None

    def scores_behind(self, label: str) -> str | None:
        trace = self.traced.inference
        if is_float(trace.named[label].dtype):
            return None
        behind = (value for value in reversed(ancestors([trace.named[label]])) if is_float(value.dtype))
        return next((trace.names_of[id(value)][0] for value in behind if id(value) in trace.names_of), None)

    def ends_in_activation(self, output: str) -> bool:
        """Return whether the output is the softmax, the log-softmax or the sigmoid of something."""
        operation = self._before_reshapes(output).operation
        return isinstance(operation, reductions.Softmax) or operation == Elementwise("Sigmoid")

    def _before_reshapes(self, output: str) -> Value:
        value: Value = self.traced.inference.named[output]
        while isinstance(value.operation, Reshape):
            value = value.inputs[0]
        return value

    # Adapters and quantization

    def _usual_layers(self, candidates: list[layers.LinearModule]) -> list[layers.LinearModule]:
        """A language model's head and a base model's pooler are left alone. A classifier is not."""
        source = self._pretrained
        return layers.usual_layers(candidates, source.head if source and not source.label_layer else ())

    def _stacked_weights(self, spared: Collection[str]) -> list[str]:
        return [name for name in layers.stacked_weights(self.traced) if name not in spared]

    @cached_property
    def expert_counts(self) -> dict[str, int]:
        """How many experts have their matrices in each weight of a mixture."""
        counts = {name: layers.experts_in(module) for name, module in self.traced.module.named_modules()}
        return {f"{name}.weight": count for name, count in counts.items() if count}

    def with_adapters(self, settings: LoraSettings, spared: Collection[str] = ()) -> ModuleModel:
        targets, dropout = settings.targets, float(settings.dropout)
        candidates = [layer for layer in layers.linear_layers(self.traced) if layer.weight not in spared]
        if targets is None or adapters.is_all_linear(targets):
            chosen = self._usual_layers(candidates)
            adapters.warn_of_stacked_weights(self._stacked_weights(spared), "LoRA")
        else:
            chosen = adapters.targeted_layers(candidates, lambda layer: [f"{layer.name}.weight", layer.weight], targets)
        if not chosen:
            raise adapters.nothing_to_adapt(bool(candidates))
        factors = [settings.initial_factors(layer.name, layer, layer.experts) for layer in chosen]
        if self.adapter_scales and (settings.dora or self.magnitude_names):
            raise ModelError(
                f"The model has adapters already, and DoRA does not mix with others. Leave out {option('lora')} to "
                "train those further, or merge them first with `benday export`."
            )
        if settings.dora:
            weights = self.merged_weights(self._arrays.__getitem__)
            factors = [
                new._replace(magnitudes=weights.norms(layer)) for new, layer in zip(factors, chosen, strict=True)
            ]
        model = self.with_factors(factors, spared, dropout)
        if self._pretrained and dropout:  # PEFT's config has one dropout for all adapters
            return model.with_pretrained(replace(self._pretrained, adapter_dropout=dropout))
        return model

    def with_factors(self, factors: Iterable[Factors], spared: Collection[str], dropout: float = 0) -> ModuleModel:
        """Return a model whose parameters are those adapters, `spared`, and any trainable token rows."""
        module, kept = self.to_module(), {*spared, *self.trainable_tokens}
        for name, parameter in module.named_parameters():
            parameter.requires_grad &= name in kept
        layers.add_adapters(module, factors, dropout)
        return self.with_module(module, adapters.LORA_BASE)

    def adapters(self, array_of: ArrayOf) -> list[Factors]:
        return adapters.joined_by_module(adapter_factors(self.traced.module, array_of))

    @property
    def adapter_scales(self) -> dict[str, float]:
        found = layers.lora_modules(self.traced.module)
        return {join_names(name, f"lora_A{adapter.suffix}"): adapter.scale for name, adapter in found}

    @property
    def magnitude_names(self) -> list[str]:
        return [join_names(name, MAGNITUDES) for name in layers.dora_modules(self.traced.module)]

    @property
    def adapted_names(self) -> list[str]:
        adapted = layers.adapted_layers(self.traced)
        return [layer.weight for layer in adapted if layer.is_stored_plainly and not layer.is_shared]

    def merged_weights(self, array_of: ArrayOf) -> MergedWeights:
        return MergedWeights(self.traced, self._roles, array_of, self.encodings)

    @property
    def quantization(self) -> dict[str, int] | None:
        """The `bits` and the `block` that `quantized` was given, if it made this model."""
        found = layers.quantized_modules(self.traced.module).values()
        return next(({"bits": layer.bits, "block": layer.block} for layer in found), None)

    def quantized(self, bits: int, block: int, spared: Collection[str] = (), is_blank: bool = False) -> ModuleModel:
        adapters.check_bits(bits, block)
        source, tables = self._pretrained, [table for table, _ in layers.token_row_modules(self.traced.module).values()]
        kept = {*spared, *tables, *((*source.trained_whole, *source.tower_weights) if source else ())}
        candidates = [layer for layer in layers.linear_layers(self.traced) if layer.weight not in kept]
        chosen = [layer for layer in self._usual_layers(candidates) if layer.is_stored_plainly and all(layer.shape)]
        if not chosen and source and source.is_adapter and (present := self.quantization):
            if present == {"bits": bits, "block": block}:  # an adapter is loaded with the base that it had
                return self
            raise ModelError(
                f"The adapter is for a base of {present['bits']} bits in blocks of {present['block']}. Give those, "
                "or none."
            )
        if not chosen:
            raise adapters.nothing_to_quantize()
        adapters.warn_of_stacked_weights(self._stacked_weights(kept), "Quantization")
        originals = [(layer, self._arrays[layer.weight]) for layer in chosen]
        in_blocks = adapters.quantize_weights(originals, bits, block, is_blank)
        weights = {layer.name: weight for layer, weight in zip(chosen, in_blocks, strict=True)}
        module = self.to_module()
        layers.quantize_layers(module, weights)
        return self.with_frozen_matrices(module, kept)

    def with_frozen_matrices(self, module: Module, spared: Collection[str]) -> ModuleModel:
        """Return the model of a quantized tree, in which only vectors, adapters and `spared` still train."""
        kinds = kinds_of(module)
        for name, parameter in module.named_parameters():
            is_matrix = parameter.ndim == 2 and min(parameter.shape) > 1
            if is_matrix and kinds[name] is Kind.PARAMETER and name not in spared:
                parameter.requires_grad = False
        return self.with_module(module, adapters.QUANTIZED_MODEL)

    def quantized_weights(self, array_of: ArrayOf) -> dict[str, Quantized]:
        found = layers.quantized_modules(self.traced.module).items()
        return {join_names(name, "weight"): quantized_weight(name, layer, array_of) for name, layer in found}

    def with_token_rows(self, tables: Iterable[TokenRows]) -> ModuleModel:
        module = self.to_module()
        layers.set_token_rows(module, tables)
        return self.with_module(module)

    def token_rows(self, array_of: ArrayOf) -> list[TokenRows]:
        found = layers.token_row_modules(self.traced.module)
        return [TokenRows(table, layer.tokens, array_of(name)) for name, (table, layer) in found.items()]

    @property
    def trainable_tokens(self) -> dict[str, list[int]]:
        return {name: layer.tokens for name, (_, layer) in layers.token_row_modules(self.traced.module).items()}

    # Where it came from

    @property
    def pretrained(self) -> Pretrained | None:
        return self._pretrained

    @property
    def load_warnings(self) -> list[str]:
        return self._warnings

    @property
    def inference_warnings(self) -> list[str]:
        return self._warnings

    @property
    def metadata(self) -> Mapping[str, str]:
        return self._metadata

    def set_metadata(self, key: str, value: str) -> None:
        self._metadata[key] = value

    def save(self, path: PathLike) -> None:
        Model.save(self.dequantized(), path)

    def to_onnx(self, must_train: bool = False) -> OnnxGraph:
        if self.names_without_onnx_form:
            return self.dequantized(with_values=self._arrays.keys() >= self._roles.keys()).to_onnx(must_train)
        onnx_graph = graph_of(self.traced, self._roles, must_train)
        for key, value in self._metadata.items():
            onnx_graph.set_metadata(key, value)
        for tensor, priorities in self._priorities.items():
            if tensor in onnx_graph.producers:
                write_priorities(onnx_graph, tensor, priorities)
        if self._pretrained and not self.magnitude_names:  # no record says what DoRA's nodes are
            write_origin(onnx_graph, self._pretrained)
        return replace(
            onnx_graph,
            arrays=dict(self._arrays),
            low_precision_names=self._low_precision_names,
            load_warnings=list(self._warnings),
        )
