"""The task chat reads the usual layouts with no option, and loses no tool, tool call or reasoning."""

import json
import pickle
import re
import shlex
from pathlib import Path

import pytest

import benday as bd
from benday.data.chat.layout import ChatLayout
from benday.data.chat.template import ChatTemplate
from benday.generation.sampling import Sampling
from benday.runtime.machine import Machine
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.jobs.generating import Generation
from support import ROOT
from support.byte_model import TURNS, byte_model, rows_of
from support.helpers import command
from support.sample_files import lines, write_csv

PROMPT = "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
CALLING = (
    "{% if tools %}<open>tools\n{{ tools | map(attribute='function') | list | tojson }}<close>\n{% endif %}"
    "{% for m in messages %}<open>{{ m.role }}\n{{ '(' ~ m.thinking ~ ')' if m.thinking }}{{ m.content }}"
    "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]{% endfor %}<close>\n"
    "{% endfor %}" + PROMPT
)
#: It has no system role, and insists that the user and the assistant take turns.
STRICT = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}{{ raise_exception('No') }}"
    "{% endif %}<open>{{ m.role }}\n{{ m.content }}<close>\n{% endfor %}" + PROMPT
)
FUNCTION = {"name": "f", "parameters": {"x": {"type": "string"}}}
TOOL = {"type": "function", "function": FUNCTION}
LISTED = "{open}tools\n" + json.dumps([FUNCTION]) + "{close}\n"
TAGGED_CALL = '<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>'


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(arguments=None, **more):
    return {"type": "function", "function": {"name": "f", "arguments": arguments or {"x": "é"}}, **more}


def calling(*calls, content=None, **more):
    return turn("assistant", content, tool_calls=list(calls), **more)


def prepared(rows, template=TURNS, **options):
    data = rows if isinstance(rows, Path) else lines(rows)
    return bd.prepare(byte_model(template), data, task="chat", validation=0, max_length=1024, **options)


def said(role, text):
    return f"{{open}}{role}\n{text}{{close}}\n"


def learned(text):
    return f"{{open}}assistant\n«{text}{{close}}»\n"


def scored(job):
    return [answer for row in rows_of(job) for answer in re.findall("(?s)«(.*?){close}»", row)]


ROUND = [turn("user", "a"), calling(call()), turn("tool", "r"), turn("assistant", "b")]


# Columns


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "a", "context": "c", "response": "b", "category": "qa"}, "a\n\nc"),
        ({"instruction": "a", "context": "", "response": "b"}, "a"),
        ({"Question": "a", "Answer": "b"}, "a"),
        ({"question": "a", "context": "c", "answer": "b"}, "a\n\nc"),
        ({"question": "a", "text": "Q: a A: b", "answer": "b"}, "a"),
        ({"query": "a", "response": "b", "history": []}, "a"),
        ({"problem": "a", "solution": "b"}, "a"),
        ({"input": "a", "output": "b"}, "a"),
        ({"question": "a", "query": "a", "answer": "b", "output": None}, "a"),
        ({"prompt": "a", "completion": "b", "question": "c", "answer": "d"}, "a"),
        ({"id": 1, "dialog": [turn("user", "a"), turn("assistant", "b")]}, "a"),
    ],
)
def test_a_layout_needs_no_option(row, prompt):
    assert rows_of(prepared([row])) == [said("user", prompt) + learned("b")]


def test_the_samples_in_the_docs_need_no_option():
    blocks = re.findall(r"(?s)```json\n(.*?)```", (ROOT / "docs/reference/chat-data.md").read_text())
    model = bd.load(byte_model())
    for sample in "".join(blocks).splitlines():
        job = bd.prepare(model, [json.loads(sample)], task="chat", validation=0, max_length=1024)
        assert scored(job)[-1].endswith("Trout.")


def test_a_system_message_that_a_column_repeats_is_read_once():
    messages = [turn("system", "s"), turn("user", "a"), turn("assistant", "b")]
    for row in ({"messages": messages}, {"messages": messages[1:]}, {"prompt": messages[:2], "completion": "b"}):
        assert rows_of(prepared([row | {"system": "s"}])) == [said("system", "s") + said("user", "a") + learned("b")]


