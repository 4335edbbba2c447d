"""A tiny Llama as a GGUF file of random blocks, which the `gguf` package writes as llama.cpp's converter would."""

import json
import tempfile
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import save_file

import benday as bd
from support.helpers import normal

WIDTH, HEADS, VOCABULARY = 256, 4, 288
BLOCK_TYPES = ("Q8_0", "Q4_K", "Q5_0", "Q4_0", "Q2_K", "Q3_K", "Q5_K", "Q6_K", "Q4_1", "Q5_1", "IQ4_NL", "IQ4_XS")
MATRICES = {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
#: By falling score.
PIECES = ["bc", "ab", "▁a", "▁ab", "▁▁", "▁", "a", "b", "c"]
TOKENS = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES, "<|im_start|>", "<|im_end|>"]
PADDING = VOCABULARY - len(TOKENS)
METADATA = {
    "llama.context_length": 256,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": WIDTH,
    "llama.attention.head_count": HEADS,
    "llama.attention.head_count_kv": HEADS,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": [*TOKENS, *(f"[PAD{number}]" for number in range(PADDING))],
    "tokenizer.ggml.scores": [-float(number) for number in range(VOCABULARY)],
    "tokenizer.ggml.token_type": [2, 3, 3, *[6] * 256, *[1] * len(PIECES), 3, 3, *[5] * PADDING],
    "tokenizer.chat_template": TEMPLATE,
}


@cache
def _moderate_blocks(type_name):
    """Return blocks of random bytes whose values happen to have the size of a model's weights."""
    block_type = gguf.GGMLQuantizationType[type_name]
    blocks = np.random.default_rng(0).integers(0, 256, (2000, gguf.GGML_QUANT_SIZES[block_type][1]), np.uint8)
    with np.errstate(all="ignore"):
        largest = np.abs(gguf.dequantize(blocks, block_type)).max(1)
    return blocks[(largest > 0.02) & (largest < 0.2)]


def random_matrix(type_name, rows, seed):
    """Return a matrix as the file stores it, and its values."""
    if type_name in ("F32", "F16"):
        stored = (normal(rows, WIDTH, seed=seed) / 16).astype(f"float{type_name[1:]}")
        return stored, stored.astype(np.float32)
    block_type, choices = gguf.GGMLQuantizationType[type_name], _moderate_blocks(type_name)
    count = rows * WIDTH // gguf.GGML_QUANT_SIZES[block_type][0]
    stored = np.random.default_rng(seed).choice(choices, count).reshape(rows, -1)
    return stored, gguf.dequantize(stored, block_type)


def write_gguf(path, types=BLOCK_TYPES[:2], metadata=(), tensors=(), architecture="llama", **writer_options):
    """Write the file, and return its weights as transformers names and orders them.

    The matrices take the `types` in turn, in as many layers as that needs. `metadata` and `tensors` are added.
    """
    writer, weights = gguf.GGUFWriter(path, architecture, **writer_options), {}
    layers = -(-len(types) // len(MATRICES))
    for key, value in (METADATA | {"llama.block_count": layers} | dict(metadata)).items():
        if isinstance(value, list):
            writer.add_array(key, value)
        elif type(value) is int:
            writer.add_uint32(key, value)
        elif value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    matrices, norms = {"token_embd": "embed_tokens"}, {"output_norm": "norm"}
    for layer in range(layers):
        matrices |= {f"blk.{layer}.{name}": f"layers.{layer}.{module}" for name, module in MATRICES.items()}
        norms |= {f"blk.{layer}.{name}": f"layers.{layer}.{module}" for name, module in NORMS.items()}
    for number, (name, module) in enumerate(matrices.items()):
        type_name = types[number % len(types)]
        stored, values = random_matrix(type_name, VOCABULARY if name == "token_embd" else WIDTH, number)
        writer.add_tensor(f"{name}.weight", stored, raw_dtype=gguf.GGMLQuantizationType[type_name])
        if name.endswith(("attn_q", "attn_k")):  # the file has each pair of features that rotate together side by side
            heads = values.reshape(HEADS, -1, WIDTH)
            values = np.concatenate([heads[:, 0::2], heads[:, 1::2]], 1).reshape(values.shape)
        weights[f"model.{module}.weight"] = values
    for number, (name, module) in enumerate(norms.items()):
        weights[f"model.{module}.weight"] = 1 + normal(WIDTH, seed=number) / 8
        writer.add_tensor(f"{name}.weight", weights[f"model.{module}.weight"])
    for name, (stored, type_name) in dict(tensors).items():
        writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[type_name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return weights


def write_twins(folder, types=BLOCK_TYPES[:2]):
    """Write model.gguf, and a transformers folder with the same values in float32. Return both paths."""
    quantized, floats = Path(folder, "model.gguf"), Path(folder, "floats")
    weights = write_gguf(quantized, types)
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_hidden_layers": sum(name.endswith("q_proj.weight") for name in weights),
        "rms_norm_eps": 1e-5,
        "tie_word_embeddings": True,
    }
    floats.mkdir()
    (floats / "config.json").write_text(json.dumps(config))
    save_file(weights, floats / "model.safetensors")
    return quantized, floats


@cache
def _scratch_folder():
    return tempfile.TemporaryDirectory(ignore_cleanup_errors=True)


@cache
def lora_on_gguf():
    """Return a model with adapters over quantized matrices."""
    write_gguf(path := Path(_scratch_folder().name, "model.gguf"))
    return bd.lora(bd.load(path), rank=4)


def token_batch(seed=0, rows=2, length=8):
    ids, labels = np.random.default_rng(seed).integers(0, len(TOKENS), (2, rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": labels}
