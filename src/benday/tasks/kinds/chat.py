"""The answers of conversations."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import cast

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.chat.rows import RowEncoder
from benday.data.collation.dataset import Dataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.texts import TOKEN_LABELS, TOKENS
from benday.data.finding.source import DataSource
from benday.ir.types import INT32, Array
from benday.models.model import Model
from benday.models.pretrained.vision import image_input_of, vision_of
from benday.models.pretrained.with_images import require_vision
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.jobs.chat_images import ChatImages
from benday.tasks.jobs.teacher import Teacher
from benday.tasks.kinds.lm import NextToken, NextTokenData
from benday.tasks.reading.chat_columns import ChatColumns, read_chat_columns
from benday.tasks.reading.chat_template import template_for
from benday.tasks.reading.chat_tokens import tokenized_chats
from benday.tasks.reading.files import read_labelled_or_not
from benday.tasks.reading.image_chats import has_images, read_image_chats
from benday.tasks.reading.reader import Reader
from benday.tasks.validation.evaluator import Evaluator

#: The longest answer that a teacher writes to a prompt that has none.
MOST_ANSWER_TOKENS = 256


def _prompts(columns: ChatColumns, encoder: RowEncoder) -> Iterator[Array]:
    for row in range(len(columns.table)):
        with columns.naming_row(row):
            ids = encoder.prompt(columns.cells(row))
        yield ids


class ChatData(NextTokenData):
    """Reads conversations, and tokenizes them with the chat template so that only the answers have labels."""

    reads_own_files = True
    usual_length = 512
    images: ChatImages | None = None  # if the data has any
    has_read_texts = False  # with no images

    def examples(self, reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
        model = reader.model
        has_tower = vision_of(model.pretrained) is not None
        columns, settings = read_chat_columns(reader, source, with_labels, has_tower), reader.settings()
        template = template_for(reader, columns, reader.chat_template_kwargs)
        if not reader.is_fitted or not settings.chat:
            settings.chat = asdict(template)
        if self._reads_images(reader, columns, has_tower and has_images(columns)):
            self.images, self.has_images = self.images or ChatImages(reader, with_labels), True
            catalog, tower = self.images.catalog, self.images.encoder
            return read_image_chats(reader, source, columns, template, catalog, tower, with_labels)
        if not with_labels:
            encoder = RowEncoder(columns.layout, template, settings)
            return reader.tokens(columns.table.name, _prompts(columns, encoder), {}, with_labels)
        ids, labels = tokenized_chats(reader, columns, template)
        return reader.tokens(columns.table.name, ids, {TOKEN_LABELS: cast(Array, labels)}, with_labels)

    def _reads_images(self, reader: Reader, columns: ChatColumns, has_any: bool) -> bool:
        """Return whether the model gets inputs for images. The training data decides that for all later files."""
        if self.images or image_input_of(reader.model.pretrained) != "none":
            has_any = True
        elif has_any and self.has_read_texts:
            raise InputError(f"{columns.table.name} has images, and the training data has none. Give data of one kind.")
        if self.options.train_vision and not has_any:
            require_vision(reader.model)
            raise InputError(f"{columns.table.name} has no images. Leave out {option('train_vision')}.")
        if has_any and self.options.teacher:
            raise InputError(f"A {option('teacher')} reads no images. Leave out one or the other.")
        self.has_read_texts = not has_any
        return has_any

    def examples_for(self, teacher: Teacher, reader: Reader, source: DataSource) -> Dataset:
        """Where the data has only prompts, the teacher's greedy answers complete them."""
        dataset, has_answers = read_labelled_or_not(reader, source)
        if has_answers:
            return dataset
        prompts, settings = list(dataset.arrays[TOKENS]), reader.settings()
        if (room := settings.max_length - max(map(len, prompts))) < 1:
            raise InputError(f"A prompt of {dataset.name} leaves no room for an answer. Raise {option('max_length')}.")
        answers = teacher.answers_to(prompts, settings, min(room, MOST_ANSWER_TOKENS))
        ids = [np.concatenate(both).astype(INT32) for both in zip(prompts, answers, strict=True)]
        labels = (np.where(np.arange(len(row)) < len(own), 0, row + 1) for row, own in zip(ids, prompts, strict=True))
        return reader.tokens(dataset.name, ids, {TOKEN_LABELS: cast(Array, RaggedRows.of(labels))}, with_labels=True)


class ConversationTask(NextToken):
    """The base of the tasks that read conversations through the model's chat template."""

    writes_text = reads_chats = True


class Chat(ConversationTask):
    """The task `chat`: causal language modelling, with the loss on the assistant's answers alone."""

    name = "chat"
    options_taken = ("teacher", "train_vision")
    data_class = ChatData
    data: ChatData

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        headed = super().with_head(head, training)
        return replace(headed, model=self.for_batches(headed.model))

    def for_batches(self, model: Model) -> Model:
        return self.data.images.model_for(model) if self.data.images else model

    def set_up(self, evaluator: Evaluator) -> None:
        if self.data.images:
            self.data.images.follow(evaluator)

    def check(self, evaluator: Evaluator, model: Model, dataset: Dataset) -> None:
        """A model that sees images is causal for its text. `with_images` has refused any other."""
        if not self.data.images:
            super().check(evaluator, model, dataset)
