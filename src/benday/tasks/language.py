"""What the tasks share that predict tokens of the text itself."""

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.data.dataset import Dataset
from benday.data.feeding import Feeder
from benday.data.texts import TOKENS
from benday.data.tokens import TextSettings
from benday.formats.onnx.document import Document
from benday.ir.types import FLOAT64, Array
from benday.tasks.checkpoint_heads import with_language_head
from benday.tasks.heads import Ending, Headed, embedding_table, finished
from benday.tasks.metrics import Metrics
from benday.tasks.task import Columns, Defaults, Scored, Task, probabilities


class LanguageTask(Task):
    is_of_language = True
    usual_length = 128
    most_held_out = 256
    checkpoint_head: ClassVar[str]  # its kind

    def with_head(self, document: Document, sample: Mapping[str, Array], training: Dataset, seed: int) -> Headed:
        """A score for each token of the vocabulary at each position. A bare model gets a head tied to its embedding."""
        if document.pretrained:
            return with_language_head(document, self.checkpoint_head, seed)
        ending, ids = Ending(document, sample), Feeder(document.inputs).ids
        shape, table = ending.types[ending.scores].shape, embedding_table(document, ids)
        size, depth = document.arrays[table].shape if table else (0, 0)
        if shape[:2] == sample[ids].shape and len(shape) == 3 and shape[2] >= size and not ending.is_features:
            return Headed(document, ending.scores, [])
        b, x, type = ending.builder()
        if not table or type.shape != (*sample[ids].shape, depth):
            raise ModelError(f"A language task needs scores or features for each token, but {x.name!r} is {type}.")
        bias = ending.parameter(b, "head.bias", np.zeros(size))
        logits = b.op.MatMul(x, b.op.Transpose(b[table])) + bias
        axes = [each or "tokens" for each in document.inputs[ids].shape or ("batch", "tokens")]
        change = f"Added a head that is tied to {table!r}."
        return Headed(finished(b, logits, "logits", type.dtype, [*axes, size]), "logits", [bias.name], change)

    def defaults(self, training: Dataset) -> Defaults:
        return Defaults(4, 5e-5, 100, 3)

    def labels_in_arrays(self, dataset: Dataset, document: Document) -> Array:
        labels, ids = dataset.arrays["labels"], dataset.arrays.get(Feeder(document.inputs).ids)
        if ids is not None and labels.shape != ids.shape:
            raise InputError(
                f"The 'labels' of {dataset.name} have the shape {list(labels.shape)}, and {self.name} takes one for "
                "each token. Remove them, or choose another --task."
            )
        if ids is not None and (problem := self.fault_of(labels, ids)):
            raise InputError(f"The 'labels' of {dataset.name} {problem}. Remove them, and the task makes its own.")
        return labels

    def fault_of(self, labels: Array, ids: Array) -> str | None:
        """What is wrong with labels that came with the ids."""
        return None

    def metrics(self, held_out: Metrics, observed: Array) -> Metrics:
        return {"perplexity": math.exp(min(held_out["loss"], 700))}

    def errors(self, observed: Array) -> Array:
        """Validation observes the summed loss of each row."""
        return observed[:, 0]

    def places_to_predict(self, dataset: Dataset, settings: TextSettings) -> list[int]:
        """For each row, the position whose scores are the prediction."""
        raise NotImplementedError

    def predictions(self, dataset: Dataset, scored: Scored) -> Columns:
        settings, found = self.description.text, {}
        if settings is None or TOKENS not in dataset.arrays:
            raise InputError("A language model's predictions are made for text. For arrays, write a .npz file.")
        places = self.places_to_predict(dataset, settings)
        for rows, batch in scored:
            for row, scores in zip(rows, batch, strict=True):
                chances = probabilities(scores[places[row]].astype(FLOAT64))
                found[row] = settings.spelled(int(chances.argmax())), float(chances.max())
        return {
            name: [found[row][place] for row in sorted(found)] for place, name in enumerate(("prediction", "score"))
        }
