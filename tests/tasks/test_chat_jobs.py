"""Jobs that learn the answers of conversations."""

import json
from pathlib import Path

import numpy as np
import pytest

import benday as bd
from benday.runtime.compiling import compiler, pipeline
from benday.runtime.training.packing import Packing
from benday.tasks.config.task_config import TaskConfig
from support.helpers import result_of
from support.launching import mpiexec
from support.sample_files import lines
from support.text_models import (
    WORDS,
    checkpoint,
    save_tokenizer,
    transformer,
)

SLOW = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Cut off")
TEMPLATE = (
    "{% for each in messages %}[CLS] {{ {'system': ',', 'user': ';', 'assistant': 'and'}[each.role] }} "
    "{{ each.content }} [SEP] very {% endfor %}{% if add_generation_prompt %}[CLS] and {% endif %}"
)


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tokenizer("tokenizer.json")
    transformer().save("encoder.onnx")


# Chats


def chat_model(template=TEMPLATE):
    Path(checkpoint("LlamaForCausalLM"), "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return "m"


def turns(*texts, roles=("user", "assistant")):
    return [{"role": roles[number % 2], "content": text} for number, text in enumerate(texts)]


def scored_in(job):
    batch = next(job.batches(1))
    ids, labels = batch["input_ids"][0], batch["labels"][0]
    np.testing.assert_array_equal(labels[labels >= 0], ids[labels >= 0])
    return " ".join(
        WORDS[each].upper() if label >= 0 else WORDS[each].lower() for each, label in zip(ids, labels, strict=True)
    )


def test_the_template_of_a_given_tokenizer_is_kept_with_the_model():
    data = lines([{"prompt": "the", "completion": "fun"}] * 3)
    job = bd.prepare(chat_model(), data, task="chat", tokenizer="m/tokenizer.json")
    assert TaskConfig.of(job.model).text.chat["source"] == TEMPLATE


def test_only_answers_and_their_end_tokens_are_scored():
    row = {"messages": [{"role": "system", "content": "was"}, *turns("fun", "fun", "the", "dull film")]}
    assert scored_in(bd.prepare(chat_model(), lines([row]), task="chat")) == (
        "[cls] , was [sep] very [cls] ; fun [sep] very [cls] and FUN [SEP] very "
        "[cls] ; the [sep] very [cls] and DULL FILM [SEP] very"
    )


@pytest.mark.parametrize(
    "row",
    [
        {"Prompt": "the", "Completion": "fun"},
        {"prompt": turns("the"), "completion": turns("fun", roles=["assistant"])},
        {"conversations": [{"from": "human", "value": "the"}, {"from": "gpt", "value": "fun"}]},
        {"messages": turns([{"type": "text", "text": "the"}], "fun")},
    ],
)
def test_each_form_of_a_conversation(row):
    assert (
        scored_in(bd.prepare(chat_model(), lines([row]), task="chat"))
        == "[cls] ; the [sep] very [cls] and FUN [SEP] very"
    )


def test_rows_that_are_cut_before_their_answer_are_counted():
    data = lines([{"prompt": "the " * 9, "completion": "fun"}, {"prompt": "the", "completion": "fun " * 9}])
    job = bd.prepare(chat_model(), data, task="chat", max_length=9)
    assert scored_in(job).endswith("and FUN FUN")
    assert "1 of the 2 rows of 'a.jsonl' have no answer in their first 9 tokens" in " ".join(job.notes)


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        (None, {"messages": turns("the", "fun")}, "no chat template"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", {"messages": turns("the", "fun")}, "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", {"messages": turns("the", "fun")}, "line 1.*must alternate"),
        (TEMPLATE, {"messages": turns("the")}, "no answer"),
        (TEMPLATE, {"messages": turns("the", "fun", roles=("usr", "assistant"))}, "role 'usr'"),
        (TEMPLATE, {"messages": ["the", "fun"]}, "role and a content"),
        (TEMPLATE, {"prompt": "the", "input": "film", "completion": "fun"}, "column 'input'"),
        (TEMPLATE, {"prompt": "the"}, "no column 'completion'"),
    ],
)
def test_faults_in_conversations(template, row, message):
    with pytest.raises(bd.InputError, match=message):
        bd.prepare(chat_model(template), lines([row]), task="chat")


@SLOW
@pytest.mark.parametrize(("format", "template"), [("onnx", TEMPLATE), ("peft", TEMPLATE), ("transformers", None)])
def test_a_tuned_model_answers_a_plain_prompt_and_stops(format, template):
    answers = {"the film": "great fun", "the": "dull", "film film": "poor"}
    data = lines([{"prompt": prompt, "completion": answer} for prompt, answer in answers.items()] * 4)
    job = bd.prepare(chat_model(template), data, task="chat", validation=0, lora=8 if format == "peft" else None)
    bd.finetune(job, "out", steps=200, lr=0.02, format=format)
    assert [each.strip() for each in bd.generate("out", list(answers), max_new_tokens=8)] == list(answers.values())
    Path("new.txt").write_text("\n".join(answers))
    for source, times in (("new.txt", 1), (data, 4)):
        assert [each.strip() for each in bd.predict("out", source)["prediction"]] == list(answers.values()) * times


def chats_with_a_system_prompt():
    random = np.random.default_rng(0)

    def words(count):
        return " ".join(random.choice(WORDS[5:18], count))

    system = {"role": "system", "content": words(40)}
    return lines({"messages": [system, *turns(words(random.integers(2, 9)), words(2))]} for _ in range(44))


def losses_in(history):
    return [loss for entry in history for loss in (entry["loss"], entry["validation"]["loss"]) if loss is not None]


def test_a_system_prompt_is_computed_once_in_one_shape_with_the_unshared_losses(monkeypatch):
    model, data = chat_model(), chats_with_a_system_prompt()

    def history_of(output):
        job = bd.prepare(model, data, task="chat", validation=0.18)
        return bd.finetune(job, output, batch_size=8, epochs=2, lr=1e-2, precision="float32")["history"]

    compiled, compile_call = [], pipeline.compile_call
    monkeypatch.setattr(compiler, "find_executable", lambda key: None)
    monkeypatch.setattr(pipeline, "compile_call", lambda given: compiled.append(given) or compile_call(given))
    shared = history_of("shared")
    kinds = [(given.entry_point.purpose, given.entry_point.shares_prefixes) for given in compiled]
    assert sorted(kinds) == [("evaluate", True), ("step", True)]
    assert all(0 < given.entry_point.most_scored < given.entry_point.packed_length < 200 for given in compiled)

    monkeypatch.setattr(Packing, "applied", lambda self, entry_point, batch: entry_point)
    assert losses_in(shared) == pytest.approx(losses_in(history_of("unshared")), rel=1e-4)


@SLOW
def test_each_rank_and_micro_batch_shares_the_system_prompt():
    job = ["train", chat_model(), chats_with_a_system_prompt(), "--task", "chat", "--batch-size", 8, "--epochs", 2]
    job += ["--lr", 1e-2, "--validation", 0.18, "--precision", "float32", "--threads", 1]
    alone = result_of(*job, "-o", "one", cwd=".")
    done = mpiexec(2, "-m", "benday", *job, "--replicas", "mpi", "--micro-batches", 2, "--json", "-o", "two")
    assert (done.returncode, "computed once" in done.stderr) == (0, True), done.stderr
    assert losses_in(json.loads(done.stdout)["history"]) == pytest.approx(losses_in(alone["history"]), rel=1e-4)
