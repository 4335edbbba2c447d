"""Generation against the scores that the same model gives for whole rows."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import benday as bd
from benday.api.trainer import parts_of
from benday.generation.full_sequence import FullSequenceRunner
from benday.generation.generator import Generator
from benday.generation.kv_cache import KVCacheRunner
from benday.generation.logits_processors import LogitsProcessors
from benday.generation.sampling import Sampling
from benday.ir.types import BFLOAT16
from benday.runtime.machine import Machine
from support.checkpoints import VOCABULARY, random_for, recorded, write_recorded
from support.llama_decoder import LlamaDecoder

WRITERS = [name for name, case in recorded().items() if "tokens" in case]
QUICK = ("LlamaForCausalLM",)
#: Their frequencies depend on the length so far, so stored keys are not those of a whole row, as in transformers.
BY_LENGTH = ("LlamaForCausalLM dynamic", "LlamaForCausalLM longrope")


def generator_for(model, longest=None, exact=False, **settings):
    return Generator(model, {"decoder_start_token_id": 2} | settings, lambda: longest, Machine(), exact=exact)


def prompts_of(*lengths):
    return [random_for(f"prompt {each}").integers(3, VOCABULARY, each).tolist() for each in lengths]


def logits_along(runner, prompts, written):
    """Return [prompt, step, token]: the logits after each prompt, and after each of its column of `written`."""
    found = []
    for prompt_numbers in batches_of(runner, prompts, len(written) + 1):
        assert runner.reserve([prompts[number] for number in prompt_numbers], len(written) + 1) >= len(prompt_numbers)
        start = 2 if runner.has_encoder else None
        steps = [{row: runner.prefill(row, prompts[number], start) for row, number in enumerate(prompt_numbers)}]
        steps += [runner.decode(dict(enumerate(tokens[prompt_numbers].tolist()))) for tokens in written]
        found += [(number, [step[row] for step in steps]) for row, number in enumerate(prompt_numbers)]
    return np.array([logits for _, logits in sorted(found)])


def batches_of(runner, prompts, new_tokens):
    kinds = [runner.batch_kind(len(prompt), new_tokens) for prompt in prompts]
    return [[number for number, own in enumerate(kinds) if own == kind] for kind in dict.fromkeys(kinds)]


def assert_steps_are_as_whole_rows(model, prompts, steps, kind=KVCacheRunner, exact=False, tolerance=1e-4):
    scorer, runner = (
        generator_for(model, model.pretrained and model.pretrained.max_positions, exact).runner,
        bd.Runner(model),
    )
    assert isinstance(scorer, kind)
    written = random_for("written").integers(3, VOCABULARY, (steps, len(prompts)))
    found = logits_along(scorer, prompts, written)
    for prompt, tokens, own in zip(prompts, written.T, found, strict=True):
        ids = np.array([prompt if scorer.has_encoder else [*prompt, *tokens]])
        batch = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        batch["decoder_input_ids"] = np.array([[2, *tokens]])
        whole = runner.run({name: batch[name] for name in model.inputs})["logits"][0, -steps - 1 :]
        np.testing.assert_allclose(own, whole, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in WRITERS if name not in BY_LENGTH],
)
@pytest.mark.sweep
def test_each_step_has_the_scores_of_the_whole_row(name, tmp_path):
    model = bd.load(write_recorded(tmp_path, name))
    if "causal" in name:
        assert_steps_are_as_whole_rows(model, prompts_of(5), 4, FullSequenceRunner)
    else:
        assert_steps_are_as_whole_rows(model, prompts_of(35) if name in QUICK else prompts_of(9, 3), 5)


@pytest.mark.parametrize("name", BY_LENGTH)
def test_stored_keys_keep_the_frequencies_of_their_own_step(name, tmp_path):
    """The shorter row grows past the length at which the frequencies change, and the longer one starts past it."""
    model, prompts = bd.load(write_recorded(tmp_path, name)), prompts_of(11, 6)
    written = random_for("written").integers(3, VOCABULARY, (7, len(prompts)))
    found = logits_along(generator_for(model).runner, prompts, written)
    for prompt, tokens, logits in zip(prompts, written.T, found, strict=True):
        decoder = LlamaDecoder(recorded()[name]["config"], model.parameters)
        expected = [decoder.read(prompt), *(decoder.read([token]) for token in tokens)]
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["MistralForCausalLM", "T5ForConditionalGeneration"])
def test_long_prompts_and_many_rows(name, tmp_path):
    assert_steps_are_as_whole_rows(bd.load(write_recorded(tmp_path, name)), prompts_of(150, 1, 1, 1, 1), 140)


def with_adapters(model):
    adapted = bd.lora(model, rank=2)
    arrays = adapted.arrays
    for name in adapted.parameters:
        arrays[name] = random_for(name).normal(0, 0.1, arrays[name].shape).astype(np.float32)
    return adapted


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "Qwen3ForCausalLM", "BartForConditionalGeneration"])
def test_adapters_and_exported_files_keep_keys_and_values(name, tmp_path):
    adapted = with_adapters(bd.load(write_recorded(tmp_path / "base", name)))
    assert_steps_are_as_whole_rows(adapted, prompts_of(6), 3)
    trainer = bd.Trainer(adapted, bd.CrossEntropy("logits"), bd.SGD(lr=0.1))
    trainer.export(tmp_path / "merged.onnx")
    trainer.export(tmp_path / "adapter", format="peft")
    adapted.save(tmp_path / "saved.onnx")
    merged = bd.load(tmp_path / "merged.onnx")
    for model in (merged, with_adapters(merged), bd.load(tmp_path / "saved.onnx"), bd.load(tmp_path / "adapter")):
        assert_steps_are_as_whole_rows(model, prompts_of(6), 3)


@pytest.mark.slow
def test_a_file_that_was_edited_is_run_as_it_is(tmp_path):
    bd.load(write_recorded(tmp_path / "base", "LlamaForCausalLM")).save(tmp_path / "model.onnx")
    file = onnx.load(tmp_path / "model.onnx")
    next(each for each in file.graph.node if each.op_type == "Sigmoid").op_type = "Tanh"
    assert_steps_are_as_whole_rows(bd.load(file), prompts_of(30), 4, FullSequenceRunner)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "GPT2LMHeadModel", "T5ForConditionalGeneration"])
def test_keys_and_values_are_written_in_place_and_nothing_compiles_for_a_token(name, tmp_path):
    generator = generator_for(bd.load(write_recorded(tmp_path, name)))
    assert len(list(generator.tokens(prompts_of(3), 12, Sampling(), ()))) == 12
    engine = generator.runner.memory.engine
    assert len(engine._loaded) == 2
    request, *described = list(engine._loaded)[-1]
    schedule = engine.compiler.compile(
        request, {name: np.zeros(shape, dtype) for name, shape, dtype, _ in described}
    ).schedule
    smallest = min(place.size for (kind, _), place in engine.store.layout.state_tensors.items() if kind == "kv_cache")
    assert max(entry.copied_bytes for entry in schedule.entries) < smallest


@pytest.mark.slow
def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with pytest.raises(bd.ModelError, match="sees later tokens"):
        generator_for(bd.load(write_recorded(tmp_path / "a", "Gemma3ForCausalLM", use_bidirectional_attention=True)))
    masked = bd.load(write_recorded(tmp_path / "b", "BertForMaskedLM"))
    with pytest.raises(bd.ModelError, match="BertForMaskedLM, which writes no text"):
        generator_for(masked)
    masked.save(tmp_path / "masked.onnx")
    with pytest.raises(bd.ModelError, match="depend on later tokens"):
        list(generator_for(bd.load(tmp_path / "masked.onnx"), 12).tokens(prompts_of(3), 2, Sampling(), ()))


@pytest.mark.parametrize(
    ("settings", "tokens", "written", "allowed"),
    [
        ({"no_repeat_ngram_size": 2}, [1, 2, 1, 3, 1], 1, [0, 1, 4]),
        ({"no_repeat_ngram_size": 1}, [1, 2], 1, [0, 3, 4]),
        ({"bad_words_ids": [[0], [4], [1, 2], [2, 3]], "eos_token_id": 4}, [1], 0, [1, 3, 4]),
        ({"min_length": 3, "eos_token_id": [0, 1]}, [1, 1], 1, [2, 3, 4]),
        ({"min_length": 9, "min_new_tokens": 1, "eos_token_id": 0}, [1, 1], 1, [0, 1, 2, 3, 4]),
        ({"forced_bos_token_id": 0}, [2], 0, [0]),
        ({"forced_eos_token_id": 2}, [2, 3, 3, 3], 3, [2]),
        ({"suppress_tokens": [1, 99], "begin_suppress_tokens": [2]}, [2, 3], 0, [0, 3, 4]),
        ({"begin_suppress_tokens": [2], "forced_bos_token_id": 0}, [2, 0], 1, [0, 1, 3, 4]),
    ],
)
def test_settings_forbid_tokens(settings, tokens, written, allowed):
    assert (
        np.flatnonzero(np.isfinite(LogitsProcessors(settings).applied(np.ones(5), tokens, written, 4))).tolist()
        == allowed
    )


def test_repeated_tokens_are_penalized_once():
    scores = LogitsProcessors({"repetition_penalty": 2}).applied(np.array([4.0, -1, 4]), [0, 1, 0], 0, 9)
    assert scores.tolist() == [2, -2, 4]


def test_settings_that_are_not_followed_or_malformed_are_named():
    assert LogitsProcessors({"num_beams": 1, "top_k": 5, "sequence_bias": None}).notes(samples=False) == []
    assert "num_beams = 4, top_k = 5" in LogitsProcessors({"num_beams": 4, "top_k": 5}).notes(samples=True)[0]
    with pytest.raises(bd.ModelError, match="eos_token_id"):
        LogitsProcessors({"eos_token_id": "</s>"})


def test_sampling_follows_the_temperature_and_top_p():
    sampling, scores = Sampling(0.5, 0.8), np.append(np.log([0.1, 0.6, 0.3]) / 2, -np.inf)
    random = sampling.random_for(0)
    shares = np.bincount([sampling.choose(scores, random) for _ in range(2000)], minlength=4) / 2000
    assert shares[0] == shares[3] == 0
    assert shares[1] == pytest.approx(2 / 3, abs=0.04)
    for wrong in ({"temperature": -1}, {"temperature": np.nan}, {"top_p": 0.5}, {"temperature": 1, "top_p": 0}):
        with pytest.raises(bd.InputError):
            Sampling(**wrong)


@pytest.mark.parametrize("bits", [4, pytest.param(8, marks=pytest.mark.slow)])
def test_steps_read_quantized_weights_as_they_lie(bits, tmp_path):
    model = bd.lora(bd.quantize(bd.load(write_recorded(tmp_path, "LlamaForCausalLM")), bits=bits, block=16))
    assert_steps_are_as_whole_rows(model, prompts_of(9, 3), 3, exact=True)
    model.save(tmp_path / "saved.onnx")
    for each in (model, bd.load(tmp_path / "saved.onnx")):
        store = generator_for(each).runner.memory.weights
        assert store.borrow("model.layers.0.mlp.up_proj.weight.codes").size


@pytest.mark.parametrize("has_adapters", [False, True])
def test_generation_in_training_reads_the_weights_in_the_trainers_store(has_adapters, tmp_path):
    folder = write_recorded(tmp_path, "LlamaForCausalLM")
    stored = {name: array.astype(BFLOAT16) for name, array in load_file(f"{folder}/model.safetensors").items()}
    save_file(stored, f"{folder}/model.safetensors")
    model = bd.lora(bd.load(folder)) if has_adapters else bd.load(folder)
    state = parts_of(bd.Trainer(model, bd.CrossEntropy("logits"))).state
    store = generator_for(state.live_model()).runner.memory.weights
    for name in stored:
        assert np.shares_memory(store.read(("weight", name)), state.weight(name)), name
