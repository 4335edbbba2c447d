"""The validation set is apart from the training set, fits the stated memory, and chooses no step by luck."""

import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.runtime.engine import Engine
from support.checkpoints import write_recorded
from support.helpers import command, normal, parse, perceptron
from support.sample_files import image_model, lines, measurements, write_csv
from support.text_models import WORDS, save_tokenizer, transformer

PHRASES = [" ".join(words) for words in itertools.product(WORDS[5:13], repeat=2)]
TEMPLATE = "{% for m in messages %}{{ m.content }} [SEP] {% endfor %}"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer("tokenizer.json")
    transformer().save("encoder.onnx")


def decoder():
    save_tokenizer(Path(write_recorded("decoder", "LlamaForCausalLM"), "tokenizer.json"))
    Path("decoder/tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, "eos_token": "[SEP]"}))
    return "decoder"


def sides(job, key):
    """The `key` of each training row, and of each validation row."""
    return ([key(batch) for batch in job.batches(1, held_out=held_out)] for held_out in (False, True))


def first_tokens(count):
    return lambda batch: tuple(batch["input_ids"][0, :count].tolist())


def test_copies_of_a_row_stay_on_one_side_whatever_their_labels():
    rows = [[*normal(5, seed=number % 40), number % 3] for number in range(200)]
    job = bd.prepare(perceptron(), write_csv(Path("a.csv"), [*"abcde", "label"], rows))
    training, validation = sides(job, lambda batch: batch["x"].tobytes())
    assert (len(training), len(validation), len(set(validation))) == (180, 20, 4)
    assert not set(training) & set(validation)


@pytest.mark.parametrize(
    ("task", "first", "second"),
    [
        ("classify", "text", "unread"),
        ("classify", "text", "text_pair"),
        ("embed", "anchor", "positive"),
        ("chat", "prompt", "completion"),
    ],
)
def test_rows_that_share_a_text_query_anchor_or_prompt_stay_on_one_side(task, first, second):
    rows = [{first: PHRASES[number % 20], second: f"fun {PHRASES[number]}"} for number in range(60)]
    if task == "classify":
        rows = [row | {"label": number % 2} for number, row in enumerate(rows)]
    job = bd.prepare(decoder() if task == "chat" else "encoder.onnx", lines(rows), task=task)
    training, validation = sides(job, first_tokens(2 if task == "chat" else 3))
    assert (len(training), len(validation)) == (54, 6)
    assert not set(training) & set(validation)


def test_a_pair_and_its_mirror_image_stay_on_one_side():
    pairs = list(zip(PHRASES[:30], PHRASES[30:60], strict=True))
    rows = [{"anchor": first, "positive": second} for first, second in pairs + [pair[::-1] for pair in pairs]]
    job = bd.prepare("encoder.onnx", lines(rows), task="embed")
    training, validation = sides(job, lambda batch: frozenset(map(bytes, batch["input_ids"])))
    assert len(validation) == 6 and not set(training) & set(validation)


def test_copies_of_an_image_stay_on_one_side(photos):
    for path in [*photos.glob("*/[0-9]*")]:
        shutil.copy(path, path.with_stem(f"copy of {path.stem}"))
    training, validation = sides(bd.prepare(image_model(), photos, image_size=8), lambda batch: batch["x"].tobytes())
    assert len(validation) == 8 and not set(training) & set(validation)


def test_many_answers_to_one_prompt_still_have_a_validation_set():
    rows = [{"prompt": "the", "completion": PHRASES[number % 20]} for number in range(40)]
    training, validation = sides(bd.prepare(decoder(), lines(rows), task="chat"), first_tokens(4))
    assert len(validation) == 4 and not set(training) & set(validation)


def test_a_few_distinct_rows_are_all_trained_on():
    job = bd.prepare("encoder.onnx", lines({"text": PHRASES[number % 4], "label": number % 2} for number in range(99)))
    assert [len(side) for side in sides(job, first_tokens(3))] == [99, 0]
    assert any("Only 4 of the 99 rows" in note for note in job.notes)


@pytest.mark.parametrize("features", [3, 5])
def test_a_table_of_a_few_categories_is_all_trained_on(features):
    generator = np.random.default_rng(0)
    rows = np.zeros((1000, 6), int)
    rows[:, :features] = generator.integers(2, size=(1000, features))
    rows[:, 5] = rows[:, 0] ^ (generator.random(1000) < 0.1)
    job = bd.prepare(perceptron(), write_csv(Path("a.csv"), [*"abcde", "label"], rows))
    assert [len(batch["x"]) for batch in job.batches(2000)] == [1000]


def test_a_validation_file_that_repeats_training_rows_is_named():
    rows = [{"text": text, "label": number % 2} for number, text in enumerate(PHRASES)]
    job = bd.prepare("encoder.onnx", lines(rows[:30]), validation=lines(rows[27:40], "b.jsonl"))
    assert any(note.startswith("3 of the 13 rows of 'b.jsonl'") for note in job.notes)


def test_embed_uses_every_row_and_masks_every_known_positive():
    pairs = [(PHRASES[number // 2], PHRASES[40 + number % 7]) for number in range(40)]
    job = bd.prepare("encoder.onnx", lines({"anchor": a, "positive": p} for a, p in pairs), task="embed", validation=0)
    trainer, seen = bd.Trainer(job.model, job.loss), []
    for batch in job.batches(4):
        texts = [" ".join(WORDS[token] for token in ids[1:3]) for ids in batch["input_ids"]]
        seen += zip(texts[::2], texts[1::2], strict=True)
        results = trainer.evaluate(batch)
        vectors = results["sentence_embedding"].astype(float)
        logits = 20 * vectors[::2] @ vectors[1::2].T
        for row, column in itertools.permutations(range(4), 2):
            if (texts[2 * row], texts[2 * column + 1]) in pairs:
                logits[row, column] = -np.inf
        expected = np.mean(np.logaddexp.reduce(logits, axis=1) - logits.diagonal())
        assert results["loss"] == pytest.approx(expected, rel=1e-4, abs=1e-5)
    assert sorted(seen) == sorted(pairs)


def test_a_rows_masked_tokens_follow_the_epoch_and_not_the_batch():
    rows = [{"text": f"{first} {second} {first}"} for first, second in itertools.pairwise(PHRASES)]
    job = bd.prepare("encoder.onnx", lines(rows), task="masked-lm", validation=0)

    def masked(size, epoch):
        return sorted(bytes(row) for batch in job.batches(size, epoch=epoch) for row in batch["input_ids"])

    assert masked(3, 0) == masked(16, 0) != masked(16, 1)


@pytest.mark.parametrize(("rows_made_wrong", "best_step"), [(0, 2), (2, 2), (8, 1)])
def test_an_earlier_step_is_kept_only_if_it_is_better_beyond_noise(rows_made_wrong, best_step, monkeypatch):
    """The first step classifies all 32 rows rightly, and the second moves the boundary past some of them."""
    rows = [[x, int(x > 0)] for x in np.arange(-15.5, 16)]
    data = write_csv(Path("a.csv"), ["x", "label"], rows)
    text = "(float[n,1] x) => (float[n,2] logits) { logits = Gemm(x, w, b) }"
    model = parse(text, w=np.float32([[0, 1]]), b=np.zeros(2, "f"))
    step, biases = bd.Trainer.step, iter([0, -rows_made_wrong - 0.1])

    def scripted(trainer, batch):
        results = step(trainer, batch)
        trainer.parameters["w"] = [[0, 1]]
        trainer.parameters["b"] = [0, next(biases)]
        return results

    monkeypatch.setattr(bd.Trainer, "step", scripted)
    result = bd.finetune(bd.prepare(model, data, validation=data), "out.onnx", epochs=2)
    assert result["best_step"] == best_step
    assert result["chosen_on_validation"] == (["step"] if best_step == 1 else [])
    accuracy = 1 if best_step == 1 else 1 - rows_made_wrong / 32
    assert result["validation"]["accuracy"] == bd.evaluate("out.onnx", data)["accuracy"] == accuracy


def test_a_bias_that_was_fitted_on_the_validation_set_is_reported():
    data, _ = measurements(Path("a.csv"), lambda x: np.digitize(x[:, 0], [0.9, 1.4]))
    result = bd.finetune(bd.prepare(perceptron(), data), "out.onnx", steps=5)
    assert result["chosen_on_validation"] == ["bias"]
    perceptron().save("m.onnx")
    assert "used to choose the classifier's bias" in command("train", "m.onnx", data, "--steps", 5).stdout


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_language_model_is_validated_in_the_stated_memory_without_its_logits(micro_batches, monkeypatch):
    vocabulary, shape = 3000, (4, 401)
    text = f"(int64[n,401] input_ids) => (float[n,401,{vocabulary}] logits) {{ e = Gather(table, input_ids) h = Tanh(e)"
    table = normal(vocabulary, 16)
    bd.load(parse(f"{text} t = Transpose(table) logits = MatMul(h, t) }}", table=table)).save("lm.onnx")
    ids = np.random.default_rng(0).integers(vocabulary, size=shape).repeat(2, axis=1)[:, :401]
    np.savez("ids.npz", input_ids=ids)
    run, used = Engine.run, []

    def measured(engine, *arguments):
        results = run(engine, *arguments)
        used.append(engine.arena.size + sum(array.nbytes for array in results.values()))
        return results

    monkeypatch.setattr(Engine, "run", measured)
    line = f"train lm.onnx ids.npz --task lm --validation ids.npz --steps 1 --micro-batches {micro_batches} --json"
    done = command(*line.split())
    stated = float(re.search(r"steps, in ([\d.]+) MiB", done.stderr)[1]) * 2**20
    assert max(used) <= stated < 0.5 * 4 * vocabulary * ids.size

    logits = (np.tanh(table[ids].astype(float)) @ table.T)[:, :-1]
    losses = np.logaddexp.reduce(logits, axis=2) - np.take_along_axis(logits, ids[:, 1:, None], 2)[..., 0]
    before = json.loads(done.stdout)["validation_before"]
    assert before["loss"] == pytest.approx(losses.mean(), rel=1e-5)
    assert 0.2 < before["accuracy"] == pytest.approx(np.mean(logits.argmax(2) == ids[:, 1:]))


def test_packed_rows_are_validated_as_padded_ones():
    rows = [{"text": " ".join(PHRASES[: 1 + number % 5])} for number in range(9)]
    data = lines(rows)
    job = bd.prepare(decoder(), data, task="lm", validation=data)
    before = bd.finetune(job, "out.onnx", steps=1)["validation_before"]
    (batch,) = job.batches(9, held_out=True)
    results = bd.Trainer(job.model, job.loss).evaluate(batch)
    labels = batch["labels"][:, 1:]
    assert before["loss"] == pytest.approx(results["loss"], rel=1e-5)
    assert before["accuracy"] == np.mean((results["logits"][:, :-1].argmax(2) == labels)[labels >= 0])
