"""Logits from keys and values that stay in the weight store, so that a token costs one step and no compile."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from benday.api.selection import checked_patterns
from benday.backends.store import StoreLayout
from benday.base.errors import MemoryLimitError
from benday.base.options import option
from benday.base.sizes import format_bytes, round_up
from benday.generation.model_runner import Logits, Rows, padded, rounded
from benday.ir.network import NEXT
from benday.ir.types import FLOAT32, INT64, Type
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.calls import CAPACITY, IDS, LENGTHS, MASK, POSITIONS, SLOTS, SOURCE, for_decoding
from benday.models.pretrained.writing import source_of
from benday.runtime.compiling.compiler import Compiler
from benday.runtime.compiling.step_specs import step_spec_for, store_for
from benday.runtime.engine import Engine
from benday.runtime.input_validation import InputValidator
from benday.runtime.machine import Machine
from benday.training.step_spec import EntryPoint

LEAST_CAPACITY, LEAST_SOURCE = 128, 32
#: A prompt is read so many tokens at a time: a short one, and one that fills more than a long chunk.
SHORT_CHUNK, LONG_CHUNK = 32, 128
#: Several rows share a step only while their keys and values take less than this.
MOST_SHARED_BYTES = 512 << 20
MOST_ROWS = 16


class KVCacheRunner:
    """A `ModelRunner` that prefills a KV cache in chunks, and then decodes a token at each step."""

    def __init__(self, pretrained: ModuleModel, machine: Machine) -> None:
        model, source = for_decoding(pretrained), source_of(pretrained)
        self.longest, self.has_encoder = source.max_positions, source.kind == "seq2seq-lm"
        self._shapes = {
            name: signature.shape or () for name, signature in model.inputs.items() if NEXT + name in model.outputs
        }
        self._validator, self._step_spec = InputValidator(model, kv_cache=self._shapes), step_spec_for(model)
        self._backend = machine.backend(has_gemv=True)
        self._store = store_for(self._step_spec, model, self._backend)
        own, of_source = (
            [NEXT + name for name, shape in self._shapes.items() if axis in shape] for axis in (CAPACITY, SOURCE)
        )
        self._step, self._encode = EntryPoint("run", ("logits", *own)), EntryPoint("run", tuple(of_source))
        self._engines: dict[Hashable, Engine] = {}

    def _types(self, rows: int, capacity: int, source: int) -> dict[str, Type]:
        sizes: dict[object, int] = {"batch": rows, CAPACITY: capacity, SOURCE: source}
        return {
            name: Type(tuple(extent if isinstance(extent, int) else sizes[extent] for extent in shape), FLOAT32)
            for name, shape in self._shapes.items()
        }

    def rows_at_once(self, prompt: int, new_tokens: int) -> int:
        types = self._types(1, rounded(prompt + new_tokens, LEAST_CAPACITY), rounded(prompt, LEAST_SOURCE))
        size = sum(FLOAT32.itemsize * int(np.prod(tensor_type.shape)) for tensor_type in types.values())
        return next((rows for rows in (MOST_ROWS, 4) if rows * size <= MOST_SHARED_BYTES), 1)

    def _engine(self, rows: int, capacity: int, source: int) -> Engine:
        """Return an engine with an empty KV cache of those sizes. Only one engine at a time holds memory."""
        step_spec = replace(self._step_spec, kv_cache=self._types(rows, capacity, source))
        layout, key = StoreLayout.of(step_spec, self._backend.target.alignment), (rows, capacity, source)
        for engine in self._engines.values():
            engine.store = self._store
            engine.release_arena()
        if layout.state_bytes > self._store.device.available_bytes():
            raise MemoryLimitError(
                f"The keys and values of {capacity:,} tokens take {format_bytes(layout.state_bytes)}, and "
                f"{self._backend.noun} has no room for them. Shorten the prompt, or lower {option('max_new_tokens')}.",
                layout.state_bytes,
            )
        if key not in self._engines:
            compiler = Compiler(step_spec, checked_patterns(None), self._backend)
            self._engines[key] = Engine(self._validator, compiler, self._store)
        self._engines[key].store = self._store.with_new_state(layout)
        return self._engines[key]

    def logits(self, prompts: Rows, start: int | None, new_tokens: int) -> Logits:
        count, longest = len(prompts), max(map(len, prompts))
        rows = [prompts[number % count] for number in range(rounded(count, 1, factor=4))]
        if start is not None:
            chunk = 1
        elif longest <= LONG_CHUNK:
            chunk = SHORT_CHUNK
        else:
            chunk = LONG_CHUNK
        firsts = rows if start is None else [[start]] * len(rows)
        ids, mask = padded(firsts, end := round_up(max(map(len, firsts)), chunk), at_left=True)
        capacity, lengths = rounded(end + new_tokens - 1, LEAST_CAPACITY), mask.sum(1)
        source = rounded(longest, LEAST_SOURCE, self.longest) if self.has_encoder else 0
        engine, fixed = self._engine(len(rows), capacity, source), {MASK: np.ones((len(rows), capacity), INT64)}
        fixed[MASK][:, :end], padding = mask, (end - lengths)[:, None]
        if self.has_encoder:
            source_ids, fixed["attention_mask"] = padded(rows, source)
            engine.run(self._encode, {"input_ids": source_ids, "attention_mask": fixed["attention_mask"]})
        first = 0
        while True:
            slots = np.arange(first, first := first + chunk, dtype=INT64)
            # A row that has ended goes on beside the others, and may pass the last position.
            positions = np.clip(slots - padding, 0, self.longest and self.longest - 1)
            step = {IDS: ids[:, :chunk], SLOTS: slots, POSITIONS: positions, LENGTHS: lengths}
            logits, ids = engine.run(self._step, fixed | step)["logits"], ids[:, chunk:]
            if not ids.size:
                ids = np.resize((yield logits[:count, -1]), (len(rows), 1))
                chunk, lengths = 1, lengths + 1
