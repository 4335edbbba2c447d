"""The loop that writes answers, a token at a time."""

from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from benday.base.arguments import whole_number
from benday.base.errors import InputError, ModelError, NonFiniteError
from benday.generation.full_sequence import REMEDY, FullSequenceRunner
from benday.generation.kv_cache import KVCacheRunner
from benday.generation.logits_processors import LogitsProcessors
from benday.generation.model_runner import ModelRunner, Rows
from benday.generation.prefix_cache import PrefixCacheRunner
from benday.generation.prompt_images import PromptImages
from benday.generation.sampling import Sampling
from benday.ir.types import Array
from benday.models.generation_record import STORED_KINDS, is_recorded_as_exact
from benday.models.model import Model
from benday.models.pretrained.origin import as_pretrained
from benday.models.pretrained.registry import architecture_of
from benday.models.pretrained.writing import source_of
from benday.runtime.machine import Machine

MOST_NEW_TOKENS = 1 << 20


@dataclass
class _Answer:
    """An answer that is being written."""

    number: int  # of its prompt
    read: list[int]  # all that the decoder has read, and then the token that it reads next
    limit: int  # of its new tokens
    random: np.random.Generator
    written: int = 0


class Generator:
    """Generates token ids after prompts, with a KV cache if the model's architecture has one."""

    def __init__(
        self,
        model: Model,
        settings: Mapping[str, Any],
        longest: Callable[[], int | None],
        machine: Machine,
        keeps_cache: bool = False,
        exact: bool = False,
        images: PromptImages | None = None,
    ) -> None:
        """Choose the model's runner.

        `longest` finds the most tokens that a model has positions for, if only its files can tell. With
        `keeps_cache`, a decoder reuses what a prompt has in common with the last prompt and its answer. With `exact`,
        activations, the KV cache and the output head are never rounded (see `arithmetic`). A model that sees
        `images` takes coded prompts.
        """
        self.processors, self._images = LogitsProcessors(settings), images
        if model.head_kind in ("speech-seq2seq", "ctc"):
            raise ModelError("This model writes the text of sound, and takes no prompt. Use `benday run` or `predict`.")
        if model.head_kind not in (None, *STORED_KINDS):
            name = source_of(model).config["architectures"][0]
            raise ModelError(f"This model is a {name}, which writes no text. {REMEDY}")
        self.runner: ModelRunner
        modules = as_pretrained(model)
        if modules and architecture_of(source_of(modules).config).has_kv_cache:
            can_keep = keeps_cache and source_of(modules).kind == "causal-lm"
            exact = exact or is_recorded_as_exact(model)
            self.runner = (PrefixCacheRunner if can_keep else KVCacheRunner)(modules, machine, exact, images)
        else:
            self.runner = FullSequenceRunner(model, longest(), machine)
        if self.runner.has_encoder and self.processors.start is None:
            raise ModelError("The model's settings have no decoder_start_token_id. Put it in generation_config.json.")

    def new_token_limit(self, prompt: int, max_new_tokens: int) -> int:
        """Return how many new tokens can follow a prompt of that length. The last of them needs no position."""
        longest = self.runner.longest
        if not longest:
            return max_new_tokens
        used = 1 if self.runner.has_encoder else prompt  # after an encoder, the decoder has only its start token
        return min(max_new_tokens, longest + 1 - used)

    def tokens(
        self, prompts: Rows, max_new_tokens: int, sampling: Sampling, ends: Collection[int]
    ) -> Iterator[tuple[int, int]]:
        """Yield the number of a prompt and its next token, as each is chosen. An end token is the last of its row."""
        whole_number("max_new_tokens", max_new_tokens, 1, MOST_NEW_TOKENS)
        for number, prompt in enumerate(prompts, 1):
            if not len(prompt):
                raise InputError(
                    f"Prompt {number} has no tokens, and the model has none to begin with. Give some text."
                )
            if self.runner.longest and len(prompt) > self.runner.longest:
                raise InputError(
                    f"Prompt {number} has {len(prompt):,} tokens, and the model takes at most {self.runner.longest:,}. "
                    "Shorten it."
                )
        # The longest go first, and equal prompts follow each other, so that they can share their prefill.
        rows = {number: list(map(int, prompt)) for number, prompt in enumerate(prompts)}
        kinds = {length: self.runner.batch_kind(length, max_new_tokens) for length in set(map(len, prompts))}
        batches: dict[Hashable, dict[int, list[int]]] = {}
        for number, row in sorted(rows.items(), key=lambda item: (-len(item[1]), item[1])):
            batches.setdefault(kinds[len(row)], {})[number] = row
        for batch in batches.values():
            yield from self._generate_batch(batch, max_new_tokens, sampling, ends)

    def _generate_batch(
        self, prompts: dict[int, list[int]], max_new_tokens: int, sampling: Sampling, ends: Collection[int]
    ) -> Iterator[tuple[int, int]]:
        """Answer prompts of one kind in the runner's rows. An answer that ends gives its row to the next prompt."""
        start = self.processors.start if self.runner.has_encoder else None
        limits = {number: self.new_token_limit(len(prompt), max_new_tokens) for number, prompt in prompts.items()}
        free_rows = deque(range(self.runner.reserve(list(prompts.values()), max(limits.values()))))
        waiting = deque(prompts.items())
        answers: dict[int, _Answer] = {}  # by row
        while waiting or answers:
            if waiting and free_rows:
                row, (number, prompt) = free_rows.popleft(), waiting.popleft()
                read = self._plain(prompt) if start is None else [start]
                answers[row] = _Answer(number, read, limits[number], sampling.random_for(number))
                logits: Mapping[int, Array] = {row: self.runner.prefill(row, prompt, start)}
            else:
                logits = self.runner.decode({row: answer.read[-1] for row, answer in answers.items()})
            for row, own_logits in logits.items():
                answer = answers[row]
                token = self._add_token(answer, own_logits, sampling)
                yield answer.number, token
                if token in ends or answer.written == answer.limit:
                    del answers[row]
                    free_rows.append(row)

    def _plain(self, prompt: list[int]) -> list[int]:
        """Return a copy of a prompt, with the tokenizer's id for any image tokens."""
        return self._images.plain(prompt) if self._images else list(prompt)

    def _add_token(self, answer: _Answer, logits: Array, sampling: Sampling) -> int:
        """Choose the answer's next token, and return it."""
        if not np.isfinite(largest := logits.max()):
            raise NonFiniteError(
                f"The model's scores after prompt {answer.number + 1} are {largest}, so no token can be chosen. "
                "Check it for weights that diverged."
            )
        allowed = self.processors.applied(logits, answer.read, answer.written, answer.limit)
        if allowed is not logits and allowed.max() == -np.inf:
            raise ModelError("The model's generation settings forbid every token. Fix generation_config.json.")
        token = sampling.choose(allowed, answer.random)
        answer.read.append(token)
        answer.written += 1
        return token
