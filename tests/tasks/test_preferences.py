"""DPO and KTO: their data, their reference model and their results."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.loop.callbacks import checkpointing
from benday.tasks.validation import log_probabilities
from support import method_cases as cases
from support.helpers import result_of
from support.method_cases import ROWS, TEXTS, rows_of, says
from support.sample_files import write_csv

SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cases.write_files("dpo")


def first_batch(rows, task="dpo", **options):
    return next(bd.prepare("m", rows, task=task, validation=0, **options).batches(ROWS))


def test_every_form_of_a_pair_gives_the_same_batch():
    rows, turn = rows_of("dpo"), {"user": "human", "assistant": "gpt"}
    strings = [{name: messages[0]["content"] for name, messages in row.items()} for row in rows]
    of_sharegpt = [
        {name: {"from": turn[own[0]["role"]], "value": own[0]["content"]} for name, own in row.items()} for row in rows
    ]
    of_sharegpt = [{"conversations": [row.pop("prompt")], **row} for row in of_sharegpt]
    table = write_csv(Path("a.csv"), ["Question", "Good", "Bad"], [list(row.values()) for row in strings])
    expected = first_batch(rows)
    for form in (strings, of_sharegpt, rows_of("dpo, implicit prompts")):
        np.testing.assert_equal(first_batch(form), expected)
    np.testing.assert_equal(first_batch(table, text="Question", label=["Good", "Bad"]), expected)


def test_plain_texts_are_scored_from_where_they_differ():
    batch = first_batch([{"chosen": "the film was good", "rejected": "the film is bad"}])
    first = (batch["labels"] >= 0).argmax(1)[0]
    assert (batch["input_ids"][0] != batch["input_ids"][1]).argmax() == first > 0


def test_pairs_that_teach_nothing_are_left_out_with_a_note():
    same = {"prompt": says("user", 0), "chosen": says("assistant", 1), "rejected": says("assistant", 1)}
    too_long = rows_of("dpo")[0] | {"prompt": [{"role": "user", "content": "very " * 200}]}
    job = bd.prepare("m", [*rows_of("dpo"), same, too_long], task="dpo", validation=0, max_length=100)
    assert sum(note.endswith("and are left out.") for note in job.notes) == 2
    assert sum(len(batch["labels"]) for batch in job.batches(1)) == 2 * ROWS


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"prompt": "a", "chosen": "b"}], {"task": "dpo"}, "rejected"),
        ([{"chosen": says("user", 0), "rejected": says("user", 1)}], {"task": "dpo"}, "answer"),
        (rows_of("dpo"), {"task": "dpo", "beta": 0}, "beta"),
        (rows_of("dpo"), {"task": "dpo", "lora": 2, "lora_dropout": 0.1}, "without dropout"),
        (rows_of("dpo"), {"task": "dpo", "samples": 4}, "is for the task grpo"),
        (rows_of("chat teacher"), {"task": "chat", "beta": 0.1}, "is for the task dpo or kto"),
        ([row | {"label": True} for row in rows_of("kto")], {"task": "kto"}, "kto needs both"),
        ([row | {"label": "perhaps"} for row in rows_of("kto")], {"task": "kto"}, "Write true"),
    ],
)
def test_what_cannot_be_learned_is_refused(rows, options, message):
    with pytest.raises(bd.InputError, match=message):
        bd.prepare("m", rows, validation=0, **options)


def test_the_rarer_verdict_weighs_more():
    rows = [{"prompt": TEXTS[n], "completion": TEXTS[n + 1], "label": n == 0} for n in range(4)]
    loss = bd.prepare("m", rows, task="kto", validation=0).loss
    assert (loss.desirable_weight, loss.undesirable_weight) == (3, 1)


@SLOW
@pytest.mark.parametrize("task", ["dpo", "kto"])
@pytest.mark.parametrize("flags", [[], ["--lora", 4, "--base-bits", 8]])
def test_one_command_makes_a_chat_model_that_prefers_the_good_answers(task, flags):
    cases.write_files(task)
    own = ["--task", task, "--validation", "rows.jsonl", "--epochs", 20, "--lr", 0.003, "--log-dir", "logs"]
    validation = result_of("train", "m", "rows.jsonl", "-o", "out", *own, *flags, cwd=".")["validation"]
    assert validation["accuracy"] == 1
    assert validation["margin"] == pytest.approx(validation["chosen_reward"] - validation["rejected_reward"])
    assert validation["margin"] > 0.1
    first = json.loads(Path("logs/metrics.jsonl").read_text().splitlines()[0])
    assert first["loss"] == pytest.approx(np.log(2) if task == "dpo" else 0.5, rel=1e-3)
    assert bd.evaluate("out", rows_of("chat teacher"))["perplexity"] > 1


@SLOW
def test_a_resume_keeps_the_reference_of_the_start(monkeypatch):
    def stop(step):
        if step["step"] == 3:
            raise KeyError

    monkeypatch.setattr(checkpointing, "SECONDS_BEFORE_FIRST_SAVE", 0)

    def run(output, **options):
        job = bd.prepare("m", "rows.jsonl", task="dpo", validation=0)
        bd.finetune(job, output, steps=5, batch_size=2, lr=0.01, **options)
        return Path(output, "model.safetensors").read_bytes()

    expected = run("whole")
    with pytest.raises(KeyError):
        run("out", checkpoint="run.safetensors", callbacks=[stop])
    with monkeypatch.context() as patch:
        patch.setattr(log_probabilities, "log_probabilities", None)  # the cache has the scores
        assert run("out", checkpoint="run.safetensors") == expected
    with pytest.raises(KeyError):
        run("again", checkpoint="other.safetensors", callbacks=[stop])
    monkeypatch.setattr(log_probabilities.token_cache, "load", lambda key: None)
    assert run("again", checkpoint="other.safetensors") == expected
