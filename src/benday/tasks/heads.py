"""What a task makes its head with: how a model ends, and a new linear layer in place of that or after it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from benday.base.errors import ModelError
from benday.base.names import fresh_name
from benday.data.feeding import Feeder, takes_text
from benday.formats.onnx.document import Document
from benday.formats.onnx.editing import rename, set_outputs
from benday.formats.onnx.nodes import FileNode
from benday.ir.network import Signature
from benday.ir.types import Array, DType, Shape, Type, is_float
from benday.models.builder import Builder, Symbol
from benday.models.constants import is_plain_product
from benday.models.labels import PASSING, origin_of, own_classifier
from benday.models.model import Model, document_of
from benday.runtime.compiling.probing import types_in

HEAD_SPREAD = 0.02
SQUASHING = ("Softmax", "LogSoftmax", "Sigmoid")
SCALING = ("Add", "Sub", "Mul", "Div")

FEATURES = re.compile(r"hidden|embed|pool|feature", re.IGNORECASE)


@dataclass
class Headed:
    document: Document
    output: str  # the tensor to score
    head: list[str]  # the parameters of its last layer
    change: str | None = None  # what was done, if the head is new
    new: list[str] | None = None  # the parameters that are, if not all of `head`
    #: What decides a head that Benday adds to an ONNX model, beside the task and the weights. It must be plain JSON.
    settings: dict[str, object] = field(default_factory=dict)


def main_output(document: Document) -> str:
    """The tensor that a task starts from. Labels and the like, which have no gradient, are passed over."""
    if classifier := own_classifier(document):
        return classifier.scores
    outputs = document.outputs
    floats = (name for name, (dtype, _) in outputs.items() if dtype is not None and is_float(dtype))
    first = next(iter(outputs))
    usual = first if outputs[first].dtype is None else next(floats, first)
    return next((name for name in outputs if name.lower() == "logits"), usual)


class Ending:
    """What a model's main output is made of."""

    def __init__(self, document: Document, sample: Mapping[str, Array]) -> None:
        self.document = document
        self._producers = document.producers
        self.declared = main_output(document)
        self.is_features = bool(FEATURES.search(self.declared))
        last = None if self.is_features else self._behind(self.declared)
        self.squashing = last.op_type if last and last.op_type in SQUASHING else None
        self.scores = last.inputs[0] if last and self.squashing else self.declared
        self.product = None if self.is_features else self._linear(self.scores)
        self.features = self.product.inputs[0] if self.product else self.scores
        self.types = types_in(document, sample, [self.scores, self.features, self.declared])
        self.rows = len(sample["labels"])

    def _behind(self, name: str) -> FileNode | None:
        return self._producers.get(origin_of(name, self._producers))

    def _is_fixed(self, name: str) -> bool:
        return self.document.sources_of([name]).isdisjoint(self.document.inputs)

    def _linear(self, name: str) -> FileNode | None:
        node = self._behind(name)
        while node and node.op_type in SCALING:
            varying = [each for each in node.inputs if not self._is_fixed(each)]
            node = self._behind(varying[0]) if len(varying) == 1 else None
        is_product = node and (is_plain_product(node) or node.op_type == "MatMulNBits")
        return node if node and is_product and self._is_fixed(node.inputs[1]) else None

    def has_width(self, output: str, width: int) -> bool:
        shapes = [(self.rows, width), *[(self.rows,)] * (width == 1)]
        return not self.is_features and self.types[output].shape in shapes

    def kept(self, output: str) -> Headed:
        above, below = (self.document.sources_of([each]) for each in (self.scores, self.features))
        return Headed(self.document, output, [name for name in self.document.parameter_names if name in above - below])

    def parameter(self, builder: Builder, stem: str, values: Array) -> Symbol:
        """A weight of a new head, under a name that nothing which the features come from has."""
        taken = self.document.sources_of([self.features]) | set(self.document.inputs)
        return builder.parameter(fresh_name(stem, taken), values.astype(self.types[self.features].dtype))

    def builder(self) -> tuple[Builder, Symbol, Type]:
        """One that starts from the features, with nothing after them left in the model."""
        document = self.document.copy()
        set_outputs(document, {self.features: None})
        document.prune()
        if "logits" in (taken := document.all_tensor_names):
            rename(document, "logits", fresh_name("features", taken))
        builder = Builder(Model(document))
        return builder, builder[next(iter(document.outputs))], self.types[self.features]


