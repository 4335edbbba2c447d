"""Shows one training row as the model reads it, so that a user can see a wrong column or template before training."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np

from benday.data.collation.answers import AnswerPairs
from benday.data.collation.dataset import Dataset
from benday.data.collation.groups import MEMBERS, GroupDataset
from benday.data.collation.targets import TARGETS
from benday.data.collation.texts import IGNORED, TOKEN_LABELS, TOKENS, TextDataset
from benday.data.processors.tokenizer import Tokenizer
from benday.ir.types import Array
from benday.tasks.config.task_config import TaskConfig
from benday.training.losses.preferences import DESIRABLE

OPEN, CLOSE = "⟦", "⟧"
MARGIN = "  │ "
#: Of a longer run of tokens, only so many at its start and at its end are shown.
FIRST_TOKENS, LAST_TOKENS = 40, 25
#: Likewise for a conversation's runs of context and of answers.
FIRST_RUNS, LAST_RUNS = 4, 2
#: A special token that follows itself more often, as an image's does, is shown once.
MOST_REPEATS = 3
#: A decoder may need the tokens before a text to know whether it starts with a space.
CONTEXT_TOKENS = 8


def _marked(text: str) -> str:
    return f"{OPEN}{text}{CLOSE}"


def _left_out(count: int) -> str:
    return f" [… {count:,} tokens …] "


class _Row:
    """Decodes parts of a row of token ids, with its special tokens."""

    def __init__(self, ids: Array, tokenizer: Tokenizer) -> None:
        self.ids: list[int] = ids.tolist()
        self._tokenizer, self._special_ids = tokenizer, set(tokenizer.special_ids)

    def text(self, start: int, end: int) -> str:
        text = ""
        for is_special, group in groupby(self.ids[start:end], self._special_ids.__contains__):
            tokens = list(group)
            if is_special:
                for token, run in groupby(tokens):
                    spelled, count = self._tokenizer.spelled(token), len(list(run))
                    text += spelled * count if count <= MOST_REPEATS else f"{spelled}[{count:,} times]"
            else:
                context = self.ids[max(start - CONTEXT_TOKENS, 0) : start]
                before, whole = self._tokenizer.text_of(context), self._tokenizer.text_of(context + tokens)
                text += whole.removeprefix(before) if whole.startswith(before) else self._tokenizer.text_of(tokens)
            start += len(tokens)
        return text

    def shortened(self, start: int = 0, end: int | None = None) -> str:
        end = len(self.ids) if end is None else end
        hidden = end - start - FIRST_TOKENS - LAST_TOKENS
        if hidden <= LAST_TOKENS:
            return self.text(start, end)
        return self.text(start, start + FIRST_TOKENS) + _left_out(hidden) + self.text(end - LAST_TOKENS, end)

    def with_scored_runs(self, is_scored: Array) -> str:
        bounds = [0, *(np.flatnonzero(is_scored[1:] != is_scored[:-1]) + 1).tolist(), len(self.ids)]
        runs = list(pairwise(bounds))

        def shown(some: Sequence[tuple[int, int]]) -> str:
            texts = ((self.shortened(start, end), is_scored[start]) for start, end in some)
            return "".join(_marked(text) if scored else text for text, scored in texts)

        if len(runs) <= FIRST_RUNS + LAST_RUNS + 1:
            return shown(runs)
        hidden = bounds[-LAST_RUNS - 1] - bounds[FIRST_RUNS]
        return shown(runs[:FIRST_RUNS]) + _left_out(hidden) + shown(runs[-LAST_RUNS:])

    def with_labels(self, labels: dict[int, str]) -> str:
        """Return the start of the row, with the label of each position after its token."""
        end = min(len(self.ids), FIRST_TOKENS + LAST_TOKENS)
        text, start = "", 0
        for position in (position for position in labels if position < end):
            text += self.text(start, position + 1) + _marked(labels[position])
            start = position + 1
        return text + self.text(start, end) + (_left_out(len(self.ids) - end) if end < len(self.ids) else "")


def _class_name(number: int, task_config: TaskConfig) -> str:
    """Return the name of a class, or its number if a plugin's task has named none."""
    return task_config.labels[number] if number < len(task_config.labels) else str(number)


