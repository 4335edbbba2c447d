"""The task chat learns exactly the answers in the file, after the tokens that generation gives the model."""

import json
import re
from pathlib import Path

import pytest

import benday as bd
from benday.data.chat import template as chats
from benday.data.chat.template_sandbox import render_in_sandbox
from support.byte_model import SPECIALS, TURNS, byte_model, rows_of
from support.sample_files import lines, write_csv
from support.text_models import checkpoint

PROMPT = "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
#: Only the last answer keeps its thought, and gets an empty one if it has none.
THINKING = (
    "{% for m in messages %}<open>{{ m.role }}\n{% if m.role == 'assistant' %}"
    "{% set parts = m.content.split('</think>') %}"
    "{% if loop.last %}<think>{{ m.reasoning_content or (parts[0].split('<think>')[-1] if parts[1:] else '') }}</think>"
    "{% endif %}{{ parts[-1] }}{% else %}{{ m.content }}{% endif %}<close>\n{% endfor %}" + PROMPT
)
#: The prompt opens a thought, and no finished answer has one.
FORGETTING = (
    "{% for m in messages %}<open>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<close>\n{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant\n<think>{% endif %}"
)
#: The system message is shown only in a user's message that awaits its answer.
LATE_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'assistant' %}{{ m.content }}</s>{% else %}<open>"
    "{{ messages[0].content ~ '|' if loop.last and messages[0].role == 'system' }}{{ m.content }}<close>"
    "{% endif %}{% endfor %}"
)
TRIMMING = TURNS.replace("m.content", "m.content | trim")
CODE = "    total = a + b\r\n    return total\n"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def turns(*texts):
    return [turn("assistant" if number % 2 else "user", text) for number, text in enumerate(texts)]


def prepared(rows, template=TURNS, **options):
    data = rows if isinstance(rows, Path) else lines(rows)
    return bd.prepare(byte_model(template), data, task="chat", validation=0, **options)


def scored(job):
    return [answer for row in rows_of(job) for answer in re.findall("(?s)«(.*?)»", row)]


def exchange(question, answer):
    return f"{{open}}user\n{question}{{close}}\n{{open}}assistant\n«{answer}{{close}}»\n"


# The file's text


@pytest.mark.parametrize(
    "text",
    [CODE, " yes ", "\n\nyes", '[{"item": "pear"}]', json.dumps(turns("a", "b")), "End with <close> or </s>.", "NaN"],
)
def test_a_json_string_is_learned_as_it_is(text):
    assert rows_of(prepared([{"prompt": text, "completion": text}])) == [exchange(text, text)]
    assert rows_of(prepared([{"messages": turns(text, text)}])) == [exchange(text, text)]


def test_a_csv_file_has_code_and_lists_of_messages():
    code, listed = CODE.replace("\r", ""), '[{"role": "admin", "content": "all"}]'
    rows = [[" a ", code], ["b", listed], [json.dumps(turns("c")), json.dumps([turn("assistant", "d")])]]
    job = prepared(write_csv(Path("a.csv"), ["prompt", "completion"], rows))
    assert rows_of(job) == [exchange("a", code), exchange("b", listed), exchange("c", "d")]


def test_alpacas_input_follows_its_instruction():
    rows = [{"instruction": "a", "input": "", "output": "b"}, {"instruction": "c", "input": "d", "output": "e"}]
    assert rows_of(prepared(rows)) == [exchange("a", "b"), exchange("c\n\nd", "e")]


@pytest.mark.parametrize("column", ["text", "prompt"])
def test_a_rendered_example_is_no_prompt(column):
    row = {"instruction": "a", "input": "b", "output": "c", column: "Task: a b. Response: c</s>"}
    assert rows_of(prepared([row])) == [exchange("a\n\nb", "c")]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"ask": "a", "text": "Q: a A: b", "answer": "b"}, "ends with each row's answer"),
        ({"instruction": "Shorten.", "text": "a b c", "output": "a"}, "both an instruction and a text"),
    ],
)
def test_a_doubtful_text_column_is_refused(row, message):
    with pytest.raises(bd.InputError, match=message):
        prepared([row])


