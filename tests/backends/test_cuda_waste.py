"""What a step on a card leaves out or shares, each against the CPU, and each on against off."""

from contextlib import nullcontext

import numpy as np
import pytest

import benday as bd
from benday.backends.cuda import streaming
from benday.backends.cuda.device import RESERVED_BYTES
from benday.backends.cuda.driver import find_card
from benday.backends.cuda.library import ROW_ALIGNMENT, TYPE_CODES, layouts_in
from support.checkpoints import MISTRAL_7B, write_blank_llama
from support.cuda.checks import (
    assert_as_on_cpu,
    assert_compiles,
    calls_of,
    grids_of,
    small_products_in_the_library,
    with_target,
)
from support.gguf_files import BLOCK_TYPES, token_batch, write_gguf
from support.helpers import assert_same, deep_perceptron, labelled, normal, perceptron, tied_model
from support.text_models import checkpoint

pytestmark = pytest.mark.usefixtures("card")
SLOW, LOSS = pytest.mark.slow, bd.CrossEntropy("logits")
SMOLLM2 = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
SMOLLM2 |= {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
LLAMA_8B = MISTRAL_7B | {"vocab_size": 128256}


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def two_steps(model, batch, device, loss=LOSS, **options):
    trainer = bd.Trainer(model, loss, bd.SGD(lr=0.1), device=device, **options)
    losses = np.array([trainer.step(batch)["loss"] for _ in range(2)])
    return {"losses": losses} | {name: trainer.parameters[name] for name in trainer.trainable}


def tokens(rows, length, words=20):
    ids = np.random.default_rng(0).integers(4, words, size=(rows, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "labels": np.roll(ids, -1, 1)}


@SLOW
@pytest.mark.parametrize(
    ("options", "tolerance"), [({}, 2e-5), ({"precision": "bfloat16", "micro_batches": 2, "clip_norm": 1}, 2e-2)]
)
@pytest.mark.sweep
def test_kernels_that_share_a_launch_give_the_same_bits(options, tolerance):
    model, batch = bd.lora(bd.load(checkpoint("LlamaForCausalLM")), rank=4), tokens(4, 12)
    with with_target(fewest_kernels_to_join=1):
        (joined,) = assert_as_on_cpu(lambda device: two_steps(model, batch, device, **options), tolerance)[:1]
        found = two_steps(model, batch, "cuda", **options)
    with with_target(fewest_kernels_to_join=10**9):
        assert_same(two_steps(model, batch, "cuda", **options), found)
    assert len(grids_of(joined)) < 0.7 * len(calls_of(joined))
    assert_compiles([joined])


def test_a_bad_batch_stops_the_kernels_that_share_a_launch():
    with with_target(fewest_kernels_to_join=1):
        trainer = bd.Trainer(perceptron(), LOSS, device="cuda")
        image, before = trainer.plan(labelled())._executable, dict(trainer.parameters)
        with pytest.raises(bd.InputError):
            trainer.step(labelled() | {"labels": np.full(6, 9)})
    assert len(grids_of(image)) < len(calls_of(image))
    assert_same(dict(trainer.parameters), before)


def library_calls(image):
    return [(call, layouts_in(call.library_words)) for call in calls_of(image) if call.library_words]


def assert_library_is_fed_well(image):
    """Every matrix and each of its rows starts at a multiple of 16 bytes."""
    sizes = {code: dtype.itemsize for dtype, code in TYPE_CODES.items()}
    assert library_calls(image)
    for call, layouts in library_calls(image):
        assert not any(address % ROW_ALIGNMENT for address in call.addresses[:4])
        assert not any(layout.leading * sizes[layout.type_code] % ROW_ALIGNMENT for layout in layouts)


@SLOW
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 2e-5), ({"precision": "bfloat16"}, 2e-2), ({"precision": "bfloat16", "frozen": ["table"]}, 2e-2)],
)
def test_a_head_with_an_odd_vocabulary_is_padded_and_summed_by_the_library(options, tolerance):
    model, ids = tied_model(41, 16), np.arange(3 * 30).reshape(3, 30) % 41
    batch, plans = {"ids": ids, "labels": np.where(ids % 7, ids, -100)}, []

    def work(device):
        trainer = bd.Trainer(model, LOSS, bd.SGD(lr=1), device=device, outputs=["grad:table"], **options)
        plans.append(trainer.plan(batch))
        return trainer.step(batch) | dict(trainer.parameters)

    with small_products_in_the_library(fewest_head_logits=1, fewest_head_chunk_rows=8, most_head_chunk_rows=16):
        image = assert_as_on_cpu(work, tolerance)[0]
    assert plans[-1].applied["ChunkOutputHead"]
    assert_library_is_fed_well(image)
    assert any(len(layouts) == 4 for _, layouts in library_calls(image))  # with a matrix to add to


@SLOW
def test_a_frozen_weight_is_rounded_once_and_again_when_it_is_replaced():
    batch, options = labelled(rows=40, inputs=16), {"precision": "bfloat16", "frozen": ["first.*"]}

    def work(device):
        trainer = bd.Trainer(perceptron(inputs=16, hidden=24), LOSS, bd.SGD(lr=0.1), device=device, **options)
        first = trainer.step(batch)["loss"]
        trainer.parameters["first.weight"] = weight = normal(16, 24, seed=5)
        assert np.array_equal(trainer.parameters["first.weight"], weight)
        return {"first": first} | trainer.step(batch) | dict(trainer.parameters)

    with small_products_in_the_library():
        image = assert_as_on_cpu(work, 2e-2)[0]
    assert {each.name for each in image.borrowed.values() if each.rounded_to} == {"first.weight"}


