"""The teacher of a distillation. It runs once over the data, and the cache keeps its outputs."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import InputError, ModelError, NonFiniteError
from benday.base.options import option
from benday.base.progress import activity
from benday.data.caching import token_cache
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.data.finding.source import DataSource
from benday.data.processors.text import TextSettings
from benday.formats.onnx.reading import Source
from benday.ir.arrays import digest_of_arrays
from benday.ir.types import FLOAT32, Array
from benday.models.loading import load
from benday.models.model import Model
from benday.runtime.compiling.compile_cache import source_digest
from benday.runtime.machine import Machine
from benday.runtime.training.settings import Names
from benday.tasks.config.model_tasks import task_config_for_use
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.jobs.predicting import for_embedding
from benday.tasks.jobs.running import joined, run_batches
from benday.tasks.jobs.text_generator import TextGenerator
from benday.tasks.reading.files import read_examples
from benday.tasks.reading.reader import Reader

ROWS_AT_ONCE = 16
_Outputs = TypeVar("_Outputs")


class Teacher:
    """A trained model, with the task and the classes that it says it has."""

    def __init__(self, given: Model | Source, source: DataSource, device: str) -> None:
        model = given if isinstance(given, Model) else load(given)
        self.model, self.device = model if model.head_kind == "masked-lm" else for_embedding(model, source), device
        self.task_config: TaskConfig = task_config_for_use(self.model)

    @cached_property
    def digest(self) -> str:
        config = self.model.pretrained and self.model.pretrained.config
        described = digest_of_arrays(self.model.arrays.values()), self.model.adapter_scales, self.task_config.output
        return hashlib.sha256(ascii([described, config]).encode()).hexdigest()

    def require_vocabulary_of(self, student: TextSettings) -> None:
        if Reader(self.model, replace(self.task_config)).settings().loaded.vocabulary != student.loaded.vocabulary:
            raise ModelError(
                "The teacher's tokenizer has another vocabulary than the model's, so their logits cannot be compared. "
                "Choose a teacher of the model's family."
            )

    def require_task(self, task: str | None) -> None:
        own = self.task_config.name
        if own != task:
            what = f"a model for {own}" if own else "a model that names no task"
            raise ModelError(f"The {option('teacher')} is {what}, and the task is {task}. Tune it for that first.")

    def reader_like(self, student: Reader, texts: Names | None) -> Reader:
        """Return a reader with the teacher's own tokenizer or processor, for the columns `texts`."""
        task_config = replace(self.task_config, text=self.task_config.text and replace(self.task_config.text))
        return Reader(self.model, task_config, texts, encoding=student.encoding, skips_empty_rows=True)

    def outputs_for(self, student: Reader, source: DataSource, rows: int) -> Array:
        """Return a row of outputs for each of the `rows` that the student's reader has just read from that source."""
        text = student.task_config.text
        reader = self.reader_like(
            student, list(filter(None, [text.column, text.second_column])) or student.text if text else None
        )
        dataset = read_examples(reader, source, with_labels=False)
        if len(dataset) != rows:
            raise InputError(
                f"The teacher reads {len(dataset):,} rows in {source.name}, and the model {rows:,}. Save the data as a "
                "table with one example in each row."
            )
        student.notes += [f"The teacher: {note}" for note in reader.notes if note not in student.notes]
        return self.outputs_of(dataset)

    def outputs_of(self, dataset: Dataset) -> Array:
        """Return a row of outputs for each row that the teacher's reader has read."""
        return self._cached(dataset.digest(), lambda: self._run(dataset))

    def answers_to(self, prompts: list[Array], student: TextSettings, max_new_tokens: int) -> list[list[int]]:
        """Return the tokens of its greedy answer to each prompt, which the student's chat template has made."""
        self.require_vocabulary_of(student)

        def generated() -> list[list[int]]:
            text_generator = TextGenerator(self.model, student, Machine(self.device))
            text_generator.start_chat()
            with activity("Generating the teacher's answers"):
                return text_generator.ids([prompt.tolist() for prompt in prompts], max_new_tokens)

        return self._cached((digest_of_arrays(prompts), student.chat, max_new_tokens), generated)

    def _cached(self, of_inputs: object, compute: Callable[[], _Outputs]) -> _Outputs:
        key = hashlib.sha256(ascii([source_digest(), self.digest, of_inputs]).encode()).hexdigest()[:32]
        outputs: _Outputs | None = token_cache.load(key)
        if outputs is None:
            token_cache.store(key, outputs := compute())
        return outputs

    def _run(self, dataset: Dataset) -> Array:
        output, batching = self.task_config.output, Batching.choose(self.model.inputs, None, usual=ROWS_AT_ONCE)
        dataset.arrange(passes=1)
        runner = Runner(self.model, outputs=[output], device=self.device)
        with activity("Running the teacher", len(dataset)) as bar:
            outputs = joined(run_batches(runner, dataset, batching, bar.advance))[output]
        outputs = outputs.reshape(len(dataset), -1).astype(FLOAT32)
        for row in np.flatnonzero(~np.isfinite(outputs).all(1))[:1]:
            raise NonFiniteError(f"The teacher's outputs for row {row + 1} of {dataset.name} are not finite. Check it.")
        return np.pad(outputs, [(0, 0), (1, 0)]) if self.task_config.has_one_score else outputs
