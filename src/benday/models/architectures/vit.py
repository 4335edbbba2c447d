"""The vision transformer. Its positions are interpolated to the size of the image."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from benday import nn
from benday.ir.types import Array
from benday.models.adapters import ArrayOf
from benday.models.pretrained.architecture import ImageArchitecture
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import (
    BaseModel,
    WithBackbone,
)
from benday.models.pretrained.layers import (
    Backbone,
    LabelLayer,
    Pooler,
    activation,
    dropout,
    dropout_probability,
    pair,
)
from benday.nn import Tensor
from benday.nn import functional as F
from benday.nn.operations.sizes import Size
from benday.nn.sequences.layout import SequenceLayout, split_heads


def _grid(config: Config, size: int | list[int]) -> list[int]:
    """Return how many rows and columns of patches an image of that size has."""
    return [side // patch for side, patch in zip(pair(size), pair(config["patch_size"]), strict=True)]


def _resized_positions(positions: Tensor, grid: list[int], size: Sequence[Size]) -> Tensor:
    """Return the patches' positions for a grid of another size, as [1, features, rows, columns]."""
    return F.interpolate(positions[:, 1:].unflatten(1, grid).permute(0, 3, 1, 2), size, mode="bicubic")


class ViTEmbeddings(nn.Module):
    def __init__(self, config: Config) -> None:
        width, patch, self.grid = config["hidden_size"], pair(config["patch_size"]), _grid(config, config["image_size"])
        self.patch_embeddings = nn.Sequential({"projection": nn.Conv2d(config["num_channels"], width, patch, patch)})
        self.position_embeddings = nn.Parameter.empty(1, 1 + math.prod(self.grid), width)
        self.cls_token = nn.Parameter.empty(1, 1, width)
        self.dropout = dropout(config["hidden_dropout_prob"])

    def forward(self, pixel_values: Tensor) -> Tensor:
        patches = self.patch_embeddings(pixel_values)
        patches = patches + _resized_positions(self.position_embeddings, self.grid, patches.shape[2:])
        first = (self.cls_token + self.position_embeddings[:, :1]).expand(patches.shape[0], -1, -1)
        return self.dropout(F.cat([first, patches.permute(0, 2, 3, 1).flatten(1, 2)], 1))


class ViTSelfAttention(nn.Module):
    def __init__(self, config: Config) -> None:
        self.heads, self.dropout = (
            config["num_attention_heads"],
            dropout_probability(config["attention_probs_dropout_prob"]),
        )
        self.width = self.heads * (config.get("head_dim") or config.head_size("hidden_size", "num_attention_heads"))
        self.query, self.key, self.value = (
            nn.Linear(config["hidden_size"], self.width, config["qkv_bias"]) for _ in range(3)
        )

    def forward(self, x: Tensor) -> Tensor:
        queries, keys, values = (split_heads(layer(x), self.heads) for layer in (self.query, self.key, self.value))
        mixed = F.scaled_dot_product_attention(queries, keys, values, dropout_p=self.dropout if self.training else 0)
        return mixed.transpose(1, 2).flatten(2)


def vit_attention(config: Config) -> nn.Module:
    attention = ViTSelfAttention(config)
    output = nn.Sequential({"dense": nn.Linear(attention.width, config["hidden_size"])})
    return nn.Sequential({"attention": attention, "output": output})


class ViTLayer(nn.Module):
    def __init__(self, config: Config) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        self.layernorm_before, self.attention = nn.LayerNorm(width, config["layer_norm_eps"]), vit_attention(config)
        self.layernorm_after = nn.LayerNorm(width, config["layer_norm_eps"])
        self.intermediate = nn.Sequential({"dense": nn.Linear(width, inner)})
        self.output = nn.Sequential({"dense": nn.Linear(inner, width)})
        self.activation, self.dropout = activation(config["hidden_act"]), dropout(config["hidden_dropout_prob"])

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.layernorm_before(x)))
        return x + self.dropout(self.output(self.activation(self.intermediate(self.layernorm_after(x)))))


class ViTModel(Backbone):
    def __init__(self, config: Config, layer: Callable[[Config], nn.Module]) -> None:
        self.hidden_size, self.embeddings = config["hidden_size"], ViTEmbeddings(config)
        layers = [layer(config) for _ in config.layers(config["num_hidden_layers"])]
        self.encoder = nn.Sequential({"layer": nn.Sequential(*layers)})
        self.layernorm = nn.LayerNorm(self.hidden_size, config["layer_norm_eps"])
        self.pooler: nn.Module | None = None

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.layernorm(self.encoder(self.embeddings(pixel_values)))

    def pool(self, hidden: Tensor, layout: SequenceLayout | None) -> Tensor | None:
        return self.pooler(hidden[:, 0]) if self.pooler else None


class ViTClassifier(WithBackbone):
    def __init__(self, prefix: str, backbone: Backbone, classifier: LabelLayer) -> None:
        super().__init__(prefix, backbone)
        self.classifier = classifier

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.classifier(self.backbone(pixel_values)[:, 0])


class Vit(ImageArchitecture):
    """Builds ViT from a config."""

    model_types: ClassVar = {"vit": "ViT"}
    prefix = "vit"
    defaults: ClassVar = {
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
        "intermediate_size": 3072,
        "hidden_act": "gelu",
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "layer_norm_eps": 1e-12,
        "image_size": 224,
        "patch_size": 16,
        "num_channels": 3,
        "qkv_bias": True,
        "pooler_act": "tanh",
    }
    renamings: ClassVar = {
        "attention.attention.query": "attention.q_proj",
        "attention.attention.key": "attention.k_proj",
        "attention.attention.value": "attention.v_proj",
        "attention.output.dense": "attention.o_proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
        "encoder.layer.": "layers.",
    }

    def backbone(self) -> ViTModel:
        return ViTModel(self.config, ViTLayer)

    def base_model(self) -> nn.Module:
        backbone = self.backbone()
        if self.has_weight("pooler.dense.weight"):
            width = self.config.get("pooler_output_size") or backbone.hidden_size
            backbone.pooler = Pooler(backbone.hidden_size, width, activation(self.config["pooler_act"]))
        return BaseModel(backbone)

    def for_image_classification(self) -> nn.Module:
        return ViTClassifier(self.prefix, self.backbone(), self.label_layer(self.config["hidden_size"]))

    @classmethod
    def for_image_size(
        cls, config: Mapping[str, Any], size: list[int], names: Iterable[str], array_of: ArrayOf
    ) -> tuple[Mapping[str, Any], dict[str, Array]]:
        """transformers would interpolate the positions only on request."""
        settings = Config(config, cls.defaults)
        if size == pair(settings["image_size"]):
            return config, {}
        name = next(name for name in names if name.endswith("position_embeddings"))
        old = F.tensor(array_of(name)).float()
        resized = _resized_positions(old, _grid(settings, settings["image_size"]), _grid(settings, size))
        positions = F.cat([old[:, :1], resized.flatten(2).transpose(1, 2)], 1)
        return {**config, "image_size": size[0] if size[0] == size[1] else size}, {name: positions.numpy()}
