"""The layers that several architectures share, beyond those of `benday.nn`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from benday import nn
from benday.base.errors import ModelError
from benday.ir.types import FLOAT32
from benday.models.pretrained.config import unimplemented
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.layout import SequenceLayout

MOST_RELATIVE_DISTANCE = 1 << 20
Activation = Callable[[Tensor], Tensor]
TANH_GELUS = ("gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh")
#: By transformers' names.
ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(("gelu", "gelu_python"), F.gelu),
    **dict.fromkeys(TANH_GELUS, partial(F.gelu, approximate="tanh")),
    **dict.fromkeys(("silu", "swish"), F.silu),
    "gelu_10": lambda x: F.gelu(x).clamp(-10, 10),
    "quick_gelu": lambda x: x * F.sigmoid(x * 1.702),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "hardswish": F.hardswish,
    "mish": F.mish,
    "sigmoid": F.sigmoid,
    "tanh": F.tanh,
    "linear": lambda x: x,
}


def activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise unimplemented(f"config.json has the activation {name!r}")
    return ACTIVATIONS[name]


def dropout_probability(setting: float | None) -> float:
    if setting and not 0 < setting < 1:
        raise ModelError(f"config.json has a dropout of {setting}. Set it to less than 1.")
    return float(setting or 0)


def dropout(setting: float | None) -> nn.Dropout:
    return nn.Dropout(dropout_probability(setting))


class LayerDrop(nn.Dropout):
    """In training, it skips a whole layer by chance. It is given the layer's input and its output."""

    def __init__(self, setting: float | None) -> None:
        super().__init__(dropout_probability(setting))

    def forward(self, input: Tensor, output: Tensor) -> Tensor:  # type: ignore[override]
        return F.where(super().forward(F.ones(())) > 0, output, input) if self.p else output


def pair(size: int | Sequence[int]) -> list[int]:
    return [size, size] if isinstance(size, int) else list(size)


def token_embedding(vocabulary: int, width: int, padding_id: int | None) -> nn.Embedding:
    """Return an embedding whose padding gets no gradient. Some configs have an id of padding out of range."""
    return nn.Embedding(vocabulary, width, None if padding_id is None else padding_id % vocabulary)


class ZeroCenteredRMSNorm(nn.RMSNorm):
    """Its weight is what is added to a scale of one."""

    def forward(self, input: Tensor) -> Tensor:
        assert self.weight is not None
        return F.rms_norm(input, self.normalized_shape, self.weight + 1, self.eps)


class Backbone(nn.Module):
    """A model without its head. `forward` returns the last hidden state, which a text model leaves in its layout."""

    hidden_size: int

    def pool(self, hidden: Tensor, layout: SequenceLayout | None) -> Tensor | None:
        """Return the `pooler_output`, if the base model has one."""
        return None


class ImageFeatures(NamedTuple):
    """What a text model is given of its images, in its layout."""

    is_image: Tensor  # [batch, length]
    #: [batch, length, features]. The first `hidden_size` replace an image token's embedding. Each further so many are
    #: added after one of the first layers, as in Qwen3-VL's DeepStack.
    features: Tensor


class VisionTower(Backbone):
    """Maps rows of tiles to the features of their tokens, [batch, tokens, features]. It includes the projector."""


class Encoded(NamedTuple):
    """What a decoder attends to: the encoder's last hidden state, in its layout."""

    hidden: Tensor
    layout: SequenceLayout


class LabelLayer(nn.Linear):
    """The layer of a classifier that has an output for each label."""


class Pooler(nn.Module):
    """A dense layer on the first token. Its name puts it in the backbone, but it starts anew if it is missing."""

    def __init__(self, in_features: int, out_features: int, function: Activation = F.tanh) -> None:
        self.dense, self.function = nn.Linear(in_features, out_features), function

    def forward(self, first_token: Tensor) -> Tensor:
        return self.function(self.dense(first_token))


class RelativePositionBias(nn.Module):
    """T5's bias of attention: a weight for each head and bucket of distance. The buckets grow logarithmically."""

    def __init__(self, rows: int, heads: int, buckets: int, max_distance: int, bidirectional: bool) -> None:
        if max_distance > MOST_RELATIVE_DISTANCE:
            raise ModelError(f"config.json has a relative_attention_max_distance of {max_distance:,}. Fix it.")
        self.weight, self.max_distance = nn.Parameter.empty(rows, heads), max_distance
        offsets = np.arange(-max_distance, max_distance + 1)
        per_side = buckets // 2 if bidirectional else buckets
        distances, exact = np.abs(offsets) if bidirectional else np.maximum(-offsets, 0), per_side // 2
        # Each step is rounded to float32 as in PyTorch, since some distances lie on the edge of a bucket.
        logarithms = np.log((np.maximum(distances, 1).astype(FLOAT32) / exact).astype(float)).astype(FLOAT32)
        far = exact + (logarithms / math.log(max_distance / exact) * (per_side - exact)).astype(np.int64)
        self.bucket_of_offset = np.where(distances < exact, distances, np.minimum(far, per_side - 1))
        if bidirectional:
            self.bucket_of_offset += per_side * (offsets > 0)

    def forward(self, relative_positions: Tensor) -> Tensor:
        """Return [heads, queries, keys]."""
        by_offset = self.weight[self.bucket_of_offset].t()
        return by_offset[:, relative_positions.clamp(-self.max_distance, self.max_distance) + self.max_distance]
