"""Logits from keys and values that stay in the weight store, so that a token costs one step and no compile."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from benday.base.errors import MemoryLimitError
from benday.base.sizes import round_up
from benday.generation.arithmetic import decoding_step
from benday.generation.cache_memory import CacheMemory, CacheSizes, Call
from benday.generation.model_runner import Rows, padded, rounded
from benday.generation.prompt_images import PromptImages
from benday.ir.network import NEXT
from benday.ir.types import BOOL, INT64, Array
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.calls import CACHE_SHAPE, CAPACITY, IDS, LAST, LENGTHS, POSITIONS, ROWS, SLOTS, SOURCE
from benday.models.pretrained.writing import source_of
from benday.runtime.machine import Machine
from benday.training.step_spec import EntryPoint

LEAST_CAPACITY, LEAST_SOURCE = 128, 32
#: A prompt is read so many tokens at a time: a short one, and one that fills more than a long chunk.
SHORT_CHUNK, LONG_CHUNK = 32, 128
#: How many sequences a step may have. Each size needs a compile.
BATCH_SIZES = (1, 4, 8, 16)
#: Several rows share a step only while their keys and values take less than this, and half of the available memory.
MOST_SHARED_BYTES = 1 << 30
#: Multiplications that take about as long as a compile. A batch shrinks once its idle entries have wasted so many.
COMPILE_MULTIPLIES = 5e10


@dataclass
class CachedSequence:
    """What a row of the cache holds."""

    prompt: list[int]
    first_logits: Array
    length: int  # the decoder's tokens so far


class KVCacheRunner:
    """A `ModelRunner` that prefills a row of a KV cache in chunks, and then decodes a token of each row at each step.

    A prompt is prefilled by itself, in chunks that depend only on its length. On a CPU a step's sums do not depend on
    the size of its batch either, so a prompt's logits are the same to the last bit, whichever others it runs beside.
    """

    def __init__(
        self, pretrained: ModuleModel, machine: Machine, exact: bool = False, images: PromptImages | None = None
    ) -> None:
        source, self._images = source_of(pretrained), images
        #: The size of a chunk that holds a whole image wherever that starts, if the model must read one at once.
        self._image_chunk = (
            round_up(images.block_length, LONG_CHUNK) + LONG_CHUNK if images and images.block_length else 0
        )
        self.longest, self.has_encoder = source.max_positions, source.kind == "seq2seq-lm"
        self.memory = CacheMemory(*decoding_step(pretrained, machine, exact), machine.limit_bytes)
        own = [NEXT + name for name in (*self.memory.names_along(CAPACITY), *self.memory.recurrent_names)]
        of_source = [NEXT + name for name in self.memory.names_along(SOURCE)]
        self.is_recurrent = bool(self.memory.recurrent_names)
        self._step, self._encode = EntryPoint("run", ("logits", *own)), EntryPoint("run", tuple(of_source))
        self._weight_count = sum(math.prod(weight.shape) for weight in pretrained.arrays.values())
        self._sequences: dict[int, CachedSequence] = {}  # by row
        self._batch_size, self._wasted_multiplies = 0, 0

    def _sizes_for(self, prompt_length: int, new_tokens: int) -> CacheSizes:
        """Return the sizes of the largest cache that prompts of that length may share."""
        source = rounded(prompt_length, LEAST_SOURCE, self.longest) if self.has_encoder else 0
        slots = new_tokens if self.has_encoder else prompt_length + max(new_tokens, self._image_chunk) - 1
        sizes = CacheSizes(1, rounded(slots, LEAST_CAPACITY), source)
        return sizes._replace(rows=_batch_size_within(MOST_SHARED_BYTES // self.memory.bytes_for(sizes)))

    def batch_kind(self, prompt_length: int, new_tokens: int) -> Hashable:
        sizes = self._sizes_for(prompt_length, new_tokens)
        return sizes.rows, sizes.source

    def reserve(self, prompts: Rows, new_tokens: int) -> int:
        self.memory.release()
        sizes = self._sizes_for(max(map(len, prompts)), new_tokens)
        room = self.memory.available_bytes() // 2 // self.memory.bytes_for(sizes._replace(rows=1))
        self._batch_size = min(_batch_size_within(room), _batch_size_for(min(len(prompts), sizes.rows)))
        self._sequences = {}
        while True:
            try:
                self.memory.allocate(sizes._replace(rows=self._batch_size))
                self.memory.require_within_limit(self._calls_of_each_shape(prompts))
                return self._batch_size
            except MemoryLimitError:  # the activations and the streamed weights need more than the other half
                if self._batch_size == 1:
                    raise
                self._batch_size = _batch_size_within(self._batch_size - 1)

    def _calls_of_each_shape(self, prompts: Rows) -> Iterator[Call]:
        """Yield made-up calls with the shapes of those that prefill the prompts, and of a full batch's decoding."""
        if self.has_encoder:
            yield self._encode, self._encoder_inputs(0, [0], 0)
        for size in {1} if self.has_encoder else set(map(self._chunk_size, prompts)):
            yield self._step, self._chunk(0, [0], 0, size)
        yield self._step, self._full_batch()

    def _full_batch(self) -> dict[str, Array]:
        rows = range(self._batch_size)
        return self._batch(rows, [[0] for _ in rows], [0 for _ in rows], [1 for _ in rows], [[0] for _ in rows])

    def _batch(
        self, rows: Sequence[int], ids: Rows, firsts: Sequence[int], lengths: Sequence[int], prompts: Rows
    ) -> dict[str, Array]:
        """Return the inputs of a step that puts `ids` into those rows, from the slots `firsts` on.

        `lengths` counts the tokens of each sequence, and any of `ids` beyond that are padding.
        """
        sizes, counts = self.memory.sizes, np.array(lengths, INT64)
        slots = np.array(firsts, INT64)[:, None] + np.arange(len(ids[0]))
        positions = np.minimum(slots, counts[:, None] - 1)
        batch = {
            IDS: np.array(ids, INT64),
            ROWS: np.array(rows, INT64),
            SLOTS: slots,
            POSITIONS: positions,
            LAST: positions[:, -1] - slots[:, 0],
            LENGTHS: counts,
            CACHE_SHAPE: np.empty((sizes.rows, sizes.capacity, 0), BOOL),
        }
        if self.has_encoder:
            batch["attention_mask"] = padded(prompts, sizes.source)[1]
        return self._images.step_inputs(batch, prompts) if self._images else batch

    def _chunk_size(self, tokens: Sequence[int]) -> int:
        """Return how many of those tokens of a prompt are read at a time."""
        if self._image_chunk and min(tokens) < 0:
            return self._image_chunk
        return SHORT_CHUNK if len(tokens) <= LONG_CHUNK else LONG_CHUNK

    def _chunk_starts(self, tokens: Sequence[int], first: int, size: int) -> Iterator[int]:
        while first < len(tokens):
            yield first
            first = self._end_of_chunk(tokens, first + size)

    def _end_of_chunk(self, tokens: Sequence[int], end: int) -> int:
        return self._images.end_of_chunk(tokens, end) if self._images else end

    def _chunk(self, row: int, tokens: Sequence[int], first: int, size: int) -> dict[str, Array]:
        """Return the inputs of a step that reads `size` tokens from `first` on, or those there are and then padding."""
        ids = [tokens[min(place, len(tokens) - 1)] for place in range(first, first + size)]
        return self._batch([row], [ids], [first], [len(tokens)], [tokens])

    def _encoder_inputs(self, row: int, prompt: Sequence[int], start: int) -> dict[str, Array]:
        """Return the inputs of the call that puts the encoder's keys and values for a prompt into a row."""
        ids, mask = padded([prompt], self.memory.sizes.source)
        return self._chunk(row, [start], 0, 1) | {"input_ids": ids, "attention_mask": mask}

    def _run(self, batch: dict[str, Array]) -> Array:
        return self.memory.engine.run(self._step, batch)["logits"][:, 0]

    def prefill(self, row: int, prompt: Sequence[int], start: int | None) -> Array:
        prompt, tokens = list(prompt), list(prompt) if start is None else [start]
        # Samples of one prompt, as reward tuning draws them, read it once, unless its state has moved on.
        twins = (
            other
            for other, sequence in self._sequences.items()
            if sequence.prompt == prompt and (sequence.length == len(tokens) or not self.is_recurrent)
        )
        twin = next(twins, None)
        if twin is not None:
            logits = self._sequences[twin].first_logits
            if twin != row:
                self.memory.copy_row(twin, row, round_up(len(tokens), SHORT_CHUNK))
        elif start is None:
            size = self._chunk_size(tokens)
            for first in self._chunk_starts(tokens, 0, size):
                logits = self._run(self._chunk(row, tokens, first, size))[0]
        else:
            batch = self._encoder_inputs(row, prompt, start)
            self.memory.engine.run(self._encode, batch)
            del batch["input_ids"]
            logits = self._run(batch)[0]
        self._sequences[row] = CachedSequence(prompt, logits, len(tokens))
        return logits

    def _entries_for(self, rows: Sequence[int]) -> list[int]:
        """Return the rows of a step's batch in the cache's order: these, and as many idle ones as fill it up."""
        smallest = _batch_size_for(len(rows))
        if smallest < self._batch_size:
            self._wasted_multiplies += (self._batch_size - smallest) * self._weight_count
        if smallest > self._batch_size or self._wasted_multiplies > COMPILE_MULTIPLIES:
            self._batch_size = smallest
        idle = [row for row in range(self.memory.sizes.rows) if row not in rows]
        return sorted([*rows, *idle[: self._batch_size - len(rows)]])

    def decode(self, tokens: Mapping[int, int]) -> Mapping[int, Array]:
        self._sequences = {row: self._sequences[row] for row in tokens}
        for sequence in self._sequences.values():
            sequence.length += 1
        rows = self._entries_for(list(tokens))
        # An idle entry is a sequence of one token, so its attention reads next to nothing.
        lengths = [self._sequences[row].length if row in tokens else 1 for row in rows]
        ids = [[tokens.get(row, 0)] for row in rows]
        prompts = [self._sequences[row].prompt if row in tokens else [0] for row in rows]
        logits = self._run(self._batch(rows, ids, [length - 1 for length in lengths], lengths, prompts))
        return {row: own for row, own in zip(rows, logits, strict=True) if row in tokens}


def _batch_size_within(rows: int) -> int:
    """Return the largest batch size of at most so many rows, or else 1."""
    return max(size for size in BATCH_SIZES if size <= max(rows, 1))


def _batch_size_for(rows: int) -> int:
    """Return the smallest batch size that holds so many rows."""
    return next(size for size in BATCH_SIZES if size >= rows)