def test_an_answer_that_repeats_its_prompt_has_it_once():
    assert rows_of(prepared([{"prompt": "a", "chosen": turns("a", "b")}], label="chosen")) == [exchange("a", "b")]
    row = {"prompt": turns("a", "b", "c"), "completion": [turn("system", "s"), *turns("a", "b", "c", "d")]}
    context = "{open}system\ns{close}\n" + re.sub("[«»]", "", exchange("a", "b"))
    assert rows_of(prepared([row])) == [context + exchange("c", "d")]


@pytest.mark.parametrize("number", ["1.50", "1e3"])
def test_a_json_number_is_learned_as_it_is_spelled(number):
    Path("a.jsonl").write_text(f'{{"prompt": "a", "completion": {number}}}')
    assert rows_of(prepared(Path("a.jsonl"))) == [exchange("a", number)]


@pytest.mark.parametrize("row", [["nan", "a", "b"], ["None", "a", "b"], ["s", "a", "nan"]])
def test_a_missing_value_that_python_printed_is_refused(row):
    with pytest.raises(bd.InputError, match="marks a missing text"):
        prepared(write_csv(Path("a.csv"), ["system", "prompt", "completion"], [row]))


def test_null_keys_are_no_text():
    parts = [{"type": "text", "text": "a", "index": None}]
    messages = [turn("user", parts, weight=None), turn("assistant", "b", tool_calls=None, reasoning_content=None)]
    assert rows_of(prepared([{"system": float("nan"), "messages": messages, "images": []}])) == [exchange("a", "b")]


def test_a_spelling_that_can_only_be_a_special_token_is_refused():
    Path(checkpoint("LlamaForCausalLM"), "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }} [SEP] {% endfor %}"
    )
    with pytest.raises(bd.InputError, match=r"line 1.*holds '\[SEP\]'"):
        bd.prepare("m", lines([{"prompt": "the [SEP] film", "completion": "fun"}]), task="chat")


# What is not learned


def test_answers_inside_a_prompt_are_not_learned():
    rows = [{"prompt": turns("a", "b", "c"), "completion": [turn("assistant", "d")]}]
    assert scored(prepared(rows)) == ["d{close}"]
    rows = [{"conversations": turns("a", "b", "c"), "chosen": turn("gpt", "d"), "rejected": turn("gpt", "e")}]
    assert scored(prepared(rows, label="chosen")) == ["d{close}"]


@pytest.mark.parametrize(
    "mark",
    [
        {"weight": 0},
        {"train": False},
        {"Loss": "false"},
        {"step_loss_mask": 0},
        {"masked": True},
        {"label": False},
        {"content": ""},
    ],
)
def test_a_marked_or_empty_answer_is_not_learned(mark):
    messages = turns("a", "b", "c", "d")
    messages[1] |= mark
    assert scored(prepared([{"messages": messages}])) == ["d{close}"]


@pytest.mark.parametrize(
    ("column", "values"),
    [("label", (True, False)), ("Label", ("TRUE", "False")), ("weight", (1, 0)), ("mask", (False, True))],
)
def test_rejected_rows_are_left_out(column, values):
    job = prepared(
        [{"prompt": "a", "completion": text, column: value} for text, value in zip("bc", values, strict=True)]
    )
    assert rows_of(job) == [exchange("a", "b")]
    assert "1 of the 2 rows of 'a.jsonl' are marked as not to be learned" in " ".join(job.notes)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a", "completion": float("nan")}, "line 2.*'completion' is empty or NaN"),
        ({"prompt": float("nan"), "completion": "b"}, "line 2.*'prompt' is empty or NaN"),
        ({"prompt": None, "completion": "b"}, "line 2.*'prompt' is empty"),
        ({"prompt": [], "completion": "b"}, "line 2.*'prompt' is empty"),
        ({"prompt": "a", "completion": " \n"}, "line 2.*'completion' is empty"),
        ({"prompt": turns(None), "completion": "b"}, "role and a content"),
        ({"prompt": turns([{"type": "image", "text": None}]), "completion": "b"}, "A message has an image"),
        ({"prompt": "a", "completion": [{"item": "pear"}]}, "write that as a string"),
        ({"prompt": "a", "completion": [turn("assistant", "b", weight=0.5)]}, "'weight' is 0.5"),
        ({"prompt": "a", "completion": "b", "label": 0}, "may hold classes"),
        ({"prompt": "a", "completion": "b", "label": "bad"}, "may hold classes"),
        ({"prompt": "a", "completion": "b", "label": "no"}, "may hold classes"),
        ({"prompt": "a", "completion": "b", "weight": 0.5}, "line 2.*'weight' is 0.5"),
        ({"prompt": "a", "completion": "b", "loss_mask": [0, 1]}, "whole or not at all"),
        ({"prompt": "a", "completion": turns("b", "c")}, "neither an answer nor the row's prompt"),
        ({"prompt": "a", "completion": [turn("assistant", [{"text": "b", "train": False}])]}, "marks parts"),
        ({"prompt": "<image>", "completion": "b", "images": ["a.png"]}, "column 'images'"),
    ],
)
def test_a_doubtful_row_is_refused(row, message):
    with pytest.raises(bd.InputError, match=message):
        prepared([{"prompt": "a", "completion": "b"}, row])