def test_a_question_is_not_learned_without_its_choices():
    rest = {"choices": ["x", "y"], "answer": "b"}
    with pytest.raises(bd.InputError, match="has the column 'choices'"):
        prepared([{"question": "a"} | rest])
    assert scored(prepared([{"prompt": "a"} | rest])) == scored(prepared([{"question": "a"} | rest], text="question"))


def test_the_history_comes_before_the_instruction_and_is_learned():
    row = {"instruction": "c", "input": "", "output": "d", "system": "s", "history": [["a", "b"]]}
    expected = [said("system", "s") + said("user", "a") + learned("b") + said("user", "c") + learned("d")]
    assert rows_of(prepared([row])) == expected
    cells = [json.dumps(value) if isinstance(value, list) else value for value in row.values()]
    assert rows_of(prepared(write_csv(Path("a.csv"), row, [cells]))) == expected


@pytest.mark.parametrize(
    ("row", "added"),
    [
        ({"question": "a", "response": "b", "answer": "c"}, "--label response"),
        ({"instruction": "a", "question": "c", "output": "b"}, "--text instruction"),
        ({"id": 7, "Customer says": "a", "reply": "b"}, "--text 'Customer says' --label reply"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "--label chosen"),
    ],
)
def test_unclear_columns_are_listed_with_a_command_that_names_them(row, added):
    done = command("train", byte_model(), lines([row]), "--task", "chat")
    assert done.returncode == 2
    assert str(list(row)) in done.stderr
    assert done.stderr.splitlines()[-1].strip() == f"benday train m a.jsonl --task chat {added}"
    words = shlex.split(added)
    options = {flag.removeprefix("--"): name for flag, name in zip(words[::2], words[1::2], strict=True)}
    assert rows_of(prepared([row], **options)) == [said("user", "a") + learned("b")]


def test_a_spreadsheet_with_names_of_its_own_gets_that_advice_too():
    with pytest.raises(bd.InputError, match=re.escape("prepare(..., text='Frage', label='Antwort')")):
        prepared(write_csv(Path("a.csv"), ["Frage", "Antwort"], [["a", "b"]]))


def test_a_row_does_not_depend_on_the_rows_before_it():
    template = TURNS.replace("{{ m.content }}", "{{ 'Long: ' if m.content | length > 9 }}{{ m.content | trim }}")
    texts = [("a", "b"), (" a", "b "), ("a", "bbbbbbbbbbbb"), ("a", "b<close>\n"), ("a", "b")]
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in texts]
    assert rows_of(prepared(rows, template)) == sorted(rows_of(prepared([row], template))[0] for row in rows)


def test_a_layout_can_be_sent_to_another_process():
    layout = ChatLayout(0, answer=1)
    assert pickle.loads(pickle.dumps(layout)).conversation({0: "a", 1: "b"}, with_labels=True).learned == [1]


# Tools


@pytest.mark.parametrize(
    "row",
    [
        {"tools": [TOOL], "messages": ROUND},
        {"tools": json.dumps([TOOL]), "messages": [ROUND[0], calling(call('{"x": "\\u00e9"}', id="1")), *ROUND[2:]]},
        {
            "functions": [FUNCTION],
            "messages": [
                ROUND[0],
                turn("assistant", None, function_call={"name": "f", "arguments": '{"x":"é"}'}),
                turn("function", "r", name="f"),
                ROUND[3],
            ],
        },
        {
            "tools": json.dumps([FUNCTION]),
            "conversations": [
                {"from": "human", "value": "a"},
                {"from": "function_call", "value": json.dumps(call()["function"])},
                {"from": "observation", "value": "r"},
                {"from": "gpt", "value": "b"},
            ],
        },
        {
            "tools": [
                {"type": "function", "function": {"name": "f", "parameters": FUNCTION["parameters"] | {"y": None}}}
            ],
            "messages": [ROUND[0] | {"tool_calls": None}, calling(call({"x": "é", "y": None}, id=None)), *ROUND[2:]],
        },
        {"messages": [ROUND[0] | {"tools": [TOOL]}, *ROUND[1:]]},
        {"tools": [json.dumps(TOOL)], "prompt": ROUND[:1], "completion": ROUND[1:]},
    ],
)
def test_each_form_of_tools_and_calls(row):
    job = prepared([row], CALLING)
    assert rows_of(job) == [LISTED + said("user", "a") + learned('[f {"x": "é"}]') + said("tool", "r") + learned("b")]
    assert TaskConfig.of(job.model).text.chat["source"] == CALLING


