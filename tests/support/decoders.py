"""Tiny decoders of each architecture that llama.cpp runs, with tokenizers of the kinds that real ones have."""

import json
from pathlib import Path

import numpy as np

import benday as bd
from benday.formats.gguf.pre_tokenizers import PRE_TOKENIZERS
from benday.models.pretrained.config import Config
from benday.models.pretrained.registry import architecture_of, class_for
from benday.models.pretrained.weights import Weights
from benday.nn.parameter import StoredTensor
from support.checkpoints import random_for, write_checkpoint
from support.text_models import write_tokenizer

VOCABULARY_SIZE = 512  # more than any of the tokenizers has, as in many real models
#: Each pre-tokenizer cuts this in another way.
SAMPLE = "It's 12345 HelloWorld, we'LL see:\n\n  the café/x.\n/ 日本  end "
SPECIALS = ["<unk>", "<s>", "</s>", "<open>", "<close>"]
TURNS = (
    "{% for m in messages %}<open>{{ m.role }}\n{{ m.content }}<close>\n{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 512}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-3, "rope_theta": 500.0}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 16, "head_dim": 16}
DELTA_NET |= {"linear_value_head_dim": 16, "full_attention_interval": 2, "rms_norm_eps": 1e-6}
DELTA_NET |= {"rope_parameters": {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
CONFIGS = {
    "llama": SIZES,
    "mistral": SIZES | {"sliding_window": None},
    "qwen2": SIZES,
    "qwen3": SIZES | {"head_dim": 16},
    "gemma3_text": SIZES | {"num_hidden_layers": 6, "head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 5},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "granite": SIZES
    | {"embedding_multiplier": 3.0, "attention_multiplier": 0.25, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    "olmo2": SIZES,
    "olmo3": SIZES | {"num_hidden_layers": 4, "sliding_window": 5, "rope_theta": 500_000.0},
    "smollm3": SIZES | {"num_hidden_layers": 4},
    "phi3": SIZES | {"partial_rotary_factor": 0.75},
    "ministral3": SIZES | {"head_dim": 16, "pad_token_id": 0},
    "gemma2": SIZES | {"head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 5, "attn_logit_softcapping": 2.0},
    "gemma4_text": SIZES
    | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 5}
    | {"head_dim": 8, "global_head_dim": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
    | {"vocab_size_per_layer_input": VOCABULARY_SIZE, "hidden_size_per_layer_input": 8},
    "lfm2": SIZES | {"full_attn_idxs": [1], "block_multiple_of": 32},
    "qwen3_5_text": SIZES | DELTA_NET,
    "qwen3_5_moe_text": SIZES | DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3_moe": SIZES | EXPERTS | {"norm_topk_prob": True},
    "granitemoe": SIZES | {"num_local_experts": 4, "attention_multiplier": 0.25, "residual_multiplier": 0.5},
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32}
GEMMA4_EXPERTS |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 0}
GEMMA4_EXPERTS |= {"hidden_size_per_layer_input": 0}


def write_decoder(folder, model_type="llama", tokenizer="smollm", template=TURNS, **settings):
    """`tokenizer` is one of llama.cpp's pre-tokenizers, or one of the schemes of `sentencepiece`."""
    config = {"model_type": model_type, "vocab_size": VOCABULARY_SIZE, "bos_token_id": 1, "eos_token_id": 2}
    config |= CONFIGS[model_type] | settings
    config["architectures"] = [class_for(config, "causal-lm")]
    architecture = architecture_of(config)
    builder = architecture(Config(config, architecture.defaults, 1000), Weights({}, {}, "", {}))
    shapes = {name: tuple(weight.shape) for name, weight in builder.for_causal_lm().named_tensors(StoredTensor)}
    if builder.config["tie_word_embeddings"]:
        del shapes["lm_head.weight"]
    write_checkpoint(folder, config, shapes)

    tokens, parts = byte_level(tokenizer) if tokenizer in PRE_TOKENIZERS else sentencepiece(tokenizer)
    adds_start = tokenizer not in PRE_TOKENIZERS or PRE_TOKENIZERS[tokenizer].adds_bos
    write_tokenizer(Path(folder, "tokenizer.json"), tokens, SPECIALS, None, "<s> $A" if adds_start else "$A", **parts)
    own = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": template}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(own))
    return str(folder)


def _pieces_of(text):
    """Return the text's runs of two and of three characters, so that tokens span any place where it may be cut."""
    return list(dict.fromkeys(text[start : start + size] for size in (2, 3) for start in range(len(text) - size + 1)))


def _model(tokens, **settings):
    """Return BPE with each way to join two tokens into a third."""
    ids = {token: number for number, token in enumerate(tokens)}
    splits = [(token[:cut], token[cut:]) for token in tokens[len(SPECIALS) :] for cut in range(1, len(token))]
    merges = [[left, right] for left, right in splits if left in ids and right in ids]
    return {"type": "BPE", "vocab": ids, "merges": merges, **settings}


def byte_level(name):
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in visible]
    letters = {byte: chr(byte) for byte in visible} | {byte: chr(256 + place) for place, byte in enumerate(hidden)}
    pieces = _pieces_of("".join(letters[byte] for byte in SAMPLE.encode()))
    tokens = [*SPECIALS, *letters.values(), *pieces, "Ġunmerged"]
    known = PRE_TOKENIZERS[name]
    return tokens, {
        "model": _model(tokens, ignore_merges=known.ignores_merges),
        "pre_tokenizer": known.description(),
        "decoder": known.description()["pretokenizers"][-1],
    }


def sentencepiece(scheme):
    """The schemes are "legacy" as in Llama 2, "first" as in Mistral and "never" as in Gemma."""
    text = SAMPLE.replace(" ", "▁").replace("日本", "")
    letters = dict.fromkeys([*text, *map(chr, range(33, 127))])
    tokens = [*SPECIALS, *(f"<0x{byte:02X}>" for byte in range(256)), *letters, *_pieces_of(text)]
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    splitting = {
        "legacy": {
            "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]},
            "pre_tokenizer": None,
        },
        "first": {
            "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        },
        "never": {
            "normalizer": replace,
            "pre_tokenizer": {
                "type": "Split",
                "pattern": {"String": " "},
                "behavior": "MergedWithPrevious",
                "invert": False,
            },
        },
    }
    decoders = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    return tokens, splitting[scheme] | {
        "model": _model(tokens, byte_fallback=True, unk_token="<unk>"),
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def with_random_adapters(model):
    model = bd.lora(model, rank=2, alpha=3)
    names = [name for name in model.arrays if name.endswith("lora_B")]
    values = {name: random_for(name).normal(0, 0.2, model.arrays[name].shape).astype(np.float32) for name in names}
    return model.with_arrays(model.arrays | values)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))
