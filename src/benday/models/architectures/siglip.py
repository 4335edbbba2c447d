"""SigLIP: CLIP's layers with other pooling, and a bias for its sigmoid loss. Its image encoder serves many models."""

from typing import ClassVar

from benday import nn
from benday.formats.pretrained import HeadKind
from benday.ir.network import Signature
from benday.ir.types import INT64
from benday.models.architectures.clip import (
    LAYER_DEFAULTS,
    Clip,
    ClipEncoder,
    ClipMLP,
    PatchEmbeddings,
    TextEmbeddings,
    compared,
    layer_norm,
)
from benday.models.pretrained.config import Config
from benday.models.pretrained.layers import Backbone
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.layers.linear import KeptLinear
from benday.nn.sequences.layout import split_heads


class SiglipTextModel(nn.Module):
    def __init__(self, config: Config) -> None:
        self.embeddings, self.encoder = TextEmbeddings(config), ClipEncoder(config)
        self.final_layer_norm = layer_norm(config)
        self.head = nn.Linear(config["hidden_size"], config.get("projection_size", config["hidden_size"]))

    def forward(self, input_ids: Tensor) -> Tensor:
        """Return the vector at the last position. The model was trained on whole rows with their padding."""
        return self.head(self.final_layer_norm(self.encoder(self.embeddings(input_ids))[:, -1]))


class SiglipVisionModel(nn.Module):
    """Gives the features of each patch."""

    def __init__(self, config: Config) -> None:
        self.embeddings = PatchEmbeddings(config, has_class_token=False)
        self.encoder, self.post_layernorm = ClipEncoder(config), layer_norm(config)

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.post_layernorm(self.encoder(self.embeddings(pixel_values)))


class ProbeAttention(nn.Module):
    """PyTorch's `MultiheadAttention`, from one learned query to the patches."""

    def __init__(self, config: Config) -> None:
        width, self.heads = config["hidden_size"], config["num_attention_heads"]
        self.in_proj_weight, self.in_proj_bias = nn.Parameter.empty(3 * width, width), nn.Parameter.empty(3 * width)
        self.out_proj = KeptLinear(width, width)  # PyTorch reads its weight without calling it, and so past an adapter

    def forward(self, probe: Tensor, patches: Tensor) -> Tensor:
        inputs = zip((probe, patches, patches), self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True)
        queries, keys, values = (split_heads(F.linear(x, weight, bias), self.heads) for x, weight, bias in inputs)
        return self.out_proj(F.scaled_dot_product_attention(queries, keys, values).flatten(1))


class AttentionPooling(nn.Module):
    def __init__(self, config: Config) -> None:
        self.probe, self.attention = nn.Parameter.empty(1, 1, config["hidden_size"]), ProbeAttention(config)
        self.layernorm, self.mlp = layer_norm(config), ClipMLP(config)

    def forward(self, patches: Tensor) -> Tensor:
        x = self.attention(self.probe.expand(patches.shape[0], -1, -1), patches)
        return x + self.mlp(self.layernorm(x))


class PooledVisionModel(SiglipVisionModel):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.head = AttentionPooling(config)

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.head(super().forward(pixel_values))


class SiglipModel(Backbone):
    def __init__(self, text: Config, vision: Config) -> None:
        self.text_model, self.vision_model = SiglipTextModel(text), PooledVisionModel(vision)
        self.logit_scale, self.logit_bias = nn.Parameter.empty(1), nn.Parameter.empty(1)

    def forward(self, input_ids: Tensor, pixel_values: Tensor) -> dict[str, Tensor]:
        return compared(self.text_model(input_ids), self.vision_model(pixel_values), self.logit_scale, self.logit_bias)


SIGLIP_LAYERS = {**LAYER_DEFAULTS, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}


class Siglip(Clip):
    """Builds SigLIP, and those models of SigLIP 2 that have one size of image, from a config."""

    model_types: ClassVar = {"siglip": "Siglip"}
    defaults: ClassVar = {}
    text_defaults: ClassVar = {**SIGLIP_LAYERS, "vocab_size": 32000, "max_position_embeddings": 64}
    vision_defaults: ClassVar = {**SIGLIP_LAYERS, "num_channels": 3, "image_size": 224, "patch_size": 16}

    def dual_encoder(self) -> nn.Module:
        return SiglipModel(self.text, self.vision)

    def inputs(self, kind: HeadKind) -> dict[str, Signature]:
        ids = Signature(INT64, ("batch", self.text["max_position_embeddings"]))
        return {"input_ids": ids, "pixel_values": super().inputs(kind)["pixel_values"]}
