"""Compares the rows of the task chat with transformers' `apply_chat_template`, for any chat templates.

    python tests/support/oracles/chat_templates.py TEMPLATE.jinja... [--show]

llama.cpp and TRL each ship dozens of real templates. They are tried with SmolLM2's tokenizer, to which the markers of
each are added. A line for each template says how each conversation fared:

    =  every row has the tokens of transformers, with the model's own template
    +  the same, with the template as Benday extended it
    p  some answer follows transformers' generation prompt, since the finished conversation's tokens do not
    r  refused
    ?  transformers fails on it
    X  wrong, and the exit status is 1
"""

import copy
import json
import re
import sys
from pathlib import Path
from unittest import mock

from jinja2 import TemplateError
from transformers import AutoTokenizer

from benday.base.errors import InputError
from benday.data.chat.encoding import ChatEncoder
from benday.data.chat.messages import read_message
from benday.data.chat.template import TRAINING_DATE, ChatTemplate
from benday.data.chat.template_arguments import with_arguments
from benday.data.chat.template_extension import extended, lacks_reasoning, lacks_tools
from benday.data.chat.template_support import TemplateSupport
from benday.data.processors.text import TextSettings

MARKER = re.compile(r"<[|\uff5c][^\s<>'\"]+[|\uff5c]>|<\|\w+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>|<SPECIAL_\d+>")
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "Where"}},
    "required": ["city"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": PARAMETERS}}
    for name in ("get_weather", "get_clock")
]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, city, call_id):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": {"city": city}}}


def result(text, call_id):
    return {"role": "tool", "content": text, "tool_call_id": call_id}


SYSTEM = {"role": "system", "content": "Sys0 be brief."}
ONE_CALL = [call("get_weather", "Zürich1", "abcdefgh1")]
TWO_CALLS = [*ONE_CALL, call("get_clock", "Oslo2", "abcdefgh2")]
RESULT, SECOND_RESULT = result('{"sky": "Res1"}', "abcdefgh1"), result("Res2", "abcdefgh2")
ROUND = [user("Ask1?"), assistant("", tool_calls=ONE_CALL), RESULT, assistant("Say1.")]
THINKING = [user("Ask1?"), assistant("Say1.", reasoning_content="Think1.")]
#: Each has messages, tools and template arguments.
CASES = {
    "plain": ([user("Ask1?"), assistant("Say1.")], [], {}),
    "turns": ([SYSTEM, user("Ask1?"), assistant("Say1."), user("Ask2?"), assistant("Say2.")], [], {}),
    "call": (ROUND[:2], TOOLS, {}),
    "round": (ROUND, TOOLS, {}),
    "rounds": ([SYSTEM, *ROUND, user("Ask2?"), assistant("Say2.")], TOOLS, {}),
    "parallel": ([user("Ask1?"), assistant("", tool_calls=TWO_CALLS), RESULT, SECOND_RESULT, ROUND[-1]], TOOLS, {}),
    "text+call": ([user("Ask1?"), assistant("Say0.", tool_calls=ONE_CALL), *ROUND[2:]], TOOLS, {}),
    "thought": (THINKING, [], {}),
    "thoughts": ([*THINKING, user("Ask2?"), assistant("Say2.", reasoning_content="Think2.")], [], {}),
    "thought+call": (
        [ROUND[0], assistant("", tool_calls=ONE_CALL, reasoning_content="Think1."), *ROUND[2:]],
        TOOLS,
        {},
    ),
    "no thinking": (
        [user("Ask1?"), assistant("Say1."), user("Ask2?"), assistant("Say2.")],
        [],
        {"enable_thinking": False},
    ),
}


def words_in(value, kinds):
    return sorted(re.findall(rf"(?:{kinds})\d", json.dumps(value, ensure_ascii=False)))


def compare(tokenizer, settings, own, messages, tools, arguments):
    """Return the letter for one conversation, and what to show of it."""
    if not all(name in own.source for name in arguments):
        return " ", ""
    template = with_arguments(own, arguments)
    support = TemplateSupport(template)
    is_extended = (tools and lacks_tools(support)) or (words_in(messages, "Think") and lacks_reasoning(support))
    template = extended(template) if is_extended else template
    learned = [position for position, message in enumerate(messages) if message["role"] == "assistant"]
    rows = ChatEncoder(template, settings).training_rows(list(map(read_message, messages)), learned, tools)
    adapted = TemplateSupport(template).adapted(messages)

    def expected(count, awaits_answer):
        source, given = (template.source, {}) if is_extended else (None, arguments)
        return tokenizer.apply_chat_template(
            adapted[:count],
            tools=tools or None,
            chat_template=source,
            add_generation_prompt=awaits_answer,
            return_dict=False,
            **given,
        )

    letter, shown, scored, count = "+" if is_extended else "=", "", "", 0
    for row in rows:
        flags = [False, *row.is_scored, False]
        bounds = [index for index in range(len(flags) - 1) if flags[index] != flags[index + 1]]
        count += len(bounds) // 2
        pieces = [row.ids[start:end] for start, end in zip([0, *bounds], [*bounds, None], strict=True)]
        texts = list(map(tokenizer.decode, pieces))
        scored += " ".join(texts[1::2])
        shown += "\n  " + repr("".join(f"«{text}»" if index % 2 else text for index, text in enumerate(texts)))
        last = learned[count - 1]
        context = "".join(texts[:-2])
        if row.ids != expected(last + 1, awaits_answer=False) and letter != "X":
            letter = "p" if context == tokenizer.decode(expected(last, awaits_answer=True)) else "X"
        if words_in(messages[:last], "Sys|Ask|Res") != words_in(context, "Sys|Ask|Res"):
            letter = "X"
        if tools and "get_clock" not in texts[0]:
            letter = "X"
    answers = [message for message in messages if message["role"] == "assistant"]
    kinds = "Sys|Ask|Res|Say|Think|rich|Oslo"
    if count != len(learned) or words_in(scored, kinds) != words_in(answers, kinds):
        letter = "X"
    return letter, shown


@mock.patch("transformers.utils.chat_template_utils.datetime", mock.Mock(now=lambda: TRAINING_DATE))
def main():
    print(", ".join(CASES))
    base, has_failed = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), False
    for path in (Path(name) for name in sys.argv[1:] if name != "--show"):
        source = path.read_text()
        tokenizer = copy.deepcopy(base)
        tokenizer.add_tokens(sorted(set(MARKER.findall(source))), special_tokens=True)
        tokenizer.add_tokens(["<think>", "</think>", "\n\n"])  # as Llama's and Qwen's tokenizers have
        settings = TextSettings(tokenizer.backend_tokenizer.to_str(), 4096, specials={"end": tokenizer.eos_token_id})
        # A template for tools alone is the second of its model's two.
        sources = {"default": tokenizer.chat_template, "tool_use": source} if "tool_use" in path.name else source
        own = ChatTemplate.among({}, tokenizer.special_tokens_map | {"chat_template": sources})
        tokenizer.chat_template = sources
        letters, details = "", ""
        for name, case in CASES.items():
            try:
                letter, shown = compare(tokenizer, settings, own, *case)
            except InputError as error:
                letter, shown = "r", str(error)
            except TemplateError as error:
                letter, shown = "?", str(error)
            letters += letter
            if "--show" in sys.argv:
                details += f"\n{letter} {name}: {shown}"
        print(letters, path.stem, details)
        has_failed |= "X" in letters
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