def test_a_null_in_json_text_is_meant_and_a_special_token_in_a_call_is_text():
    rows = [{"messages": [ROUND[0], calling(call('{"x": null}'), call({"<close>": "</s>"}), content="b")]}]
    assert scored(prepared(rows, CALLING)) == ['b[f {"x": null}][f {"<close>": "</s>"}]']


def test_a_template_without_tools_is_extended_and_written_so():
    rows = [{"tools": [TOOL], "messages": ROUND}, {"tools": [], "messages": [ROUND[0], ROUND[3]]}]
    job = prepared(rows)
    with_tools, plain = rows_of(job)
    assert plain == said("user", "a") + learned("b")
    listing, rest = with_tools.split("{close}\n", 1)
    assert listing.startswith("{open}system\n")
    assert json.dumps(TOOL) in listing
    assert rest == said("user", "a") + learned(TAGGED_CALL) + said("tool", "r") + learned("b")

    written = ChatTemplate(job.model.pretrained.files["chat_template.jinja"].decode()).render(ROUND, tools=[TOOL])
    assert written == re.sub("[«»]", "", with_tools).replace("{open}", "<open>").replace("{close}", "<close>")
    again = bd.prepare(job.model, "a.jsonl", task="chat", validation=0)
    assert (rows_of(again), TaskConfig.of(again.model).text.chat) == (rows_of(job), TaskConfig.of(job.model).text.chat)


def test_tools_and_results_go_to_the_user_where_a_template_has_no_other_role():
    messages = [ROUND[0], calling(call(), call()), turn("tool", "r"), turn("tool", {"s": 1}), ROUND[3]]
    (row,) = rows_of(prepared([{"tools": [TOOL], "messages": messages}], STRICT))
    first, rest = row.split("{close}\n", 1)
    assert re.fullmatch(r"(?s){open}user\n.*<tools>.*\n\na", first)
    results = '<tool_response>\nr\n</tool_response>\n<tool_response>\n{"s": 1}\n</tool_response>'
    assert rest == learned(f"{TAGGED_CALL}\n{TAGGED_CALL}") + said("user", results) + learned("b")


def test_a_template_gets_calls_in_the_form_that_it_needs():
    needs_ids = "{{ raise_exception('No') if c.id | length != 9 }}{{ c.id }} {{ c.function.name }}"
    template = CALLING.replace("{{ c.function.name }}", needs_ids).replace(
        "{{ c.function.arguments | tojson }}", "{{ '' + c.function.arguments }}"
    )
    template = template.replace("{{ m.content }}", "{{ m.tool_call_id }}{{ m.content }}")
    results = [turn("tool", "s", tool_call_id="second"), turn("tool", "r", tool_call_id="first")]
    (row,) = rows_of(
        prepared([{"messages": [ROUND[0], calling(call(id="first"), call(id="second")), *results]}], template)
    )
    calls = '[call00001 f {"x": "é"}][call00002 f {"x": "é"}]'
    assert row.startswith(said("user", "a") + learned(calls))
    assert row.endswith(said("tool", "call00002s") + said("tool", "call00001r"))


def test_a_second_template_for_tools_is_used_where_there_are_tools():
    templates = [{"name": "default", "template": "!" + TURNS}, {"name": "tool_use", "template": CALLING}]
    rows = [{"tools": [TOOL], "messages": ROUND[:2]}, {"messages": [ROUND[0], ROUND[3]]}]
    assert rows_of(prepared(rows, templates)) == [
        " !" + said("user", "a") + learned("b"),
        LISTED + said("user", "a") + learned('[f {"x": "é"}]'),
    ]


