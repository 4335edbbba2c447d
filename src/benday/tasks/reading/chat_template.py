"""Chooses the chat template for a table: the model's own, with its arguments and with what the data needs of it."""

import re
from typing import Any, cast

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.chat.layout import arguments_in
from benday.data.chat.template import PLAIN_TEMPLATE, ChatTemplate
from benday.data.chat.template_arguments import Arguments, parsed_arguments, with_arguments
from benday.data.chat.template_extension import extended, lacks_reasoning, lacks_tools
from benday.data.chat.template_support import TemplateSupport
from benday.models.pretrained.tokenizer_reading import tokenizer_settings_in
from benday.tasks.config.model_files import tokenizer_files
from benday.tasks.reading.chat_columns import ChatColumns
from benday.tasks.reading.reader import Reader

#: A row with tools or reasoning has such a key or role in its JSON. Looking for that first saves reading most rows.
TOOL_WORDS = re.compile(r'(?i)"\s*(tool|function|observation|ipython)\w*\s*"(?!: null)')
REASONING_WORDS = re.compile(r'(?i)"(reasoning|reasoning_content|thinking|function_call|tool_call)"(?!: null)')


def _model_template(reader: Reader, columns: ChatColumns) -> ChatTemplate:
    """Return the model's own template or, for plain prompts and answers, one that joins them."""
    settings, files = reader.settings(), tokenizer_files(reader.model, reader.tokenizer)
    own = tokenizer_settings_in(files)
    if template := ChatTemplate.among(files, own):
        return template
    end = settings.special("end")
    if end is None or columns.has_turns():
        raise InputError(
            "The model has no chat template. Tune one that has, such as its instruct form, or give "
            f"{option('tokenizer')} one's folder."
        )
    reader.notes.append("The model has no chat template, so a prompt, a line break and its answer are joined.")
    plain = ChatTemplate.among({}, {"eos_token": settings.spelled(end)} | own | {"chat_template": PLAIN_TEMPLATE})
    return cast(ChatTemplate, plain)


def _with_table_arguments(template: ChatTemplate, columns: ChatColumns, given: dict[str, Any]) -> ChatTemplate:
    """Write the `given` arguments into the template, with those on which all rows agree. A row's own win."""
    place = columns.layout.arguments
    if place is None:
        return with_arguments(template, given)
    first: dict[str, Any] = {}
    varying: set[str] = set()
    previous = None
    for row, cell in enumerate(columns.table.columns[place]):
        if cell == previous:
            continue
        previous = cell
        try:
            own = given | arguments_in(cell)
        except InputError as error:
            raise columns.table.fault(row, place, str(error)) from error
        if row == 0:
            first = own
        varying.update(name for name in own.keys() | first.keys() if own.get(name) != first.get(name))
    agreed = {name: value for name, value in first.items() if name not in varying}
    return with_arguments(template, given | agreed, varying)


def _unsupported_content(template: ChatTemplate, columns: ChatColumns) -> str | None:
    """Return what the table has that the template would drop, if anything."""
    support = TemplateSupport(template)
    needs_tools, needs_reasoning = lacks_tools(support), lacks_reasoning(support)
    if needs_tools and columns.has_tools_column():
        return "tools"
    patterns = [pattern for pattern, needs in ((TOOL_WORDS, needs_tools), (REASONING_WORDS, needs_reasoning)) if needs]
    for row in range(len(columns.table)) if patterns else ():
        cells = columns.cells(row)
        if any(pattern.search(cell) for pattern in patterns for cell in cells.values()):
            with columns.naming_row(row):
                conversation = columns.layout.conversation(cells, with_labels=False)
            if needs_tools and conversation.uses_tools:
                return "tools"
            if needs_reasoning and conversation.has_reasoning:
                return "reasoning"
    return None


def template_for(reader: Reader, columns: ChatColumns, arguments: Arguments | str | None = None) -> ChatTemplate:
    """Return the template with which the table's rows are rendered. The tuned model gets that of the training data."""
    stored = reader.settings().chat
    template = ChatTemplate(**stored) if stored else _model_template(reader, columns)
    template = _with_table_arguments(template, columns, parsed_arguments(arguments))
    if content := _unsupported_content(template, columns):
        reader.notes.append(
            f"{columns.table.name} has {content}, which the model's chat template does not fully show, so Benday "
            "extends the template with the usual tags, such as <tool_call> and <think>."
        )
        return extended(template)
    return template
