"""Which type each tensor of a GGUF file gets for a `dtype`. The choices are those of llama-quantize."""

from collections.abc import Mapping
from typing import NamedTuple

from benday.ir.types import Shape


class FileType(NamedTuple):
    """One value of `dtype`, by llama.cpp's names."""

    name: str  # of the file's type
    matrices: str  # the type of most matrices
    head: str  # that of the output layer, whose errors go straight into the logits
    sensitive: str  # that of the values' and the feed-forward layer's last matrix, in some layers


FILE_TYPES = {
    "float16": FileType("MOSTLY_F16", "F16", "F16", "F16"),
    "float32": FileType("ALL_F32", "F32", "F32", "F32"),
    "bfloat16": FileType("MOSTLY_BF16", "BF16", "BF16", "BF16"),
    "q8_0": FileType("MOSTLY_Q8_0", "Q8_0", "Q8_0", "Q8_0"),
    "q4_0": FileType("MOSTLY_Q4_0", "Q4_0", "Q6_K", "Q4_0"),
    "q4_k_m": FileType("MOSTLY_Q4_K_M", "Q4_K", "Q6_K", "Q6_K"),
}
#: The weights in a block of each quantized type, and the type for rows that are no multiple of that.
FALLBACKS = {
    "Q4_K": (256, "Q5_0"),
    "Q6_K": (256, "Q8_0"),
    **dict.fromkeys(("Q4_0", "Q5_0", "Q8_0"), (32, "F16")),
}
VALUE_MATRICES = (".attn_v.weight", ".attn_qkv.weight")
LAST_MATRICES = (".ffn_down.weight", ".ffn_down_exps.weight", ".ffn_down_shexp.weight")
NEVER_QUANTIZED = (
    *("position_embd.weight", "per_layer_model_proj.weight"),
    *(".ffn_gate_inp.weight", ".ssm_conv1d.weight", ".shortconv.conv.weight"),
)


def tensor_types(shapes: Mapping[str, Shape], file_type: FileType, layers: int) -> dict[str, str]:
    """Return the type of each tensor of a model with so many layers."""
    heads = ("output.weight",) if "output.weight" in shapes else ("token_embd.weight", "per_layer_token_embd.weight")
    with_values = sorted(_layer_of(name) for name in shapes if name.endswith(VALUE_MATRICES))

    def of_layer(layer: int, among: int) -> str:
        return file_type.sensitive if _gets_more_bits(layer, among) else file_type.matrices

    types = {}
    for name, shape in shapes.items():
        if len(shape) < 2 or name.endswith(NEVER_QUANTIZED):
            type = "F32"
        elif name in heads:
            type = file_type.head
        elif name.endswith(VALUE_MATRICES):
            type = of_layer(with_values.index(_layer_of(name)), len(with_values))
        elif name.endswith(LAST_MATRICES):
            type = of_layer(_layer_of(name), layers)
        else:
            type = file_type.matrices
        while type in FALLBACKS and shape[-1] % FALLBACKS[type][0]:
            type = FALLBACKS[type][1]
        types[name] = type
    return types


def _layer_of(name: str) -> int:
    return int(name.split(".")[1])


def _gets_more_bits(layer: int, layers: int) -> bool:
    """Return whether the layer is in the first or the last eighth, or is every third one between those."""
    start, end = layers // 8, 7 * layers // 8
    return not start <= layer < end or (layer - start) % 3 == 2