def test_each_answer_sees_the_tools_where_a_template_lists_them_last():
    template = CALLING.partition("{% endif %}")[2].replace(
        "{{ m.content }}",
        "{{ tools | tojson if m == messages | selectattr('role', 'eq', 'user') | list | last }}{{ m.content }}",
    )
    rows = rows_of(
        prepared([{"tools": [TOOL], "messages": [*ROUND, turn("user", "c"), turn("assistant", "d")]}], template)
    )
    assert [json.dumps(TOOL) in row.partition("«")[0] for row in rows] == [True, True]


@pytest.mark.parametrize(
    ("row", "template", "message"),
    [
        ({"messages": [ROUND[0], calling(call("{x: 1}"))]}, CALLING, "line 1.*'messages'.*arguments.*JSON"),
        ({"messages": [ROUND[0], calling(call("[1]"))]}, CALLING, "JSON object"),
        ({"messages": [ROUND[0], calling({"name": "f", "args": {"x": 1}})]}, CALLING, "'args' and no 'arguments'"),
        ({"messages": [ROUND[0], calling({"arguments": {}})]}, CALLING, "without a function's name"),
        ({"messages": ROUND, "tools": "f(x)"}, CALLING, "'tools' has a tool that cannot be read"),
        ({"messages": [turn("user", "a", tool_calls=[call()]), ROUND[3]]}, CALLING, "user message with a tool call"),
        ({"messages": [ROUND[0], turn("assistant", "b", reasoning="x", thinking="y")]}, CALLING, "different texts"),
        ({"instruction": "a", "output": "b", "history": ["c", "d"]}, TURNS, "'history' holds 'c'"),
        ({"prompt": "a", "completion": "b", "tools": [TOOL]}, None, "no chat template"),
        (
            {"messages": [ROUND[0], calling(call(), content="Let me see.")]},
            CALLING.replace("m.content", "m.content if not m.tool_calls"),
            "drops the text or a tool call",
        ),
        (
            {"messages": [ROUND[0], calling(call(), call())]},
            CALLING.replace("in m.tool_calls", "in (m.tool_calls or [])[:1]"),
            "drops the text or a tool call",
        ),
        (
            {"messages": ROUND, "tools": [TOOL, {"name": "other"}]},
            CALLING.replace("tools |", "tools[:1] |"),
            "drops a tool",
        ),
    ],
)
def test_what_would_be_misread_or_dropped_is_refused(row, template, message):
    with pytest.raises(bd.InputError, match=message):
        prepared([row], template)


# Reasoning


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_reasoning_is_learned_under_any_key(key):
    rows = [{"messages": [ROUND[0], calling(call(), **{key: "x"}), ROUND[2], turn("assistant", "b", **{key: "y"})]}]
    assert scored(prepared(rows, CALLING)) == ['(x)[f {"x": "é"}]', "(y)b"]
    assert scored(prepared(rows)) == ["{think}\nx\n{/think}\n\n" + TAGGED_CALL, "{think}\ny\n{/think}\n\nb"]


def test_reasoning_follows_a_prompt_that_opens_a_thought():
    template = TURNS.replace("assistant\n{% endif %}", "assistant\n<think>{% endif %}")
    rows = [{"messages": [ROUND[0], turn("assistant", "b", reasoning="x")]}]
    assert rows_of(prepared(rows, template)) == [
        said("user", "a") + "{open}assistant\n{think}«x\n{/think}\n\nb{close}»"
    ]


def test_a_developers_message_is_the_systems_for_a_template_without_that_role():
    template = TURNS.replace("in messages", "in messages if m.role != 'developer'")
    rows = [{"messages": [turn("developer", "s"), ROUND[0], ROUND[3]]}]
    assert rows_of(prepared(rows, template)) == [said("system", "s") + said("user", "a") + learned("b")]


# Template arguments

