"""The head of an ONNX graph: how the graph ends, and a new linear layer in place of that or after it."""

from functools import cached_property

import numpy as np

from benday.base.errors import ModelError
from benday.base.names import fresh_name
from benday.data.collation.text_inputs import TextInputs, takes_text
from benday.formats.onnx.editing import rename, set_outputs, split_fused_gemms
from benday.formats.onnx.nodes import FileNode
from benday.formats.pretrained import HeadKind
from benday.ir.network import Signature
from benday.ir.types import Array, DType, Shape, Type
from benday.models.builder import Builder, Symbol
from benday.models.onnx.constants import is_plain_product
from benday.models.onnx.labels import origin_of
from benday.models.onnx.model import OnnxModel
from benday.runtime.compiling.probing import types_in
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.heads.head import EMBEDDING, Head, ModelWithHead
from benday.tasks.heads.own_classes import ready_own_classifier
from benday.tasks.heads.pooling import mean_of_tokens, pooling_settings, with_pooling

INITIAL_DEVIATION = 0.02
ACTIVATIONS = ("Softmax", "LogSoftmax", "Sigmoid")
SCALING = ("Add", "Sub", "Mul", "Div")


class OnnxHead(Head):
    """The head of an ONNX model, which is inspected and replaced by graph surgery."""

    model: OnnxModel

    def make_trainable(self, labels: list[str]) -> list[str]:
        classifier = self.model.own_classifier()
        split_fused_gemms(self.model.onnx_graph)
        return ready_own_classifier(self.model.onnx_graph, classifier, labels) if classifier else []

    # What it is

    @cached_property
    def _producers(self) -> dict[str, FileNode]:
        return self.model.onnx_graph.producers

    def _node_behind(self, name: str) -> FileNode | None:
        return self._producers.get(origin_of(name, self._producers))

    def _is_fixed(self, name: str) -> bool:
        return self.model.sources_of([name]).isdisjoint(self.model.inputs)

    @cached_property
    def _activation_node(self) -> FileNode | None:
        last = None if self.gives_features else self._node_behind(self.output)
        return last if last and last.op_type in ACTIVATIONS else None

    @property
    def activation(self) -> str | None:
        return self._activation_node.op_type if self._activation_node else None

    @property
    def logits(self) -> str:
        return self._activation_node.inputs[0] if self._activation_node else self.output

    @cached_property
    def _product(self) -> FileNode | None:
        """The product of the linear layer that makes the logits."""
        node = None if self.gives_features else self._node_behind(self.logits)
        while node and node.op_type in SCALING:
            varying = [name for name in node.inputs if not self._is_fixed(name)]
            node = self._node_behind(varying[0]) if len(varying) == 1 else None
        is_product = node and (is_plain_product(node) or node.op_type == "MatMulNBits")
        return node if node and is_product and self._is_fixed(node.inputs[1]) else None

    @property
    def is_linear(self) -> bool:
        return self._product is not None

    @property
    def _features(self) -> str:
        """The tensor that a new head reads."""
        return self._product.inputs[0] if self._product else self.logits

    @cached_property
    def _types(self) -> dict[str, Type]:
        return types_in(self.model, self.sample, [self.logits, self._features, self.output])

    def shape_of(self, name: str) -> Shape:
        return self._types[name].shape

    # What it can become

    def for_classes(self, task_config: TaskConfig, keeps: bool, is_multi_label: bool = False) -> ModelWithHead:
        return self._kept(self.logits) if keeps else self._new_row_head(len(task_config.labels), None)

    def for_regression(self, task_config: TaskConfig, keeps: bool, targets: Array) -> ModelWithHead:
        return self._kept(self.output) if keeps else self._new_row_head(targets.shape[1], targets)

    def for_tags(self, task_config: TaskConfig, keeps: bool) -> ModelWithHead:
        if keeps:
            return self._kept(self.logits)
        (builder, x, type), width = self._cut_at_features(), len(task_config.labels)
        if type.shape[:-1] != self.sample["labels"].shape:
            raise ModelError(f"A head needs features for each token, but {x.name!r} is {type}. Export the bare model.")
        weight, bias = self._new_linear(builder, type.shape[-1], width)
        model = _finished(builder, x @ weight + bias, "logits", type.dtype, ["batch", "tokens", width])
        change = f"Added to {x.name!r} a head of {width:,} for each token."
        return ModelWithHead(model, "logits", [weight.name, bias.name], change)

    def for_language(self, kind: HeadKind) -> ModelWithHead:
        """Return the model with logits over the vocabulary. A base model gets a head that is tied to its embedding."""
        shape = self.shape_of(self.logits)
        if kind == "seq2seq-lm":
            if self.gives_features or shape[:-1] != self.sample["labels"].shape:
                raise ModelError(
                    "The task seq2seq needs logits for each token of the target. Export the model with them."
                )
            return ModelWithHead(self.model, self.logits, [])
        ids = TextInputs(self.model.inputs).ids
        table, tokens = self.model.embedding_table(ids), self.sample[ids].shape
        size, depth = self.model.arrays[table].shape if table else (0, 0)
        if shape[:2] == tokens and len(shape) == 3 and shape[2] >= size and not self.gives_features:
            return ModelWithHead(self.model, self.logits, [])
        builder, x, type = self._cut_at_features()
        if not table or type.shape != (*tokens, depth):
            raise ModelError(f"A language task needs scores or features for each token, but {x.name!r} is {type}.")
        bias = self._new_parameter(builder, "head.bias", np.zeros(size))
        logits = x @ builder.op.Transpose(builder[table]) + bias
        axes = [axis or "tokens" for axis in self.model.inputs[ids].shape or ("batch", "tokens")]
        model = _finished(builder, logits, "logits", type.dtype, [*axes, size])
        return ModelWithHead(model, "logits", [bias.name], f"Added a head that is tied to {table!r}.")

    def for_embedding(self) -> ModelWithHead:
        """Return the model with the output `EMBEDDING`. The graph keeps its other outputs."""
        if EMBEDDING in self.model.outputs:
            return ModelWithHead(self.model, EMBEDDING, [])
        if not self.is_text_encoder:
            raise ModelError(
                f"Vectors are pooled from features such as last_hidden_state, and the model has "
                f"{list(self.model.outputs)}. Export it bare."
            )
        return ModelWithHead(
            with_pooling(self.model, self.output), EMBEDDING, [], settings=pooling_settings(self.model)
        )

    def _kept(self, output: str) -> ModelWithHead:
        in_head = self.model.sources_of([self.logits]) - self.model.sources_of([self._features])
        return ModelWithHead(self.model, output, [name for name in self.model.parameter_names if name in in_head])

    def _cut_at_features(self) -> tuple[Builder, Symbol, Type]:
        """Return a builder whose graph ends in the features, and those with their type."""
        onnx_graph = self.model.onnx_graph.copy()
        set_outputs(onnx_graph, {self._features: None})
        onnx_graph.prune()
        if "logits" in (taken := onnx_graph.all_tensor_names):
            rename(onnx_graph, "logits", fresh_name("features", taken))
        builder = Builder(OnnxModel(onnx_graph))
        return builder, builder[next(iter(onnx_graph.outputs))], self._types[self._features]

    def _new_parameter(self, builder: Builder, name: str, values: Array) -> Symbol:
        taken = self.model.sources_of([self._features]) | set(self.model.inputs)
        return builder.parameter(fresh_name(name, taken), values.astype(self._types[self._features].dtype))

    def _new_linear(self, builder: Builder, inputs: int, outputs: int) -> tuple[Symbol, Symbol]:
        weight = np.random.default_rng(self.seed).normal(0, INITIAL_DEVIATION, (inputs, outputs))
        bias = np.zeros(outputs)
        return self._new_parameter(builder, "head.weight", weight), self._new_parameter(builder, "head.bias", bias)

    def _new_row_head(self, width: int, targets: Array | None) -> ModelWithHead:
        inputs, rows = self.model.inputs, len(self.sample["labels"])
        builder, x, type = self._cut_at_features()
        if len(type.shape) < 2 or type.shape[0] != rows:
            raise ModelError(
                f"A head needs features for each of {rows} rows, but {x.name!r} is {type}. Export it that way."
            )
        mask = TextInputs(inputs).named("mask") if takes_text(inputs) else None
        weight, bias = self._new_linear(builder, type.shape[2 if len(type.shape) == 3 else 1], width)
        logits = _mean_of_features(x, type, mask) @ weight + bias
        settings: dict[str, object] = {}
        if targets is not None:
            spread = np.where(targets.std(0) > 0, targets.std(0), 1)
            logits = logits * spread.astype(type.dtype) + targets.mean(0).astype(type.dtype)
            settings = {"spread": spread.tolist(), "mean": targets.mean(0).tolist()}
        if not self.is_linear:
            change = f"Added to {x.name!r} a head of {width:,}"
        elif self.has_row_scores(width, self.output) and targets is not None:
            change = "Replaced the head, whose outputs are far from the labels, by one at their scale"
        else:
            change = f"Replaced the head of {(self.shape_of(self.logits)[1:] or [1])[-1]:,} outputs by one of {width:,}"
        change += ", on the mean of its features." if len(type.shape) > 2 else "."
        name = self.output if self.is_linear and not self.activation else "logits"
        batch = (next(iter(inputs.values())).shape or ("batch",))[0] or "batch"
        model = _finished(builder, logits, name, type.dtype, [batch, width])
        return ModelWithHead(model, name, [weight.name, bias.name], change, settings=settings)


def _finished(builder: Builder, logits: Symbol, name: str, dtype: DType, shape: list[int | str]) -> OnnxModel:
    model = builder.build(builder.op.Identity(logits, name=name))
    set_outputs(model.onnx_graph, {name: Signature(dtype, tuple(shape))})
    return model


def _mean_of_features(x: Symbol, type: Type, mask: str | None) -> Symbol:
    """Return the mean over tokens or over an image. Padding does not count."""
    if len(type.shape) == 3 and mask:
        return mean_of_tokens(x, x.builder[mask], type.dtype)
    axes = [1] if len(type.shape) == 3 else list(range(2, len(type.shape)))
    return x.builder.op.ReduceMean(x, axes=axes, keepdims=0) if axes else x