def _label_text(label: Array, task_config: TaskConfig) -> str:
    values = np.ravel(label)
    if task_config.name == "multi-label":
        return ", ".join(_class_name(int(number), task_config) for number in np.flatnonzero(values))
    if task_config.name == "classify":
        return _class_name(int(values[0]), task_config)
    return ", ".join(f"{value:g}" for value in values)


def _of_texts(dataset: TextDataset, task_config: TaskConfig, tokenizer: Tokenizer) -> Iterator[str]:
    arrays, ids = dataset.arrays, dataset.arrays[TOKENS][0]
    row = _Row(ids, tokenizer)
    if TARGETS in arrays:
        yield f"Source: {row.shortened()}"
        yield f"Target: {_marked(_Row(arrays[TARGETS][0], tokenizer).shortened())}"
    elif dataset.labeller and dataset.labeller.is_causal:
        yield row.with_scored_runs(arrays[TOKEN_LABELS][0] > 0 if TOKEN_LABELS in arrays else np.arange(len(ids)) > 0)
    elif dataset.labeller:  # it hides tokens, which are then the labels
        (shown,), (hidden,) = dataset.labeller.label(ids[None], np.ones((1, len(ids)), bool), np.zeros((1, 1), int))
        labels = {position: tokenizer.spelled(token) for position, token in enumerate(hidden) if token != IGNORED}
        yield _Row(shown, tokenizer).with_labels(labels)
    elif TOKEN_LABELS in arrays:
        tags = arrays[TOKEN_LABELS][0]
        yield row.with_labels({position: _class_name(tag - 1, task_config) for position, tag in enumerate(tags) if tag})
    else:
        yield f"Text:  {row.shortened()}"
        if "labels" in arrays:
            yield f"Label: {_marked(_label_text(arrays['labels'][0], task_config))}"


def _of_groups(dataset: GroupDataset, tokenizer: Tokenizer) -> Iterator[str]:
    has_score = "labels" in dataset.arrays
    titles = ("First", "Second") if has_score else ("Anchor", "Positive", "Negative")
    for title, member in zip(titles, dataset.arrays[MEMBERS][0], strict=False):
        text = _Row(dataset.texts.arrays[TOKENS][member], tokenizer).shortened()
        yield f"{title}: {_marked(text) if title == 'Positive' else text}"
    if has_score:
        yield f"Score: {_marked(format(dataset.arrays['labels'][0], 'g'))}"


def _of_answer_pairs(dataset: AnswerPairs, tokenizer: Tokenizer) -> Iterator[str]:
    arrays, members = dataset.texts.arrays, dataset.arrays[MEMBERS][0]
    titles = ["Chosen", "Rejected"]
    if DESIRABLE in arrays:
        titles = ["Desirable" if arrays[DESIRABLE][members[0]] else "Undesirable"]
    for title, member in zip(titles, members, strict=False):
        yield f"{title}: {_Row(arrays[TOKENS][member], tokenizer).with_scored_runs(arrays[TOKEN_LABELS][member] > 0)}"


def example_lines(dataset: Dataset, task_config: TaskConfig) -> list[str]:
    """Return lines that show the dataset's first row, or none if it was not made from text.

    They hold the user's text as it is, so whoever prints them must make control characters visible.
    """
    if not task_config.text:
        return []
    verb = "learns"
    if isinstance(dataset, AnswerPairs):
        texts, verb = _of_answer_pairs(dataset, task_config.text.loaded), "judges"
    elif isinstance(dataset, GroupDataset):
        texts, verb = _of_groups(dataset, task_config.text.loaded), "learns to find"
    elif isinstance(dataset, TextDataset) and TOKENS in dataset.arrays:
        texts = _of_texts(dataset, task_config, task_config.text.loaded)
    else:
        return []
    lines = [MARGIN + line for text in texts for line in text.removesuffix("\n").split("\n")]
    return [f"One row as the model reads it. It {verb} what is between {OPEN} and {CLOSE}:", *lines]
