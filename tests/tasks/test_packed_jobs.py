"""Sequence packing in whole jobs and in a user's loop, and the memory of long rows."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from support.checkpoints import write_recorded
from support.helpers import assert_same, result_of
from support.launching import mpiexec
from support.sample_files import lines
from support.text_models import WORDS, save_tokenizer

LENGTHS = [20, 21, 6, 29, 4, 20, 3, 15, 15, 21, 7, 32, 5, 22, 21, 9, 11, 11, 19, 19, 5, 2, 30, 8]
TEXTS = [" ".join(WORDS[5 + (row + place) % 13] for place in range(length)) for row, length in enumerate(LENGTHS)]
QLORA = "train m a.jsonl --task lm --lora 4 --base-bits 4 --validation 0 --batch-size 8 --steps 6 --lr 1e-2"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer(Path(write_recorded("m", "LlamaForCausalLM", num_hidden_layers=1), "tokenizer.json"))
    lines({"text": text} for text in TEXTS)


def losses_in(result):
    return [entry["loss"] for entry in result["history"]]


def without_packing(batch):
    return {name: array for name, array in batch.items() if name != "packed_length"}


def test_a_users_loop_packs_and_has_the_losses_of_padded_rows_and_of_the_command():
    job = bd.prepare("m", "a.jsonl", task="lm", lora=4, base_bits=4, validation=0)
    packed, padded = (bd.Trainer(job.model, job.loss, bd.SGD(lr=0.1)) for _ in range(2))
    batches = list(job.batches(8))
    assert all(batch["packed_length"].shape == (8,) for batch in batches)
    assert packed.plan(batches[0]).to_json() != padded.plan(without_packing(batches[0])).to_json()
    for batch in batches:
        assert packed.step(batch)["loss"] == pytest.approx(padded.step(without_packing(batch))["loss"], rel=1e-5)
    assert_same(packed.parameters, padded.parameters, atol=1e-6)


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (
            lambda batch: {name: array[..., ::-1] if array.ndim > 1 else array for name, array in batch.items()},
            {},
            "padded on the right",
        ),
        (lambda batch: batch | {"labels": batch["input_ids"]}, {}, "counts labels of padding"),
        (dict, {"outputs": ["model.norm"]}, "inner tensor 'model.norm'"),
        (dict, {"outputs": ["grad:logits"]}, "inner tensor 'grad:logits'"),
    ],
)
def test_a_batch_that_packing_would_change_is_computed_padded_with_a_warning(change, options, reason):
    job = bd.prepare("m", "a.jsonl", task="lm", validation=0)
    trainer, batch = bd.Trainer(job.model, job.loss, **options), change(next(job.batches(8)))
    with pytest.warns(UserWarning, match=reason):
        plan = trainer.plan(batch)
    assert plan.to_json() == trainer.plan(without_packing(batch)).to_json()


def test_a_batch_with_more_tokens_than_it_announces_loses_none():
    job = bd.prepare("m", "a.jsonl", task="lm", lora=4, base_bits=4, validation=0)
    trainer, batch = bd.Trainer(job.model, job.loss), next(job.batches(8))
    expected = trainer.evaluate(batch, ())["loss"]
    assert trainer.evaluate(batch | {"packed_length": np.full(8, 7)}, ())["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.slow
def test_a_packed_qlora_job_is_the_same_alone_in_micro_batches_and_on_sharded_ranks():
    alone = result_of(*QLORA.split(), "-o", "one.onnx", cwd=".")
    in_parts = result_of(*QLORA.split(), "--micro-batches", 3, "-o", "parts.onnx", cwd=".")
    sharding = ["--replicas", "mpi", "--shard-weights", "--micro-batches", 2, "--threads", 1]
    done = mpiexec(2, "-m", "benday", *QLORA.split(), *sharding, "--json", "-o", "two.onnx")
    assert (done.returncode, "packed end to end" in done.stderr, "warning" in done.stderr) == (0, True, False), (
        done.stderr
    )
    for result in (in_parts, json.loads(done.stdout)):
        assert losses_in(result) == pytest.approx(losses_in(alone), rel=1e-5)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", pytest.param("Gemma3ForCausalLM", marks=pytest.mark.slow)])
def test_a_causal_models_memory_is_linear_in_its_tokens(name, is_packed):
    model = bd.lora(bd.load(write_recorded(name, name, num_hidden_layers=2, max_position_embeddings=2**16)))
    trainer = bd.Trainer(model, bd.CrossEntropy("logits", shift=True))

    def bytes_per_token(tokens):
        length = tokens * 3 // 4 if is_packed else tokens
        mask = np.arange(length) < np.array([[length], [tokens - length]] if is_packed else [[length]])
        batch = {"input_ids": mask * 3, "attention_mask": mask * 1, "labels": np.where(mask, 3, -100)}
        batch |= {"packed_length": np.full(2, tokens // 2)} if is_packed else {}
        return trainer.plan(batch).arena_bytes / tokens

    assert bytes_per_token(32_768) < 1.05 * bytes_per_token(2048)
