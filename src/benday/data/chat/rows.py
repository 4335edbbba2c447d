"""From one row's cells to its token rows. It depends on no other row, so any process can encode any part of a table."""

import json
from typing import NamedTuple

import numpy as np

from benday.data.chat.conversations import Conversation
from benday.data.chat.encoding import ChatEncoder, ImageTexts
from benday.data.chat.layout import Cells, ChatLayout
from benday.data.chat.template import ChatTemplate
from benday.data.chat.template_arguments import with_row_arguments
from benday.data.processors.text import TextSettings
from benday.ir.types import INT32, Array

MOST_ENCODERS = 16


class EncodedRow(NamedTuple):
    """The token rows of one conversation. It has several if the template rewrites earlier turns."""

    ids: list[Array]  # none if no answer is wanted, or if none starts within the longest length
    labels: list[Array]  # for each token, its id plus one if it is scored, and else zero
    is_cut: bool = False  # whether an answer was truncated
    is_unwanted: bool = False  # whether all of its answers are marked as not to be learned


class RowEncoder:
    """Tokenizes the rows of a table. Its methods raise `InputError`, to which the caller adds the row's place."""

    def __init__(self, layout: ChatLayout, template: ChatTemplate, settings: TextSettings) -> None:
        self._layout, self._template, self._settings = layout, template, settings
        self._usual_encoder = ChatEncoder(template, settings)
        self._encoders: dict[str, ChatEncoder] = {}  # by a row's template arguments, as JSON

    def _encoder(self, conversation: Conversation) -> ChatEncoder:
        if not conversation.arguments:
            return self._usual_encoder
        key = json.dumps(conversation.arguments, default=str)
        if key not in self._encoders:
            if len(self._encoders) == MOST_ENCODERS:
                self._encoders.clear()
            template = with_row_arguments(self._template, conversation.arguments)
            self._encoders[key] = ChatEncoder(template, self._settings)
        return self._encoders[key]

    def prompt(self, cells: Cells) -> Array:
        """Return the tokens after which the model is to answer the row."""
        return self.prompt_of(self._layout.prompt_conversation(cells))

    def prompt_of(self, conversation: Conversation, images: ImageTexts | None = None) -> Array:
        ids = self._encoder(conversation).prompt_ids(conversation.messages, conversation.tools, images)
        return np.array(ids, INT32)

    def training_rows(self, cells: Cells) -> EncodedRow:
        return self.rows_of(self._layout.conversation(cells, with_labels=True))

    def rows_of(self, conversation: Conversation, images: ImageTexts | None = None) -> EncodedRow:
        if not conversation.learned:
            return EncodedRow([], [], is_unwanted=True)
        rows = self._encoder(conversation).training_rows(
            conversation.messages, conversation.learned, conversation.tools, images
        )
        all_ids, all_labels = [], []
        for row in rows:
            if any(row.is_scored):
                all_ids.append(ids := np.array(row.ids, INT32))
                all_labels.append(np.where(row.is_scored, ids + 1, 0).astype(INT32))
        return EncodedRow(all_ids, all_labels, is_cut=bool(all_ids) and any(row.is_cut for row in rows))
