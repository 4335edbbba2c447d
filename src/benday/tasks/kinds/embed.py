"""A vector for each text, near those of the texts that belong with it."""

import hashlib
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from benday.base.errors import InputError, ModelError
from benday.base.options import option
from benday.data.collation.batching import Batching
from benday.data.collation.dataset import Dataset
from benday.data.collation.groups import MEMBERS, GroupDataset
from benday.data.collation.texts import TextDataset
from benday.data.finding.source import DataSource
from benday.data.tables.cells import numbers
from benday.data.tables.table import ColumnSpec, Table
from benday.data.tables.text_columns import require_plain_text
from benday.ir.types import FLOAT32, Array
from benday.models.model import Model
from benday.tasks.heads.head import Head, ModelWithHead
from benday.tasks.metrics.standard import Metrics, mean_ranks, pearson, spearman
from benday.tasks.reading.reader import Reader
from benday.tasks.reading.texts import single_texts
from benday.tasks.task import Columns, Defaults, Scored, Task
from benday.tasks.task_data import TaskData
from benday.tasks.task_metrics import TaskMetrics
from benday.training.losses.built_in import Loss
from benday.training.losses.similarity import InBatchNegatives, RankedCosines

FIRSTS, SECONDS = ("anchor", "query", "sentence1", "text"), ("positive", "sentence2", "text_pair")
NEGATIVE, SCORE = ColumnSpec(("negative",)), ColumnSpec(("score", "label"))
ANCHORS_AT_ONCE = 256


def _numbered_texts(table: Table, places: Sequence[int]) -> tuple[Sequence[str], Array]:
    """Return the distinct texts of those columns, and for each row the numbers of its texts among them."""
    numbers: dict[bytes, int] = {}  # by digest, since the texts themselves may not fit in memory
    members = array("q")

    def new_texts() -> Iterator[str]:
        for place in places:
            for text in table.texts(place):
                digest = hashlib.blake2b(text.encode(), digest_size=16).digest()
                if digest not in numbers:
                    numbers[digest] = len(numbers)
                    yield text
                members.append(numbers[digest])

    distinct = table.new_column(new_texts())
    return distinct, np.array(members).reshape(len(places), -1).T


class PairData(TaskData):
    """Reads pairs of texts with a score, or anchors with a positive and perhaps a negative."""

    reads_own_files = True
    most_text_columns = 3
    texts_per_row = 0
    has_scores = False

    def examples(self, reader: Reader, source: DataSource, with_labels: bool) -> Dataset:
        if not with_labels:
            return single_texts(reader, source)
        if len(reader.texts_named) == 1 or len(reader.labels_named) > 1:
            raise InputError(
                f"For embed, give {option('text')} the column of queries, then that of their positives, and perhaps "
                f"that of their negatives. {option('label')} may name one column of scores."
            )
        wanted = [ColumnSpec((name,), option("text")) for name in reader.texts_named] or [
            ColumnSpec(names, option("text")) for names in (FIRSTS, SECONDS)
        ]
        table = reader.table(source, wanted, True)
        score = ColumnSpec(tuple(reader.labels_named), option("label")) if reader.label else SCORE
        places = list(map(table.find, wanted))
        if len(places) == 2:
            places += NEGATIVE.places(table.header)[:1]
        scores = [table.find(score)] if reader.label or score.places(table.header) else []
        for name in table.header if len(wanted) == 2 else ():
            if re.fullmatch(r"(?i)negatives|negative[_ ]?\d+", name):
                raise InputError(
                    f"{table.name} has the column {name!r}. Give each negative a row, in the column 'negative', or "
                    f"choose one as the third column of {option('text')}."
                )
        form = len(places), bool(scores)
        if form == (3, True) or (
            self.is_fitted and self.texts_per_row and form != (self.texts_per_row, self.has_scores)
        ):
            raise InputError(
                f"{table.name} must have two texts with a score, or an anchor, a positive and perhaps a negative, "
                "in all files alike."
            )
        (self.texts_per_row, self.has_scores), self.is_fitted = form, True
        reader.note_unread(table, [*places, *scores])
        for place in places:
            require_plain_text(table, place)
        distinct, members = _numbered_texts(table, places)
        texts = reader.tokens(table.name, reader.rows(distinct, with_labels), {}, with_labels)
        labels = {"labels": numbers(table, scores, FLOAT32).ravel()} if scores else {}
        if labels and not np.ptp(labels["labels"]):
            raise InputError(f"Every row of {table.name} has the same score. Leave that column out, or choose another.")
        assert isinstance(texts, TextDataset)
        return GroupDataset(table.name, {MEMBERS: members, **labels}, texts)

    def labels_in_arrays(self, dataset: Dataset, model: Model) -> Array:
        raise InputError(f"The task embed reads a table of texts, and {dataset.name} has arrays. Save it as CSV.")


