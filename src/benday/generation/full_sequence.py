"""Logits from a model that can only read whole rows. Each token reads them again, padded to one of a few lengths."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from benday.api.runner import Runner
from benday.base.errors import ModelError
from benday.data.collation.targets import DECODER_IDS, DECODER_MASK
from benday.data.collation.text_inputs import TextInputs
from benday.generation.model_runner import Rows, padded, rounded
from benday.ir.types import Array
from benday.models.model import Model
from benday.runtime.machine import Machine

LEAST_LENGTH = 32
CAUSAL_TOLERANCE = 1e-3
REMEDY = "Give a pretrained causal or sequence-to-sequence model, as a folder or hf://OWNER/REPO."


class FullSequenceRunner:
    """A `ModelRunner` with no KV cache, which runs the model on the whole sequence for each new token."""

    def __init__(self, model: Model, longest: int | None, machine: Machine) -> None:
        self._inputs, self.has_encoder = model.inputs, DECODER_IDS in model.inputs
        output = model.outputs.get("logits")
        is_by_token = output and (output.shape is None or len(output.shape) == 3)
        if not is_by_token or "input_ids" not in self._inputs or "encoder_hidden_states" in self._inputs:
            raise ModelError(
                "To generate, a model must read input_ids and give logits for each token, with any encoder in the "
                f"same file. This one reads {', '.join(list(self._inputs)[:4])} and gives "
                f"{', '.join(list(model.outputs)[:4])}. {REMEDY}"
            )
        self._text_inputs = TextInputs(
            {name: signature for name, signature in self._inputs.items() if not name.startswith("decoder_")}
        )
        self.longest = self._text_inputs.fixed_length or longest
        self._runner = Runner(model, outputs=["logits"], **vars(machine))
        self._is_known_causal = False
        self._prompt: list[int] = []
        self._written: list[int] = []  # all that the decoder has read

    def batch_kind(self, prompt_length: int, new_tokens: int) -> Hashable:
        return None

    def reserve(self, prompts: Rows, new_tokens: int) -> int:
        return 1

    def _padded(self, name: str, row: list[int]) -> tuple[Array, Array]:
        fixed = (self._inputs[name].shape or (None,))[-1]
        return padded([row], fixed if isinstance(fixed, int) else rounded(len(row), LEAST_LENGTH, self.longest))

    def _logits(self, prompt: list[int], written: list[int]) -> Array:
        ids, mask = self._padded("input_ids", prompt if self.has_encoder else written)
        batch = self._text_inputs.inputs(ids, mask, np.zeros_like(ids))
        if self.has_encoder:
            targets = dict(zip((DECODER_IDS, DECODER_MASK), self._padded(DECODER_IDS, written), strict=True))
            batch |= {name: target for name, target in targets.items() if name in self._inputs}
        return self._runner.run(batch)["logits"][0, : len(written)]

    def _require_causal(self, prompt: list[int], written: list[int], logits: Array) -> None:
        """Refuse a model whose logits depend on later tokens.

        A masked model has the same inputs and outputs as a causal one, and would write nonsense.
        """
        trial = [*written[: (self.longest or len(written) + 1) - 1], int(logits[-1].argmax())]
        again = self._logits(prompt, trial)[:-1]
        if np.abs(again - logits[: len(again)]).max(initial=0) > CAUSAL_TOLERANCE * np.abs(logits).max():
            raise ModelError(f"This model's scores depend on later tokens, so it cannot generate. {REMEDY}")
        self._is_known_causal = True

    def _next_logits(self) -> Array:
        logits = self._logits(self._prompt, self._written).astype(np.float32)
        if not self._is_known_causal:
            self._require_causal(self._prompt, self._written, logits)
        return np.asarray(logits[-1])

    def prefill(self, row: int, prompt: Sequence[int], start: int | None) -> Array:
        self._prompt, self._written = list(prompt), list(prompt) if start is None else [start]
        return self._next_logits()

    def decode(self, tokens: Mapping[int, int]) -> Mapping[int, Array]:
        self._written.append(tokens[0])
        return {0: self._next_logits()}
