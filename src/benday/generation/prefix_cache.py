"""Keeps a KV cache from one prompt to the next, as a conversation needs."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from benday.base.interrupts import to_its_end
from benday.generation.kv_cache import LEAST_CAPACITY, LONG_CHUNK, SHORT_CHUNK, KVCacheRunner
from benday.generation.model_runner import Logits, Rows, rounded
from benday.ir.types import INT64, Array
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.calls import IDS, LENGTHS, MASK, POSITIONS, SLOTS
from benday.models.pretrained.writing import source_of
from benday.runtime.engine import Engine
from benday.runtime.machine import Machine
from benday.training.step_spec import KV_CACHE

#: Long chunks need a compile of their own, which pays only for so many new tokens.
LEAST_FOR_LONG_CHUNKS = 4 * LONG_CHUNK


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


class PrefixCacheRunner(KVCacheRunner):
    """A `ModelRunner` for one row of a decoder, which reads only the part of a prompt that is not yet in its cache.

    A token's slot is its position. So where a template has rewritten earlier turns, new tokens write over the slots
    after the common prefix, and the causal mask hides what is left of the old ones.
    """

    def __init__(self, pretrained: ModuleModel, machine: Machine) -> None:
        super().__init__(pretrained, machine)
        config = source_of(pretrained).config
        #: LongRoPE rotates every key in another way once the text is long.
        self._keys_can_change = "longrope" in str([config.get("rope_scaling"), config.get("rope_parameters")])
        self._current: Engine | None = None
        self._capacity = 0
        self._cached: list[int] = []  # the tokens whose keys and values are in the first slots

    def rows_at_once(self, prompt: int, new_tokens: int) -> int:
        return 1

    def _engine_for(self, tokens: int) -> Engine:
        """Return an engine with room for so many tokens. A cache that is too small is copied to a larger one."""
        if self._current and tokens <= self._capacity:
            return self._current
        old_store = self._current.store if self._current else None
        cached, self._cached, self._current = self._cached, [], None  # in case the copy is interrupted
        capacity = rounded(tokens, LEAST_CAPACITY)
        engine = self._engine(1, capacity, 0)
        if old_store:
            for name, tensor_type in self._types(1, capacity, 0).items():
                old = old_store.read((KV_CACHE, name))
                growth = [(0, size - old_size) for size, old_size in zip(tensor_type.shape, old.shape, strict=True)]
                engine.store.write((KV_CACHE, name), np.pad(old, growth))
        self._capacity, self._current, self._cached = capacity, engine, cached if old_store else []
        return engine

    def _compiled_batch(self, engine: Engine, tokens: list[int], start: int, end: int) -> dict[str, Array]:
        """Return the inputs of a step that reads `tokens[start:end]`, and compile that step if need be."""
        slots = np.arange(start, end, dtype=INT64)
        batch = {
            IDS: np.array([tokens[start:end]], INT64),
            SLOTS: slots,
            POSITIONS: slots[None],
            LENGTHS: np.array([len(tokens)], INT64),
            MASK: np.ones((1, self._capacity), INT64),
        }
        engine.load(self._step, self._validator.arrays(self._step, batch))
        return batch

    def _read(self, engine: Engine, tokens: list[int], start: int, end: int) -> Array:
        """Put `tokens[start:end]` into the cache, and return the logits after the last of them.

        Ctrl-C waits for the end of the step, since the cache would otherwise count as corrupted.
        """
        batch = self._compiled_batch(engine, tokens, start, end)
        del self._cached[start:]
        outputs = to_its_end(partial(engine.run, self._step, batch))
        self._cached += tokens[start:end]
        return outputs["logits"][:, -1]

    def logits(self, prompts: Rows, start: int | None, new_tokens: int) -> Logits:
        tokens = list(prompts[0])
        engine = self._engine_for(len(tokens) + new_tokens - 1)
        self._compiled_batch(engine, tokens, 0, 1)  # now, so that an answer does not stall after its first token
        # The last token is always read, since that gives the logits.
        known = 0 if self._keys_can_change else _common_length(self._cached, tokens[:-1])
        if len(tokens) - known >= LEAST_FOR_LONG_CHUNKS:
            chunk = LONG_CHUNK
        else:
            chunk = SHORT_CHUNK if len(tokens) >= SHORT_CHUNK else 1
        # The last chunk ends with the prompt, so it may read some tokens a second time.
        last = len(tokens) - chunk
        for first in (*range(known, last, chunk), last):
            logits = self._read(engine, tokens, first, first + chunk)
        while True:
            tokens.append(int((yield logits)[0]))
            logits = self._read(engine, tokens, len(tokens) - 1, len(tokens))
