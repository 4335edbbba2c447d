"""Running a model on a user's files."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import NonFiniteError
from benday.base.names import fresh_name
from benday.base.options import option
from benday.data.collation.audio import AudioDataset
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.data.collation.image_chats import ImageChatDataset
from benday.data.collation.texts import TOKENS
from benday.data.finding.finder import Data, find_source
from benday.data.finding.source import DataSource
from benday.data.finding.splits import TEST
from benday.formats.onnx.reading import Source
from benday.ir.types import is_float
from benday.models.loading import load
from benday.models.model import Model
from benday.runtime.machine import ALL_CORES, Machine
from benday.runtime.training.settings import Names
from benday.tasks.config.model_tasks import task_config_for_use
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.config.writing import with_task_record
from benday.tasks.heads.choosing import head_of
from benday.tasks.heads.head import EMBEDDING
from benday.tasks.jobs.generating import USUAL_NEW_TOKENS
from benday.tasks.jobs.running import Results, run_batches
from benday.tasks.jobs.text_generator import TextGenerator
from benday.tasks.reading.files import media_of, read_examples
from benday.tasks.reading.reader import Reader
from benday.tasks.task import Columns, Inference, Scored

PROMPTS_AT_ONCE = 16


class Prediction:
    """A model and the rows that it is to be run on."""

    def __init__(
        self,
        model: Model,
        data: Data,
        batch_size: int | None,
        machine: Machine = ALL_CORES,
        **reading: Any,
    ) -> None:
        task_config = task_config_for_use(model)
        reader = Reader(model, task_config, **reading)
        source = find_source(data, TEST, media_of(model), reader.notes)
        self.dataset: Dataset = read_examples(reader, source, with_labels=False)
        reader.note_unused_options()
        self.task, self.notes, self._shown = reader.task, reader.notes, reader.shown
        self.notes += model.inference_warnings
        self._generator, self._predictor = None, self.task.predictor(model, machine)
        if self.task.writes_text and task_config.text:
            images = self.dataset.images if isinstance(self.dataset, ImageChatDataset) else None
            self._generator = TextGenerator(model, task_config.text, machine, images=images)
            self.notes += self._generator.generator.processors.notes(samples=False)
        self.dataset.arrange(passes=1)
        if self.task.is_of_language:
            usual = 1
        elif task_config.text or task_config.image:
            usual = 16
        else:
            usual = 4 if isinstance(self.dataset, AudioDataset) else 32
        self.batching = Batching.choose(model.inputs, batch_size, usual=usual)
        if not task_config.name and (classifier := model.own_classifier()):
            task_config.output, task_config.labels = classifier.scores, classifier.labels
        elif not task_config.name and task_config.output not in model.outputs:
            task_config.output = next(iter(model.outputs))
        self.output = task_config.output
        #: The outputs to compute. A predicted label alone would hide that the logits behind it are NaN.
        self.outputs = list(dict.fromkeys(filter(None, [self.output, model.scores_behind(self.output)])))
        self.outputs = list(self.task.outputs_to_predict) or self.outputs

    def columns(self, runner: Runner, after_batch: Callable[[int], None]) -> Columns:
        """Run the model, and return the input's columns followed by the prediction and its scores."""
        if self._predictor:
            found = self._predictor(Inference(self.dataset, runner, self.batching, after_batch, self.notes))
        elif self._generator:
            found = {"prediction": list(self._answers(self._generator, after_batch))}
        else:
            batches = run_batches(runner, self.dataset, self.batching, after_batch)
            found = self.task.predictions(self.dataset, self._scored(batches))
        taken = {*self._shown, *found}
        names = (fresh_name(f"input_{name}", taken) if name in found else name for name in self._shown)
        return dict(zip(names, map(list, self._shown.values()), strict=True)) | found

    def _answers(self, text_generator: TextGenerator, after_batch: Callable[[int], None]) -> Iterator[str]:
        rows = self.dataset.coded_rows() if isinstance(self.dataset, ImageChatDataset) else self.dataset.arrays[TOKENS]
        prompts, text, cut = (row.tolist() for row in rows), self.task.task_config.text, 0
        most = text.max_length if text and text_generator.generator.runner.has_encoder else USUAL_NEW_TOKENS
        while some := list(islice(prompts, PROMPTS_AT_ONCE)):
            for answer in text_generator.ids(some, most):
                cut += answer[-1] not in text_generator.ends
                yield text_generator.text_of(answer)
            after_batch(len(some))
        if cut:
            self.notes.append(
                f"{cut:,} answers had not ended after {most} tokens, or at the model's last position, and are cut "
                f"there. `generate` takes {option('max_new_tokens')}."
            )

    def _scored(self, batches: Iterator[Results]) -> Scored:
        for rows, results in batches:
            for logits in (result.reshape(len(rows), -1) for result in results.values() if is_float(result.dtype)):
                worst = logits if self.task.is_regression else logits.max(1, initial=-np.inf, keepdims=True)
                for row, column in np.argwhere(~np.isfinite(worst))[:1]:
                    raise NonFiniteError(
                        f"The model's scores for row {rows[row] + 1} of {self.dataset.name} are {worst[row, column]}, "
                        "so there is no prediction. Check that row for very large values, and the model for weights "
                        "that diverged."
                    )
            yield rows, results[self.output]


def predict(
    model: Model | Source,
    data: Data,
    *,
    text: Names | None = None,
    encoding: str | None = None,
    language: str | None = None,
    batch_size: int | None = None,
    device: str = "cpu",
    threads: int | None = None,
    memory_limit: int | str | None = None,
) -> Columns:
    """Run a model on every row. Return a list for each column: the input's own, `"prediction"`, and the scores.

    Args:
        model: A `Model`, or anything that `load` takes.
        data: Data in any form that `prepare` takes, or a list of texts. Labels are not needed.
    """
    model = model if isinstance(model, Model) else load(model)
    notes: list[str] = []
    source = find_source(data, TEST, media_of(model), notes)
    model = model if fills_masks(model) else for_embedding(model, source)
    machine = Machine(device, threads, memory_limit)
    prediction = Prediction(model, source, batch_size, machine, text=text, encoding=encoding, language=language)
    runner = Runner(model, outputs=prediction.outputs, **vars(machine))
    columns = prediction.columns(runner, lambda _: None)
    for note in (*notes, *prediction.notes):
        warnings.warn(note, stacklevel=2)
    return columns


def for_embedding(model: Model, source: DataSource) -> Model:
    """Return an encoder that has no task, made ready to give a vector for each text.

    Any other model is returned as it is.
    """
    task_config = TaskConfig.of(model)
    head = head_of(model, sample={})
    if task_config.name or source.is_arrays or not head.is_text_encoder:
        return model
    return with_task_record(head.for_embedding().model, replace(task_config, name="embed", output=EMBEDDING))


def fills_masks(model: Model) -> bool:
    return model.head_kind == "masked-lm"
