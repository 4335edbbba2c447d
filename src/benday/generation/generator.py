"""The loop that writes answers, a token at a time."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from benday.base.arguments import whole_number
from benday.base.errors import InputError, ModelError, NonFiniteError
from benday.generation.full_sequence import REMEDY, FullSequenceRunner
from benday.generation.kv_cache import KVCacheRunner
from benday.generation.logits_processors import LogitsProcessors
from benday.generation.model_runner import ModelRunner, Rows
from benday.generation.prefix_cache import PrefixCacheRunner
from benday.generation.sampling import Sampling
from benday.ir.types import INT64
from benday.models.generation_record import STORED_KINDS
from benday.models.model import Model
from benday.models.pretrained.origin import as_pretrained
from benday.models.pretrained.registry import architecture_of
from benday.models.pretrained.writing import source_of
from benday.runtime.machine import Machine

MOST_NEW_TOKENS = 1 << 20


class Generator:
    """Generates token ids after prompts, with a KV cache if the model's architecture has one."""

    def __init__(
        self,
        model: Model,
        settings: Mapping[str, Any],
        longest: Callable[[], int | None],
        machine: Machine,
        keeps_cache: bool = False,
    ) -> None:
        """Choose the model's runner.

        `longest` finds the most tokens that a model has positions for, if only its files can tell. With
        `keeps_cache`, a decoder reuses what a prompt has in common with the last prompt and its answer.
        """
        self.processors = LogitsProcessors(settings)
        if model.head_kind not in (None, *STORED_KINDS):
            name = source_of(model).config["architectures"][0]
            raise ModelError(f"This model is a {name}, which writes no text. {REMEDY}")
        self.runner: ModelRunner
        modules = as_pretrained(model)
        if modules and architecture_of(source_of(modules).config).has_kv_cache:
            can_keep = keeps_cache and source_of(modules).kind == "causal-lm"
            self.runner = (PrefixCacheRunner if can_keep else KVCacheRunner)(modules, machine)
        else:
            self.runner = FullSequenceRunner(model, longest(), machine)
        if self.runner.has_encoder and self.processors.start is None:
            raise ModelError("The model's settings have no decoder_start_token_id. Put it in generation_config.json.")

    def new_token_limit(self, prompt: int, max_new_tokens: int) -> int:
        """Return how many new tokens can follow a prompt of that length. The last of them needs no position."""
        longest = self.runner.longest
        return (
            min(max_new_tokens, longest + 1 - (1 if self.runner.has_encoder else prompt)) if longest else max_new_tokens
        )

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
        waiting = sorted(range(len(prompts)), key=lambda number: -len(prompts[number]))
        while waiting:
            size = self.runner.rows_at_once(len(prompts[waiting[0]]), max_new_tokens)
            rows, waiting = {number: list(map(int, prompts[number])) for number in waiting[:size]}, waiting[size:]
            yield from self._together(rows, max_new_tokens, sampling, ends)

    def _together(
        self, prompts: dict[int, list[int]], max_new_tokens: int, sampling: Sampling, ends: Collection[int]
    ) -> Iterator[tuple[int, int]]:
        start = self.processors.start if self.runner.has_encoder else None
        read = {number: list(prompt) if start is None else [start] for number, prompt in prompts.items()}
        limits = {number: self.new_token_limit(len(prompt), max_new_tokens) for number, prompt in prompts.items()}
        randoms = {number: sampling.random_for(number) for number in prompts}  # of the rows that have not ended
        steps = self.runner.logits(list(prompts.values()), start, max(limits.values()))
        logits = next(steps)
        for written in range(max_new_tokens):
            for number, own in zip(prompts, logits, strict=True):
                if number not in randoms:
                    continue
                if not np.isfinite(own.max()):
                    raise NonFiniteError(
                        f"The model's scores after prompt {number + 1} are {own.max()}, so no token can be chosen. "
                        "Check it for weights that diverged."
                    )
                own = self.processors.applied(own, read[number], written, limits[number])
                if own.max() == -np.inf:
                    raise ModelError("The model's generation settings forbid every token. Fix generation_config.json.")
                read[number].append(token := sampling.choose(own, randoms[number]))
                yield number, token
                if token in ends or written + 1 == limits[number]:
                    del randoms[number]
            if not randoms:
                return
            logits = steps.send(np.array([row[-1] for row in read.values()], INT64))
