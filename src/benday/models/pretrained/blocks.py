"""The layers that architectures share. Each takes its weights from the checkpoint, under the present module."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from benday.base.errors import ModelError
from benday.formats.onnx.document import Role
from benday.ir.types import FLOAT32, Array, Shape
from benday.models.builder import Builder, Symbol, stored_weight
from benday.models.pretrained.config import Config, unimplemented
from benday.models.pretrained.sequences import Ops
from benday.models.pretrained.weights import Weights

MOST_RELATIVE_DISTANCE = 1 << 20
#: By transformers' names.
ACTIVATIONS: dict[str, Callable[[Ops, Symbol], Symbol]] = {
    **dict.fromkeys(("gelu", "gelu_python"), lambda op, x: op.Gelu(x)),
    **dict.fromkeys(
        ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"),
        lambda op, x: op.Gelu(x, approximate="tanh"),
    ),
    **dict.fromkeys(("silu", "swish"), lambda op, x: x * op.Sigmoid(x)),
    "gelu_10": lambda op, x: op.Clip(op.Gelu(x), -10, 10),
    "quick_gelu": lambda op, x: x * op.Sigmoid(x * 1.702),
    "relu": lambda op, x: op.Relu(x),
    "relu2": lambda op, x: op.Relu(x) ** 2,
    "relu6": lambda op, x: op.Clip(x, 0, 6),
    "leaky_relu": lambda op, x: op.LeakyRelu(x),
    "hardswish": lambda op, x: op.HardSwish(x),
    "mish": lambda op, x: op.Mish(x),
    "sigmoid": lambda op, x: op.Sigmoid(x),
    "tanh": lambda op, x: op.Tanh(x),
    "linear": lambda op, x: x,
}


def pair(size: int | Sequence[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else list(size)


class Blocks:
    def __init__(self, config: Config, weights: Weights) -> None:
        self.config, self.weights, self.builder = config, weights, Builder()
        self.op = Ops(self.builder)
        self.is_in_body = False
        self.head: list[str] = []
        self.kept: dict[str, Array] = {}
        self.ties: dict[str, str] = {}
        self.is_untied = False
        self.fixed_rows: dict[str, int] = {}  # by the output of the lookup
        self.more_outputs: dict[str, Symbol] = {}
        self._module = ""

    # Weights

    @contextmanager
    def inside(self, module: str) -> Iterator[None]:
        """Names are relative to the module, which is relative to the present one."""
        outer, self._module = self._module, self._module + (module and f"{module}.")
        yield
        self._module = outer

    def path(self, name: str) -> str:
        return self._module + name

    def has(self, name: str) -> bool:
        return self.weights.has(self.path(name))

    def weight(self, name: str, *shape: int, stored_as: Sequence[str] = ()) -> Symbol:
        """`stored_as` are its other full names, one of which may be all that the checkpoint has."""
        array = self.weights.take([self.path(name), *stored_as], shape, not self.is_in_body)
        self.head += [self.path(name)] * (not self.is_in_body)
        return stored_weight(self.builder, self.path(name), array, Role(True, "a weight of the checkpoint"))

    def buffer(self, name: str, *shape: int) -> Symbol:
        array = self.weights.take([self.path(name)], shape, is_of_head=False).astype(FLOAT32)
        return stored_weight(self.builder, self.path(name), array, Role(False, "a buffer of the checkpoint"))

    def keep(self, name: str, otherwise: Array) -> None:
        """A tensor that the class has and never reads. It is written back as it came."""
        found = self.weights.find(self.path(name))
        self.kept[self.path(name)] = otherwise if found is None else found.astype(otherwise.dtype)

    def tied(self, name: str, first: Symbol, is_always_tied: bool = False) -> Symbol:
        """`first` under a second name, unless the config or the checkpoint's own values keep the two apart."""
        is_tied, own = self.config["tie_word_embeddings"], self.weights.find(self.path(name))
        other = self.weights.find(first.name)
        if own is None:
            is_same = is_tied or is_always_tied
        else:
            is_same = (is_tied or is_always_tied) and (other is None or np.array_equal(own, other))
        if is_same:
            self.ties[self.path(name)] = first.name
            return first
        self.is_untied = True
        return self.weight(name, *shape_of(first))

    # Layers

    def activation(self, name: str, x: Symbol) -> Symbol:
        if name not in ACTIVATIONS:
            raise unimplemented(f"config.json has the activation {name!r}")
        return ACTIVATIONS[name](self.op, x)

    def dropout(self, x: Symbol, share: float | None) -> Symbol:
        if share and not 0 < share < 1:
            raise ModelError(f"config.json has a dropout of {share}. Set it to less than 1.")
        return self.op.Dropout(x, float(share)) if share else x

    def linear(self, name: str, x: Symbol, inputs: int, outputs: int, bias: bool = True) -> Symbol:
        product = x @ self.op.Transpose(self.weight(f"{name}.weight", outputs, inputs))
        return self.op.Add(product, self.weight(f"{name}.bias", outputs), name=self.path(name)) if bias else product

    def lookup(self, table: Symbol, ids: Symbol, fixed_row: int | None = None) -> Symbol:
        """The fixed row is PyTorch's `padding_idx`, which gets no gradient from here."""
        rows = self.op.Gather(table, ids)
        if fixed_row is not None:
            self.fixed_rows[rows.name] = fixed_row % shape_of(table)[0]
        return rows

    def layer_norm(self, name: str, x: Symbol, width: int, epsilon: float, bias: bool = True) -> Symbol:
        factors = [self.weight(f"{name}.{each}", width) for each in ("weight", "bias")[: 1 + bool(bias)]]
        return self.op.LayerNormalization(x, *factors, epsilon=epsilon, name=self.path(name))

    def rms_norm(self, name: str, x: Symbol, width: int, epsilon: float, offset: float = 0) -> Symbol:
        scale = self.weight(f"{name}.weight", width)
        unit = x / self.op.Sqrt(self.op.ReduceMean(x * x, axes=[-1]) + epsilon)
        return self.op.Mul(unit, scale + offset if offset else scale, name=self.path(name))

    def convolution(self, name: str, x: Symbol, shape: Shape, stride: int, groups: int = 1) -> Symbol:
        """`shape` is the inputs, the outputs and the kernel's side. It keeps the image's size, but for the stride."""
        inputs, outputs, side = shape
        kernel = self.weight(f"{name}.weight", outputs, inputs // groups, side, side)
        return self.op.Conv(x, kernel, strides=pair(stride), pads=[side // 2] * 4, group=groups, name=self.path(name))

    def batch_norm(self, name: str, x: Symbol, channels: int) -> Symbol:
        factors = [self.weight(f"{name}.{each}", channels) for each in ("weight", "bias")]
        statistics = [self.buffer(f"{name}.running_{each}", channels) for each in ("mean", "var")]
        self.keep(f"{name}.num_batches_tracked", np.zeros((), np.int64))
        return self.op.BatchNormalization(x, *factors, *statistics, name=self.path(name))

    def parts(self, x: Symbol, count: int, width: int) -> list[Symbol]:
        """Of its last axis."""
        return list(self.builder.op.Split(x, split=[width] * count, axis=-1))

    def first_token(self, x: Symbol) -> Symbol:
        return self.op.Gather(x, 0, axis=1)

    # Attention

    def heads(self, x: Symbol, count: int, size: int) -> Symbol:
        """From [batch, length, width] to [batch, head, length, size]."""
        return self.op.Transpose(self.op.Reshape(x, [0, 0, count, size]), perm=[0, 2, 1, 3])

    def repeated(self, x: Symbol, count: int, times: int, size: int) -> Symbol:
        """Each of those heads, for a group of queries' heads."""
        copies = self.op.Expand(self.op.Unsqueeze(x, axes=[2]), [1, 1, times, 1, 1]) if times > 1 else None
        return self.op.Reshape(copies, [0, count * times, -1, size]) if copies else x

    def apart(self, scores: Symbol) -> Symbol:
        """Hides from each query the keys of other texts. Those are in other rows, unless the rows are packed."""
        return scores

    def attend(
        self,
        operands: Sequence[Symbol],
        scale: float,
        dropout: float,
        biases: Sequence[Symbol | None] = (),
        visible: Symbol | None = None,
    ) -> Symbol:
        """Queries, keys and values in heads, to [batch, length, width]. A pattern makes one op of it."""
        op, (queries, keys, values) = self.op, operands
        scores = (queries @ op.Transpose(keys, perm=[0, 1, 3, 2])) * scale
        for bias in filter(None, biases):
            scores += bias
        scores = self.apart(op.Where(visible, scores, -math.inf) if visible else scores)
        mixed = self.dropout(op.Softmax(scores), dropout) @ values
        return op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, -1])

    def relative_bias(self, table: Symbol, ahead: Symbol, buckets: int, farthest: int, both_ways: bool) -> Symbol:
        """T5's bias for each head, by buckets of distance that grow logarithmically."""
        if farthest > MOST_RELATIVE_DISTANCE:
            raise ModelError(f"config.json has a relative_attention_max_distance of {farthest:,}. Mend it.")
        offsets, count = np.arange(-farthest, farthest + 1), buckets // (1 + both_ways)
        distances, exact = np.abs(offsets) if both_ways else np.maximum(-offsets, 0), count // 2
        # Each step is rounded to float32 as in PyTorch, since some distances lie on the edge of a bucket.
        logarithms = np.log((np.maximum(distances, 1).astype(FLOAT32) / exact).astype(float)).astype(FLOAT32)
        far = exact + (logarithms / math.log(farthest / exact) * (count - exact)).astype(np.int64)
        chosen = np.where(distances < exact, distances, np.minimum(far, count - 1)) + count * both_ways * (offsets > 0)
        by_offset = self.op.Transpose(self.op.Gather(table, chosen))
        return self.op.Gather(by_offset, self.op.Clip(ahead, -farthest, farthest) + farthest, axis=1)


def shape_of(weight: Symbol) -> Shape:
    return tuple(int(each or 0) for each in weight.shape or ())
