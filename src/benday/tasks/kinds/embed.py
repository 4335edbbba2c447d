"""A vector for each text, near those of the texts that belong with it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.base.options import option
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.data.collation.groups import MEMBERS, GroupDataset
from benday.data.finding.source import DataSource
from benday.ir.types import Array
from benday.models.model import Model
from benday.tasks.config.model_tasks import embeds_images_and_texts
from benday.tasks.config.prompting import prompting_of, require_pooled
from benday.tasks.config.task_config import Prompting
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.jobs.teacher import Teacher
from benday.tasks.kinds.embed_images import EmbedImages
from benday.tasks.metrics.standard import Metrics, mean_ranks, pearson, spearman
from benday.tasks.reading.files import read_examples, read_labelled_or_not
from benday.tasks.reading.reader import Reader
from benday.tasks.reading.text_groups import read_groups
from benday.tasks.reading.texts import single_texts
from benday.tasks.task import Columns, Defaults, Scored, Task, in_row_order
from benday.tasks.task_data import TaskData
from benday.tasks.task_metrics import TaskMetrics
from benday.training.losses.built_in import Loss
from benday.training.losses.distillation import TEACHER, MatchedVectors, SimilarAndMatched
from benday.training.losses.objectives import Objective
from benday.training.losses.similarity import InBatchNegatives, RankedCosines, SimilarityLoss

ANCHORS_AT_ONCE = 256
NDCG_DEPTH = 10


def _texts_of(dataset: Dataset) -> Dataset:
    return dataset.texts if isinstance(dataset, GroupDataset) else dataset


class PairData(TaskData):
    """Reads pairs of texts with a score, or anchors with positives and perhaps negatives."""

    reads_own_files = True
    most_text_columns = 1024
    texts_per_row = 0  # in the last file
    has_scores = False
    projection: Array | None = None  # from a teacher's vectors to the model's

    def prompting(self, model: Model) -> Prompting:
        """Return the model's own, with any prefixes that were given."""
        given = {name: getattr(self.options, name) for name in ("query_prefix", "document_prefix")}
        prompting = replace(prompting_of(model), **{name: text for name, text in given.items() if text is not None})
        require_pooled(model, prompting.for_queries + prompting.for_documents)
        return prompting

    def examples(self, reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
        if not with_labels:
            return single_texts(reader, source)
        dataset = read_groups(reader, source, self.prompting(reader.model))
        has_scores = "labels" in dataset.arrays
        if self.is_fitted and self.texts_per_row and has_scores != self.has_scores:
            raise InputError(f"{dataset.name} must have a score for each pair, or none, in all files alike.")
        if has_scores and self.options.document_prefix is not None:
            raise InputError(f"Both texts of a scored pair count as queries. Leave out {option('document_prefix')}.")
        self.texts_per_row, self.has_scores, self.is_fitted = dataset.arrays[MEMBERS].shape[1], has_scores, True
        return dataset

    def taught_examples(self, reader: Reader, source: DataSource, teacher: Teacher) -> Dataset:
        teacher.require_task("embed")
        had_groups = bool(self.texts_per_row) if reader.is_fitted else None
        dataset, has_groups = (
            read_labelled_or_not(reader, source)
            if len(reader.texts_named) != 1
            else (read_examples(reader, source, with_labels=False), False)
        )
        if had_groups not in (None, has_groups):
            raise InputError(f"{dataset.name} must have single texts, or groups of them, in all files alike.")
        if isinstance(dataset, GroupDataset):
            of_teacher = teacher.reader_like(reader, reader.text)
            of_teacher.label, of_teacher.labels_named = reader.label, reader.labels_named
            groups = read_groups(of_teacher, source, prompting_of(teacher.model))
            found = teacher.outputs_of(groups.texts)
            vectors = np.empty((len(dataset.texts), found.shape[1]), found.dtype)
            vectors[dataset.arrays[MEMBERS]] = found[groups.arrays[MEMBERS]]
        else:
            for name in ("query_prefix", "document_prefix", "matryoshka"):
                if getattr(self.options, name) is not None:
                    raise InputError(f"{option(name)} needs pairs of texts, and {dataset.name} has single ones.")
            vectors = teacher.outputs_for(reader, source, len(dataset))
        _texts_of(dataset).arrays[TEACHER] = vectors if self.projection is None else vectors @ self.projection
        return dataset

    def fit_teacher_to(self, width: int, training: Dataset) -> None:
        """Project the teacher's vectors onto as many directions as the model's have, which keep their cosines best."""
        vectors = _texts_of(training).arrays[TEACHER]
        if vectors.shape[1] != width:
            directions = np.linalg.eigh(vectors.T.astype(float) @ vectors)[1][:, ::-1][:, :width]
            self.projection = np.pad(directions, [(0, 0), (0, width - directions.shape[1])]).astype(vectors.dtype)
            _texts_of(training).arrays[TEACHER] = vectors @ self.projection

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        raise InputError(f"The task embed reads a table of texts, and {dataset.name} has arrays. Save it as CSV.")


def _ndcg(ranks: Array) -> float:
    """Return the normalized discounted cumulative gain of a query whose positives have those ranks."""
    found, best = (own[own <= NDCG_DEPTH] for own in (ranks, np.arange(1, len(ranks) + 1)))
    return float(np.sum(1 / np.log2(found + 1)) / np.sum(1 / np.log2(best + 1)))


class RetrievalMetrics(TaskMetrics):
    """Correlations of the cosines with the scores or, without scores, recall at 1, MRR and NDCG at 10."""

    data: PairData

    def observed(self, scores: Array, batch: Mapping[str, Array]) -> Array:
        unit = scores / np.maximum(np.linalg.norm(scores, axis=1, keepdims=True), 1e-12)
        if not self.data.texts_per_row:  # single texts, with a teacher's vectors
            lengths = np.maximum(np.linalg.norm(batch[TEACHER], axis=1, keepdims=True), 1e-12)
            return np.asarray((unit * batch[TEACHER] / lengths).sum(1, keepdims=True))
        # The slice leaves out the flags of false negatives.
        labels = batch["labels"].reshape(len(batch["labels"]), -1)[:, : self.data.texts_per_row]
        return np.hstack([labels.astype(float), unit.reshape(len(labels), -1)])

    def _ranks(self, observed: Array) -> list[Array]:
        """Return, for each row, the ranks of its anchor's positives among all distinct positives and negatives."""
        members = observed[:, : self.data.texts_per_row]
        vectors = observed[:, self.data.texts_per_row :].reshape(len(observed), self.data.texts_per_row, -1)
        numbers, places = np.unique(members[:, 1:], return_index=True)
        candidates = vectors[:, 1:].reshape(-1, vectors.shape[-1])[places]
        positives: dict[float, list[int]] = defaultdict(list)
        for anchor, place in zip(members[:, 0].tolist(), np.searchsorted(numbers, members[:, 1]).tolist(), strict=True):
            positives[anchor].append(place)
        ranks = []
        for start in range(0, len(members), ANCHORS_AT_ONCE):
            for row, cosines in enumerate(vectors[start : start + ANCHORS_AT_ONCE, 0] @ candidates.T, start):
                right, is_wrong = np.unique(positives[members[row, 0]]), numbers != members[row, 0]
                is_wrong[right] = False
                wrong_ahead = (cosines[is_wrong] >= cosines[right, None]).sum(1)
                ranks.append(np.sort(wrong_ahead) + np.arange(1, len(right) + 1))
        return ranks

    @staticmethod
    def _cosines(observed: Array) -> Array:
        first, second = np.hsplit(observed[:, 1:], 2)
        return np.asarray((first * second).sum(1))

    def compute(self, validation: Metrics, observed: Array) -> Metrics:
        if not self.data.texts_per_row:
            return {"cosine_with_teacher": float(observed.mean())}
        if self.data.has_scores:
            cosines, scores = self._cosines(observed), observed[:, 0]
            return {"spearman": spearman(cosines, scores), "pearson": pearson(cosines, scores)}
        ranks, candidates = self._ranks(observed), len(np.unique(observed[:, 1 : self.data.texts_per_row]))
        first = np.array([own[0] for own in ranks])
        chance = {"recall_at_1": 1 / candidates, "mrr": float(np.mean(1 / np.arange(1, candidates + 1)))}
        metrics = {"recall_at_1": float(np.mean(first == 1)), "mrr": float(np.mean(1 / first))}
        of_queries = np.unique(observed[:, 0], return_index=True)[1]
        return metrics | {"ndcg_at_10": float(np.mean([_ndcg(ranks[row]) for row in of_queries])), "baseline": chance}

    def errors(self, observed: Array) -> Array:
        if not self.data.texts_per_row:
            return 1 - observed[:, 0]
        if self.data.has_scores:  # Spearman's correlation falls with the sum of these
            return np.asarray(np.square(mean_ranks(self._cosines(observed)) - mean_ranks(observed[:, 0])))
        return np.array([1 - 1 / ranks[0] for ranks in self._ranks(observed)])

    def to_minimize(self, metrics: Metrics) -> float:
        return -float(
            next(metrics[name] for name in ("cosine_with_teacher", "spearman", "mrr") if name in metrics) or 0
        )

    def warnings(self, metrics: Metrics) -> list[str]:
        is_better = -self.to_minimize(metrics) > metrics.get("baseline", {}).get("mrr", 0)
        return [] if is_better else ["The model does no better than chance."]


class Embed(Task):
    """The task `embed`: a vector for each text, trained on scored pairs or with in-batch negatives."""

    name = "embed"
    losses = ("similarity",)
    is_regression = True
    options_taken = ("query_prefix", "document_prefix", "matryoshka", "teacher")
    data_class = PairData
    metrics_class = RetrievalMetrics
    data: PairData

    @classmethod
    def for_model(cls, model: Model) -> type[Task]:
        return EmbedImages if embeds_images_and_texts(model) else cls

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        if Batching.choose(head.model.inputs, None).is_fixed:
            raise ModelError("The task embed needs a model whose batch size is free. Export it so.")
        headed = head.for_embedding()
        width = (headed.model.outputs[headed.output].shape or [None])[-1]
        if isinstance(width, int) and max(self._dimensions(), default=0) > width:
            raise InputError(f"The model's vectors have {width} features. Give {option('matryoshka')} no larger size.")
        if isinstance(width, int) and self.data.options.teacher:
            self.data.fit_teacher_to(width, training)
        return headed

    def _dimensions(self) -> list[int]:
        given = self.data.options.matryoshka
        sizes = given.split(",") if isinstance(given, str) else [given] if isinstance(given, int) else given or ()
        if not all(str(size).strip().isdecimal() and int(size) for size in sizes):
            raise InputError(f"{option('matryoshka')} is {given!r}. Give sizes of vectors, such as 256,128.")
        return list(map(int, sizes))

    def _similarity(self) -> SimilarityLoss:
        return (RankedCosines if self.data.has_scores else InBatchNegatives)(
            self.task_config.output, self._dimensions()
        )

    def loss(self, kind: str, training: Dataset) -> Loss:
        return self._similarity() if isinstance(training, GroupDataset) else MatchedVectors(self.task_config.output)

    def objective(self, training: Dataset) -> Objective | None:
        is_taught = self.data.options.teacher and isinstance(training, GroupDataset)
        return SimilarAndMatched(self._similarity()) if is_taught else None

    def defaults(self, training: Dataset) -> Defaults:
        return Defaults(32, 5e-5, 100, 10)

    def predictions(self, dataset: Dataset, scored: Scored) -> Columns:
        return {"embeddings": in_row_order(scored).tolist()}
