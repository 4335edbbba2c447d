"""What goes into a GGUF file and its Modelfile, and what is refused. test_llama_cpp.py runs such files."""

import json
from itertools import cycle
from pathlib import Path

import gguf
import numpy as np
import pytest

import benday as bd
from benday.base import joined
from benday.formats.gguf.quantizers import quantize_q4_k, quantize_q6_k
from benday.models.architectures.llama import Llama
from benday.models.pretrained.architecture import ARCHITECTURES
from support.checkpoints import write_recorded
from support.decoders import CONFIGS, GEMMA4_EXPERTS, TURNS, edit_json, with_random_adapters, write_decoder
from support.gguf_files import write_gguf
from support.helpers import assert_same, normal

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def metadata_in(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def write_chats():
    Path("chats.jsonl").write_text(json.dumps({"prompt": "Ping?", "completion": "Pong."}) + "\n")
    return "chats.jsonl"


@pytest.mark.parametrize(
    ("quantize", "type", "limit"), [(quantize_q4_k, "Q4_K", 0.072), (quantize_q6_k, "Q6_K", 0.018)]
)
def test_the_gguf_package_decodes_the_k_quants(quantize, type, limit):
    """The limits are the errors of llama.cpp's quantizers on such weights."""
    odd_rows = [np.zeros(512), np.ones(512), -np.ones(512), np.eye(512)[3], -np.eye(512)[40]]
    rows = np.concatenate([normal(64, 512), odd_rows], dtype=np.float32)
    errors = gguf.dequantize(quantize(rows), gguf.GGMLQuantizationType[type]) - rows
    assert errors[:64].std() < limit
    assert np.abs(errors[64:]).max() < 1e-3


@pytest.mark.parametrize(
    ("model_type", "tokenizer"),
    list(zip(CONFIGS, cycle(["llama-bpe", "first", "qwen2", "legacy", "never", "gpt-2"]))),
)
def test_a_model_from_a_gguf_file_is_written_back_as_it_was(model_type, tokenizer):
    write_decoder("m", model_type, tokenizer, "{{ bos_token }}" + TURNS)
    Path("m/generation_config.json").write_text(json.dumps({"eos_token_id": [2, 4]}))
    bd.export("m", "first.gguf", dtype="float32")
    bd.export("first.gguf", "second.gguf", dtype="float32")
    assert metadata_in("second.gguf") == metadata_in("first.gguf")
    again = bd.load("second.gguf").arrays
    for name, array in bd.load("m").arrays.items():
        np.testing.assert_allclose(again[name], array, atol=1e-6)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"hidden_act": "gelu"}),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, "beta_fast": 8}}),
        ("llama", {"rope_scaling": {"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [2] * 4}}),
        ("mistral", {"sliding_window": 16}),
        ("qwen2", {"head_dim": 16}),
        (
            "qwen2",
            {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}},
        ),
        ("qwen3", {"attention_bias": True}),
        ("granite", {"residual_multiplier": 0}),
        ("olmo2", {"attention_bias": True}),
        ("olmo3", {"layer_types": ["full_attention"] + ["sliding_attention"] * 3}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 1]}),
        ("smollm3", {"mlp_bias": True}),
        ("phi3", {"sliding_window": 16}),
        ("phi3", {"head_dim": 16}),
        ("gemma3_text", {"query_pre_attn_scalar": 32}),
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"] * 3}),
        ("gemma2", {"attn_logit_softcapping": None}),
        ("gemma2", {"tie_word_embeddings": False}),
        ("gemma4_text", {"num_kv_shared_layers": 1}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("lfm2", {"conv_bias": True}),
        ("qwen3_5_text", {"linear_value_head_dim": 8}),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"]}),
        ("qwen3_moe", {"norm_topk_prob": False}),
        ("qwen3_moe", {"mlp_only_layers": [0]}),
        ("gpt2", {"activation_function": "gelu"}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_a_config_that_llama_cpp_would_not_follow_is_refused(model_type, settings):
    with pytest.raises(bd.ModelError, match=f"{next(iter(settings))} = .* llama.cpp does not implement"):
        bd.export(write_decoder("m", model_type, **settings), "m.gguf")


def test_frequencies_that_llama_cpp_would_leave_unrotated_are_refused():
    rotary = {"partial_rotary_factor": 0.5, "mrope_section": [1, 2, 1]}
    with pytest.raises(bd.ModelError, match="mrope_section"):
        bd.export(write_decoder("m", "qwen3_5_text", rope_parameters=rotary), "m.gguf")


@pytest.mark.slow
@pytest.mark.parametrize("fewest_mapped", [0, 1 << 30], ids=["mapped", "in memory"])
@pytest.mark.parametrize(("model_type", "settings"), [("qwen3_5_moe_text", {}), ("gemma4_text", GEMMA4_EXPERTS)])
def test_blocks_of_experts_and_of_reordered_heads_come_back_in_place(model_type, settings, fewest_mapped, monkeypatch):
    monkeypatch.setattr(joined, "FEWEST_MAPPED_BYTES", fewest_mapped)
    original = bd.load(write_decoder("m", model_type, **settings))
    bd.export(original, "m.gguf", dtype="q8_0")
    model = bd.load("m.gguf")
    assert any("gate_up_proj" in name for name in model.encodings)
    again = model.dequantized().arrays
    for name, array in original.arrays.items():
        np.testing.assert_allclose(again[name], array, atol=np.abs(array).max() / 200, err_msg=name)
    batch = {"input_ids": np.arange(40).reshape(2, 20), "attention_mask": np.ones((2, 20), int)}
    assert_same(bd.Runner(model).run(batch), bd.Runner(model.dequantized()).run(batch), atol=1e-4)


def test_an_adapter_that_llama_cpp_would_skip_is_refused():
    model = bd.lora(bd.load(write_decoder("m", "gemma4_text")), rank=2, targets=["*per_layer_model_projection"])
    with pytest.raises(bd.ModelError, match=r"an adapter on .*per_layer_model_projection"):
        bd.export(model, "m.gguf", format="gguf-lora")


def test_a_window_that_llama_cpp_lacks_shortens_the_context():
    bd.export(write_decoder("m", "mistral", sliding_window=4096, max_position_embeddings=32768), "m.gguf")
    assert metadata_in("m.gguf")["llama.context_length"] == 4096


def test_another_head_or_architecture_is_refused():
    with pytest.raises(bd.ModelError, match="generates text"):
        bd.export(write_recorded("classifier", "LlamaForSequenceClassification"), "m.gguf")

    class Relative(Llama):
        model_types = {"relative": "Llama"}  # noqa: RUF012

    try:
        edit_json(Path(write_decoder("m"), "config.json"), model_type="relative")
        with pytest.raises(bd.ModelError, match="'relative', and Benday writes GGUF for"):
            bd.export("m", "m.gguf")
    finally:
        ARCHITECTURES.remove(Relative)


@pytest.mark.parametrize(
    ("pre_tokenizer", "name"),
    [
        (BYTE_LEVEL, "gpt-2"),
        ({"type": "Sequence", "pretokenizers": [{"type": "Digits", "individual_digits": True}, BYTE_LEVEL]}, "smollm"),
    ],
)
def test_a_pre_tokenizer_is_recognized_in_another_spelling(pre_tokenizer, name):
    edit_json(Path(write_decoder("m", tokenizer="qwen2"), "tokenizer.json"), pre_tokenizer=pre_tokenizer)
    bd.export("m", "m.gguf")
    assert metadata_in("m.gguf")["tokenizer.ggml.pre"] == name


@pytest.mark.parametrize(
    ("tokenizer", "changes"),
    [
        ("smollm", {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}),
        ("smollm", {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Whitespace"}, BYTE_LEVEL]}}),
        ("smollm", {"normalizer": {"type": "Lowercase"}}),
        (
            "first",
            {"pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": True}},
        ),
    ],
)
def test_an_unknown_way_to_split_text_is_refused_before_training(tokenizer, changes):
    edit_json(Path(write_decoder("m", tokenizer=tokenizer), "tokenizer.json"), **changes)
    job = bd.prepare("m", write_chats(), task="chat", validation=0)
    with pytest.raises(bd.ModelError, match=r"llama\.cpp would give other tokens"):
        bd.finetune(job, "m.gguf", callbacks=[pytest.fail])


def test_byte_fallback_without_sentencepieces_merges_is_refused():
    path = Path(write_decoder("m", tokenizer="legacy"), "tokenizer.json")
    model = json.loads(path.read_text())["model"]
    edit_json(path, model=model | {"merges": model["merges"][:-1]})
    with pytest.raises(bd.ModelError, match="does not merge"):
        bd.export("m", "m.gguf")


def test_the_generation_settings_go_into_the_file_and_the_modelfile():
    settings = {"eos_token_id": [3, 2], "do_sample": True, "temperature": 0.5, "repetition_penalty": 1.25}
    Path(write_decoder("m"), "generation_config.json").write_text(json.dumps(settings | {"min_new_tokens": 2}))
    with pytest.warns(UserWarning, match="no place for min_new_tokens"):
        bd.export("m", "m.gguf")
    metadata = metadata_in("m.gguf")
    assert [metadata[f"tokenizer.ggml.{name}_token_id"] for name in ("eos", "eot", "eom")] == [2, 3, 4]
    assert (metadata["general.sampling.temp"], metadata["general.sampling.penalty_repeat"]) == (0.5, 1.25)
    parameters = [line.removeprefix("PARAMETER ") for line in Path("m.Modelfile").read_text().splitlines()[-6:]]
    stops = ['stop "</s>"', 'stop "<open>"', 'stop "<close>"']
    assert parameters == [*stops, "temperature 0.5", "repeat_penalty 1.25", "repeat_last_n -1"]


def test_a_templates_own_text_stays_text_in_the_modelfile():
    prompt = """{{ bos_token }}{{ 'Say \"\"\" or {' ~ '{ .Prompt }' ~ '}' }}\nSYSTEM x"""
    bd.export(write_decoder("m", tokenizer="llama-bpe", template=prompt + TURNS), "m.gguf")
    modelfile = Path("m.Modelfile").read_text()
    assert r'{{ "Say \x22\x22\x22 or {{ .Prompt }}\nSYSTEM x<open>user\n" }}' in modelfile  # and no second start token
    assert modelfile.count('"""') == 2


def test_a_template_that_ollama_cannot_follow_gets_no_modelfile():
    bd.export(write_decoder("m"), "m.gguf")
    with pytest.warns(UserWarning, match="no Modelfile"):
        bd.export(write_decoder("m", template=TURNS.replace("m.content", "m.content | upper")), "m.gguf")
    assert not Path("m.Modelfile").exists()


def test_a_modelfile_of_the_users_is_not_replaced():
    Path("m.Modelfile").write_text("FROM ./other.gguf\n")
    with pytest.raises(bd.InputError, match="which Benday did not write"):
        bd.export(write_decoder("m"), "m.gguf")


def test_an_edited_modelfile_is_kept():
    for _ in range(2):
        bd.export(write_decoder("m"), "m.gguf")
    written = Path("m.Modelfile").read_text()
    Path("m.Modelfile").write_text(edited := written + "SYSTEM Be brief.\n")
    with pytest.warns(UserWarning, match="had your edits"):
        bd.export("m", "m.gguf")
    modelfiles = {path.name: path.read_text() for path in Path().glob("*.Modelfile")}
    assert modelfiles == {"m.Modelfile": written, "m.edited.Modelfile": edited}


def test_an_adapter_that_needs_more_than_its_base_has_is_refused():
    def refusal(model):
        with pytest.raises(bd.ModelError, match="Write the format 'gguf'") as caught:
            bd.export(model, "adapter.gguf", format="gguf-lora")
        return str(caught.value)

    job = bd.prepare(write_decoder("new_end"), write_chats(), task="chat", lora=2, validation=0)
    assert "rows of the tokens" in refusal(job.model)
    job = bd.prepare(write_decoder("plain", template=None), write_chats(), task="chat", lora=2, validation=0)
    assert "another chat template" in refusal(job.model)

    bd.export(write_decoder("m"), "base.gguf")
    answer = {"role": "assistant", "content": "Pong.", "reasoning_content": "It is a game."}
    Path("reasoning.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Ping?"}, answer]}))
    job = bd.prepare("base.gguf", "reasoning.jsonl", task="chat", lora=2, validation=0)
    assert "another chat template" in refusal(job.model)


def test_an_adapter_does_not_replace_its_base():
    bd.export(write_decoder("m"), "base.gguf")
    with pytest.raises(bd.InputError, match="a file that this job needs"):
        bd.export(with_random_adapters(bd.load("base.gguf")), "base.gguf", format="gguf-lora")


@pytest.mark.parametrize("format", ["gguf", "gguf-lora"])
def test_no_output_replaces_a_part_of_a_split_base(format):
    write_gguf("base.gguf", split_max_tensors=6)
    parts = ["base-00001-of-00002.gguf", "base-00002-of-00002.gguf"]
    trainer = bd.Trainer(bd.lora(bd.load(parts[0])), bd.CrossEntropy("logits"))
    for part in parts:
        with pytest.raises(bd.InputError, match="a file that this job needs"):
            trainer.export(part, format=format)
    trainer.export("base.gguf", format=format)
