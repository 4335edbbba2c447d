"""Extractive question answering, from the forms of its data to answers that are spans of the original text."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.data.collation.windows import windows_over
from support.checkpoints import write_recorded
from support.helpers import result_of
from support.sample_files import lines, write_csv
from support.text_models import BAD, GOOD, PLAIN, WORDS, write_tokenizer

SLOW = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_recorded("m", "BertForMaskedLM", pad_token_id=0)  # it has 20 positions
    pair, lowering = "[CLS] $A [SEP] $B:1 [SEP]:1", {"type": "Lowercase"}
    write_tokenizer("m/tokenizer.json", WORDS, WORDS[:5], "[UNK]", "[CLS] $A [SEP]", pair, normalizer=lowering)


def questions(count, seed=0, unanswerable=False):
    """The answer is the words of praise, in contexts that take up to five windows."""
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        before, after = ("  ".join(random.choice(PLAIN[:5] + BAD, random.integers(1, 20))) for _ in range(2))
        answers = [] if unanswerable and number % 3 == 0 else [f"{GOOD[0].title()} {GOOD[1 + number % 2].upper()}"]
        starts = [len(before) + 1] * len(answers)
        context = " ".join([before, *answers, after])
        rows.append({"question": "very", "context": context, "answers": {"text": answers, "answer_start": starts}})
    return rows


def batch_of(data, **options):
    job = bd.prepare("m", data, task="qa", validation=data, **options)
    return job, next(job.batches(1000, held_out=True))


@SLOW
@pytest.mark.parametrize("unanswerable", [False, True])
def test_it_learns_to_answer_with_spans_of_long_contexts(unanswerable):
    lines(questions(150, 0, unanswerable), "a.jsonl")
    lines(new := questions(20, 1, unanswerable), "new.jsonl")
    flags = ["--task", "qa", "--validation", "new.jsonl", "--steps", 500, "--lr", 0.01, "--precision", "float32"]
    result = result_of("train", "m", "a.jsonl", "-o", "tuned", *flags, cwd=".")
    assert result["validation"]["exact_match"] == result["validation"]["f1"] == 1
    bd.export("tuned", "tuned.onnx")
    for model in ("tuned", "tuned.onnx"):
        assert bd.evaluate(model, "new.jsonl") == pytest.approx(result["validation"], abs=1e-4)
        found = bd.predict(model, [{"question": row["question"], "context": row["context"]} for row in new])
        assert found["prediction"] == ["".join(row["answers"]["text"]) for row in new]
        assert found["start"] == [next(iter(row["answers"]["answer_start"]), None) for row in new]
    (answer,) = bd.predict("tuned", [{"question": "very", "context": "the film was dull"}])["prediction"]
    assert bool(answer) != unanswerable


def test_the_labels_point_at_the_answer_in_each_window_that_has_it():
    job, batch = batch_of(questions(30))
    assert len(batch["labels"]) > 45
    for ids, types, (first, last) in zip(batch["input_ids"], batch["token_type_ids"], batch["labels"], strict=True):
        praise = np.flatnonzero(np.isin(ids, [WORDS.index(word) for word in GOOD])).tolist()
        assert [first, last] == (praise if len(praise) == 2 else [0, 0])
        assert types[:4].tolist() == [0, 0, 0, 1]
    trainer = bd.Trainer(job.model, job.loss, outputs=["start_logits", "end_logits"])
    found = trainer.evaluate(batch)
    logits = np.where(batch["attention_mask"], [found["start_logits"], found["end_logits"]], -np.inf).astype(float)
    picked = np.take_along_axis(logits, batch["labels"].T[..., None], 2)[..., 0]
    assert found["loss"] == pytest.approx((np.logaddexp.reduce(logits, 2) - picked).mean(), rel=1e-5)


@pytest.mark.parametrize("capacity", [1, 2, 7, 300])
def test_windows_hold_every_span_up_to_their_overlap(capacity):
    for tokens in (0, 1, capacity, capacity + 1, 3 * capacity + 2):
        windows, overlap = windows_over(tokens, capacity), min(capacity // 2, 128)
        assert max(map(len, windows)) <= capacity
        assert len(windows) == 1 or tokens > capacity
        for first in range(tokens):
            assert any(first in window and min(first + overlap, tokens - 1) in window for window in windows)


def in_other_forms(rows):
    flat = [(row["question"], row["context"], *("".join(map(str, x)) for x in row["answers"].values())) for row in rows]
    write_csv(Path("flat.csv"), ["Question", "Context", "Answer", "answer_start"], flat)
    write_csv(Path("texts.csv"), ["question", "context", "answer"], [row[:3] for row in flat])
    write_csv(Path("json.csv"), list(rows[0]), [(*list(row.values())[:2], json.dumps(row["answers"])) for row in rows])
    paragraphs = [
        {"context": context, "qas": [{"question": question, "id": "a", "is_impossible": not text, "answers": answers}]}
        for question, context, text, start in flat
        for answers in [[{"text": text, "answer_start": int(start) + 3}] if text else []]
    ]
    Path("squad.json").write_text(json.dumps({"version": "v2.0", "data": [{"title": "a", "paragraphs": paragraphs}]}))
    return "flat.csv", "texts.csv", "json.csv", "squad.json"


def test_each_form_of_the_data_gives_the_same_batch():
    rows = questions(6, unanswerable=True)
    for file in in_other_forms(rows):
        np.testing.assert_equal(batch_of(file)[1], batch_of(rows)[1], file)


def test_answer_start_chooses_among_equal_words():
    row = {"question": "very", "context": "fun the fun the fun", "answer": "fun"}
    assert batch_of([row | {"answer_start": 8}])[1]["labels"].tolist() == [[5, 5]]
    assert batch_of([row | {"Answer Start": "1.6E+01"}])[1]["labels"].tolist() == [[7, 7]]
    job, batch = batch_of([row])
    assert batch["labels"].tolist() == [[3, 3]]
    assert any("first occurrence" in note for note in job.notes)


def test_questions_on_one_context_are_held_out_together():
    rows = [row | {"question": word} for row in questions(20) for word in PLAIN[:3]]
    setup = bd.prepare("m", rows, task="qa")._setup
    training, validation = ({*dataset.input_hashes()} for dataset in (setup.training, setup.validation))
    assert validation
    assert training.isdisjoint(validation)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answers": ["superb"]}, "row 1 .*'superb', which is not in the context"),
        ({"answers": [{"answer_start": 0}]}, "without a text"),
        ({"is_impossible": True}, "marked as impossible"),
        ({"answers": []}, "No question .* has an answer"),
        ({"context": ""}, "'context' is empty"),
    ],
)
def test_mistakes_are_refused(changes, message):
    with pytest.raises(bd.InputError, match=message):
        bd.prepare("m", [questions(1)[0] | changes], task="qa")


def test_own_metrics_are_refused_since_one_output_is_half_a_prediction():
    job, _ = batch_of(questions(4))
    with pytest.raises(bd.InputError, match="no predictions for `metrics`"):
        bd.finetune(job, "out", metrics={"own": lambda predictions, labels: 0})
