"""A class for each word."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import cast

import numpy as np

from benday.base.errors import InputError
from benday.data.classes import classes_note
from benday.data.dataset import Dataset
from benday.data.ragged import PackedRows
from benday.data.tables import Wanted, starts_as_table
from benday.data.tagged import Sentence, is_conll, sentences_in_conll, sentences_in_table
from benday.data.texts import IGNORED, TOKEN_LABELS
from benday.formats.onnx.document import Document
from benday.formats.pretrained import label_names
from benday.ir.types import Array
from benday.tasks.checkpoint_heads import label_count, with_label_head
from benday.tasks.companions import settings_beside
from benday.tasks.entities import OUTSIDE, entity_metrics, has_scheme
from benday.tasks.heads import Ending, Headed, with_token_head
from benday.tasks.metrics import Metrics, doubts_about_classes
from benday.tasks.preprocessing import tuned_columns
from benday.tasks.reading.reader import TABLE_SUFFIXES, Reader
from benday.tasks.task import Columns, Defaults, Scored, Task

#: For each row, the number of its first word among all. One is skipped after each sentence.
FIRST_WORDS = "\0first words"
WORD_COLUMNS, TAG_COLUMNS = ("tokens", "words", "text", "sentence"), ("tags", "ner_tags", "labels", "label")


class Tag(Task):
    name = "tag"
    reads_own_files = True

    _lengths: Sequence[int] = ()  # the words of each sentence that was read last

    def _sentences(self, reader: Reader, path: Path, with_labels: bool) -> list[Sentence]:
        if len(reader.texts_named) > 1 or len(reader.labels_named) > 1:
            raise InputError("The task tag reads one column of words and one of tags. Give --text and --label once.")
        words = Wanted(
            tuple(reader.texts_named)
            or (*(tuned_columns(reader.document, self.description.text) or ()), *WORD_COLUMNS),
            "--text",
        )
        tags = Wanted(tuple(reader.labels_named) or TAG_COLUMNS, "--label")
        is_table = path.suffix.lower() in set(TABLE_SUFFIXES) - {".tsv", ".tab"} or reader.text or reader.label
        if is_table or starts_as_table(path, words, reader.encoding):
            table = reader.table(path, [words, tags][: 1 + with_labels], with_labels)
            places = table.find(words), table.find(tags) if with_labels else None
            reader.note_unread(
                table, [each for each in places if each is not None] if with_labels else range(len(table.header))
            )
            reader.settings().column = table.header[places[0]]
            found = list(sentences_in_table(table, *places))
            if with_labels and len(found) > 1 and all(len(each.words) == 1 for each in found):
                raise InputError(
                    f"{table.name} has one word in each row. Give each row a sentence, or save CoNLL text with no "
                    "header."
                )
            return found
        text = reader.content(path)
        if with_labels or is_conll(text, self.description.labels):
            found = list(sentences_in_conll(text, repr(str(path)), with_labels))
        else:
            found = [
                Sentence(line.split(), [], number) for number, line in enumerate(text.split("\n"), 1) if line.strip()
            ]
        reader.shown = {"tokens": [each.words for each in found]}
        return found

    def _numbers(self, sentences: list[Sentence], name: str, document: Document) -> dict[str, int]:
        """Of each tag as it is spelled. A head that has them all, by name or by number, keeps its order."""
        given = {tag: each.line for each in reversed(sentences) for tag in each.tags}
        published = [] if self.is_settled else label_names(settings_beside(document, "config.json"))
        is_tagger = not document.pretrained or document.pretrained.kind == "tokens"
        for names in (self.description.labels, published * is_tagger):
            numbers = {str(number): number for number in range(len(names))} | {
                each: number for number, each in enumerate(names)
            }
            if given.keys() <= numbers.keys():
                self.description.labels, self.is_settled = names, True
                return numbers
        if self.is_settled:
            tag = min(given.keys() - set(self.description.labels), key=given.__getitem__)
            raise InputError(
                f"The tag {tag!r} (near line {given[tag]} of {name}) is not in the training data. Mend or remove it."
            )
        if len(given) < 2 or len({each.casefold() for each in given}) < len(given) or given.keys() & {"", "-100"}:
            raise InputError(
                f"{name} has the tags {sorted(given)!r:.200}. It needs two or more, each spelled in one way."
            )
        names = sorted(given, key=lambda tag: (tag != OUTSIDE, len(tag) * tag.isdecimal(), tag[2:], tag))
        self.description.labels, self.is_settled = names, True
        return {each: number for number, each in enumerate(names)}

    def examples(self, reader: Reader, path: Path, with_labels: bool) -> Dataset:
        """A word's first piece has its label. A long sentence goes on in further rows."""
        sentences, settings = self._sentences(reader, path, with_labels), reader.settings()
        numbers = self._numbers(sentences, repr(str(path)), reader.document) if with_labels else {}
        rows, labels, firsts, first = [], [], [], 0
        self._lengths = [len(each.words) for each in sentences]
        for sentence in sentences:
            tags = iter([numbers[each] for each in sentence.tags] or [0] * len(sentence.words))
            for ids, starts in settings.word_rows(sentence.words):
                rows.append(ids)
                labels.append(own := np.zeros_like(ids))
                own[starts] = [next(tags) + 1 for _ in starts]
                firsts.append(first)
                first += len(starts)
            first += 1
        arrays = {TOKEN_LABELS: cast(Array, PackedRows.of(labels)), FIRST_WORDS: np.array(firsts)}
        return reader.tokens(repr(str(path)), rows, arrays, with_labels)

    def labels_in_arrays(self, dataset: Dataset, document: Document) -> Array:
        raise InputError(f"The task tag reads words, and {dataset.name} has arrays. For those, leave out --task.")

    def notes(self, training: Dataset) -> list[str]:
        names, labels = self.description.labels, cast(PackedRows, training.arrays[TOKEN_LABELS]).ids
        doubt = "The tags do not mark where entities begin, as B-PER and I-PER do, so each word counts as one."
        return [
            classes_note(names, np.bincount(labels, minlength=len(names) + 1)[1:]),
            *[doubt] * (not has_scheme(names)),
        ]

    def with_head(self, document: Document, sample: Mapping[str, Array], training: Dataset, seed: int) -> Headed:
        classes = len(self.description.labels)
        if document.pretrained:
            return with_label_head(
                document, self.description, seed, label_count(document, ["tokens"]) == classes, kind="tokens"
            )
        ending = Ending(document, sample)
        if ending.types[ending.scores].shape == (*sample["labels"].shape, classes) and not ending.is_features:
            return ending.kept(ending.scores)
        return with_token_head(ending, sample["labels"].shape, classes, seed)

    def defaults(self, training: Dataset) -> Defaults:
        """At the body's rate, a new head is so slow that the body learns to call every word outside."""
        return Defaults(16, 1e-4, 200, 10, head_factor=30)

    def observed(self, scores: Array, batch: Mapping[str, Array]) -> Array:
        is_word = batch["labels"] != IGNORED
        places = batch[FIRST_WORDS][:, None] + is_word.cumsum(1) - 1
        return np.column_stack([each[is_word] for each in (places, scores.argmax(-1), batch["labels"])])

    def metrics(self, held_out: Metrics, observed: Array) -> Metrics:
        places, *columns = observed[np.argsort(observed[:, 0])].T.astype(int)
        names, gaps = np.array(self.description.labels, object), np.flatnonzero(np.diff(places) > 1) + 1
        predicted, labels = (np.insert(names[each], gaps, OUTSIDE).tolist() for each in columns)
        commonest = np.bincount(columns[1])
        constant = entity_metrics(
            np.insert(names[np.full(len(places), commonest.argmax())], gaps, OUTSIDE).tolist(), labels, names.tolist()
        )
        baseline = {"accuracy": float(commonest.max() / len(places)), "f1": constant["f1"]}
        return entity_metrics(predicted, labels, self.description.labels) | {"baseline": baseline}

    def shortfall(self, metrics: Metrics) -> float:
        return 1 - float(metrics["f1"])

    def doubts(self, metrics: Metrics) -> list[str]:
        return doubts_about_classes(metrics, "the commonest tag")

    def predictions(self, dataset: Dataset, scored: Scored) -> Columns:
        best = np.zeros(sum(self._lengths) + len(self._lengths), int)
        for rows, scores in scored:
            places, chosen, _ = self.observed(scores, dataset.batch(rows)).T
            best[places] = chosen
        names, starts = self.description.labels, accumulate((each + 1 for each in self._lengths), initial=0)
        return {
            "prediction": [
                [names[each] for each in best[start : start + length]]
                for start, length in zip(starts, self._lengths, strict=False)
            ]
        }
