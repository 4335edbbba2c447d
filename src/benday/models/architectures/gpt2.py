"""GPT-2."""

from typing import ClassVar

from benday.models.builder import Symbol
from benday.models.pretrained.decoder import Decoder
from benday.models.pretrained.sequences import CAUSAL


class Gpt2(Decoder):
    model_types: ClassVar = {"gpt2": "GPT2"}
    other_classes: ClassVar = {"*LMHeadModel": "next"}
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
    has_transposed_layers = True
    can_pack = True
    token_layer = "classifier"

    def dense(self, name: str, x: Symbol, inputs: int, outputs: int) -> Symbol:
        """Its weights lie the other way round from a linear layer's."""
        product = x @ self.weight(f"{name}.weight", inputs, outputs)
        return self.op.Add(product, self.weight(f"{name}.bias", outputs), name=self.path(name))

    def longest_text(self) -> int:
        return int(self.config["n_positions"])

    def body(self) -> Symbol:
        c, tokens = self.config, self.tokens
        c.require("is_causal", True)
        width, heads, size = c["n_embd"], c["n_head"], c.head_size("n_embd", "n_head")
        inner, epsilon = c.get("n_inner", 4 * width), c["layer_norm_epsilon"]
        x = self.embed("wte", width, None, ("lm_head.weight",))
        x += self.lookup(self.weight("wpe.weight", c["n_positions"], width), tokens.positions)
        x = self.dropout(x, c["embd_pdrop"])
        for layer in range(c["n_layer"]):
            scale = size**-0.5 if c["scale_attn_weights"] else 1
            scale /= layer + 1 if c["scale_attn_by_inverse_layer_idx"] else 1
            with self.inside(f"h.{layer}"):
                joined = self.dense("attn.c_attn", self.layer_norm("ln_1", x, width, epsilon), width, 3 * width)
                operands = [self.heads(each, heads, size) for each in self.parts(joined, 3, width)]
                y = self.attend(operands, scale, c["attn_pdrop"], [tokens.padding], tokens.visible(CAUSAL))
                x += self.dropout(self.dense("attn.c_proj", y, width, width), c["resid_pdrop"])
                y = self.dense("mlp.c_fc", self.layer_norm("ln_2", x, width, epsilon), width, inner)
                y = self.dense("mlp.c_proj", self.activation(c["activation_function"], y), inner, width)
                x += self.dropout(y, c["resid_pdrop"])
        return self.layer_norm("ln_f", x, width, epsilon)
