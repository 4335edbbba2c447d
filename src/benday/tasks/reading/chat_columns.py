"""Reads a table of conversations, and checks what concerns its columns as a whole."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from benday.base.errors import InputError
from benday.base.options import command_with, option
from benday.data.chat.conversations import TOOLS_KEYS
from benday.data.chat.layout import ANSWERS, MESSAGES, PROMPTS, QUESTIONS, CellError, ChatLayout
from benday.data.chat.template import ASSISTANT
from benday.data.chat.verdicts import without_rejected_rows
from benday.data.finding.source import DataSource
from benday.data.labels.classes import MAYBE_MISSING
from benday.data.processors.media_files import IMAGES, paths_column
from benday.data.tables.table import ColumnSpec, MissingColumnError, Table
from benday.data.tables.text_columns import require_no_missing_text
from benday.models.pretrained.vision import vision_architectures
from benday.tasks.reading.chat_layouts import INPUTS, columns_named, find_layout, is_filled
from benday.tasks.reading.reader import Reader

#: An answer depends on what these columns hold, so it would be wrong to learn it without them.
UNREAD_CONTEXT = (*TOOLS_KEYS, *INPUTS, "documents", "history", "image", "images", "audio", "video")
IMAGE_COLUMNS = ("images", "image", "file_names", "file_name")
#: So does the answer to a bare question. A finished prompt, or one that the user has named, may have them inside.
QUESTION_CONTEXT = ("choices", "options", "passage", "contexts")


@dataclass
class ChatColumns:
    """A table, and the layout of its conversations."""

    table: Table
    layout: ChatLayout

    def cells(self, row: int) -> dict[int, str]:
        return {place: self.table.columns[place][row] for place in self.layout.places}

    @contextmanager
    def naming_row(self, row: int) -> Iterator[None]:
        """Add the row's place in the file to an error from the block."""
        try:
            yield
        except CellError as error:
            raise self.table.fault(row, error.place, str(error)) from error
        except InputError as error:
            raise InputError(f"On {self.table.place_of(row)}: {error}") from error

    def has_tools_column(self) -> bool:
        return self.layout.tools is not None and is_filled(self.table, self.layout.tools)

    def has_turns(self) -> bool:
        """Return whether any row has tools or a list of messages, which only a chat template can lay out."""
        layout = self.layout
        if self.has_tools_column() or (layout.history is not None and is_filled(self.table, layout.history)):
            return True
        for row in range(len(self.table)):
            with self.naming_row(row):
                cells = self.cells(row)
                if any(isinstance(layout.value(cells[place], place), list) for place in layout.text_places):
                    return True
        return False


def require_no_unread_images(table: Table, layout: ChatLayout) -> None:
    for place in columns_named(table, ("image", "images")) if layout.images is None else ():
        if place not in layout.places and is_filled(table, place):
            raise InputError(
                f"{table.name} has the column {table.header[place]!r}. Only the task chat reads images, and only for "
                f"a vision-language model of the type {', '.join(sorted(vision_architectures()))}. To do without "
                "them, rename it."
            )


def require_no_unread_context(table: Table, layout: ChatLayout, is_prompt_named: bool) -> None:
    require_no_unread_images(table, layout)
    is_bare_question = not is_prompt_named and table.header[layout.prompt].casefold() in QUESTIONS
    needed = (*UNREAD_CONTEXT, *QUESTION_CONTEXT) if is_bare_question else UNREAD_CONTEXT
    for place, name in enumerate(table.header):
        if place not in layout.places and name.casefold() in needed and is_filled(table, place):
            raise InputError(
                f"{table.name} has the column {name!r}, which chat does not read beside these others. Join it to the "
                "prompt, or rename it."
            )


def _require_no_unread_answers(columns: ChatColumns) -> None:
    """Refuse whole conversations that end before their answer, if another column seems to hold that."""
    table = columns.table
    for place in columns_named(table, (*ANSWERS, "chosen")):
        for row, cell in enumerate(table.columns[place]):
            if not cell:
                continue
            with columns.naming_row(row):
                messages = columns.layout.conversation(columns.cells(row), with_labels=False).messages
            if messages and messages[-1]["role"] != ASSISTANT:
                raise InputError(
                    f"The conversation on {table.place_of(row)} ends before its answer, which seems to be in the "
                    f"column {table.header[place]!r}. Give {option('label', table.header[place])}, as "
                    f"in:\n  {command_with(label=table.header[place])}"
                )


def _require_real_system_messages(table: Table, place: int) -> None:
    for row, cell in enumerate(table.columns[place] if table.separator else ()):
        if cell.casefold() in MAYBE_MISSING:
            raise table.fault(row, place, f"is {cell}, which marks a missing text. Leave the cell empty")


def _lines_as_prompts(reader: Reader, source: DataSource) -> ChatColumns:
    lines = (numbered for path in source.paths for numbered in enumerate(reader.text_file(path).lines(), 1))
    table = Table(source.name, ["prompt"]).filled((number, [line.strip()]) for number, line in lines if line.strip())
    reader.shown = {"prompt": table.columns[0]}
    return ChatColumns(table, ChatLayout(0))


def _images_column(table: Table, layout: ChatLayout) -> int | None:
    """Return the column of images: one with a usual name, or else one that holds images or their paths."""
    if named := [place for place in columns_named(table, IMAGE_COLUMNS) if place not in layout.places]:
        return named[0]
    return paths_column(table, [ColumnSpec((table.header[place],)) for place in layout.places], IMAGES)


def read_chat_columns(reader: Reader, source: DataSource, with_labels: bool, takes_images: bool = False) -> ChatColumns:
    if len(reader.texts_named) > 1 or len(reader.labels_named) > 1:
        raise InputError(
            f"For chat, {option('text')} names the column of prompts and {option('label')} that of answers. Give each "
            "once."
        )
    prompt = ColumnSpec(tuple(reader.texts_named) or (*MESSAGES, *PROMPTS, "input"), option("text"))
    is_table = with_labels or reader.text or source.is_surely_table
    if not is_table and not source.starts_as_table(prompt, reader.encoding):
        return _lines_as_prompts(reader, source)

    try:
        table = reader.table(source, [prompt], with_labels)
    except MissingColumnError as error:
        if reader.texts_named or len(error.header) < 2:
            raise
        # A spreadsheet with names of its own. Its columns may still be told by their cells, or else be listed.
        table = reader.table(source, [ColumnSpec((max(error.header, key=len),))], with_labels)
    columns = ChatColumns(table, layout := find_layout(reader, table, with_labels))
    if takes_images:
        layout.images = _images_column(table, layout)
    if layout.system is not None:
        _require_real_system_messages(table, layout.system)
    if with_labels:
        require_no_unread_context(table, layout, is_prompt_named=bool(reader.texts_named))
        columns.table, verdicts = without_rejected_rows(table, layout.places, reader.notes)
        reader.note_unread(table, [*layout.places, *verdicts])
        for place in layout.text_places:
            require_no_missing_text(columns.table, place)
        if layout.is_whole:
            _require_no_unread_answers(columns)
    else:
        require_no_unread_images(table, layout)
    return columns
