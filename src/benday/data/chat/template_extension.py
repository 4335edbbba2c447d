"""Teaches tools and reasoning to a chat template that would ignore them.

Jinja code is put before the template, and turns what the template lacks into the text of ordinary messages. The tuned
model is written with that code, so transformers and llama.cpp render what was trained. The tags are those of Hermes and
Qwen, which inference servers know how to parse. A conversation without tools or reasoning is rendered as before.
"""

from benday.data.chat.messages import REASONING
from benday.data.chat.template import ChatTemplate
from benday.data.chat.template_support import TemplateSupport

#: Runs the code in the place of BODY for each message. That code adds to the new list, `rewritten.messages`.
LOOP = """\
{% set rewritten = namespace(messages=[], text='') %}
{% for message in messages %}
BODY
{% endfor %}
{% set messages = rewritten.messages %}
"""
RESULTS = r"""{# The results of tools become a user's message. #}
    {% if message.role == 'tool' %}
        {% set rewritten.text = rewritten.text + '<tool_response>\n' + message.content + '\n</tool_response>' %}
        {% if not loop.last and messages[loop.index0 + 1].role == 'tool' %}
            {% set rewritten.text = rewritten.text + '\n' %}
        {% else %}
            {% set rewritten.messages = rewritten.messages + [{'role': 'user', 'content': rewritten.text}] %}
            {% set rewritten.text = '' %}
        {% endif %}
    {% else %}
        {% set rewritten.messages = rewritten.messages + [message] %}
    {% endif %}"""
CALLS = r"""{# Tool calls follow the text of their message. #}
    {% if message.tool_calls %}
        {% set rewritten.text = message.content or '' %}
        {% for call in message.tool_calls %}
            {% set function = call.function or call %}
            {% set arguments = function.arguments if function.arguments is string else function.arguments | tojson %}
            {% set written = '{"name": "' + function.name + '", "arguments": ' + arguments + '}' %}
            {% set gap = '\n' if rewritten.text else '' %}
            {% set rewritten.text = rewritten.text + gap + '<tool_call>\n' + written + '\n</tool_call>' %}
        {% endfor %}
        {% set answer = {'role': 'assistant', 'content': rewritten.text, 'REASONING': message.REASONING or ''} %}
        {% set rewritten.messages = rewritten.messages + [answer] %}
    {% else %}
        {% set rewritten.messages = rewritten.messages + [message] %}
    {% endif %}"""
THOUGHTS = r"""{# Reasoning goes before the text of its message. #}
    {% if message.reasoning_content %}
        {% set text = '<think>\n' + (message.reasoning_content | trim) + '\n</think>\n\n' + (message.content or '') %}
        {% if message.tool_calls %}
            {% set answer = {'role': 'assistant', 'content': text, 'tool_calls': message.tool_calls} %}
        {% else %}
            {% set answer = {'role': 'assistant', 'content': text} %}
        {% endif %}
        {% set rewritten.messages = rewritten.messages + [answer] %}
    {% else %}
        {% set rewritten.messages = rewritten.messages + [message] %}
    {% endif %}"""
TOOLS = r"""{# The tools are listed at the start of the conversation. #}
{% if tools %}
    {% set listing = namespace(text='You can call these tools:\n<tools>\n') %}
    {% for tool in tools %}
        {% set listing.text = listing.text + (tool | tojson) + '\n' %}
    {% endfor %}
    {% set listing.text = listing.text + '</tools>INSTRUCTION' %}
    {% if messages[0].role == 'system' %}
        {% set messages = [{'role': 'system', 'content': messages[0].content + '\n\n' + listing.text}] + messages[1:] %}
    {% else %}
        {% set messages = PLACED %}
    {% endif %}
{% endif %}
"""
INSTRUCTION = r'\nTo call one, write:\n<tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>'
IN_SYSTEM_MESSAGE = "[{'role': 'system', 'content': listing.text}] + messages"
IN_FIRST_MESSAGE = (
    r"[{'role': messages[0].role, 'content': listing.text + '\n\n' + messages[0].content}] + messages[1:]"
)


def lacks_tools(support: TemplateSupport) -> bool:
    return not support.shows_tools or not support.call_form or support.header_after_result is None


def lacks_reasoning(support: TemplateSupport) -> bool:
    """Return whether the template ignores reasoning, and would show it as a part of the answer's text.

    One that cuts every thought from that text, or opens one itself, as DeepSeek-R1's does, cannot be helped here.
    `ChatEncoder` puts the thought after its generation prompt.
    """
    return not support.reasoning_key and support.keeps_thought_in_content and not support.opens_thought


def extended(template: ChatTemplate) -> ChatTemplate:
    """Return the template with all that it lacks of tools, tool calls, their results and reasoning."""
    support, code = TemplateSupport(template), ""
    if support.header_after_result is None:
        code += LOOP.replace("BODY", RESULTS)
    if not support.call_form:
        code += LOOP.replace("BODY", CALLS.replace("REASONING", support.reasoning_key or REASONING))
    if lacks_reasoning(support):
        code += LOOP.replace("BODY", THOUGHTS)
    if not support.shows_tools:
        listing = TOOLS.replace("INSTRUCTION", "" if support.call_form else INSTRUCTION)
        code += listing.replace("PLACED", IN_SYSTEM_MESSAGE if support.shows_system else IN_FIRST_MESSAGE)
    return ChatTemplate(code + template.source, template.tokens)
