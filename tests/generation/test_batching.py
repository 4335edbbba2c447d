"""Prompts that share steps, and what generation rounds."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file, save_file

import benday as bd
from benday.api.trainer import parts_of
from benday.generation import kv_cache
from benday.generation.cache_memory import CacheMemory, CacheSizes
from benday.generation.generator import Generator
from benday.generation.sampling import Sampling
from benday.ir.types import BFLOAT16
from benday.models.adapters import TokenRows
from benday.models.generation_record import KEY
from benday.runtime.engine import Engine
from benday.runtime.machine import Machine
from support.checkpoints import VOCABULARY, random_for, write_recorded
from support.gguf_files import BLOCK_TYPES, lora_on_gguf, token_batch, write_twins

SLOW = pytest.mark.slow
END = 5


def generator_for(model, exact=False, machine=None):
    return Generator(model, {"decoder_start_token_id": 2}, lambda: None, machine or Machine(), exact=exact)


def prompts_of(*lengths):
    return [random_for(f"prompt {each}").integers(3, VOCABULARY, each).tolist() for each in lengths]


def in_bfloat16(folder, name="LlamaForCausalLM", change=lambda name, array: array):
    path = f"{write_recorded(folder, name)}/model.safetensors"
    save_file({name: change(name, array).astype(BFLOAT16) for name, array in load_file(path).items()}, path)
    return bd.load(folder)


def with_random_adapters(model):
    adapted = bd.lora(model, rank=4)
    for name in adapted.parameters:
        adapted.arrays[name] = random_for(name).normal(0, 0.03, adapted.arrays[name].shape).astype(np.float32)
    return adapted


def in_4_bits(folder):
    return bd.quantize(bd.load(write_twins(folder)[1]), bits=4)


def logits_seen(generator, prompts, new_tokens, ends=(), sampling=None):
    """Return, for each prompt, the logits from which its tokens were chosen."""
    seen, found, applied = [], [[] for _ in prompts], generator.processors.applied
    generator.processors.applied = lambda logits, *others: seen.append(logits) or logits
    for number, _ in generator.tokens(prompts, new_tokens, sampling or Sampling(), ends):
        found[number].append(seen[-1])
    generator.processors.applied = applied
    return list(map(np.array, found))


def fed_logits(generator, prompt, tokens=(4, 9, 6)):
    runner = generator.runner
    runner.reserve([prompt], len(tokens) + 1)
    first = runner.prefill(0, prompt, 2 if runner.has_encoder else None)
    return np.array([first, *(runner.decode({0: token})[0] for token in tokens)])


def cache_types(generator):
    places = generator.runner.memory.engine.store.layout.state_tensors
    return {place.dtype.name for (_, name), place in places.items() if name.endswith((".keys", ".values"))}


@pytest.fixture
def steps(monkeypatch):
    """The shape of the ids of each step."""
    shapes, run = [], Engine.run

    def recording(engine, entry_point, batch, *others):
        shapes.append(np.shape(batch.get("step_ids")))
        return run(engine, entry_point, batch, *others)

    monkeypatch.setattr(Engine, "run", recording)
    return shapes


MODELS = {
    "bfloat16": in_bfloat16,
    "4 bits and LoRA": lambda folder: with_random_adapters(in_4_bits(folder)),
    "T5": lambda folder: in_bfloat16(folder, "T5ForConditionalGeneration"),
    "GPT-2": lambda folder: bd.load(write_recorded(folder, "GPT2LMHeadModel")),
}


@pytest.mark.parametrize("name", ["bfloat16", *(pytest.param(name, marks=SLOW) for name in list(MODELS)[1:])])
def test_a_prompt_has_the_same_logits_as_alone_to_the_last_bit(name, tmp_path, monkeypatch, steps):
    """Eleven prompts take turns in four rows, some are equal, and the batch shrinks at the end."""
    monkeypatch.setattr(kv_cache, "BATCH_SIZES", (1, 4))
    monkeypatch.setattr(kv_cache, "COMPILE_MULTIPLIES", 0)
    model, prompts = MODELS[name](tmp_path), prompts_of(1, 9, 9, 2, 3, 9, 4, 5, 6, 7, 2)
    generator, sampling = generator_for(model), Sampling(temperature=3)
    ends = range(0, model.pretrained.config["vocab_size"], 3)
    together = logits_seen(generator, prompts, 6, ends, sampling)
    assert len(set(map(len, together))) > 2 and (4, 1) in steps
    for number, (prompt, logits) in enumerate(zip(prompts, together, strict=True)):
        random = sampling.random_for(number)
        tokens = [sampling.choose(own, random) for own in logits]
        np.testing.assert_array_equal(logits, fed_logits(generator, prompt, tokens[:-1]))


def test_an_answer_that_ends_gives_its_row_to_the_next_prompt(tmp_path, monkeypatch, steps):
    monkeypatch.setattr(kv_cache, "BATCH_SIZES", (1, 4))
    generator = generator_for(in_bfloat16(tmp_path))

    def ending_early_but_for_the_first(logits, tokens, written, most):
        return np.eye(VOCABULARY)[END if written == 1 and len(tokens) <= 10 else END + 1]

    generator.processors.applied = ending_early_but_for_the_first
    order = [number for number, _ in generator.tokens(prompts_of(*range(10, 0, -1)), 5, Sampling(), [END])]
    assert order == [0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 6, 0, 4, 5, 6, 7, 8, 9, 0, 7, 8, 9, 0]
    assert steps.count((4, 1)) == 4  # as many as the long answer alone needs

    steps.clear()
    assert len(list(generator.tokens(prompts_of(20, 20, 20, 20), 2, Sampling(), [END]))) == 8
    assert steps == [(1, 32), (4, 1)]  # equal prompts are read once


def test_only_a_model_of_16_bits_has_a_cache_of_16_bits_which_cannot_overflow(tmp_path):
    def with_huge_values(name, array):
        return array * (2.0**40 if "v_proj" in name else 2.0**-40 if "o_proj" in name else 1)

    (prompt,), model = prompts_of(35), in_bfloat16(tmp_path / "narrow", change=with_huge_values)
    usual, exact = generator_for(model), generator_for(model, exact=True)
    wide = generator_for(bd.load(write_recorded(tmp_path / "wide", "LlamaForCausalLM")))
    found, expected, _ = (fed_logits(each, prompt) for each in (usual, exact, wide))
    assert [cache_types(each) for each in (usual, exact, wide)] == [{"int16"}, {"float32"}, {"float32"}]
    assert 0 < np.abs(found - expected).max() < 2e-4 * np.abs(expected).max()


@SLOW
def test_attention_from_plain_ops_gives_the_kernels_logits(tmp_path):
    model, (prompt,) = in_bfloat16(tmp_path, "MistralForCausalLM"), prompts_of(35)
    found, plain = fed_logits(generator_for(model), prompt), generator_for(model)
    backend = plain.runner.memory._backend
    plain.runner.memory._backend = replace(backend, target=replace(backend.target, key_panel=0))
    np.testing.assert_allclose(found, fed_logits(plain, prompt), atol=1e-4)
    assert "attend_to_cache" not in "".join(plain.runner.memory.engine._last[1].executable.sources)


@pytest.mark.parametrize("weight", ["k_proj", "v_proj"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_keys_and_values_that_are_not_finite_stop_generation(weight, value, tmp_path):
    def spoiled(name, array):
        return np.where(np.arange(array.size).reshape(array.shape) == 3, value, array) if weight in name else array

    with pytest.raises(bd.NonFiniteError):
        list(generator_for(in_bfloat16(tmp_path, change=spoiled)).tokens(prompts_of(3), 1, Sampling(), ()))


def assert_near_but_rounded(found, expected):
    assert 1e-4 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 0.03


def test_a_quantized_model_rounds_its_activations_and_its_tied_head(tmp_path):
    model, (prompt,) = in_4_bits(tmp_path), prompts_of(7)
    ids = np.array([[*prompt, 4, 9, 6]])
    whole = bd.Runner(model).run({"input_ids": ids, "attention_mask": np.ones_like(ids)})["logits"][0, -4:]
    generator = generator_for(model)
    assert_near_but_rounded(fed_logits(generator, prompt), whole)
    assert generator.runner.memory.weights.borrow("lm_head.weight.codes").size == 288 * 256
    assert "lm_head.weight.codes" not in model.arrays


@SLOW
def test_a_quantized_head_keeps_the_rows_of_trained_tokens(tmp_path):
    changes = random_for("rows").normal(0, 0.1, (2, 256)).astype(np.float32)
    model = bd.lora(in_4_bits(tmp_path)).with_token_rows([TokenRows("model.embed_tokens.weight", [4, 8], changes)])
    usual, exact = generator_for(model), generator_for(model, exact=True)
    assert_near_but_rounded(*(fed_logits(each, prompts_of(7)[0]) for each in (usual, exact)))
    assert usual.runner.memory.weights.borrow("lm_head.weight.codes").size


def test_a_memory_limit_bounds_the_rows(tmp_path):
    model, prompts = in_bfloat16(tmp_path), prompts_of(*range(1, 17))
    row_bytes = generator_for(model).runner.memory.bytes_for(CacheSizes(1, 128))
    for rows_that_fit, rows in ((3, 1), (12, 4), (100, 16)):
        runner = generator_for(model, machine=Machine(memory_limit=rows_that_fit * row_bytes)).runner
        assert runner.reserve(prompts, 5) == rows
    with pytest.raises(bd.MemoryLimitError, match="max_new_tokens"):
        generator_for(model, machine=Machine(memory_limit=3 * row_bytes)).runner.reserve(prompts, 1000)


@pytest.mark.parametrize("name", ["bfloat16", pytest.param("T5", marks=SLOW)])
def test_the_error_names_a_limit_that_works_even_if_fewer_rows_must_share_a_step(name, tmp_path, monkeypatch):
    model, prompts = MODELS[name](tmp_path), prompts_of(1, 2, 3, 4)

    def tokens(limit):
        return sorted(generator_for(model, machine=Machine(memory_limit=limit)).tokens(prompts, 2, Sampling(), ()))

    with pytest.raises(bd.MemoryLimitError, match="Set it to that") as caught:
        tokens(1)
    monkeypatch.setattr(CacheMemory, "available_bytes", lambda _: 1 << 30)  # as if all but the cache were small
    assert tokens(caught.value.minimum_bytes) == tokens(None)


@SLOW
def test_a_conversation_goes_on_after_a_prompt_beyond_the_memory_limit(tmp_path):
    model, (prompt,) = in_bfloat16(tmp_path), prompts_of(7)
    generator = Generator(model, {}, lambda: None, Machine(memory_limit="100KiB"), keeps_cache=True)
    before = fed_logits(generator, prompt)
    with pytest.raises(bd.MemoryLimitError, match="Set it to that"):
        generator.runner.reserve([prompt], 1000)
    np.testing.assert_array_equal(fed_logits(generator, prompt), before)


@SLOW
def test_each_type_of_gguf_is_multiplied_in_integers(tmp_path):
    quantized, floats = map(bd.load, write_twins(tmp_path, BLOCK_TYPES))
    generator, (prompt,) = generator_for(quantized), prompts_of(7)
    assert_near_but_rounded(fed_logits(generator, prompt), fed_logits(generator_for(floats), prompt))
    sources = "".join(generator.runner.memory.engine._last[1].executable.sources)
    assert all(f"multiply_int8_gguf_{name.lower()}(" in sources for name in BLOCK_TYPES)


@SLOW
def test_a_file_is_rounded_only_if_its_record_allows_that(tmp_path):
    model, (prompt,) = in_4_bits(tmp_path), prompts_of(7)
    model.save(tmp_path / "model.onnx")
    file = onnx.load(tmp_path / "model.onnx")
    usual, exact = (fed_logits(generator_for(model, is_exact), prompt) for is_exact in (False, True))
    np.testing.assert_allclose(fed_logits(generator_for(bd.load(file)), prompt), usual, atol=1e-6)
    (entry,) = (each for each in file.metadata_props if each.key == KEY)
    entry.value = json.dumps({key: value for key, value in json.loads(entry.value).items() if key != "may_round"})
    np.testing.assert_allclose(fed_logits(generator_for(bd.load(file)), prompt), exact, atol=1e-6)


@SLOW
def test_a_generator_over_a_trainers_store_follows_its_steps():
    """Reward tuning samples from the live adapters between steps, with one generator."""
    trainer, (prompt,) = bd.Trainer(lora_on_gguf(), bd.CrossEntropy("logits"), bd.SGD(lr=1)), prompts_of(7)
    live = generator_for(parts_of(trainer).state.live_model())
    before = fed_logits(live, prompt)
    trainer.step(token_batch())
    after = fed_logits(live, prompt)
    assert np.abs(after - before).max() > 0.01
    np.testing.assert_array_equal(after, fed_logits(generator_for(parts_of(trainer).state.live_model()), prompt))


@SLOW
def test_rows_take_turns_on_a_card(card, tmp_path, monkeypatch):
    monkeypatch.setattr(kv_cache, "BATCH_SIZES", (1, 4))
    model, prompts = bd.load(write_recorded(tmp_path, "MistralForCausalLM")), prompts_of(9, 9, 2, 3, 6)
    found, expected = (logits_seen(generator_for(model, machine=Machine(on)), prompts, 3) for on in ("cuda", "cpu"))
    np.testing.assert_allclose(found, expected, atol=1e-4)
