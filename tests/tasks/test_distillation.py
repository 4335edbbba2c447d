"""Learning from a teacher, with labels and without."""

from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.tasks.jobs.teacher import Teacher
from support import method_cases as cases
from support.decoders import write_decoder
from support.helpers import result_of
from support.internals import engine_of
from support.method_cases import TEMPLATE, TEXTS, rows_of, write_encoder
from support.sample_files import lines

SLOW = pytest.mark.slow
PLAIN_TEXTS = [{"text": text} for text in TEXTS[:8]]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_without_labels_the_teacher_gives_the_classes_and_runs_once(monkeypatch):
    cases.write_files("classify teacher")
    write_encoder("headless", "BertModel")
    job = bd.prepare("headless", PLAIN_TEXTS, teacher="teacher", validation=0)
    batch = next(job.batches(8))
    expected = bd.Runner(bd.load("teacher")).run({name: batch[name] for name in job.model.inputs})["logits"]
    assert job.labels == ["a", "b"]
    np.testing.assert_allclose(batch["teacher"], expected, rtol=1e-4, atol=1e-6)
    monkeypatch.setattr(Teacher, "_run", None)
    again = bd.prepare("headless", PLAIN_TEXTS, teacher="teacher", validation=0)
    np.testing.assert_equal(next(again.batches(8)), batch)


def test_a_teacher_that_does_not_fit_is_refused():
    cases.write_files("classify teacher")
    write_encoder("named", "BertForSequenceClassification", id2label={0: "x", 1: "y"})
    with pytest.raises(bd.ModelError, match="has the classes"):
        bd.prepare("named", PLAIN_TEXTS, teacher="teacher")
    with pytest.raises(bd.InputError, match="'c'"):
        bd.prepare("m", [row | {"label": "c"} for row in PLAIN_TEXTS], teacher="teacher")
    with pytest.raises(bd.InputError, match="is for the task"):
        bd.prepare("m", PLAIN_TEXTS, task="masked-lm", teacher="teacher")
    write_decoder("llama")
    tokenizer = Path(write_decoder("other"), "tokenizer.json")
    tokenizer.write_text(tokenizer.read_text().replace("<open>", "<begin>"))
    with pytest.raises(bd.ModelError, match="must be a causal language model"):
        bd.prepare("llama", PLAIN_TEXTS, task="lm", teacher="teacher")
    with pytest.raises(bd.ModelError, match="another vocabulary"):
        bd.prepare("llama", PLAIN_TEXTS, task="lm", teacher="other")


@SLOW
@pytest.mark.parametrize("model_type", ["llama", "granite", "gpt2", "gemma2"])
@pytest.mark.parametrize("of_job", [{}, {"lora": 2}])
def test_a_language_model_diverges_as_its_whole_logits_say_though_they_never_exist(model_type, of_job):
    classes = 2**15
    write_decoder("m", model_type, vocab_size=classes)
    write_decoder(
        "teacher", model_type, vocab_size=classes + 64, **{"n_layer" if model_type == "gpt2" else "rope_theta": 3}
    )
    texts = [{"text": " ".join(TEXTS[n:] + TEXTS[:n])[: 400 - 9 * n]} for n in range(16)]
    job = bd.prepare("m", texts, task="lm", teacher="teacher", validation=0, max_length=256, **of_job)
    batch = next(job.batches(16))
    inputs = {name: batch[name][:2] for name in job.model.inputs}
    own, target = (bd.Runner(bd.load(name)).run(inputs)["logits"][:, :-1, :classes] for name in ("m", "teacher"))
    own, target = (x - np.log(np.exp(x, dtype=float).sum(-1, keepdims=True)) for x in (own, target))
    expected = (np.exp(target) * (target - own)).sum(-1)[batch["labels"][:2, 1:] >= 0].mean()

    batch["labels"][2:] = -100
    chunked = bd.Trainer(job.model, job.loss)
    assert chunked.plan(batch).applied["ChunkOutputHead"]
    if engine_of(chunked).store.device.is_host:  # a GPU's chunk is half of this batch
        assert chunked.plan(batch).arena_bytes < batch["labels"].size * classes * 4 / 2
    assert chunked.evaluate(batch, outputs=())["loss"] == pytest.approx(expected, rel=1e-3)
    few = {name: array[:2] if len(array) == 16 else array for name, array in batch.items()}
    whole = bd.Trainer(job.model, job.loss, patterns=bd.Patterns("minimal")).gradients(few)
    largest = max(np.abs(gradient).max() for gradient in whole.values())
    if model_type != "gpt2":  # whose dropout differs with the shape
        for name, gradient in chunked.gradients(batch).items():
            np.testing.assert_allclose(gradient, whole[name], atol=1e-4 * largest, err_msg=name)


@SLOW
def test_a_chat_teacher_answers_bare_prompts_and_runs_once_over_them(monkeypatch):
    cases.write_files("chat teacher")
    prompts = [{"prompt": row["prompt"]} for row in rows_of("chat teacher")]
    job = bd.prepare("m", prompts, task="chat", teacher="teacher", validation=0, max_length=48)
    runs, run = [], bd.Runner.run
    monkeypatch.setattr(bd.Runner, "run", lambda *given: runs.append(1) or run(*given))
    losses = []
    bd.finetune(job, "out", steps=30, lr=0.01, callbacks=[lambda step: losses.append(step["loss"])])
    assert len(runs) == 1
    assert losses[-1] < losses[0] / 2


@SLOW
def test_a_checkpoint_belongs_to_its_teacher():
    cases.write_files("chat teacher")
    write_decoder("other", "gemma2", template=TEMPLATE, hidden_size=48, final_logit_softcapping=3.0, rope_theta=7)

    def run(teacher):
        job = bd.prepare("m", "rows.jsonl", task="chat", teacher=teacher, validation=0)
        bd.finetune(job, "out", steps=2, checkpoint="run.safetensors")

    run("teacher")
    with pytest.raises(bd.Error, match="loss"):
        run("other")


@SLOW
@pytest.mark.parametrize("rows", [PLAIN_TEXTS, rows_of("embed")])
def test_an_embedder_learns_the_vectors_of_a_wider_teacher(rows):
    write_encoder("m", "BertModel")
    write_decoder("teacher")
    lines(rows, "rows.jsonl")
    bd.finetune(bd.prepare("teacher", rows_of("embed"), task="embed", validation=0), "embedder", steps=1)
    flags = ["--teacher", "embedder", "--validation", "rows.jsonl", "--steps", 80, "--lr", 0.01]
    validation = result_of("train", "m", "rows.jsonl", "-o", "out", *flags, cwd=".")["validation"]
    assert validation["cosine_with_teacher" if rows is PLAIN_TEXTS else "ndcg_at_10"] > 0.95
    assert Path("out/modules.json").exists()
