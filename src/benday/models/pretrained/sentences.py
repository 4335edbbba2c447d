"""sentence-transformers' modules, which make one vector of a base model's features."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from benday.base.errors import ModelError
from benday.formats.pretrained import Pretrained
from benday.models.pretrained.config import unimplemented
from benday.models.pretrained.heads import last_position
from benday.models.pretrained.layers import activation
from benday.nn import Linear, Module, Tensor
from benday.nn import functional as F
from benday.nn.module import Wrapper
from benday.nn.sequences.layout import SequenceLayout

MODULES = "modules.json"
TRANSFORMER_SETTINGS, MODEL_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING_FILE = "1_Pooling/config.json"
SENTENCE_FILES = (MODULES, TRANSFORMER_SETTINGS, MODEL_SETTINGS)
#: In the order in which they are joined: the older switch of each way of pooling, and its name today.
SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
ACTIVATIONS = {"Identity": "linear", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu"}

SentenceModule = tuple[str, str, Mapping[str, Any]]  # its class, its folder and its settings


def listed_modules(entries: list[Any]) -> Iterator[tuple[str, str]]:
    """Yield the class and the folder of each module that follows the transformer."""
    for entry in entries:
        full, folder = (str(entry.get(key) if isinstance(entry, dict) else entry) for key in ("type", "path"))
        name = full.rpartition(".")[2] if full.startswith("sentence_transformers.") else full
        if name in ("Pooling", "Dense", "Normalize"):
            yield name, folder
        elif (name, folder) != ("Transformer", ""):
            raise unimplemented(f"{MODULES} has {full} in {folder!r}")


def modules_of(source: Pretrained) -> list[SentenceModule]:
    entries = source.settings_in(MODULES) if MODULES in source.files else []
    return [(name, folder, source.settings_in(f"{folder}/config.json")) for name, folder in listed_modules(entries)]


def _pooled(hidden: Tensor, is_token: Tensor, mode: str) -> Tensor:
    """Return one vector for each of the padded rows."""
    if mode in ("cls", "lasttoken"):
        positions = is_token.argmax(1) if mode == "cls" else last_position(is_token)
        return hidden[F.arange(hidden.shape[0]), positions]
    weights = is_token.float().unsqueeze(2)
    if mode == "max":
        return hidden.masked_fill(weights == 0, float(np.finfo(np.float32).min)).amax(1)
    if mode == "weightedmean":
        weights = weights.cumsum(1) * weights
    elif mode not in ("mean", "mean_sqrt_len_tokens"):
        raise unimplemented(f"The pooling_mode is {mode!r}")
    total, count = (hidden * weights).sum(1), weights.sum(1).maximum(1)
    return total / count.sqrt() if mode == "mean_sqrt_len_tokens" else total / count


class SentenceTransformer(Wrapper):
    """A base model, with the further output `sentence_embedding`. A dense layer is named for its folder."""

    def __init__(self, model: Module, steps: list[SentenceModule], model_settings: Mapping[str, Any]) -> None:
        super().__init__(model)
        self.steps, self.truncate_dim = steps, truncate_dim(model_settings)
        for name, folder, settings in steps:
            for key in ("module_input_name", "module_output_name", "use_residual"):
                if settings.get(key) not in (None, False, "sentence_embedding"):
                    raise unimplemented(f"{folder}/config.json has {key} = {settings[key]!r}")
            if name == "Dense":
                layer = Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
                self.add_module(f"{folder}/linear", layer)

    def forward(self, layout: SequenceLayout, **inputs: Any) -> dict[str, Tensor]:
        outputs: Any = self.base_layer(layout=layout, **inputs)
        x = outputs["last_hidden_state"]
        for name, folder, settings in self.steps:
            if name == "Pooling":
                x = F.cat([_pooled(x, layout.is_token, mode) for mode in pooling_modes(settings)], 1)
            elif name == "Dense":
                function = str(settings.get("activation_function", "Tanh"))
                x = getattr(self, f"{folder}/linear")(x)
                x = activation(ACTIVATIONS.get(function.rpartition(".")[2], function))(x)
            else:
                x = F.normalize(x)
        return {**outputs, "sentence_embedding": x[:, : self.truncate_dim]}


def truncate_dim(model_settings: Mapping[str, Any]) -> int | None:
    """Return how many numbers of each vector are kept. As in sentence-transformers, no normalization follows."""
    width = model_settings.get("truncate_dim")
    if width is not None and (not isinstance(width, int) or not 0 < width < 2**31):
        raise ModelError(f"{MODEL_SETTINGS} has truncate_dim = {width!r:.50}. Make that a positive number, or null.")
    return width


def pooling_modes(settings: Mapping[str, Any]) -> list[str]:
    modes = settings.get("pooling_mode") or [SWITCHES[key] for key in SWITCHES if settings.get(key)] or "mean"
    return modes if isinstance(modes, list) else [modes]
