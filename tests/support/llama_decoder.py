"""Llama in NumPy with a key-value cache, for the rotary embeddings whose frequencies depend on the length so far."""

import numpy as np


class LlamaDecoder:
    """It holds one row. A key is rotated once, with the frequencies of the step that reads its token."""

    def __init__(self, config, weights):
        self._config, self._weights = config, weights
        empty = np.zeros((0, config["num_key_value_heads"], config["head_dim"]))
        self._cache = [(empty, empty) for _ in range(config["num_hidden_layers"])]
        self._length = 0

    def read(self, ids):
        """Appends the tokens, and returns the logits after the last one."""
        positions = np.arange(self._length, self._length + len(ids))
        self._length += len(ids)
        table = self._weights["model.embed_tokens.weight"].astype(np.float64)
        x = table[ids]
        for layer in range(len(self._cache)):
            name = f"model.layers.{layer}"
            x = x + self._attention(layer, self._norm(f"{name}.input_layernorm", x), positions)
            normed = self._norm(f"{name}.post_attention_layernorm", x)
            gate, up = self._linear(f"{name}.mlp.gate_proj", normed), self._linear(f"{name}.mlp.up_proj", normed)
            x = x + self._linear(f"{name}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up)
        return table @ self._norm("model.norm", x)[-1]

    def _linear(self, name, x):
        return x @ self._weights[f"{name}.weight"].T + self._weights[f"{name}.bias"]

    def _norm(self, name, x):
        mean_square = np.mean(x**2, axis=-1, keepdims=True)
        return x / np.sqrt(mean_square + self._config["rms_norm_eps"]) * self._weights[f"{name}.weight"]

    def _frequencies_and_amplitude(self):
        scaling, base, size = self._config["rope_scaling"], self._config["rope_theta"], self._config["head_dim"]
        factor, powers = scaling["factor"], np.arange(0, size, 2) / size
        if scaling["rope_type"] == "dynamic":
            stretch = max(self._length / self._config["max_position_embeddings"], 1)
            return (base * (factor * stretch - factor + 1) ** (size / (size - 2))) ** -powers, 1
        original = scaling["original_max_position_embeddings"]
        divisors = scaling["long_factor" if self._length > original else "short_factor"]
        return base**-powers / divisors, np.sqrt(1 + np.log(factor) / np.log(original))

    def _rotated(self, x, positions):
        frequencies, amplitude = self._frequencies_and_amplitude()
        real, imaginary = np.split(x, 2, axis=-1)
        turned = (real + 1j * imaginary) * np.exp(1j * positions[:, None, None] * frequencies) * amplitude
        return np.concatenate([turned.real, turned.imag], axis=-1)

    def _attention(self, layer, x, positions):
        name, size = f"model.layers.{layer}.self_attn", self._config["head_dim"]
        queries, keys, values = (self._linear(f"{name}.{role}_proj", x).reshape(len(x), -1, size) for role in "qkv")
        old_keys, old_values = self._cache[layer]
        keys, values = np.concatenate([old_keys, self._rotated(keys, positions)]), np.concatenate([old_values, values])
        self._cache[layer] = keys, values
        group = queries.shape[1] // keys.shape[1]
        scores = np.einsum("qhd,khd->hqk", self._rotated(queries, positions), keys.repeat(group, 1)) / size**0.5
        shares = np.exp(scores) * (np.arange(self._length) <= positions[:, None])
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), values.repeat(group, 1))
        return self._linear(f"{name}.o_proj", mixed.reshape(len(x), -1))
