"""Tokens that a language model is taught to write although pretraining never did, such as the end of a chat turn.

Their rows in the output head are all alike, so no change to the layers below can prefer one of them. Those rows must
train even under LoRA, and faster than the pretrained weights do in a full fine-tuning.
"""

from typing import cast

import numpy as np

from benday.base.mapped import release
from benday.data.chat.answer_format import answer_format
from benday.data.chat.template import ChatTemplate
from benday.data.collation.dataset import Dataset
from benday.data.collation.ragged import RaggedRows
from benday.data.collation.texts import TOKEN_LABELS, TOKENS
from benday.data.processors.tokenizer import Tokenizer
from benday.generation.logits_processors import LogitsProcessors
from benday.ir.encodings import EncodedMatrix
from benday.ir.types import FLOAT32, Array
from benday.models.adapters import LinearLayer, TokenRows
from benday.models.model import Model
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.jobs.text_generator import generation_settings

CAUSAL_TASKS = ("chat", "lm")
#: A row counts as untrained if another is nearer than this share of the median norm. In SmolLM2-135M the rows of the
#: chat markers are at 2% before instruction tuning and at 12% after it, and that of the end of text is at 88%.
UNTRAINED_DISTANCE = 0.05
ROWS_AT_ONCE = 2048


def taught_stop_token(task_config: TaskConfig) -> int | None:
    """Return the token with which the task ends each text or answer, if it is a task that generates so."""
    text = task_config.text
    if task_config.name not in CAUSAL_TASKS or not text:
        return None
    if task_config.name == "chat" and text.chat:
        return answer_format(ChatTemplate(**text.chat), text.loaded, text.special("end")).stop
    return text.special("end")


def own_stop_tokens(model: Model) -> list[int]:
    """Return the tokens at which the model's generation settings stop."""
    return LogitsProcessors(generation_settings(model)).ends


def with_new_tokens_trainable(
    model: Model, task_config: TaskConfig, training: Dataset, known_stops: list[int]
) -> tuple[Model, list[str]]:
    """Give the rows of new tokens a parameter of their own. Return the model, and a note if there are any.

    `known_stops` are the tokens at which the model stopped before this job.
    """
    if task_config.name not in CAUSAL_TASKS or not task_config.text or TOKENS not in training.arrays:
        return model, []
    head = model.output_head(task_config.output)
    if not head:
        return model, []
    tokenizer = task_config.text.loaded
    scored = {token for token in _scored_tokens(training, tokenizer) if token < head.shape[1]}
    tokens = set[int]()
    if head.is_stored_plainly or head.weight in model.encodings:
        table = model.matrix(head.weight) if head.is_transposed else model.arrays[head.weight].T
        tokens.update(_untrained(table, sorted(scored & tokenizer.added_tokens.keys())))
    stop = taught_stop_token(task_config)
    is_known = stop in known_stops if known_stops else stop == task_config.text.special("end")
    if stop in scored and not is_known and not model.roles[head.weight].trains:
        tokens.add(stop)
    if not tokens:
        return model, []
    spelled = ", ".join(map(tokenizer.spelled, sorted(tokens)))
    note = f"The model has not learned to write {spelled:.200}, so training also fits those rows of its head."
    return _with_rows(model, head, tokens), [note]


def _scored_tokens(training: Dataset, tokenizer: Tokenizer) -> set[int]:
    if TOKEN_LABELS in training.arrays:  # each is one more than its token, or zero for none
        return {label - 1 for label in cast(RaggedRows, training.arrays[TOKEN_LABELS]).distinct_ids if label}
    never_predicted = set(tokenizer.frame.before)
    return set(cast(RaggedRows, training.arrays[TOKENS]).distinct_ids) - never_predicted


def _untrained(table: Array | EncodedMatrix, tokens: list[int]) -> list[int]:
    """Return those of the tokens whose row is nearly zero, or nearly that of another token."""
    if not tokens:
        return []
    rows = table[tokens].astype(FLOAT32)
    squares = np.square(rows).sum(1)
    nearest, all_squares = squares, []  # squared distances
    for start in range(0, len(table), ROWS_AT_ONCE):
        others = table[start : start + ROWS_AT_ONCE].astype(FLOAT32)
        if isinstance(table, np.ndarray):
            release(table)
        all_squares.append(np.square(others).sum(1))
        distances = squares[:, None] - 2 * rows @ others.T + all_squares[-1]
        distances[np.equal.outer(tokens, np.arange(start, start + len(others)))] = np.inf
        nearest = np.minimum(nearest, distances.min(1))
    limit = UNTRAINED_DISTANCE**2 * np.median(np.concatenate(all_squares))
    return [token for token, distance in zip(tokens, nearest, strict=True) if distance <= limit]


def _with_rows(model: Model, head: LinearLayer, tokens: set[int]) -> Model:
    """Return the model with trainable rows of its head for those tokens.

    Rows that already train, as in an adapter that is tuned further, keep their values.
    """
    changes, other_tables = dict.fromkeys(tokens, np.zeros(head.shape[0], head.dtype)), []
    for rows in model.token_rows(model.arrays.__getitem__):
        if rows.table == head.weight:
            changes.update(zip(rows.tokens, rows.changes, strict=True))
        else:
            other_tables.append(rows)
    ordered = sorted(changes)
    rows = TokenRows(head.weight, ordered, np.stack([changes[token] for token in ordered]))
    return model.with_token_rows([*other_tables, rows])