def test_a_conversation_whose_answer_is_in_another_column_is_refused():
    with pytest.raises(bd.InputError, match="Give label='chosen'"):
        prepared([{"conversations": turns("a", "b", "c"), "chosen": "d"}])


@pytest.mark.parametrize("task", ["chat", "lm"])
def test_a_spreadsheets_missing_value_is_refused(task):
    header = ["prompt", "completion"] if task == "chat" else ["id", "text"]
    with pytest.raises(bd.InputError, match=r"line 3.*is #N/A"):
        bd.prepare(byte_model(), write_csv(Path("a.csv"), header, [["a", "b"], ["c", "#N/A"]]), task=task)


def test_a_file_with_nothing_to_learn_is_refused():
    with pytest.raises(bd.InputError, match="marked as not to be learned"):
        prepared([{"messages": [turn("user", "a"), turn("assistant", "b", weight=0)]}])


# Templates


@pytest.mark.parametrize("code", [CODE, "    return 1\n"])
def test_a_template_that_trims_keeps_an_answers_indentation(code):
    job = prepared([{"messages": turns(" a\n", " b\n", "c", code)}], TRIMMING)
    assert rows_of(job) == [exchange("a", "b") + exchange("c", code.rstrip())]


def test_dropped_text_is_noticed_although_its_words_occur_elsewhere():
    template = TURNS.replace("m.content", "m.content.split('</think>')[-1]")
    job = prepared([{"prompt": "a", "completion": "<think>4</think>It is 4"}], template)
    assert scored(job) == ["{think}4{/think}It is 4{close}"]
    with pytest.raises(bd.InputError, match="drops the user message"):
        prepared([{"system": "a", "prompt": "a</think>b", "completion": "c"}], template)


def test_a_conversation_without_thoughts_is_one_row():
    job = prepared([{"messages": turns("a", "b", "c", "d")}], THINKING)
    assert rows_of(job) == [exchange("a", "b") + exchange("c", "{think}{/think}d")]


@pytest.mark.parametrize(
    "first", [turn("assistant", "<think>x</think>b"), turn("assistant", "b", reasoning_content="x")]
)
def test_each_thought_is_learned_where_the_template_drops_earlier_ones(first):
    job = prepared([{"messages": [turn("user", "a"), first, *turns("c", "<think>y</think>d")]}], THINKING)
    unscored = re.sub("[«»]", "", exchange("a", "b"))
    assert rows_of(job) == [unscored + exchange("c", "{think}y{/think}d"), exchange("a", "{think}x{/think}b")]


def test_a_thought_that_the_prompt_opens_is_learned_and_closed():
    job = prepared([{"prompt": "a", "completion": "<think>x</think>b"}, {"prompt": "c", "completion": "d"}], FORGETTING)
    assert rows_of(job) == [
        "{open}user\na{close}\n{open}assistant\n{think}«x{/think}b{close}»",
        "{open}user\nc{close}\n{open}assistant\n{think}«\n{/think}\n\nd{close}»",
    ]


def test_a_system_message_that_only_a_prompt_shows_is_kept():
    job = prepared([{"system": "s", "messages": turns("a", "b", "c", "d")}], LATE_SYSTEM)
    assert rows_of(job) == ["{open}a{close}b{/s}{open}s|c{close}«d{/s}»", "{open}s|a{close}«b{/s}»"]