@SLOW
def test_smollm2s_lora_step_has_few_launches_and_casts_no_frozen_matrix(emulated):
    model = bd.lora(bd.load(write_blank_llama("m", SMOLLM2, "F32")), rank=8)
    image = bd.Trainer(model, LOSS, device="cuda", precision="bfloat16").plan(tokens(8, 512))._executable
    assert len(grids_of(image)) <= 1200
    assert_library_is_fed_well(image)
    as_stored = {each.name for each in image.borrowed.values() if not each.rounded_to}
    assert {name for name in as_stored if "norm" not in name} == {"model.embed_tokens.weight"}  # for its lookup


@SLOW
@pytest.mark.parametrize(
    ("types", "options", "tolerance"),
    [(BLOCK_TYPES, {}, 5e-5), (BLOCK_TYPES[:2], {"precision": "bfloat16"}, 2e-2)],
    ids=["all types", "bfloat16"],
)
@pytest.mark.sweep
def test_a_product_decodes_ggufs_blocks(types, options, tolerance):
    write_gguf("m.gguf", types)
    model, batch = bd.lora(bd.load("m.gguf"), rank=4), {name: each[:1] for name, each in token_batch().items()}
    images = assert_as_on_cpu(lambda device: two_steps(model, batch, device, **options), tolerance)
    for name in types:
        assert any(f"run_of_{name.lower()}," in source for source in images[0].sources), name
    assert_compiles(images)


@pytest.mark.parametrize(("bits", "block"), [(4, 32), pytest.param(8, 16, marks=SLOW), pytest.param(4, 64, marks=SLOW)])
def test_a_product_decodes_blocks_of_four_or_eight_bits(bits, block):
    model = bd.lora(bd.quantize(perceptron(inputs=128, hidden=192, classes=37), bits=bits, block=block), rank=2)
    batch = labelled(rows=19, inputs=128, classes=37)
    images = assert_as_on_cpu(lambda device: two_steps(model, batch, device), 1e-4)
    assert any(f"nbits_run<{bits}>" in source for source in images[0].sources)
    assert bd.Trainer(model, LOSS, device="cuda").plan(batch).arena_bytes < 128 * 192 * 4


@pytest.fixture
def small_windows(monkeypatch, fresh_executables):
    monkeypatch.setattr(streaming, "WINDOW_BYTES", 20_000)
    monkeypatch.setattr(streaming, "SMALLEST_STREAMED", 2000)


@pytest.mark.parametrize(
    ("options", "in_library"),
    [
        ({}, False),
        pytest.param({"precision": "bfloat16"}, True, marks=SLOW),
        pytest.param({"micro_batches": 2}, True, marks=SLOW),
        pytest.param({"offload": "."}, False, marks=SLOW),
    ],
)
def test_streamed_weights_give_the_same_bits(options, in_library, small_windows):
    model, batch = bd.lora(deep_perceptron(width=64, layers=12), rank=2), labelled(rows=8)

    def results(trainer):
        found = {"series": trainer.steps([batch, batch])["loss"], "evaluated": trainer.evaluate(batch)["loss"]}
        return found | trainer.step(batch) | dict(trainer.parameters)

    with small_products_in_the_library() if in_library else nullcontext():
        resident = bd.Trainer(model, LOSS, device="cuda", **options)
        plan = resident.plan(batch)
        limit = plan.total_bytes - plan._executable.streamable_bytes
        streamed = bd.Trainer(model, LOSS, device="cuda", memory_limit=limit, **options)
        assert streamed.plan(batch).streams and not plan.streams
        assert_same(results(streamed), results(resident))


@SLOW
def test_weights_stream_by_themselves_when_the_card_is_too_small(emulated, small_windows):
    model, batch = bd.lora(deep_perceptron(width=64, layers=12), rank=2), labelled(rows=8)
    expected, trainer = two_steps(model, batch, "cpu"), bd.Trainer(model, LOSS, bd.SGD(lr=0.1), device="cuda")
    before, weight_bytes = emulated.used_bytes, 11 * 64 * 64 * 4
    emulated.memory_bytes = before + RESERVED_BYTES + weight_bytes * 3 // 4
    np.testing.assert_allclose([trainer.step(batch)["loss"] for _ in range(2)], expected["losses"], rtol=1e-5)
    assert emulated.used_bytes - before < weight_bytes


@SLOW
def test_eight_billion_weights_have_a_plan_for_a_card_of_4_gb(emulated):
    model, limit = bd.lora(bd.load(write_blank_llama("m", LLAMA_8B, "BF16")), rank=8), 4 * 10**9 - RESERVED_BYTES
    plan = bd.Trainer(model, LOSS, device="cuda", precision="bfloat16", memory_limit=limit).plan(tokens(1, 512))
    assert plan.total_bytes <= limit and plan.streamed_bytes > 14 * 10**9


@SLOW
def test_a_full_sized_step_in_16_bits_agrees_with_float32_and_the_library_takes_it_all(card):
    if card:
        pytest.skip("It would take hours in emulation.")
    model, batch = tied_model(50257, 768), {"ids": np.arange(4096).reshape(8, 512) * 12}
    batch["labels"], real = batch["ids"] + 1, find_card(None, 0)
    found, expected = (
        bd.Trainer(model, LOSS, device="cuda", precision=precision).gradients(batch)["table"]
        for precision in (real.low_precision, "float32")
    )
    assert np.linalg.norm(found - expected) < 2e-2 * np.linalg.norm(expected)
    assert not real.library_refusals
