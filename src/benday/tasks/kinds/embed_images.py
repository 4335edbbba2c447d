"""A vector for each image and each text, near those of the other kind that belong with it."""

import numpy as np

from benday.base.errors import InputError
from benday.base.options import option
from benday.base.progress import activity
from benday.data.collation.captions import PAIR_NUMBERS, CaptionDataset
from benday.data.collation.dataset import Dataset
from benday.data.collation.images import ImageDataset
from benday.data.collation.text_inputs import TextInputs
from benday.data.finding.source import DataSource
from benday.ir.types import Array
from benday.models.model import Model
from benday.runtime.machine import Machine
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.jobs.running import joined, run_batches
from benday.tasks.jobs.teacher import Teacher
from benday.tasks.metrics.standard import Metrics
from benday.tasks.reading.captions import read_captions
from benday.tasks.reading.reader import Reader
from benday.tasks.task import Columns, Defaults, Inference, Predictor, Task
from benday.tasks.task_data import TaskData
from benday.tasks.task_metrics import TaskMetrics
from benday.tasks.validation.evaluator import Evaluator
from benday.training.losses.built_in import Loss
from benday.training.losses.image_text import BIAS, IMAGE_VECTORS, TEXT_VECTORS, ImageTextLoss

QUERIES_AT_ONCE = 256


class CaptionData(TaskData):
    """Reads images with their texts."""

    reads_own_files = True
    usual_length = 77
    outputs: tuple[str, ...] = ()  # the vectors that the last file has inputs for
    has_bias = False

    def examples(self, reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
        if given := self.options.given:
            raise InputError(f"{option(given[0])} is not for a model of images and texts. Leave it out.")
        inputs = reader.model.inputs
        reader.text_inputs = TextInputs({name: inputs[name] for name in inputs if name != "pixel_values"})
        self.has_images, self.has_bias = True, BIAS in reader.model.roles
        dataset = read_captions(reader, source, with_labels)
        if isinstance(dataset, CaptionDataset):
            self.outputs = IMAGE_VECTORS, TEXT_VECTORS
        else:
            self.outputs = (IMAGE_VECTORS if isinstance(dataset, ImageDataset) else TEXT_VECTORS,)
        return dataset

    def taught_examples(self, reader: Reader, source: DataSource, teacher: Teacher) -> Dataset:
        return self.examples(reader, source, with_labels=True)  # which refuses the teacher

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        raise InputError(f"The task embed reads a table of images and texts, and {dataset.name} has arrays.")


def first_ranks(queries: Array, candidates: Array, numbers: Array) -> Array:
    """Return for each row the rank of the best candidate that belongs with its query, among all distinct ones.

    `numbers` has, for each row, the number of its query and that of its candidate.
    """
    _, first_rows, places = np.unique(numbers[:, 1], return_index=True, return_inverse=True)
    ranks = []
    for start in range(0, len(queries), QUERIES_AT_ONCE):
        for row, cosines in enumerate(queries[start : start + QUERIES_AT_ONCE] @ candidates[first_rows].T, start):
            is_right = np.zeros(len(first_rows), bool)
            is_right[places[numbers[:, 0] == numbers[row, 0]]] = True
            ranks.append(1 + np.count_nonzero(cosines[~is_right] >= cosines[is_right].max()))
    return np.array(ranks)


class CaptionMetrics(TaskMetrics):
    """Recall at 1 and MRR, of images that look for their texts and of texts that look for their images."""

    def scored(self, evaluator: Evaluator, dataset: Dataset) -> tuple[Metrics, Array]:
        ranks, batches, own = evaluator.ranks, dataset.batches(evaluator.batching.size), []
        fed = dataset.stream([ranks.shard(evaluator.filled(rows)) for rows in batches])
        with activity("Scoring", len(batches)) as bar:
            for rows, batch in zip(map(ranks.shard, batches), fed, strict=True):
                results = evaluator.evaluate(batch, (TEXT_VECTORS, IMAGE_VECTORS))
                results["loss"] = np.full(len(rows), results["loss"])
                own.append((rows, {name: results[name][: len(rows)] for name in ("loss", TEXT_VECTORS, IMAGE_VECTORS)}))
                bar.advance()
        found, numbers = joined(part for parts in ranks.all_gather(own) for part in parts), dataset.arrays[PAIR_NUMBERS]
        by_direction = {
            "image_to_text": first_ranks(found[IMAGE_VECTORS], found[TEXT_VECTORS], numbers[:, ::-1]),
            "text_to_image": first_ranks(found[TEXT_VECTORS], found[IMAGE_VECTORS], numbers),
        }
        both = np.stack(list(by_direction.values()))
        metrics: Metrics = {"loss": float(found["loss"].mean(dtype=float))}
        metrics |= {"recall_at_1": float(np.mean(both == 1)), "mrr": float(np.mean(1 / both))}
        metrics |= {f"{name}_recall_at_1": float(np.mean(own == 1)) for name, own in by_direction.items()}
        return metrics, 1 - np.mean(1 / both, 0)

    def to_minimize(self, metrics: Metrics) -> float:
        return -float(metrics["mrr"])


class EmbedImages(Task):
    """The task `embed` for a model of images and texts, such as CLIP."""

    name = "embed"
    is_variant = True
    takes_own_metrics = False
    losses = ("similarity",)
    is_regression = True
    data_class = CaptionData
    metrics_class = CaptionMetrics
    data: CaptionData

    @property
    def outputs_to_predict(self) -> tuple[str, ...]:
        return self.data.outputs

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        return ModelWithHead(head.model, TEXT_VECTORS, [])

    def loss(self, kind: str, training: Dataset) -> Loss:
        return ImageTextLoss(self.data.has_bias)

    def defaults(self, training: Dataset) -> Defaults:
        return Defaults(32, 1e-5, 100, 10)

    def predictor(self, model: Model, machine: Machine) -> Predictor:
        return _vectors


def _vectors(inference: Inference) -> Columns:
    found = joined(run_batches(inference.runner, inference.dataset, inference.batching, inference.advance))
    if len(found) == 1:
        return {"embeddings": next(iter(found.values())).tolist()}
    images, texts = found[IMAGE_VECTORS], found[TEXT_VECTORS]
    similarity = (images * texts).sum(1).tolist()
    return {"similarity": similarity, "image_embeddings": images.tolist(), "text_embeddings": texts.tolist()}
