"""The next token."""

from collections.abc import Callable, Sequence
from typing import ClassVar, cast

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.collation.dataset import Dataset
from benday.data.collation.texts import IGNORED, TOKENS, Labeller, TextDataset
from benday.data.finding.source import DataSource
from benday.data.processors.text import TextSettings
from benday.ir.types import Array
from benday.models.model import Model
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.jobs.causality import require_causal
from benday.tasks.jobs.language_teacher import LanguageTeacher
from benday.tasks.jobs.teacher import Teacher
from benday.tasks.kinds.language import LanguageData, LanguageTask
from benday.tasks.reading.files import read_examples
from benday.tasks.reading.reader import Reader
from benday.tasks.validation.evaluator import Evaluator
from benday.training.losses.built_in import CrossEntropy, Loss
from benday.training.losses.distillation import NextTokenDivergence
from benday.training.losses.objectives import Objective


class _OwnTokens(Labeller):
    """Makes each token its own label. The loss does the shifting."""

    is_causal = True

    def label(self, ids: Array, mask: Array, rows: Array) -> tuple[Array, Array]:
        return ids, np.where(mask, ids, IGNORED)


class NextTokenData(LanguageData):
    """Texts for a causal language model, in which each token is its own label."""

    language_teacher: LanguageTeacher | None = None

    def taught_examples(self, reader: Reader, source: DataSource, teacher: Teacher) -> Dataset:
        dataset = self.examples_for(teacher, reader, source)
        if not isinstance(dataset, TextDataset):
            raise InputError(f"A language model's {option('teacher')} needs texts, and {dataset.name} has arrays.")
        self.language_teacher = self.language_teacher or LanguageTeacher(teacher, reader.settings())
        return dataset

    def examples_for(self, teacher: Teacher, reader: Reader, source: DataSource) -> Dataset:
        """Return the tokens at which the model is to follow the teacher."""
        return read_examples(reader, source, with_labels=True)

    def labeller(self, settings: Callable[[], TextSettings]) -> Labeller:
        return _OwnTokens()

    def token_rows(self, settings: TextSettings, texts: Sequence[str], trains: bool) -> tuple[list[Array], int]:
        rows, cut = settings.rows(texts, keep_end=not trains, frame_once=True)
        if not trains:  # a prompt goes on, so it has no closing token
            rows = [row[:-1] if len(row) > 1 and row[-1] in settings.special_ids else row for row in rows]
        elif (end := settings.special("end")) is not None:
            rows = [
                np.append(row, end) if len(row) < settings.max_length and end not in row[-1:] else row for row in rows
            ]
        return rows, cut

    def fault_of(self, labels: Array, ids: Array) -> str | None:
        if np.all((labels == ids) | (labels == IGNORED)):
            return None
        is_shifted = np.all((labels[:, :-1] == ids[:, 1:]) | (labels[:, :-1] == IGNORED))
        return "are shifted already, and lm shifts them itself" if is_shifted else f"are neither the ids nor {IGNORED}"


class NextToken(LanguageTask):
    """The task `lm`: causal language modelling, which predicts each next token."""

    name = "lm"
    head_kind = "causal-lm"
    options_taken: ClassVar[tuple[str, ...]] = ("teacher",)
    data_class = NextTokenData
    data: NextTokenData

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        headed = super().with_head(head, training)
        if teacher := self.data.language_teacher:
            teacher.fit_to(cast(list[int], headed.model.outputs[headed.output].shape)[-1])
        return headed

    def objective(self, training: Dataset) -> Objective | None:
        teacher = self.data.language_teacher
        return NextTokenDivergence(self.task_config.output, teacher.cap, teacher.digest) if teacher else None

    def completed(self, batch: dict[str, Array]) -> dict[str, Array]:
        teacher = self.data.language_teacher
        return teacher.added_to(batch) if teacher else batch

    def loss(self, kind: str, training: Dataset) -> Loss:
        return CrossEntropy(self.task_config.output, shift=True)

    def check(self, evaluator: Evaluator, model: Model, dataset: Dataset) -> None:
        require_causal(evaluator, model, self.task_config.output, dataset)

    def places_to_predict(self, dataset: Dataset, settings: TextSettings) -> list[int]:
        return [max(len(ids) - 1, 0) for ids in dataset.arrays[TOKENS]]
