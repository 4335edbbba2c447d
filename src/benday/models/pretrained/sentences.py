"""sentence-transformers' modules, which make one vector of a bare model's features."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from benday.base.errors import ModelError
from benday.formats.pretrained import Pretrained
from benday.models.builder import Symbol
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.config import unimplemented
from benday.models.pretrained.sequences import Ops

MODULES = "modules.json"
TRANSFORMER_SETTINGS, MODEL_SETTINGS = "sentence_bert_config.json", "config_sentence_transformers.json"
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

Module = tuple[str, str, Mapping[str, Any]]  # its class, its folder and its settings


def listed_modules(entries: list[Any]) -> Iterator[tuple[str, str]]:
    """The class and the folder of each that follows the transformer."""
    for entry in entries:
        full, folder = (str(entry.get(key) if isinstance(entry, dict) else entry) for key in ("type", "path"))
        name = full.rpartition(".")[2] if full.startswith("sentence_transformers.") else full
        if name in ("Pooling", "Dense", "Normalize"):
            yield name, folder
        elif (name, folder) != ("Transformer", ""):
            raise unimplemented(f"{MODULES} has {full} in {folder!r}")


def modules_of(source: Pretrained) -> list[Module]:
    entries = source.settings_in(MODULES) if MODULES in source.files else []
    return [(name, folder, source.settings_in(f"{folder}/config.json")) for name, folder in listed_modules(entries)]


def _pooled(made: Architecture, x: Symbol, mode: str) -> Symbol:
    op, tokens = made.op, made.tokens
    if mode in ("cls", "lasttoken"):
        return tokens.at(x, tokens.is_real, last=mode == "lasttoken")
    if mode == "max":
        return op.ReduceMax(op.Where(tokens.shares > 0, x, np.finfo(np.float32).min), axes=[1], keepdims=0)
    if mode == "mean":
        return tokens.mean(x)
    if mode == "mean_sqrt_len_tokens":
        return tokens.total(x) / op.Sqrt(op.Max(tokens.total(tokens.shares), 1))
    if mode == "weightedmean":
        places = op.CumSum(tokens.shares, 1)
        return tokens.total(x * places) / op.Max(tokens.total(places), 1)
    raise unimplemented(f"The pooling_mode is {mode!r}")


def sentence_embedding(made: Architecture, x: Symbol, modules: list[Module]) -> Symbol:
    for name, folder, settings in modules:
        for key in ("module_input_name", "module_output_name", "use_residual"):
            if settings.get(key) not in (None, False, "sentence_embedding"):
                raise unimplemented(f"{folder}/config.json has {key} = {settings[key]!r}")
        if name == "Pooling":
            x = made.op.Concat(*(_pooled(made, x, each) for each in pooling_modes(settings)), axis=1)
        elif name == "Dense":
            function = str(settings.get("activation_function", "Tanh"))
            x = made.linear(
                f"{folder}/linear", x, settings["in_features"], settings["out_features"], settings.get("bias", True)
            )
            x = made.activation(ACTIVATIONS.get(function.rpartition(".")[2], function), x)
        else:
            x = x / made.op.Max(made.op.ReduceL2(x, axes=[1]), 1e-12)
    return x


def truncated(x: Symbol, model_settings: Mapping[str, Any]) -> Symbol:
    """Keep the first `truncate_dim` numbers of each vector. As in sentence-transformers, no normalization follows."""
    if (width := model_settings.get("truncate_dim")) is None:
        return x
    if not isinstance(width, int) or not 0 < width < 2**31:
        raise ModelError(f"{MODEL_SETTINGS} has truncate_dim = {width!r:.50}. Make that a positive number, or null.")
    return Ops(x.builder).Slice(x, starts=[0], ends=[width], axes=[1])


def pooling_modes(settings: Mapping[str, Any]) -> list[str]:
    modes = settings.get("pooling_mode") or [SWITCHES[key] for key in SWITCHES if settings.get(key)] or "mean"
    return modes if isinstance(modes, list) else [modes]
