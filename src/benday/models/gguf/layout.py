"""How an architecture's weights and settings are named and stored in a GGUF file. The tables work both ways."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from benday.base.errors import ModelError
from benday.ir.types import Array

#: The file's hyperparameters, by their keys without the architecture's name, such as "block_count".
Settings = Mapping[str, Any]
#: llama.cpp keeps this one setting, a divisor for each rotary frequency, as a tensor.
ROPE_FACTORS = "rope_freqs.weight"
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
KEY_HEADS = "attention.head_count_kv"
DRAFT_LAYERS = "nextn_predict_layers"  # they are counted in block_count
GATE_UP_EXPERTS = "ffn_gate_up_exps"
#: From a config to which of the model's rows or columns each of the file's is.
Order = Callable[[Mapping[str, Any]], Array]
MOST_LAYERS = 512  # as in llama.cpp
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
    #: What the file has added to the weight of each norm, but for the `plain_norms`.
    norm_offset: float = 0
    plain_norms: tuple[str, ...] = ()
    #: As `modules`, for the weights that are not called "weight" or "bias" on both sides.
    weights: Mapping[str, str] = field(default_factory=dict)
    #: For the file's modules whose rows, or columns, are in another order than the model's.
    row_orders: Mapping[str, Order] = field(default_factory=dict)
    column_orders: Mapping[str, Order] = field(default_factory=dict)
    #: The axis of size one that the file leaves out of a module's weight.
    squeezed: Mapping[str, int] = field(default_factory=dict)
    #: The file's tensors that hold -exp(weight).
    negative_exponentials: tuple[str, ...] = ()
    #: Whether llama.cpp's converter keeps the two halves of `GATE_UP_EXPERTS` in one tensor.
    joins_experts: bool = False
    #: The file's modules to which llama.cpp applies no adapter.
    without_adapters: tuple[str, ...] = ()
    #: The keys of the file beyond `settings` that the architecture's `config_from_gguf` follows or checks.
    other_settings: tuple[str, ...] = ()

    def tensor_name(self, weight_name: str) -> str | None:
        """Return the file's name for one of the model's weights, or None if it has no place for it."""
        return _renamed(weight_name, self.modules, self.weights)

    def weight_name(self, tensor_name: str) -> str | None:
        """Return the model's name for one of the file's tensors, or None if it has no such weight."""
        return _renamed(tensor_name, _inverse(self.modules), _inverse(self.weights))


def _inverse(names: Mapping[str, str]) -> dict[str, str]:
    return {in_file: in_model for in_model, in_file in names.items()}


def _renamed(name: str, modules: Mapping[str, str], weights: Mapping[str, str]) -> str | None:
    pattern = LAYER_NUMBER.sub("{}", name)
    module, _, leaf = pattern.rpartition(".")
    if module in modules and leaf in ("weight", "bias"):
        return f"{modules[module]}.{leaf}".format(*LAYER_NUMBER.findall(name))
    return weights[pattern].format(*LAYER_NUMBER.findall(name)) if pattern in weights else None


def tensor_kind(tensor_name: str) -> str:
    """Return "attn_q" for "blk.0.attn_q.weight"."""
    return re.sub(r"^blk\.\d+\.|\.(weight|bias)$", "", tensor_name)


def experts_in_gguf(block: str, router: str) -> dict[str, str]:
    """Return the `modules` of a mixture of experts. The model has them in the module `block` of each layer."""
    return {
        f"{block}.{router}": "blk.{}.ffn_gate_inp",
        f"{block}.experts.gate_up_proj": f"blk.{{}}.{GATE_UP_EXPERTS}",
        f"{block}.experts.down_proj": "blk.{}.ffn_down_exps",
    }


def without(settings: Settings, *keys: str) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in keys}


def for_each_layer(settings: Settings, key: str) -> list[Any]:
    """Return a setting that a file may give once, or for each layer."""
    layers, value = settings["block_count"], settings[key]
    if layers > MOST_LAYERS or (isinstance(value, list) and len(value) != layers):
        raise unimplemented_in_file("block_count", layers)
    return value if isinstance(value, list) else [value] * layers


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
