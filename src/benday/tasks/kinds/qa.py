"""Extractive question answering: the answer is a span of the context, or there is none."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, cast

import numpy as np

from benday.base.errors import InputError, NonFiniteError
from benday.base.options import option
from benday.data.collation.dataset import Dataset
from benday.data.collation.texts import TOKENS
from benday.data.collation.windows import CONTEXT_START, QUESTION, WindowDataset
from benday.data.finding.source import DataSource
from benday.ir.types import FLOAT64, Array
from benday.models.model import Model
from benday.models.pretrained.heads import SPAN_OUTPUTS
from benday.runtime.machine import Machine
from benday.tasks.config.task_config import TaskConfig, earlier_tuning
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.jobs.running import Results, run_batches
from benday.tasks.metrics.standard import Metrics
from benday.tasks.metrics.text import squad_scores
from benday.tasks.reading.questions import read_questions
from benday.tasks.reading.reader import Reader
from benday.tasks.task import Columns, Defaults, Inference, Predictor, Task
from benday.tasks.task_data import TaskData
from benday.tasks.task_metrics import TaskMetrics
from benday.tasks.validation.evaluator import Evaluator
from benday.tasks.validation.scoring import outputs_by_batch
from benday.training.losses.built_in import Loss
from benday.training.losses.spans import SpanCrossEntropy


class Window(NamedTuple):
    """What the model makes of one row. A score is the sum of a start's and an end's logits."""

    question: int
    score: float  # of its best span
    start: int  # that span's first character in the context
    end: int
    probability: float  # of that span
    score_of_none: float  # of the row's first token, which stands for no answer
    loss: float


class Answer(NamedTuple):
    text: str
    start: int | None
    end: int | None
    probability: float | None


def _windows_in(dataset: WindowDataset, batches: Iterable[Results]) -> dict[int, Window]:
    """Return the best span of each row of those batches, by the row's number."""
    windows = {}
    for rows, outputs in batches:
        for row, *sides in zip(rows.tolist(), *(outputs[name] for name in SPAN_OUTPUTS), strict=True):
            logits = np.array(sides, FLOAT64)[:, : len(dataset.arrays[TOKENS][row])]
            if not np.isfinite(logits).all():
                raise NonFiniteError(f"The model's logits for {dataset.name} are not finite. Check its weights.")
            normalizer, offsets = np.logaddexp.reduce(logits, 1).sum(), dataset.offsets_of(row)
            starts, ends = logits[:, dataset.arrays[CONTEXT_START][row] :][:, : len(offsets)]
            score, span = -np.inf, (0, 0)
            if len(offsets):
                last = int((np.maximum.accumulate(starts) + ends).argmax())
                first = int(starts[: last + 1].argmax())
                score, span = starts[first] + ends[last], (int(offsets[first, 0]), int(offsets[last, 1]))
            labels = dataset.arrays["labels"][row] if "labels" in dataset.arrays else [0, 0]
            loss = (normalizer - logits[[0, 1], labels].sum()) / 2
            question, probability = int(dataset.arrays[QUESTION][row]), float(np.exp(score - normalizer))
            windows[row] = Window(question, score, *span, probability, logits[:, 0].sum(), loss)
    return windows


def _answers_from(dataset: WindowDataset, windows: Mapping[int, Window], may_abstain: bool) -> dict[int, Answer]:
    """Return each question's best span. As for SQuAD 2, it has none if every window scores no answer above that."""
    by_question: dict[int, list[Window]] = {}
    for row in sorted(windows):
        by_question.setdefault(windows[row].question, []).append(windows[row])
    answers = {}
    for number, own in by_question.items():
        best = max(own, key=lambda window: window.score)
        if may_abstain and min(window.score_of_none for window in own) > best.score:
            answers[number] = Answer("", None, None, None)
        else:
            text = dataset.questions[number].context[best.start : best.end]
            answers[number] = Answer(text, best.start, best.end, best.probability)
    return answers


class QuestionData(TaskData):
    """Reads questions with their contexts, from a table or from SQuAD's JSON."""

    reads_own_files = True
    usual_length = 384
    _has_read = False

    def examples(self, reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
        dataset = read_questions(reader, source, with_labels)
        was_tuned = "qa" in (TaskConfig.of(reader.model).name, earlier_tuning(reader.model, None).task)
        if with_labels and not self._has_read and not (reader.is_fitted and was_tuned):
            self.task_config.may_abstain = any(not question.answers for question in dataset.questions)
        if with_labels and not reader.is_fitted and not dataset.arrays["labels"].any():
            raise InputError(f"No question in {dataset.name} has an answer. Name their column with {option('label')}.")
        self._has_read = True
        return dataset

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        raise InputError(f"The task qa reads a table of texts, and {dataset.name} has arrays.")


class SquadMetrics(TaskMetrics):
    """SQuAD's exact match and F1, over the questions."""

    def scored(self, evaluator: Evaluator, dataset: Dataset) -> tuple[Metrics, Array]:
        assert isinstance(dataset, WindowDataset)
        batches = list(outputs_by_batch(evaluator, dataset, SPAN_OUTPUTS))
        with evaluator.ranks.together():
            own = _windows_in(dataset, batches)
        windows = {row: window for of_rank in evaluator.ranks.all_gather(own) for row, window in of_rank.items()}
        answers = _answers_from(dataset, windows, self.task_config.may_abstain)
        scores = {n: squad_scores(answer.text, dataset.questions[n].answers) for n, answer in answers.items()}
        exact_match, f1 = np.mean(list(scores.values()), 0).tolist()
        loss = float(np.mean([windows[row].loss for row in sorted(windows)]))
        errors = np.array([1 - scores[number][1] for number in dataset.arrays[QUESTION].tolist()])
        return {"loss": loss, "exact_match": exact_match, "f1": f1}, errors

    def to_minimize(self, metrics: Metrics) -> float:
        return 1 - float(metrics["f1"])


class QuestionAnswering(Task):
    """The task `qa`: an encoder points at the first and the last token of each answer."""

    name = "qa"
    takes_own_metrics = False
    data_class = QuestionData
    metrics_class = SquadMetrics

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        if not isinstance(training, WindowDataset):
            self.data.labels_in_arrays(training, head.model)
        return head.for_spans()

    def loss(self, kind: str, training: Dataset) -> Loss:
        return SpanCrossEntropy(*SPAN_OUTPUTS, cast(WindowDataset, training).text_inputs.named("mask"))

    def defaults(self, training: Dataset) -> Defaults:
        return Defaults(16, 5e-5, 200, 3)

    @property
    def outputs_to_predict(self) -> tuple[str, ...]:
        return SPAN_OUTPUTS

    def predictor(self, model: Model, machine: Machine) -> Predictor:
        return self._predicted

    def _predicted(self, inference: Inference) -> Columns:
        if not isinstance(dataset := inference.dataset, WindowDataset):
            raise InputError(f"Answers are spans of text, and {dataset.name} has arrays. Write a .npz file.")
        windows = _windows_in(dataset, run_batches(inference.runner, dataset, inference.batching, inference.advance))
        answers = _answers_from(dataset, windows, self.task_config.may_abstain).values()
        columns = zip(("prediction", "start", "end", "score"), zip(*answers, strict=True), strict=True)
        return {name: list(values) for name, values in columns}
