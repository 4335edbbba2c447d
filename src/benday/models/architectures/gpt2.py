"""GPT-2."""

from collections.abc import Collection
from typing import Any, ClassVar

from benday import nn
from benday.models.gguf.layout import GgufLayout, Settings, unlike_llama_cpp
from benday.models.pretrained.architecture import DecoderOnly
from benday.models.pretrained.config import Config
from benday.models.pretrained.layers import TANH_GELUS, Backbone, activation, dropout, dropout_probability
from benday.nn import Tensor
from benday.nn.sequences.cache import Cache
from benday.nn.sequences.layout import SequenceLayout, split_heads


class Conv1D(nn.Linear):
    """transformers' name for a linear layer whose weight lies the other way round."""

    fan_in_fan_out = True


class Gpt2Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        width, self.heads = config["n_embd"], config["n_head"]
        head_size = config.head_size("n_embd", "n_head")
        self.scale = head_size**-0.5 if config["scale_attn_weights"] else 1
        if config["scale_attn_by_inverse_layer_idx"]:
            self.scale /= layer + 1
        self.attn_dropout = dropout_probability(config["attn_pdrop"])
        self.c_attn, self.c_proj = Conv1D(width, 3 * width), Conv1D(width, width)
        self.resid_dropout = dropout(config["resid_pdrop"])

    def forward(self, x: Tensor, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        queries, keys, values = (split_heads(part, self.heads) for part in self.c_attn(x).chunk(3, -1))
        if cache:
            keys, values = cache.append(keys, values)
        dropout_p = self.attn_dropout if self.training else 0
        mixed = layout.attend(queries, keys, values, causal=True, scale=self.scale, dropout_p=dropout_p)
        return self.resid_dropout(self.c_proj(mixed))


class Gpt2MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        width = config["n_embd"]
        inner = config.get("n_inner", 4 * width)
        self.c_fc, self.c_proj = Conv1D(width, inner), Conv1D(inner, width)
        self.activation, self.dropout = activation(config["activation_function"]), dropout(config["resid_pdrop"])

    def forward(self, x: Tensor) -> Tensor:
        return self.dropout(self.c_proj(self.activation(self.c_fc(x))))


class Gpt2Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        self.ln_1 = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])
        self.attn = Gpt2Attention(config, layer)
        self.ln_2 = nn.LayerNorm(config["n_embd"], config["layer_norm_epsilon"])
        self.mlp = Gpt2MLP(config)

    def forward(self, x: Tensor, layout: SequenceLayout, cache: Cache | None) -> Tensor:
        x = x + self.attn(self.ln_1(x), layout, cache)
        return x + self.mlp(self.ln_2(x))


class Gpt2Model(Backbone):
    def __init__(self, config: Config) -> None:
        self.hidden_size = config["n_embd"]
        self.wte = nn.Embedding(config["vocab_size"], self.hidden_size)
        self.wpe = nn.Embedding(config["n_positions"], self.hidden_size)
        self.drop = dropout(config["embd_pdrop"])
        self.h = nn.ModuleList(Gpt2Block(config, layer) for layer in config.layers(config["n_layer"]))
        self.ln_f = nn.LayerNorm(self.hidden_size, config["layer_norm_epsilon"])

    def forward(self, input_ids: Tensor, layout: SequenceLayout, cache: Cache | None = None) -> Tensor:
        x = self.drop(self.wte(input_ids) + self.wpe(layout.positions))
        for block in self.h:
            x = block(x, layout, cache)
        return self.ln_f(x)


GPT2_GGUF = GgufLayout(
    name="gpt2",
    modules={
        "transformer.wte": "token_embd",
        "transformer.wpe": "position_embd",
        "transformer.h.{}.ln_1": "blk.{}.attn_norm",
        "transformer.h.{}.attn.c_attn": "blk.{}.attn_qkv",
        "transformer.h.{}.attn.c_proj": "blk.{}.attn_output",
        "transformer.h.{}.ln_2": "blk.{}.ffn_norm",
        "transformer.h.{}.mlp.c_fc": "blk.{}.ffn_up",
        "transformer.h.{}.mlp.c_proj": "blk.{}.ffn_down",
        "transformer.ln_f": "output_norm",
        "lm_head": "output",
    },
    settings={
        "n_positions": "context_length",
        "n_embd": "embedding_length",
        "n_layer": "block_count",
        "n_head": "attention.head_count",
        "layer_norm_epsilon": "attention.layer_norm_epsilon",
    },
    transposed=("attn_qkv", "attn_output", "ffn_up", "ffn_down"),
)


class Gpt2(DecoderOnly):
    """Builds GPT-2 from a config."""

    model_types: ClassVar = {"gpt2": "GPT2"}
    other_classes: ClassVar = {"*LMHeadModel": "causal-lm"}
    prefix = "transformer"
    defaults: ClassVar = {
        "vocab_size": 50257,
        "n_positions": 1024,
        "n_embd": 768,
        "n_layer": 12,
        "n_head": 12,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "scale_attn_by_inverse_layer_idx": False,
        "tie_word_embeddings": True,
        **dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.1),
    }
    tied_weights: ClassVar = {"lm_head.weight": "wte.weight"}
    token_classifier_name = "classifier"
    gguf: ClassVar = GPT2_GGUF

    def max_positions(self) -> int:
        return int(self.config["n_positions"])

    def backbone(self) -> Backbone:
        self.config.require("is_causal", True)
        return Gpt2Model(self.config)

    def gguf_settings(self) -> dict[str, Any]:
        config = self.config
        if config["activation_function"] not in TANH_GELUS:
            raise unlike_llama_cpp("activation_function", config["activation_function"])
        for key in ("scale_attn_weights", "scale_attn_by_inverse_layer_idx"):
            if config[key] != self.defaults[key]:
                raise unlike_llama_cpp(key, config[key])
        return super().gguf_settings() | {"feed_forward_length": config.get("n_inner", 4 * config["n_embd"])}

    @classmethod
    def config_from_gguf(cls, settings: Settings, tensor_names: Collection[str]) -> dict[str, Any]:
        return super().config_from_gguf(settings, tensor_names) | {"n_inner": settings["feed_forward_length"]}