class RetrievalMetrics(TaskMetrics):
    """Correlations of the cosines with the scores or, without scores, recall at 1 and the mean reciprocal rank."""

    data: PairData

    def observed(self, scores: Array, batch: Mapping[str, Array]) -> Array:
        unit = scores / np.maximum(np.linalg.norm(scores, axis=1, keepdims=True), 1e-12)
        # The slice leaves out the flags of false negatives.
        labels = batch["labels"].reshape(len(batch["labels"]), -1)[:, : self.data.texts_per_row]
        return np.hstack([labels.astype(float), unit.reshape(len(labels), -1)])

    def _ranks(self, observed: Array) -> Array:
        """Return the rank of each anchor's best positive among all the distinct positives and negatives."""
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
                right = positives[members[row, 0]]
                is_ahead = (cosines >= cosines[right].max()) & (numbers != members[row, 0])
                is_ahead[right] = False
                ranks.append(1 + np.count_nonzero(is_ahead))
        return np.array(ranks)

    @staticmethod
    def _cosines(observed: Array) -> Array:
        first, second = np.hsplit(observed[:, 1:], 2)
        return np.asarray((first * second).sum(1))

    def compute(self, validation: Metrics, observed: Array) -> Metrics:
        if self.data.has_scores:
            cosines, scores = self._cosines(observed), observed[:, 0]
            return {"spearman": spearman(cosines, scores), "pearson": pearson(cosines, scores)}
        ranks, candidates = self._ranks(observed), len(np.unique(observed[:, 1 : self.data.texts_per_row]))
        chance = {"recall_at_1": 1 / candidates, "mrr": float(np.mean(1 / np.arange(1, candidates + 1)))}
        return {"recall_at_1": float(np.mean(ranks == 1)), "mrr": float(np.mean(1 / ranks)), "baseline": chance}

    def errors(self, observed: Array) -> Array:
        if self.data.has_scores:  # Spearman's correlation falls with the sum of these
            return np.asarray(np.square(mean_ranks(self._cosines(observed)) - mean_ranks(observed[:, 0])))
        return 1 - 1 / self._ranks(observed)

    def to_minimize(self, metrics: Metrics) -> float:
        return -float(metrics["spearman" if self.data.has_scores else "mrr"] or 0)

    def warnings(self, metrics: Metrics) -> list[str]:
        is_better = -self.to_minimize(metrics) > metrics.get("baseline", {}).get("mrr", 0)
        return [] if is_better else ["The model does no better than chance."]


class Embed(Task):
    """The task `embed`: a vector for each text, trained on scored pairs or with in-batch negatives."""

    name = "embed"
    losses = ("similarity",)
    is_regression = True
    data_class = PairData
    metrics_class = RetrievalMetrics
    data: PairData

    def with_head(self, head: Head, training: Dataset) -> ModelWithHead:
        if Batching.choose(head.model.inputs, None).is_fixed:
            raise ModelError("The task embed needs a model whose batch size is free. Export it so.")
        return head.for_embedding()

    def loss(self, kind: str, training: Dataset) -> Loss:
        return (RankedCosines if self.data.has_scores else InBatchNegatives)(self.task_config.output)

    def defaults(self, training: Dataset) -> Defaults:
        return Defaults(32, 5e-5, 100, 10)

    def predictions(self, dataset: Dataset, scored: Scored) -> Columns:
        rows, vectors = zip(*scored, strict=True)
        return {"embeddings": np.concatenate(vectors)[np.argsort(np.concatenate(rows))].tolist()}
