"""What a chat template can show of tools and reasoning, and in which form it needs them.

Templates declare none of this, so it is found by rendering short conversations.
"""

import json
from collections.abc import Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

from benday.base.errors import InputError
from benday.data.chat.answer_format import ANSWER, QUESTION, opens_thought
from benday.data.chat.messages import REASONING, REASONING_KEYS, TOOL, calls_of
from benday.data.chat.template import ASSISTANT, ChatTemplate, Message, Tool
from benday.data.chat.template_sandbox import LimitError

NAME, VALUE, RESULT, THOUGHT, RULE = "trial_function", "Trial value", "Trial result", "Trial thought", "Trial rule"
USER_MESSAGE, ANSWER_MESSAGE = {"role": "user", "content": QUESTION}, {"role": ASSISTANT, "content": ANSWER}
PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": NAME, "description": "A trial.", "parameters": PARAMETERS}}]
#: Mistral's templates take only ids of this length.
SHORT_ID_LENGTH = 9


class CallForm(NamedTuple):
    """How a template needs a message with tool calls. The defaults are transformers' convention."""

    needs_ids: bool = False
    has_text_arguments: bool = False  # as JSON, in place of an object
    has_null_content: bool = False  # in place of an empty text
    needs_short_ids: bool = False


def _call_message(call_id: str | None = None) -> Message:
    call = {"type": "function", "function": {"name": NAME, "arguments": {"key": VALUE}}}
    return {"role": ASSISTANT, "content": "", "tool_calls": [{"id": call_id, **call} if call_id else call]}


def _with_ids(messages: Sequence[Message], short_only: bool) -> list[Message]:
    """Give an id to each call that lacks one which the template takes, and to the result that answers the call."""
    result: list[Message] = []
    unanswered: list[tuple[str | None, str]] = []  # each call's id in the file, and its id here
    count = 0
    for message in messages:
        if calls := calls_of(message):
            unanswered = []
            for call in calls:
                count += 1
                own = call.get("id")
                is_usable = own and (not short_only or len(own) == SHORT_ID_LENGTH)
                unanswered.append((own, own if own and is_usable else f"call{count:05}"))
            calls = [call | {"id": new} for call, (_, new) in zip(calls, unanswered, strict=True)]
            result.append({**message, "tool_calls": calls})
        elif message["role"] == TOOL and unanswered:
            answered = next((ids for ids in unanswered if ids[0] == message.get("tool_call_id")), unanswered[0])
            unanswered.remove(answered)
            result.append({**message, "tool_call_id": answered[1]})
        else:
            result.append(message)
    return result


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _in_form(messages: Sequence[Message], form: CallForm) -> list[Message]:
    result = _with_ids(messages, form.needs_short_ids) if form.needs_ids else list(messages)
    for position, message in enumerate(result):
        if calls := calls_of(message):
            calls = list(map(_with_text_arguments, calls)) if form.has_text_arguments else calls
            content = None if form.has_null_content and not message["content"] else message["content"]
            result[position] = {**message, "content": content, "tool_calls": calls}
    return result


class TemplateSupport:
    """Tries out a template, once for each question that is asked about it."""

    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def _trial(self, messages: Sequence[Message], tools: Sequence[Tool] = (), awaits_answer: bool = False) -> str:
        """Return the rendered text, which is empty if the template rejects the conversation."""
        try:
            return self._template.render(messages, awaits_answer, tools=tools)
        except InputError as error:
            if isinstance(error.__cause__, LimitError):  # every further trial would take as long
                raise
            return ""

    def _shows_role(self, role: str) -> bool:
        return RULE in self._trial([{"role": role, "content": RULE}, USER_MESSAGE], awaits_answer=True)

    @cached_property
    def shows_system(self) -> bool:
        return self._shows_role("system")

    @cached_property
    def shows_developer(self) -> bool:
        return self._shows_role("developer")

    @cached_property
    def shows_tools(self) -> bool:
        return NAME in self._trial([USER_MESSAGE], TOOLS, awaits_answer=True)

    @cached_property
    def moves_tools(self) -> bool:
        """Whether the tools stand before the user's last message, wherever that is, as in Mistral's templates."""
        return NAME in self._trial([USER_MESSAGE, ANSWER_MESSAGE, USER_MESSAGE], TOOLS).partition(ANSWER)[2]

    @cached_property
    def call_form(self) -> CallForm | None:
        """The form in which the template writes a call's name and arguments, or None if it does in none."""
        for has_null_content, has_text_arguments, needs_ids in product((False, True), repeat=3):
            form = CallForm(needs_ids, has_text_arguments, has_null_content)
            text = self._trial(_in_form([USER_MESSAGE, _call_message()], form), TOOLS).partition(QUESTION)[2]
            is_python_dict = str({"key": VALUE}) in text
            if NAME in text and VALUE in text and not is_python_dict:
                with_long_id = _in_form([USER_MESSAGE, _call_message("call_with_a_long_id")], form)
                return form._replace(needs_short_ids=needs_ids and not self._trial(with_long_id, TOOLS))
        return None

    @cached_property
    def header_after_result(self) -> str | None:
        """What a generation prompt has after a tool's result, or None if the template does not show results."""
        call = _call_message() if self.call_form else ANSWER_MESSAGE
        messages = self.adapted([USER_MESSAGE, call, {"role": TOOL, "content": RESULT}])
        _, result, header = self._trial(messages, TOOLS, awaits_answer=True).rpartition(RESULT)
        return header if result else None

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message under which the template looks for its reasoning, if it does."""
        for key in REASONING_KEYS:
            if THOUGHT in self._trial([USER_MESSAGE, {**ANSWER_MESSAGE, key: THOUGHT}]):
                return key
        return None

    @cached_property
    def keeps_thought_in_content(self) -> bool:
        return THOUGHT in self._trial(
            [USER_MESSAGE, {"role": ASSISTANT, "content": f"<think>{THOUGHT}</think>{ANSWER}"}]
        )

    @cached_property
    def opens_thought(self) -> bool:
        return opens_thought(self._trial([USER_MESSAGE], awaits_answer=True))

    def adapted(self, messages: Sequence[Message]) -> list[Message]:
        """Return the messages in the form that the template needs."""
        has_calls = any(map(calls_of, messages))
        result = _in_form(messages, self.call_form) if has_calls and self.call_form else list(messages)
        for position, message in enumerate(result):
            if message["role"] == "developer" and not self.shows_developer:
                result[position] = {**message, "role": "system"}
            if REASONING in message and (own_key := self.reasoning_key):
                result[position] = {own_key if key == REASONING else key: value for key, value in message.items()}
        return result
