"""The row that is shown before training."""

import re
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.tasks.jobs.example import example_lines
from benday.tasks.jobs.preparing import setup_of
from support.byte_model import byte_model
from support.helpers import normal, perceptron
from support.sample_files import lines
from support.text_models import checkpoint


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shown(model, rows, task, **options):
    setup = setup_of(bd.prepare(model, lines(rows), task=task, validation=0, **options))
    _, *rest = example_lines(setup.training, setup.task.task_config)
    assert all(line.startswith("  │ ") for line in rest)
    return "\n".join(line.removeprefix("  │ ") for line in rest)


def test_a_conversation_has_its_special_tokens_and_its_answers_marked():
    text = shown(byte_model(), [{"prompt": "[bold]é[/bold]", "completion": " a\nb"}], "chat")
    assert text == "<open>user\n[bold]é[/bold]<close>\n<open>assistant\n⟦ a\nb<close>⟧"


def test_a_long_conversation_is_shortened():
    messages = [{"role": role, "content": "a" * 150 + "z"} for role in ("user", "assistant") * 6]
    text = shown(byte_model(), [{"messages": messages}], "chat", max_length=2048)
    assert len(text) < 700
    assert re.findall(r"⟦a+ \[… 87 tokens …\] a+z<close>⟧", text) == re.findall("(?s)⟦.*?⟧", text) != []


@pytest.mark.parametrize(
    ("name", "task", "rows", "expected"),
    [
        ("LlamaForCausalLM", "lm", [{"text": "the film"}], r"\[CLS\]⟦the film\[SEP\]⟧"),
        ("BertForMaskedLM", "masked-lm", [{"text": "film"}], r"\[CLS\]\S+⟦film⟧\[SEP\]"),
        (
            "T5ForConditionalGeneration",
            "seq2seq",
            [{"source": "the film", "target": "fun"}],
            r"Source: \[CLS\]the film\[SEP\]\nTarget: ⟦\S*fun\[SEP\]⟧",
        ),
        (
            "BertModel",
            "classify",
            [{"text": "fun", "label": "pos"}, {"text": "dull", "label": "neg"}],
            r"Text:  \[CLS\]fun\[SEP\]\nLabel: ⟦pos⟧",
        ),
        ("BertModel", "regress", [{"text": "fun", "label": 2.5}, {"text": "dull", "label": 0}], r".*\nLabel: ⟦2.5⟧"),
        (
            "BertModel",
            "multi-label",
            [{"text": "fun", "label": ["a", "c"]}, {"text": "dull", "label": ["b"]}],
            r".*\nLabel: ⟦a, c⟧",
        ),
        ("BertModel", "tag", [{"tokens": ["the", "film"], "tags": ["O", "B-X"]}], r"\[CLS\]the⟦O⟧ film⟦B-X⟧\[SEP\]"),
        (
            "BertModel",
            "embed",
            [{"anchor": "the", "positive": "film"}, {"anchor": "fun", "positive": "dull"}],
            r"Anchor: \[CLS\]the\[SEP\]\nPositive: ⟦\[CLS\]film\[SEP\]⟧",
        ),
    ],
)
def test_each_task_of_texts(name, task, rows, expected):
    assert re.fullmatch(expected, shown(checkpoint(name), rows, task))


def test_arrays_have_no_example():
    np.savez("a.npz", x=normal(4, 5), labels=np.arange(4) % 3)
    setup = setup_of(bd.prepare(perceptron(), Path("a.npz")))
    assert example_lines(setup.training, setup.task.task_config) == []