def embedding_table(document: Document, ids: str) -> str | None:
    """The initializer in which the input `ids` is looked up."""
    derived = {ids}
    for node in document.all_nodes:
        if node.op_type in PASSING and node.inputs[0] in derived:
            derived.update(node.outputs)
        elif node.op_type == "Gather" and node.inputs[1] in derived and node.inputs[0] in document.arrays:
            return str(node.inputs[0])
    return None


def finished(builder: Builder, scores: Symbol, name: str, dtype: DType, shape: list[int | str]) -> Document:
    document = document_of(builder.build(builder.op.Identity(scores, name=name)))
    set_outputs(document, {name: Signature(dtype, tuple(shape))})
    return document


def _pooled(b: Builder, x: Symbol, type: Type, mask: str | None) -> Symbol:
    """The mean over tokens or over an image. Padding does not count."""
    if len(type.shape) == 3 and mask:
        weights = b.op.Unsqueeze(b.op.Cast(b[mask], to=type.dtype), axes=[2])
        counts = b.op.Max(b.op.ReduceSum(weights, axes=[1], keepdims=0), np.ones((), type.dtype))
        return b.op.ReduceSum(x * weights, axes=[1], keepdims=0) / counts  # type: ignore[no-any-return]
    axes = [1] if len(type.shape) == 3 else list(range(2, len(type.shape)))
    return b.op.ReduceMean(x, axes=axes, keepdims=0) if axes else x


def with_new_head(ending: Ending, width: int, targets: Array | None, seed: int) -> Headed:
    """`width` numbers for each row. For `targets`, it starts at their mean and works at their scale."""
    document, rows, shape = ending.document, ending.rows, ending.types[ending.scores].shape
    b, x, type = ending.builder()
    if len(type.shape) < 2 or type.shape[0] != rows:
        raise ModelError(
            f"A head needs features for each of {rows} rows, but {x.name!r} is {type}. Export it that way."
        )
    mask = Feeder(document.inputs).named("mask") if takes_text(document.inputs) else None
    depth = type.shape[2 if len(type.shape) == 3 else 1]
    weight = ending.parameter(b, "head.weight", np.random.default_rng(seed).normal(0, HEAD_SPREAD, (depth, width)))
    bias = ending.parameter(b, "head.bias", np.zeros(width))
    logits = b.op.MatMul(_pooled(b, x, type, mask), weight) + bias
    settings: dict[str, object] = {}
    if targets is not None:
        spread = np.where(targets.std(0) > 0, targets.std(0), 1)
        logits = logits * spread.astype(type.dtype) + targets.mean(0).astype(type.dtype)
        settings = {"spread": spread.tolist(), "mean": targets.mean(0).tolist()}
    if not ending.product:
        change = f"Added to {x.name!r} a head of {width:,}"
    elif ending.has_width(ending.declared, width) and targets is not None:
        change = "Replaced the head, whose outputs are far from the labels, by one at their scale"
    else:
        change = f"Replaced the head of {(shape[1:] or [1])[-1]:,} outputs by one of {width:,}"
    change += ", on the mean of its features." if len(type.shape) > 2 else "."
    name = ending.declared if ending.product and not ending.squashing else "logits"
    batch = (next(iter(document.inputs.values())).shape or ("batch",))[0] or "batch"
    document = finished(b, logits, name, type.dtype, [batch, width])
    return Headed(document, name, [weight.name, bias.name], change, settings=settings)


def with_token_head(ending: Ending, tokens: Shape, width: int, seed: int) -> Headed:
    """`width` numbers for each token. `tokens` is the shape of the sample's."""
    b, x, type = ending.builder()
    if type.shape[:-1] != tokens:
        raise ModelError(f"A head needs features for each token, but {x.name!r} is {type}. Export the bare model.")
    first = np.random.default_rng(seed).normal(0, HEAD_SPREAD, (type.shape[-1], width))
    weight, bias = ending.parameter(b, "head.weight", first), ending.parameter(b, "head.bias", np.zeros(width))
    document = finished(b, b.op.MatMul(x, weight) + bias, "logits", type.dtype, ["batch", "tokens", width])
    return Headed(
        document, "logits", [weight.name, bias.name], f"Added to {x.name!r} a head of {width:,} for each token."
    )
