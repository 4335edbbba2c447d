"""wav2vec 2.0: convolutions that turn a waveform into frames, and an encoder like BERT's.

`attention_mask` marks the samples that are not padding. A padded row gets what transformers gives for that clip alone.
"""

from collections.abc import Sequence
from typing import ClassVar

from benday import nn
from benday.formats.pretrained import HeadKind
from benday.ir.network import Signature
from benday.ir.types import FLOAT32, INT64
from benday.models.pretrained import spec_augment
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import WithBackbone, mean_of_tokens
from benday.models.pretrained.layers import Backbone, LabelLayer, LayerDrop, activation, dropout, dropout_probability
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.sequences.layout import SequenceLayout, split_heads


def frame_counts(samples: Tensor, kernels: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Return how many frames those convolutions make of so many samples. It is below one if they are too few."""
    for kernel, stride in zip(kernels, strides, strict=True):
        samples = (samples - kernel) // stride + 1
    return samples


class ClipNorm(nn.LayerNorm):
    """Normalizes each channel over a clip's own frames, where a `GroupNorm` would count the padding too."""

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:  # type: ignore[override]
        assert self.weight is not None and self.bias is not None
        counts = counts.maximum(1)[:, None, None]
        is_frame = F.arange(x.shape[1])[:, None] < counts
        centered = x - F.where(is_frame, x, 0).sum(1, keepdim=True) / counts
        variance = F.where(is_frame, centered * centered, 0).sum(1, keepdim=True) / counts
        return centered * (variance + self.eps).rsqrt() * self.weight + self.bias


class ConvLayer(nn.Module):
    def __init__(self, config: Config, number: int) -> None:
        inputs, outputs = [1, *config["conv_dim"]][number : number + 2]
        kernel, stride = config["conv_kernel"][number], config["conv_stride"][number]
        self.conv = nn.Conv1d(inputs, outputs, kernel, stride, bias=config["conv_bias"])
        self.activation, self.layer_norm = activation(config["feat_extract_activation"]), None
        if config["feat_extract_norm"] == "layer":
            self.layer_norm = nn.LayerNorm(outputs)
        elif number == 0:
            self.layer_norm = ClipNorm(outputs)

    def forward(self, x: Tensor, sample_counts: Tensor) -> Tensor:
        x = self.conv(x.transpose(1, 2)).transpose(1, 2)
        if isinstance(self.layer_norm, ClipNorm):
            x = self.layer_norm(x, frame_counts(sample_counts, self.conv.kernel_size, self.conv.stride))
        elif self.layer_norm:
            x = self.layer_norm(x)
        return self.activation(x)


class FeatureEncoder(nn.Module):
    """It is frozen, as it is whenever wav2vec 2.0 is fine-tuned."""

    def __init__(self, config: Config) -> None:
        self.conv_layers = nn.ModuleList(ConvLayer(config, n) for n in config.layers(len(config["conv_dim"])))
        for parameter in self.parameters():
            parameter.requires_grad = False

    def forward(self, samples: Tensor, sample_counts: Tensor) -> Tensor:
        x = samples.unsqueeze(2)
        for layer in self.conv_layers:
            x = layer(x, sample_counts)
        return x


class WeightNormConv(nn.Module):
    """A grouped convolution that keeps the length. Each tap's weights have the norm `weight_g`."""

    def __init__(self, channels: int, kernel: int, groups: int) -> None:
        self.weight_g = nn.Parameter.empty(1, 1, kernel)
        self.weight_v = nn.Parameter.empty(channels, channels // groups, kernel)
        self.bias, self.kernel, self.groups = nn.Parameter.empty(channels), kernel, groups

    def forward(self, x: Tensor) -> Tensor:
        norms = (self.weight_v * self.weight_v).sum((0, 1), keepdim=True).sqrt()
        padded = F.pad(x.transpose(1, 2), (self.kernel // 2, (self.kernel - 1) // 2))
        return F.conv1d(padded, self.weight_v * (self.weight_g / norms), self.bias, groups=self.groups).transpose(1, 2)


class Wav2Vec2Attention(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config["hidden_size"]
        self.heads = width // config.head_size("hidden_size", "num_attention_heads")
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.dropout = dropout_probability(config["attention_dropout"])

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        queries, keys, values = (split_heads(layer(x), self.heads) for layer in (self.q_proj, self.k_proj, self.v_proj))
        return self.out_proj(layout.attend(queries, keys, values, dropout_p=self.dropout if self.training else 0))


class Wav2Vec2FeedForward(nn.Module):
    def __init__(self, config: Config) -> None:
        self.intermediate_dense = nn.Linear(config["hidden_size"], config["intermediate_size"])
        self.activation, self.dropout = activation(config["hidden_act"]), dropout(config["activation_dropout"])
        self.output_dense = nn.Linear(config["intermediate_size"], config["hidden_size"])

    def forward(self, x: Tensor) -> Tensor:
        return self.output_dense(self.dropout(self.activation(self.intermediate_dense(x))))


class Wav2Vec2Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        width, eps = config["hidden_size"], config["layer_norm_eps"]
        self.attention, self.layer_norm = Wav2Vec2Attention(config), nn.LayerNorm(width, eps)
        self.feed_forward, self.final_layer_norm = Wav2Vec2FeedForward(config), nn.LayerNorm(width, eps)
        self.dropout, self.normalizes_first = dropout(config["hidden_dropout"]), config["do_stable_layer_norm"]

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        if self.normalizes_first:
            x = x + self.dropout(self.attention(self.layer_norm(x), layout))
            return x + self.dropout(self.feed_forward(self.final_layer_norm(x)))
        x = self.layer_norm(x + self.dropout(self.attention(x, layout)))
        return self.final_layer_norm(x + self.dropout(self.feed_forward(x)))


class Wav2Vec2Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        width, self.normalizes_first = config["hidden_size"], config["do_stable_layer_norm"]
        conv = WeightNormConv(width, config["num_conv_pos_embeddings"], config["num_conv_pos_embedding_groups"])
        self.pos_conv_embed, self.activation = (
            nn.Sequential({"conv": conv}),
            activation(config["feat_extract_activation"]),
        )
        self.layer_norm = nn.LayerNorm(width, config["layer_norm_eps"])
        self.dropout, self.layerdrop = dropout(config["hidden_dropout"]), LayerDrop(config["layerdrop"])
        self.layers = nn.ModuleList(Wav2Vec2Layer(config) for _ in config.layers(config["num_hidden_layers"]))

    def forward(self, x: Tensor, layout: SequenceLayout) -> Tensor:
        x = layout.without_padding(x)
        x = x + self.activation(self.pos_conv_embed(x))
        x = self.dropout(x if self.normalizes_first else self.layer_norm(x))
        for layer in self.layers:
            x = self.layerdrop(x, layer(x, layout))
        return self.layer_norm(x) if self.normalizes_first else x


class Wav2Vec2Model(Backbone):
    def __init__(self, config: Config, has_mask_embedding: bool) -> None:
        self.hidden_size, channels = config["hidden_size"], config["conv_dim"][-1]
        self.kernels, self.strides = config["conv_kernel"], config["conv_stride"]
        self.feature_extractor = FeatureEncoder(config)
        self.feature_projection = nn.Sequential(
            {
                "layer_norm": nn.LayerNorm(channels, config["layer_norm_eps"]),
                "projection": nn.Linear(channels, self.hidden_size),
                "dropout": dropout(config["feat_proj_dropout"]),
            }
        )
        self.masked_spec_embed = nn.Parameter.empty(self.hidden_size) if has_mask_embedding else 0
        self.spec_augment, self.encoder = spec_augment.SpecAugment(config), Wav2Vec2Encoder(config)

    def layout_of(self, frames: Tensor, attention_mask: Tensor) -> SequenceLayout:
        counts = frame_counts(attention_mask.sum(1), self.kernels, self.strides)
        return SequenceLayout(frames.shape[1], F.arange(frames.shape[1]) < counts.unsqueeze(1))

    def forward(self, input_values: Tensor, attention_mask: Tensor) -> Tensor:
        x = self.feature_projection(self.feature_extractor(input_values, attention_mask.sum(1)))
        return self.encoder(self.spec_augment(x, self.masked_spec_embed), self.layout_of(x, attention_mask))


class Wav2Vec2ForCtc(WithBackbone):
    """Gives the logits of the characters and the blank at each frame."""

    def __init__(self, prefix: str, backbone: Backbone, config: Config) -> None:
        super().__init__(prefix, backbone)
        self.dropout = dropout(config["final_dropout"])
        self.lm_head = LabelLayer(backbone.hidden_size, config["vocab_size"])

    def forward(self, input_values: Tensor, attention_mask: Tensor) -> Tensor:
        return self.lm_head(self.dropout(self.backbone(input_values, attention_mask)))


class Wav2Vec2Classifier(WithBackbone):
    """Classifies a clip by the mean of its frames."""

    backbone: Wav2Vec2Model

    def __init__(self, prefix: str, backbone: Backbone, classifier: LabelLayer) -> None:
        super().__init__(prefix, backbone)
        self.projector, self.classifier = nn.Linear(backbone.hidden_size, classifier.in_features), classifier

    def forward(self, input_values: Tensor, attention_mask: Tensor) -> Tensor:
        hidden = self.backbone(input_values, attention_mask)
        return self.classifier(self.projector(mean_of_tokens(hidden, self.backbone.layout_of(hidden, attention_mask))))


class Wav2Vec2(Architecture):
    """Builds wav2vec 2.0 from a config."""

    model_types: ClassVar = {"wav2vec2": "Wav2Vec2"}
    other_classes: ClassVar = {
        "*Model": "base",
        "*ForPreTraining": "base",
        "*ForSequenceClassification": "audio-classification",
    }
    prefix = "wav2vec2"
    defaults: ClassVar = {
        "vocab_size": 32,
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-5,
        "do_stable_layer_norm": False,
        "feat_extract_norm": "group",
        "feat_extract_activation": "gelu",
        "feat_proj_dropout": 0.0,
        "conv_dim": [512] * 7,
        "conv_stride": [5, 2, 2, 2, 2, 2, 2],
        "conv_kernel": [10, 3, 3, 3, 3, 2, 2],
        "conv_bias": False,
        "num_conv_pos_embeddings": 128,
        "num_conv_pos_embedding_groups": 16,
        "classifier_proj_size": 256,
        "pad_token_id": 0,
        "apply_spec_augment": True,
        **spec_augment.DEFAULTS,
        **dict.fromkeys(
            ("hidden_dropout", "activation_dropout", "attention_dropout", "final_dropout", "layerdrop"), 0.1
        ),
    }
    renamings: ClassVar = {
        "conv.weight_g": "conv.parametrizations.weight.original0",
        "conv.weight_v": "conv.parametrizations.weight.original1",
    }
    spare_weights = r"^(quantizer|project_hid|project_q|projector)\."

    @classmethod
    def check(cls, config: Config) -> None:
        config.require("feat_extract_norm", "group", "layer")
        config.require("add_adapter", False)
        config.require("adapter_attn_dim")

    def inputs(self, kind: HeadKind) -> dict[str, Signature]:
        shape = "batch", "samples"
        return {"input_values": Signature(FLOAT32, shape), "attention_mask": Signature(INT64, shape)}

    def backbone(self) -> Backbone:
        return Wav2Vec2Model(self.config, self.has_weight("masked_spec_embed"))

    def for_ctc(self) -> nn.Module:
        return Wav2Vec2ForCtc(self.prefix, self.backbone(), self.config)

    def for_audio_classification(self) -> nn.Module:
        self.config.require("use_weighted_layer_sum", False)
        return Wav2Vec2Classifier(self.prefix, self.backbone(), self.label_layer(self.config["classifier_proj_size"]))
