"""The vision transformer. Its positions are interpolated to the size of the image."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from benday.importer.importer import convert_op
from benday.ir.graph import Graph, evaluate
from benday.ir.types import Array
from benday.models.builder import Symbol
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.blocks import pair
from benday.models.pretrained.config import Config


def _grid(config: Config, size: int | list[int]) -> list[int]:
    return [side // patch for side, patch in zip(pair(size), pair(config["patch_size"]), strict=True)]


class Vit(Architecture):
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

    @property
    def width(self) -> int:
        return int(self.config["hidden_size"])

    def norm(self, name: str, x: Symbol) -> Symbol:
        return self.layer_norm(name, x, self.width, self.config["layer_norm_eps"])

    def embeddings(self) -> Symbol:
        c, op, width = self.config, self.op, self.width
        patch, (rows, columns) = pair(c["patch_size"]), _grid(c, c["image_size"])
        kernel = self.weight("patch_embeddings.projection.weight", width, c["num_channels"], *patch)
        bias = self.weight("patch_embeddings.projection.bias", width)
        x = op.Conv(self.pixels(c["num_channels"]), kernel, bias, strides=patch)
        places = op.Squeeze(self.weight("position_embeddings", 1, 1 + rows * columns, width), axes=[0])
        grid = op.Reshape(op.Slice(places, [1], [1 + rows * columns]), [1, rows, columns, width])
        sizes = op.Concat([1], op.Shape(x, start=1), axis=0)
        x = op.Transpose(
            x + op.Resize(op.Transpose(grid, perm=[0, 3, 1, 2]), sizes=sizes, mode="cubic"), perm=[0, 2, 3, 1]
        )
        first = self.weight("cls_token", 1, 1, width) + op.Slice(places, [0], [1])
        first = op.Expand(first, op.Concat(op.Shape(x, end=1), [1, width], axis=0))
        return op.Concat(first, op.Reshape(x, [0, -1, width]), axis=1)

    def attention(self, x: Symbol) -> Symbol:
        c, heads = self.config, self.config["num_attention_heads"]
        size = c.get("head_dim") or c.head_size("hidden_size", "num_attention_heads")
        operands = [
            self.heads(
                self.linear(f"attention.attention.{role}", x, self.width, heads * size, c["qkv_bias"]), heads, size
            )
            for role in ("query", "key", "value")
        ]
        mixed = self.attend(operands, size**-0.5, c["attention_probs_dropout_prob"])
        return self.linear("attention.output.dense", mixed, heads * size, self.width)

    def layer(self, x: Symbol) -> Symbol:
        c, inner = self.config, self.config["intermediate_size"]
        x += self.dropout(self.attention(self.norm("layernorm_before", x)), c["hidden_dropout_prob"])
        y = self.linear("intermediate.dense", self.norm("layernorm_after", x), self.width, inner)
        y = self.linear("output.dense", self.activation(c["hidden_act"], y), inner, self.width)
        return x + self.dropout(y, c["hidden_dropout_prob"])

    def body(self) -> Symbol:
        with self.inside("embeddings"):
            x = self.dropout(self.embeddings(), self.config["hidden_dropout_prob"])
        for layer in range(self.config["num_hidden_layers"]):
            with self.inside(f"encoder.layer.{layer}"):
                x = self.layer(x)
        return self.norm("layernorm", x)

    def other_outputs(self, hidden: Symbol) -> dict[str, Symbol]:
        if not self.has("pooler.dense.weight"):
            return {}
        width = self.config.get("pooler_output_size") or self.width
        pooled = self.linear("pooler.dense", self.first_token(hidden), self.width, width)
        return {"pooler_output": self.activation(self.config["pooler_act"], pooled)}

    def classify_image(self) -> Symbol:
        return self.label_scores("classifier", self.first_token(self.features()), self.width)

    @classmethod
    def for_image_size(
        cls, config: Mapping[str, Any], size: list[int], names: Iterable[str], array_of: Callable[[str], Array]
    ) -> tuple[Mapping[str, Any], dict[str, Array]]:
        """transformers would interpolate only on request."""
        settings = Config(config, cls.defaults)
        if size == pair(settings["image_size"]):
            return config, {}
        name = next(each for each in names if each.endswith("position_embeddings"))
        places = array_of(name)
        grid = (graph := Graph()).constant(places[0, 1:].reshape(*_grid(settings, settings["image_size"]), -1))
        bicubic = {"mode": "cubic", "axes": [0, 1], "sizes": _grid(settings, size)}
        (resized,) = evaluate([convert_op(graph, "Resize", [grid], bicubic)], {})
        places = np.concatenate([places[:, :1], resized.reshape(1, -1, places.shape[-1])], axis=1)
        return {**config, "image_size": size[0] if size[0] == size[1] else size}, {name: places}
