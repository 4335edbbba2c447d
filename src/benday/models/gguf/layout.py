"""How an architecture's weights and settings are named and stored in a GGUF file. The tables work both ways."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from benday.base.errors import ModelError
from benday.ir.types import FLOAT32, Array

#: The file's hyperparameters, by their keys without the architecture's name, such as "block_count".
Settings = Mapping[str, Any]
#: llama.cpp keeps this one setting, a divisor for each rotary frequency, as a tensor.
ROPE_FACTORS = "rope_freqs.weight"
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class GgufLayout:
    """The tables of one of llama.cpp's architectures."""

    name: str  # the file's general.architecture
    #: From each module of the causal language model to its name in the file. {} stands for a layer's number.
    modules: Mapping[str, str]
    #: From each key of config.json that the file holds as it is, to its key in the file.
    settings: Mapping[str, str]
    #: The file's modules whose output is rotated in adjacent pairs, where transformers pairs the halves of a head.
    interleaved: tuple[str, ...] = ()
    #: The file's modules whose matrix transformers stores the other way round.
    transposed: tuple[str, ...] = ()
    #: What the file has added to the weight of each norm.
    norm_offset: float = 0

    def tensor_name(self, weight_name: str) -> str | None:
        """Return the file's name for one of the model's weights, or None if it has no place for it."""
        return _renamed(weight_name, self.modules)

    def weight_name(self, tensor_name: str) -> str | None:
        """Return the model's name for one of the file's tensors, or None if it has no such weight."""
        return _renamed(tensor_name, {in_file: in_model for in_model, in_file in self.modules.items()})

    def is_transposed(self, tensor_name: str) -> bool:
        return tensor_name.endswith(".weight") and _module_kind(tensor_name) in self.transposed

    def row_order(self, tensor_name: str, rows: int, config: Mapping[str, Any]) -> Array | None:
        """Return which of the model's rows each of the file's rows is, or None if they are in the same order."""
        if _module_kind(tensor_name) not in self.interleaved:
            return None
        head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        return np.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).reshape(-1)

    def keeps_rows(self, tensor_name: str) -> bool:
        """Return whether the file has the weight's rows in their order, so that it can be written in pieces."""
        return not self.is_transposed(tensor_name) and _module_kind(tensor_name) not in self.interleaved

    def to_file(self, tensor_name: str, weight: Array, config: Mapping[str, Any]) -> Array:
        """Return a weight as the file holds it."""
        tensor = weight.T if self.is_transposed(tensor_name) else weight
        if (order := self.row_order(tensor_name, len(tensor), config)) is not None:
            tensor = tensor[order]
        if self.norm_offset and tensor_name.endswith("_norm.weight"):
            tensor = tensor.astype(FLOAT32) + self.norm_offset
        return tensor

    def from_file(self, tensor_name: str, tensor: Array, config: Mapping[str, Any]) -> Array:
        """Return a tensor of floats as the model holds it."""
        if self.norm_offset and tensor_name.endswith("_norm.weight"):
            tensor = tensor.astype(FLOAT32) - self.norm_offset
        if (order := self.row_order(tensor_name, len(tensor), config)) is not None:
            tensor = tensor[np.argsort(order)]
        return tensor.T if self.is_transposed(tensor_name) else tensor


def _renamed(name: str, modules: Mapping[str, str]) -> str | None:
    module, _, leaf = name.rpartition(".")
    renamed = modules.get(LAYER_NUMBER.sub("{}", module))
    if renamed is None or leaf not in ("weight", "bias"):
        return None
    return f"{renamed.format(*LAYER_NUMBER.findall(module))}.{leaf}"


def _module_kind(tensor_name: str) -> str:
    """Return "attn_q" for "blk.0.attn_q.weight"."""
    return tensor_name.rpartition(".")[0].rpartition(".")[2]


def unlike_llama_cpp(key: str, value: object) -> ModelError:
    """Return the error for a setting of config.json with which llama.cpp would compute something else."""
    return ModelError(
        f"config.json has {key} = {json.dumps(value)[:100]}, which llama.cpp does not implement for this architecture, "
        "so a GGUF file would answer differently. Write the format 'transformers'."
    )


def unimplemented_in_file(key: str, value: object) -> ModelError:
    """Return the error for a setting of a GGUF file with which Benday would compute something else."""
    return ModelError(
        f"The GGUF file has {key} = {value!r:.100}, which Benday does not implement. Load the model's safetensors."
    )