#: With thinking turned off, an empty thought follows each header.
SWITCHING = TURNS.replace("{{ m.content }}", "{{ off if m.role == 'assistant' }}{{ m.content }}").replace(
    "assistant\n{% endif %}", "assistant\n{{ off }}{% endif %}"
)
SWITCHING = "{% set off = '<think></think>' if enable_thinking is false else '' %}{{ title }}" + SWITCHING
PLAIN_ROW, OFF = {"prompt": "a", "completion": "b"}, {"enable_thinking": False}
WITH_THINKING = said("user", "a") + learned("b")
WITHOUT_THINKING = WITH_THINKING.replace("«", "{think}{/think}«")


def is_thinking_off(job, **given):
    """Return what the written template does, when a program gives it these arguments."""
    source = job.model.pretrained.files.get("chat_template.jinja", SWITCHING.encode()).decode()
    return ChatTemplate(source, given).render(ROUND[:1], awaits_answer=True).endswith("</think>")


@pytest.mark.parametrize(
    ("row", "given"),
    [(PLAIN_ROW, OFF), (PLAIN_ROW, json.dumps(OFF)), (PLAIN_ROW | {"chat_template_kwargs": OFF}, None)],
)
def test_an_argument_is_trained_with_and_written_into_the_template(row, given):
    job = prepared([row], SWITCHING, chat_template_kwargs=given)
    assert rows_of(job) == [WITHOUT_THINKING]
    assert is_thinking_off(job)
    assert is_thinking_off(job, enable_thinking=True)  # as llama.cpp does, unasked

    plain = lines([PLAIN_ROW])
    assert rows_of(bd.prepare(job.model, plain, validation=0)) == [WITHOUT_THINKING]
    changed = bd.prepare(job.model, plain, validation=0, chat_template_kwargs={"enable_thinking": True})
    assert (rows_of(changed), is_thinking_off(changed)) == ([WITH_THINKING], False)


def test_a_rows_arguments_win_and_stay_a_choice():
    own = [{"enable_thinking": True, "title": None}, None]
    job = prepared([PLAIN_ROW | {"chat_template_kwargs": given} for given in own], SWITCHING, chat_template_kwargs=OFF)
    assert rows_of(job) == [WITHOUT_THINKING, WITH_THINKING]
    assert (is_thinking_off(job), is_thinking_off(job, enable_thinking=True)) == (True, False)


def test_any_json_value_can_be_an_argument():
    value = {"a": ['"%}\n{{ 1 }}\\é🍣', None, -1.5e-20, True]}
    template = "{{ title | tojson }}" + TURNS
    (row,) = rows_of(prepared([PLAIN_ROW], template, chat_template_kwargs={"title": value}))
    assert json.loads(row.partition("{open}")[0]) == value


@pytest.mark.parametrize(
    ("row", "given", "message"),
    [
        (PLAIN_ROW, {"enable_thinkng": False}, "never reads 'enable_thinkng'.*Did you mean 'enable_thinking'"),
        (PLAIN_ROW, {"off": ""}, "never reads 'off'"),
        (PLAIN_ROW, {"enable_thinking": "false"}, "without quotes"),
        (PLAIN_ROW, {"messages": []}, "from each conversation"),
        (PLAIN_ROW, "enable_thinking=false", "Give a JSON object"),
        (PLAIN_ROW | {"chat_template_kwargs": {"effort": 1}}, None, "line 2.*never reads 'effort'"),
        (PLAIN_ROW | {"chat_template_kwargs": [1]}, None, "line 2.*JSON object"),
        ({"prompt": "a", "completion": "<think>x</think>b"}, OFF, "line 2.*thinking turned off"),
    ],
)
def test_an_argument_without_its_effect_is_refused(row, given, message):
    with pytest.raises(bd.InputError, match=message):
        prepared([PLAIN_ROW, row], SWITCHING, chat_template_kwargs=given)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["transformers", "peft", "onnx"])
def test_a_written_model_generates_with_its_arguments(format):
    job = prepared([PLAIN_ROW], SWITCHING, chat_template_kwargs=OFF, lora=2)
    bd.export(job.model, path := "out.onnx" if format == "onnx" else "out", format=format)
    as_tuned, with_thinking = (
        Generation(path, Sampling(), None, Machine(), template_arguments=given).prompt_length("a")
        for given in (None, {"enable_thinking": True})
    )
    assert as_tuned == with_thinking + len(["<think>", "</think>"])
