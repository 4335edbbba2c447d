"""GPT-2."""

from typing import ClassVar

from benday import nn
from benday.models.pretrained.architecture import DecoderOnly
from benday.models.pretrained.config import Config
from benday.models.pretrained.layers import Backbone, activation, dropout, dropout_probability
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

    def max_positions(self) -> int:
        return int(self.config["n_positions"])

    def backbone(self) -> Backbone:
        self.config.require("is_causal", True)
        return Gpt2Model(self.config)
