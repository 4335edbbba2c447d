"""Compares what Benday reads from GGUF files with llama.cpp and transformers. It needs torch and transformers.

    python tests/support/oracles/gguf_reading.py --vocabularies LLAMA_CPP/models
    python tests/support/oracles/gguf_reading.py --models FILE.gguf ...
    python tests/support/oracles/gguf_reading.py --converter LLAMA_CPP/convert_hf_to_gguf.py

The first takes llama.cpp's own vocabulary files, with the texts and the ids that its tests expect. The second takes
any files, and the third makes a tiny one of each architecture. Those two need llama.cpp's programs on the PATH.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

import benday as bd
from benday.data.processors.tokenizer import Tokenizer
from benday.formats.gguf.reading import read_gguf
from benday.formats.gguf.tokenizer_files import FileVocabulary

TEXT = "The capital of France is Paris. In 1889, it hosted the World's Fair,\n\n  and the tower was"
NEW_TOKENS = 12
SEPARATOR = "\n__ggml_vocab_test__\n"
IN_FLOAT32 = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
#: The converter goes by a hash or by the architecture to choose a kind of tokenizer, and all these have SmolLM2's.
CONVERT = (
    "import convert_hf_to_gguf, conversion.base, conversion.gemma; "
    "conversion.base.TextModel.get_vocab_base_pre = lambda *_: 'smollm'; "
    "conversion.gemma.Gemma2Model.set_vocab = conversion.base.TextModel._set_vocab_gpt2; "
    "conversion.gemma.Gemma4Model.set_vocab = conversion.base.TextModel._set_vocab_gpt2; "
    "conversion.base.AutoConfig = None; "  # so that it reads config.json as it is
    "convert_hf_to_gguf.main()"
)
COMMON_SETTINGS = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = {
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 50_000.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2, "head_dim": 256}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}
GEMMA4 |= {"head_dim": 64, "global_head_dim": 128, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
GEMMA4 |= {"vocab_size_per_layer_input": 49152, "hidden_size_per_layer_input": 64, "final_logit_softcapping": 5.0}
GEMMA4 |= {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 256}
ARCHITECTURES = {
    "llama": LLAMA
    | {"rope_scaling": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "mistral": LLAMA | {"head_dim": 128, "sliding_window": None},
    "qwen2": LLAMA | {"rope_scaling": SCALED | {"rope_type": "yarn"}},
    "qwen3": LLAMA | {"head_dim": 128, "tie_word_embeddings": True},
    "gemma3_text": LLAMA | {"num_hidden_layers": 6, "head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 8},
    "gpt2": {"n_embd": 256, "n_layer": 2, "n_head": 4, "n_positions": 256, "n_ctx": 256},
    "ministral3": LLAMA | {"max_position_embeddings": 262_144},
    "gemma2": LLAMA | {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 8},
    "gemma4_text": LLAMA | GEMMA4,
    "lfm2": LLAMA | {"full_attn_idxs": [1]},
    "qwen3_5_text": LLAMA | DELTA_NET,
    "qwen3_5_moe_text": LLAMA | DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 256},
    "qwen3_moe": LLAMA | EXPERTS | {"norm_topk_prob": True},
    "granitemoe": LLAMA | {"num_local_experts": 4, "attention_multiplier": 0.125},
}


def check_vocabulary(path):
    try:
        tokenizer = Tokenizer(FileVocabulary(read_gguf([path]).metadata).files(2048)["tokenizer.json"].decode())
    except bd.ModelError as error:
        print(f"{path.name}: refused. {error}")
        return
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    for text, ids, expected_ids in zip(texts, tokenizer.ids_of(texts), expected, strict=True):
        assert ids == expected_ids, (path.name, text, ids, expected_ids)
    print(f"{path.name}: the ids of {len(texts)} texts are equal")


def llama_cpp(program, path, *arguments):
    return subprocess.run(
        [program, "-m", path, "-p", TEXT, *arguments], capture_output=True, check=True
    ).stdout.decode()


def logits_of(model, ids):
    batch = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
    return bd.Runner(model, threads=1).run(batch)["logits"]


def check_model(path, reference=None):
    """Compare a file's ids and greedy answer with llama.cpp's, and its logits with those of `reference`.

    Without a reference, the logits are compared with those of its decoded weights.
    """
    model = bd.load(path)
    tokenizer = Tokenizer(model.pretrained.files["tokenizer.json"].decode())
    ids = [*tokenizer.frame.before, *tokenizer.ids_of([TEXT])[0]]
    assert ids == json.loads(llama_cpp("llama-tokenize", path, "--ids", "--log-disable"))

    logits = logits_of(model, ids)
    expected = (
        reference(torch.tensor([ids])).logits.detach().numpy() if reference else logits_of(model.dequantized(), ids)
    )
    difference = np.abs(expected - logits).max()
    assert difference < 1e-3 * np.abs(logits).max(), difference

    # llama.cpp rounds activations to 8 bits before a quantized product, so its answer may then part from Benday's.
    options = ["-n", str(NEW_TOKENS), "--temp", "0", "-no-cnv", "--no-display-prompt", "-t", "1", "-c", "256"]
    theirs = llama_cpp("llama-completion", path, *options, *IN_FLOAT32).strip()
    ours = bd.generate(model, TEXT, max_new_tokens=NEW_TOKENS, raw=True, threads=1)[0].strip()
    assert ours == theirs or model.encodings, (ours, theirs)
    answers = "equal answers" if ours == theirs else f"the answers {ours!r} and {theirs!r}"
    print(f"{path.name}: equal ids, logits within {difference:.1e}, {answers}", flush=True)


def check_architecture(model_type, converter, folder):
    """Convert a random model with llama.cpp's converter, and check that file and its Q4_K_M."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **COMMON_SETTINGS, **ARCHITECTURES[model_type])
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in reference.parameters():
        parameter.data += torch.randn_like(parameter) / 16  # so that norms and biases matter too
    reference.save_pretrained(folder / model_type)
    written = json.loads((config_file := folder / model_type / "config.json").read_text())
    written.pop("per_layer_config", None)  # the converter reads the keys that this and `layer_types` were made from
    config_file.write_text(json.dumps(ARCHITECTURES[model_type] | {k: v for k, v in written.items() if v is not None}))
    transformers.AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder / model_type)
    floats, quantized = folder / f"{model_type}-F32.gguf", folder / f"{model_type}-Q4_K_M.gguf"
    conversion = [sys.executable, "-c", CONVERT, folder / model_type, "--outtype", "f32", "--outfile", floats]
    for command in (conversion, ["llama-quantize", floats, quantized, "Q4_K_M", "1"]):
        done = subprocess.run(command, cwd=converter.parent, capture_output=True)
        assert not done.returncode, done.stderr.decode()[-500:]
    check_model(floats, reference)
    check_model(quantized)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vocabularies", type=Path)
    parser.add_argument("--models", type=Path, nargs="+", default=[])
    parser.add_argument("--converter", type=Path)
    parser.add_argument("--architectures", nargs="+", default=list(ARCHITECTURES))
    given = parser.parse_args()
    for texts_file in sorted(given.vocabularies.glob("*.gguf.inp")) if given.vocabularies else ():
        check_vocabulary(texts_file.with_suffix(""))
    for model_file in given.models:
        check_model(model_file)
    for name in given.architectures if given.converter else ():
        with tempfile.TemporaryDirectory() as scratch:
            check_architecture(name, given.converter, Path(scratch))
