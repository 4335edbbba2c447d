"""Keeps a KV cache from one prompt to the next, as a conversation needs."""

from collections.abc import Mapping, Sequence
from functools import partial

from benday.base.interrupts import to_its_end
from benday.generation.cache_memory import CacheSizes
from benday.generation.kv_cache import LEAST_CAPACITY, LONG_CHUNK, SHORT_CHUNK, KVCacheRunner
from benday.generation.model_runner import Rows, rounded
from benday.generation.prompt_images import PromptImages
from benday.ir.types import Array
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.writing import source_of
from benday.runtime.machine import Machine

#: Long chunks need a compile of their own, which pays only for so many new tokens.
LEAST_FOR_LONG_CHUNKS = 4 * LONG_CHUNK
#: A recurrent state is copied at least so many tokens before a prompt's end. A template may rewrite the last ones.
REWRITTEN_TOKENS = 16


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


class PrefixCacheRunner(KVCacheRunner):
    """A `ModelRunner` for one row of a decoder, which reads only the part of a prompt that is not yet in its cache.

    A token's slot is its position. So where a template has rewritten earlier turns, new tokens write over the slots
    after the common prefix, and attention never reaches what is left of the old ones. A recurrent state cannot go
    back, so a copy of it is kept from near the end of each prompt, which the next prompt usually shares.
    """

    def __init__(
        self, pretrained: ModuleModel, machine: Machine, exact: bool = False, images: PromptImages | None = None
    ) -> None:
        super().__init__(pretrained, machine, exact, images)
        config = source_of(pretrained).config
        #: LongRoPE rotates every key in another way once the text is long.
        self._keys_can_change = "longrope" in str([config.get("rope_scaling"), config.get("rope_parameters")])
        self._cached: list[int] = []  # the tokens whose keys and values are in the first slots
        #: An earlier recurrent state, and after how many of those tokens it was.
        self._saved_state: dict[str, Array] = {}
        self._saved_length = 0

    def reserve(self, prompts: Rows, new_tokens: int) -> int:
        """Make room for the longest prompt and its answer. A cache that is too small is copied to a larger one."""
        longest = max(prompts, key=len)
        # A recurrent model cannot read a token twice, so it needs room for the padding of a chunk that starts anywhere.
        padding = LONG_CHUNK if self.is_recurrent else self._image_chunk
        capacity = rounded(len(longest) + max(new_tokens, padding) - 1, LEAST_CAPACITY)
        if capacity > self.memory.sizes.capacity:
            _, size = self._unread_part(longest)
            cached, self._cached = self._cached, []  # in case the copy is interrupted
            old_store = self.memory.engine.store if cached else None
            self.memory.allocate(CacheSizes(1, capacity))
            self.memory.require_within_limit((self._step, self._chunk(0, [0], 0, count)) for count in (size, 1))
            if old_store:
                self.memory.copy_from(old_store)
            self._cached = cached
        return 1

    def _unread_part(self, prompt: Sequence[int]) -> tuple[int, int]:
        """Return where the tokens begin that the cache lacks, and how many of them to read at a time."""
        # The last token is always read, since that gives the logits.
        known = 0 if self._keys_can_change else _common_length(self._cached, prompt[:-1])
        if self.is_recurrent and known < len(self._cached):
            known = self._saved_length if self._saved_length <= known else 0
        if self._image_chunk and min(prompt[known:]) < 0:
            return known, self._image_chunk
        return known, LONG_CHUNK if len(prompt) - known >= LEAST_FOR_LONG_CHUNKS else SHORT_CHUNK

    def _compiled_chunk(self, tokens: Sequence[int], first: int, size: int) -> dict[str, Array]:
        """Return the inputs of a step that reads `size` tokens from `first` on, and compile that step if need be."""
        batch, engine = self._chunk(0, tokens, first, size), self.memory.engine
        engine.load(self._step, engine.validator.arrays(self._step, batch))
        return batch

    def _read(self, tokens: Sequence[int], first: int, size: int) -> Array:
        """Put up to `size` tokens from `first` on into the cache, and return the logits after the last of them.

        Ctrl-C waits for the end of the step, since the cache would otherwise count as corrupted.
        """
        batch = self._compiled_chunk(tokens, first, size)
        del self._cached[first:]
        logits: Array = to_its_end(partial(self._run, batch))[0]
        self._cached += tokens[first : self._end_of_chunk(tokens, first + size)]
        return logits

    def _go_back_to(self, length: int) -> None:
        """Make the recurrent state that after so many tokens: all that are cached, as many as were saved, or none."""
        cached, self._cached = self._cached, []  # in case the copy is interrupted
        if 0 < length < len(cached):
            self.memory.write_recurrent_state(self._saved_state)
        self._cached, self._saved_length = cached[:length], self._saved_length if length else 0

    def prefill(self, row: int, prompt: Sequence[int], start: int | None) -> Array:
        self._compiled_chunk([0], 0, 1)  # now, so that an answer does not stall after its first token
        known, size = self._unread_part(prompt)
        if self.is_recurrent:
            self._go_back_to(known)
        for first in self._chunk_starts(prompt, known, size):
            if self.is_recurrent and 0 <= len(prompt) - REWRITTEN_TOKENS - first < size:
                self._saved_state, self._saved_length = self.memory.read_recurrent_state(), first
            # A chunk's padding must fit too, so the last one may read some tokens a second time.
            logits = self._read(prompt, min(first, self.memory.sizes.capacity - size), size)
        return logits

    def decode(self, tokens: Mapping[int, int]) -> Mapping[int, Array]:
        return {0: self._read([*self._cached, tokens[0]], len(self._cached), 1)}
