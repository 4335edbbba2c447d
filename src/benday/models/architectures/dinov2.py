"""DINOv2: a vision transformer that scales each block's result, and may drop it for a whole row."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from benday.base.sizes import round_up
from benday.ir.types import Array
from benday.models.architectures.vit import Vit
from benday.models.builder import Symbol


class Dinov2(Vit):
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

    def embeddings(self) -> Symbol:
        if self.config["use_mask_token"]:
            self.keep("mask_token", np.zeros((1, self.width), np.float32))
        return super().embeddings()

    def scaled(self, module: str, x: Symbol) -> Symbol:
        op, share = self.op, self.config["drop_path_rate"]
        x *= self.weight(f"{module}.lambda1", self.width)
        rows = share and op.Expand(np.float32(1), op.Concat(op.Shape(x, end=1), [1, 1], axis=0))
        return x * self.dropout(rows, share) if share else x

    def feed_forward(self, x: Symbol) -> Symbol:
        width, inner = self.width, int(self.width * self.config["mlp_ratio"])
        if not self.config["use_swiglu_ffn"]:
            y = self.activation(self.config["hidden_act"], self.linear("mlp.fc1", x, width, inner))
            return self.linear("mlp.fc2", y, inner, width)
        inner = round_up(inner * 2 // 3, 8)
        gate, y = self.parts(self.linear("mlp.weights_in", x, width, 2 * inner), 2, inner)
        return self.linear("mlp.weights_out", self.activation("silu", gate) * y, inner, width)

    def layer(self, x: Symbol) -> Symbol:
        x += self.scaled("layer_scale1", self.attention(self.norm("norm1", x)))
        return x + self.scaled("layer_scale2", self.feed_forward(self.norm("norm2", x)))

    def other_outputs(self, hidden: Symbol) -> dict[str, Symbol]:
        return {"pooler_output": self.first_token(hidden)}

    def classify_image(self) -> Symbol:
        x, op = self.features(), self.op
        patches = op.ReduceMean(op.Slice(x, [1], [np.iinfo(np.int64).max], [1]), axes=[1], keepdims=0)
        return self.label_scores("classifier", op.Concat(self.first_token(x), patches, axis=1), 2 * self.width)

    @classmethod
    def for_image_size(
        cls, config: Mapping[str, Any], size: list[int], names: Iterable[str], array_of: Callable[[str], Array]
    ) -> tuple[Mapping[str, Any], dict[str, Array]]:
        """transformers always interpolates this one's positions."""
        return config, {}
