"""Checkpoints with the shapes of well-known decoders and random weights, which change neither time nor memory.

python benchmarks/random_models.py qwen3-0.6b FOLDER [--layers N]
"""

import argparse
import json
import math
import struct
from pathlib import Path

import ml_dtypes
import numpy as np

CONFIGS = {
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": 151936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000,
        "tie_word_embeddings": True,
        "bos_token_id": 151643,
        "eos_token_id": 151645,
    },
    "llama-3.1-8b": {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "tie_word_embeddings": False,
        "bos_token_id": 128000,
        "eos_token_id": 128001,
    },
}
CONFIGS["qwen3-1.7b"] = CONFIGS["qwen3-0.6b"] | {"hidden_size": 2048, "intermediate_size": 6144}
CONFIGS["qwen3-4b"] = CONFIGS["qwen3-0.6b"] | {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
}
POOL = 2**24 + 43  # the random values that all matrices are cut from; no row's length divides it


def weight_shapes(config):
    """Return the shape of each weight of a Llama or a Qwen3, by its name in the checkpoint."""
    width, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    shapes = {"model.embed_tokens": (config["vocab_size"], width)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    shapes["model.norm"] = (width,)
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (config["vocab_size"], width)
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_random_model(name, folder, layers=None, is_blank=False):
    """Write `CONFIGS[name]` to `folder` with bfloat16 weights, a piece at a time, and return the folder.

    Matrices are normal with a deviation of 0.02, and the norms' weights are 1. `layers` makes the model shallower.
    A model that `is_blank` is a sparse file of zeros, which is enough for planning and takes no room on the disk.
    """
    config = CONFIGS[name] | {"hidden_act": "silu", "torch_dtype": "bfloat16"}
    if layers is not None:
        config["num_hidden_layers"] = layers
    shapes = weight_shapes(config)
    header, offset = {"__metadata__": {"format": "pt"}}, 0
    for weight, shape in shapes.items():
        end = offset + 2 * math.prod(shape)
        header[weight] = {"dtype": "BF16", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    text = json.dumps(header).encode()
    text += b" " * (-(len(text) + 8) % 64)

    random = np.random.default_rng(0)
    pool = (0.02 * random.standard_normal(POOL, np.float32)).astype(ml_dtypes.bfloat16).view(np.uint16)
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + offset)
        for shape in () if is_blank else shapes.values():
            if len(shape) == 1:
                file.write(np.ones(shape, ml_dtypes.bfloat16).tobytes())
                continue
            left = math.prod(shape)
            while left:
                piece = pool[random.integers(POOL // 2) :][:left]
                file.write(piece.data)
                left -= len(piece)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=CONFIGS)
    parser.add_argument("folder")
    parser.add_argument("--layers", type=int)
    arguments = parser.parse_args()
    write_random_model(arguments.name, arguments.folder, arguments.layers)
