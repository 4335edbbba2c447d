"""Running a model on a user's files."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import NonFiniteError
from benday.base.files import PathLike
from benday.data.batching import Batching
from benday.data.dataset import Dataset
from benday.formats.onnx.reading import Source
from benday.ir.types import is_float
from benday.models.model import Model, document_of, load
from benday.tasks.description import Description
from benday.tasks.examples import Reader
from benday.tasks.running import Results, run_batches
from benday.tasks.task import Columns, Scored


class Prediction:
    """A model and the rows that it is to be run on."""

    def __init__(self, model: Model, data: PathLike, batch_size: int | None, **reading: Any) -> None:
        document = document_of(model)
        described = Description.of(document)
        reader = Reader(document, described, **reading)
        self.dataset: Dataset = reader.read(Path(data), with_labels=False)
        self.task, self.notes, self._shown = reader.task, reader.notes, reader.shown
        self.dataset.arrange(passes=1)
        usual = 1 if self.task.is_of_language else 16 if described.text or described.image else 32
        self.batching = Batching.choose(model.inputs, batch_size, usual=usual)
        if not described.name and described.output not in model.outputs:
            described.output = next(iter(model.outputs))
        self.output = described.output

    def columns(self, runner: Runner, after_batch: Callable[[int], None]) -> Columns:
        """Those of the input, then the prediction and its scores."""
        batches = run_batches(runner, self.dataset, self.batching, after_batch)
        found = self.task.predictions(self.dataset, self._scored(batches))
        shown = {f"input_{name}" if name in found else name: list(cells) for name, cells in self._shown.items()}
        return shown | found

    def _scored(self, batches: Iterator[Results]) -> Scored:
        """A score of minus infinity only rules a class out, if there are others."""
        for rows, results in batches:
            scores = results[self.output]
            best = scores.reshape(len(rows), -1).max(1, initial=-np.inf) if is_float(scores.dtype) else np.zeros(0)
            for place in np.flatnonzero(~np.isfinite(best))[:1]:
                raise NonFiniteError(
                    f"The model's scores for row {rows[place] + 1} of {self.dataset.name} are {best[place]}, so there "
                    "is no prediction. Check that row for very large values, and the model for weights that diverged."
                )
            yield rows, scores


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
