"""The answers of conversations."""

from dataclasses import asdict
from pathlib import Path
from typing import cast

import numpy as np

from benday.base.errors import InputError
from benday.data.chats import PLAIN_TEMPLATE, ChatTemplate, Message
from benday.data.conversations import ANSWER, messages_in, scored_tokens, value_in
from benday.data.dataset import Dataset
from benday.data.ragged import PackedRows
from benday.data.tables import Table, Wanted, starts_as_table
from benday.data.texts import TOKEN_LABELS
from benday.data.tokens import TextSettings
from benday.ir.types import INT32, Array
from benday.tasks.companions import settings_beside, tokenizer_files, tokenizer_in
from benday.tasks.kinds.lm import NextToken
from benday.tasks.reading.reader import TABLE_SUFFIXES, Reader

MESSAGES = Wanted(("messages", "conversations", "conversation"))
SYSTEM = Wanted(("system",))


class Chat(NextToken):
    name = "chat"
    reads_own_files = True
    writes_text = True
    usual_length = 512

    def _columns(self, reader: Reader, path: Path, with_labels: bool) -> tuple[Table, dict[int, str]]:
        """The table, and the role of each column that is read. A list of messages has its own."""
        if len(reader.texts_named) > 1 or len(reader.labels_named) > 1:
            raise InputError(
                "For chat, --text names the column of prompts and --label that of answers. Give each once."
            )
        prompt = Wanted(tuple(reader.texts_named) or (*MESSAGES.names, "prompt", "text"), "--text")
        answer = Wanted(tuple(reader.labels_named) or ("completion", "response", "answer"), "--label")
        is_table = with_labels or reader.text or path.suffix.lower() in TABLE_SUFFIXES
        if not is_table and not starts_as_table(path, prompt, reader.encoding):
            lines = [
                (number, [line.strip()])
                for number, line in enumerate(reader.content(path).split("\n"), 1)
                if line.strip()
            ]
            table = Table(repr(str(path)), ["prompt"]).filled(iter(lines))
            reader.shown = {"prompt": table.columns[0]}
            return table, {0: "user"}
        table = reader.table(path, [prompt], with_labels)
        place = table.find(prompt)
        is_whole = not reader.label and (place in MESSAGES.places(table.header) or not answer.places(table.header))
        is_whole = is_whole and (table.header[place].casefold() not in ("prompt", "text") or not with_labels)
        roles = dict.fromkeys(SYSTEM.places(table.header), "system") | {place: "user"}
        roles |= {table.find(answer): ANSWER} if with_labels and not is_whole else {}
        if with_labels:
            for each in (each for each in table.header if each.casefold() in ("tools", "input", "context")):
                if any(table.columns[table.header.index(each)]) and table.header.index(each) not in roles:
                    raise InputError(
                        f"{table.name} has the column {each!r}, which chat does not read. Join it to the prompt, or "
                        "rename it."
                    )
            reader.note_unread(table, roles)
        return table, roles

    def _template(self, reader: Reader, has_turns: bool) -> ChatTemplate:
        settings = reader.settings()
        if not settings.chat:
            files = tokenizer_files(reader.document, reader.tokenizer)
            own = tokenizer_in(files, settings_beside(reader.document, "config.json"))[1] if files else {}
            found, end = ChatTemplate.among(files, own), settings.special("end")
            if not found and (has_turns or end is None):
                raise InputError(
                    "The model has no chat template. Tune one that has, such as its instruct form, or give --tokenizer "
                    "one's folder."
                )
            if not found and end is not None:
                reader.notes.append(
                    "The model has no chat template, so a prompt, a line break and its answer are joined."
                )
                named = ChatTemplate.among({}, own | {"chat_template": PLAIN_TEMPLATE})
                found = named and ChatTemplate(PLAIN_TEMPLATE, {"eos_token": settings.spelled(end)} | named.tokens)
            assert found is not None
            settings.chat = asdict(found)
        return ChatTemplate(**settings.chat)

    def examples(self, reader: Reader, path: Path, with_labels: bool) -> Dataset:
        table, roles = self._columns(reader, path, with_labels)
        settings, rows, labels, cut, lost = reader.settings(), [], [], 0, 0
        for row, line in enumerate(table.lines):
            messages = [each for place, role in roles.items() for each in messages_in(table, row, place, role)]
            has_turns = any(isinstance(value_in(table, row, place), list) for place in roles)
            template = self._template(reader, has_turns)
            if with_labels and not any(each["role"] == ANSWER and each["content"].strip() for each in messages):
                raise InputError(
                    f"Line {line} of {table.name} has no answer by the assistant. Add one or remove the row."
                )
            try:
                ids, is_scored = (
                    scored_tokens(template, settings, messages)
                    if with_labels
                    else self._prompt(template, settings, messages)
                )
            except InputError as error:
                raise InputError(f"On line {line} of {table.name}: {error}") from error
            kept = settings.max_length if with_labels else len(ids)
            if with_labels and not any(is_scored[:kept]):
                lost += 1
                continue
            cut += any(is_scored[kept:])
            rows.append(own := np.array(ids[:kept], INT32))
            labels.append((own + 1) * np.array(is_scored[:kept], INT32))
        reader.note_cut(cut, len(table), "conversations")
        if lost:
            problem = f"{lost:,} of the {len(table):,} rows of {table.name} have no answer in their first {kept} tokens"
            if not rows:
                raise InputError(f"{problem}. Raise --max-length.")
            reader.notes.append(f"{problem} (--max-length), and are left out.")
        return reader.tokens(table.name, rows, {TOKEN_LABELS: cast(Array, PackedRows.of(labels))}, with_labels)

    @staticmethod
    def _prompt(
        template: ChatTemplate, settings: TextSettings, messages: list[Message]
    ) -> tuple[list[int], list[bool]]:
        """A conversation that ends in an answer is asked for that again."""
        asked = messages[:-1] if messages and messages[-1]["role"] == ANSWER else messages
        (ids,) = settings.ids_of([template.render(asked, awaits_answer=True)])
        return ids, [False] * len(ids)