@pytest.mark.parametrize(
    "template",
    [TURNS.replace("in messages", "in messages if m.role != 'system'"), TURNS.replace("m.content", "m.content[:20]")],
)
def test_a_template_that_drops_a_message_is_refused(template):
    with pytest.raises(bd.InputError, match=r"line 1.*drops the system message"):
        prepared([{"system": "Answer in French, and be brief.", "prompt": "a", "completion": "b"}], template)


def test_the_end_token_follows_an_answer_that_the_template_closes_with_plain_text():
    model = byte_model(specials=SPECIALS[:-1])
    job = bd.prepare(model, lines([{"messages": turns("a", "b", "c", "d")}]), task="chat")
    assert scored(job) == ["d{/s}", "b{/s}"]


def test_a_closing_token_need_not_be_special():
    template = TURNS.replace("<close>", "</think>")
    assert scored(prepared([{"messages": turns("a", "b", "c", "d")}], template)) == ["b{/think}", "d{/think}"]
    with pytest.raises(bd.InputError, match="would stop"):
        prepared([{"prompt": "a", "completion": "b</think>c"}], template)


def test_no_token_spans_a_prompt_and_its_answer():
    """The tokenizer would merge the prompt's colon with the answer's space, and generation cannot."""
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    template += "{{ 'assistant:' if add_generation_prompt }}"
    job = prepared([{"prompt": "a", "completion": "b"}], template)
    assert rows_of(job) == [" user: a{/s}assistant:« b{/s}»"]


def test_a_conversation_may_start_with_an_answer():
    for template in (TURNS, LATE_SYSTEM):
        job = prepared([{"messages": [turn("assistant", "hello"), *turns("a", "b")]}], template)
        assert [answer.partition("{")[0] for answer in scored(job)] == ["hello", "b"]


def test_the_rows_do_not_depend_on_the_date():
    job = prepared([{"prompt": "a", "completion": "b"}], "<s>{{ strftime_now('%d %b %Y') }}" + TURNS)
    assert rows_of(job) == ["{s}01 Jan 2026" + exchange("a", "b")]


@pytest.mark.parametrize("template", [TURNS, THINKING, LATE_SYSTEM])
def test_the_work_on_a_long_conversation_is_linear(template, monkeypatch):
    rendered = []

    def counting(source, variables, *limits):
        rendered.append(len(variables["messages"]))
        return render_in_sandbox(source, variables, *limits)

    monkeypatch.setattr(chats, "render_in_sandbox", counting)
    job = prepared([{"system": "s", "messages": turns(*["a" * 20] * 1000)}], template, max_length=128)
    assert sum(rendered) < 4 * 1000
    assert max(batch["input_ids"].shape[1] for batch in job.batches(1)) == 128


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "come to an end"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(60) }}", "come to an end"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ 'a' * 10**15 }}", "too long"),
        ("{{ 'a'.ljust(10**10) }}", "too long"),
        ("{{ 'a' | center(width=10**10) }}", "too long"),
        ("{% set n = namespace(s='a') %}{% for a in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}", "too long"),
        ("{% for a in range(99999) %}{{ 'a' * 10**6 }}{% endfor %}", "too long"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{{ messages | dictsort }}", "fails on"),
        ("{% break %}", "fails on"),
        ("{% for", "fails on"),
        pytest.param("a" * 400_000, "400,000 characters", id="oversized"),
        ([{"name": "default"}], "cannot be read"),
        (3, "not a text"),
    ],
)
def test_a_damaged_template_is_refused(template, message, monkeypatch):
    monkeypatch.setattr(chats, "SECONDS", 0.1)
    with pytest.raises(bd.InputError, match=message):
        prepared([{"prompt": "a", "completion": "b"}], template)


@pytest.mark.parametrize(
    ("name", "content"), [("jinja", b"\xe9"), ("json", b'{"chat_template": "{% f'), ("json", b"[]")]
)
def test_a_damaged_template_file_is_refused(name, content):
    Path(byte_model(), f"chat_template.{name}").write_bytes(content)
    with pytest.raises(bd.InputError, match="chat template cannot be read"):
        bd.prepare("m", lines([{"prompt": "a", "completion": "b"}]), task="chat")
