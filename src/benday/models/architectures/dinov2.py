"""DINOv2: a vision transformer that scales each block's result, and may drop it for a whole row."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

from benday import nn
from benday.base.sizes import round_up
from benday.ir.types import Array
from benday.models.adapters import ArrayOf
from benday.models.architectures.vit import Vit, ViTClassifier, ViTModel, vit_attention
from benday.models.pretrained.config import Config
from benday.models.pretrained.heads import BaseModel
from benday.models.pretrained.layers import Activation, activation, dropout
from benday.nn import Tensor
from benday.nn import functional as F


class LayerScale(nn.Module):
    """It scales each feature of a block's result, and in training may drop that result for a whole image."""

    def __init__(self, config: Config) -> None:
        self.lambda1, self.drop_path = nn.Parameter.empty(config["hidden_size"]), dropout(config["drop_path_rate"])

    def forward(self, x: Tensor) -> Tensor:
        x = x * self.lambda1
        return x * self.drop_path(F.ones(x.shape[0], 1, 1)) if self.drop_path.p else x


class Dinov2MLP(nn.Module):
    def __init__(self, width: int, inner: int, function: Activation) -> None:
        self.fc1, self.activation, self.fc2 = nn.Linear(width, inner), function, nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc2(self.activation(self.fc1(x)))


class Dinov2SwiGLU(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        self.weights_in, self.weights_out = nn.Linear(width, 2 * inner), nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, features = self.weights_in(x).chunk(2, -1)
        return self.weights_out(F.silu(gate) * features)


class Dinov2Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config["hidden_size"]
        inner = int(width * config["mlp_ratio"])
        self.norm1, self.attention = nn.LayerNorm(width, config["layer_norm_eps"]), vit_attention(config)
        self.layer_scale1, self.norm2 = LayerScale(config), nn.LayerNorm(width, config["layer_norm_eps"])
        if config["use_swiglu_ffn"]:
            self.mlp: nn.Module = Dinov2SwiGLU(width, round_up(inner * 2 // 3, 8))
        else:
            self.mlp = Dinov2MLP(width, inner, activation(config["hidden_act"]))
        self.layer_scale2 = LayerScale(config)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.layer_scale1(self.attention(self.norm1(x)))
        return x + self.layer_scale2(self.mlp(self.norm2(x)))


class Dinov2Classifier(ViTClassifier):
    def forward(self, pixel_values: Tensor) -> Tensor:
        hidden = self.backbone(pixel_values)
        return self.classifier(F.cat([hidden[:, 0], hidden[:, 1:].mean(1)], 1))


class Dinov2(Vit):
    """Builds DINOv2 from a config."""

    model_types: ClassVar = {"dinov2": "Dinov2"}
    prefix = "dinov2"
    defaults: ClassVar = {
        **Vit.defaults,
        "mlp_ratio": 4.0,
        "layer_norm_eps": 1e-6,
        "patch_size": 14,
        "drop_path_rate": 0.0,
        "use_swiglu_ffn": False,
        "use_mask_token": True,
    }
    renamings: ClassVar = {
        **{old: new for old, new in Vit.renamings.items() if old.startswith("attention")},
        "mlp.weights_out": "mlp.down_proj",
    }
    split_modules = ("mlp.weights_in",)
    optional_buffers = ("mask_token",)

    def backbone(self) -> ViTModel:
        backbone = ViTModel(self.config, Dinov2Layer)
        if self.config["use_mask_token"]:  # only pretraining reads it
            backbone.embeddings.register_buffer("mask_token", nn.Buffer.empty(1, backbone.hidden_size))
        return backbone

    def base_model(self) -> nn.Module:
        backbone = self.backbone()
        backbone.pooler = nn.Identity()
        return BaseModel(backbone)

    def for_image_classification(self) -> nn.Module:
        return Dinov2Classifier(self.prefix, self.backbone(), self.label_layer(2 * self.config["hidden_size"]))

    @classmethod
    def for_image_size(
        cls, config: Mapping[str, Any], size: list[int], names: Iterable[str], array_of: ArrayOf
    ) -> tuple[Mapping[str, Any], dict[str, Array]]:
        """transformers always interpolates this one's positions."""
        return config, {}
