"""Decoding with a KV cache for a model whose encoder reads sound."""

from collections.abc import Iterator

import numpy as np

from benday.generation.cache_memory import Call
from benday.generation.kv_cache import CachedSequence, KVCacheRunner
from benday.generation.model_runner import Rows
from benday.ir.network import NEXT
from benday.ir.types import FLOAT32, Array
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.calls import CAPACITY
from benday.runtime.machine import Machine
from benday.training.step_spec import EntryPoint

FEATURES = "input_features"


class SpeechRunner(KVCacheRunner):
    """A sequence begins with `listen`, in the place of `prefill`. The encoder's keys and values have a fixed length."""

    def __init__(self, pretrained: ModuleModel, machine: Machine) -> None:
        super().__init__(pretrained, machine)
        self._step = EntryPoint("run", ("logits", *(NEXT + name for name in self.memory.names_along(CAPACITY))))
        self._encode = EntryPoint("run", tuple(NEXT + name for name in self.memory.recurrent_names))
        self._feature_shape = tuple(map(int, (pretrained.inputs[FEATURES].shape or ())[1:]))  # type: ignore[arg-type]

    def _calls_of_each_shape(self, prompts: Rows) -> Iterator[Call]:
        yield self._encode, self._chunk(0, [0], 0, 1) | {FEATURES: np.zeros((1, *self._feature_shape), FLOAT32)}
        yield self._step, self._chunk(0, [0], 0, 1)
        yield self._step, self._full_batch()

    def listen(self, row: int, features: Array, start: int) -> Array:
        """Encode a clip into that row of the cache, and return the logits of the token after `start`."""
        batch = self._chunk(row, [start], 0, 1)
        self.memory.engine.run(self._encode, batch | {FEATURES: features[None]})
        self._sequences[row] = CachedSequence([start], self._run(batch)[0], 1)
        return self._sequences[row].first_logits
