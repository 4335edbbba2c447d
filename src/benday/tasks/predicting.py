"""Running a model on a user's files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import InputError, ModelError
from benday.base.files import PathLike
from benday.data.batching import Batching
from benday.data.dataset import Dataset
from benday.data.texts import TOKENS
from benday.formats.onnx.reading import Source
from benday.ir.types import FLOAT64, Array
from benday.models.model import Model, document_of, load
from benday.tasks.description import LANGUAGE_TASKS, Task
from benday.tasks.examples import Reader
from benday.tasks.running import run_batches

Columns = dict[str, list[Any]]


class Prediction:
    """A model and the rows that it is to be run on."""

    def __init__(self, model: Model, data: PathLike, batch_size: int | None, **reading: Any) -> None:
        document = document_of(model)
        self.task = Task.of(document)
        reader = Reader(document, self.task, **reading)
        self.dataset: Dataset = reader.read(Path(data), with_labels=False)
        self.notes, self._shown = reader.notes, reader.shown
        self.dataset.arrange(passes=1)
        usual = 1 if self.task.name in LANGUAGE_TASKS else 16 if self.task.text or self.task.image else 32
        self.batching = Batching.choose(model.inputs, batch_size, usual=usual)
        is_known = self.task.name or self.task.output in model.outputs
        self.output = self.task.output if is_known else next(iter(model.outputs))

    def columns(self, runner: Runner, after_batch: Callable[[int], None]) -> Columns:
        """Those of the input, then the prediction and its scores."""
        batches = run_batches(runner, self.dataset, self.batching, after_batch)
        if self.task.name in LANGUAGE_TASKS:
            found = self._tokens(batches)
        else:
            rows, scores = zip(*((rows, results[self.output]) for rows, results in batches), strict=True)
            if len({each.shape[1:] for each in scores}) > 1 or sum(extent > 1 for extent in scores[0].shape[1:]) > 1:
                raise ModelError(
                    f"The output {self.output!r} is not one row of scores for each example. Write a .npz file."
                )
            ordered = np.concatenate(scores)[np.argsort(np.concatenate(rows))].astype(FLOAT64)
            found = self._rows(ordered.reshape(len(ordered), -1))
        shown = {f"input_{name}" if name in found else name: cells for name, cells in self._shown.items()}
        return shown | found

    def _rows(self, scores: Array) -> Columns:
        if scores.shape[1] == 1:
            return {"prediction": scores[:, 0].tolist()}
        if self.task.name == "regress":
            return {f"prediction_{number}": each.tolist() for number, each in enumerate(scores.T)}
        names = self.task.labels or list(map(str, range(scores.shape[1])))
        shown = _probabilities(scores) if self.task.name else scores  # another model's may be probabilities already
        by_class = {f"score_{name}": each.tolist() for name, each in zip(names, shown.T, strict=True)}
        return {"prediction": [names[each] for each in scores.argmax(1)]} | by_class

    def _tokens(self, batches: Iterator[tuple[Array, dict[str, Array]]]) -> Columns:
        """The likeliest next token, or the likeliest in place of the first mask."""
        settings, found = self.task.text, {}
        if settings is None or TOKENS not in self.dataset.arrays:
            raise InputError("A language model's predictions are made for text. For arrays, write a .npz file.")
        places = [max(len(ids) - 1, 0) for ids in self.dataset.arrays[TOKENS]]
        for row, ids in enumerate(self.dataset.arrays[TOKENS] if self.task.name == "masked-lm" else ()):
            if not (masks := np.flatnonzero(ids == (mask := settings.special("mask") or 0))).size:
                raise InputError(
                    f"Text {row + 1} of {self.dataset.name} has no {settings.spelled(mask)} to fill in. Add one."
                )
            places[row] = int(masks[0])
        for rows, results in batches:
            for row, scores in zip(rows, results[self.output], strict=True):
                chances = _probabilities(scores[places[row]].astype(FLOAT64))
                found[row] = settings.spelled(int(chances.argmax())), float(chances.max())
        return {
            name: [found[row][place] for row in sorted(found)] for place, name in enumerate(("prediction", "score"))
        }


def _probabilities(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def predict(
    model: Model | Source,
    data: PathLike,
    *,
    text: str | None = None,
    encoding: str | None = None,
    batch_size: int | None = None,
    threads: int | None = None,
) -> Columns:
    """What `benday run` writes to a CSV file, as lists by column: the input's, `"prediction"` and the scores."""
    model = model if isinstance(model, Model) else load(model)
    prediction = Prediction(model, data, batch_size, text=text, encoding=encoding)
    return prediction.columns(Runner(model, outputs=[prediction.output], threads=threads), lambda _: None)
