"""Sequence packing: into how many tokens a call packs the padded rows of its batch.

A batch asks for packing by its array `packed_length`. It stays in padded rows, so it can be cut into micro-batches and
shared among ranks like any other, and the compiled step moves the tokens of each part together.
"""

import math
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from benday.base.sizes import ceil_divide
from benday.data.collation.texts import PACKED_LENGTH
from benday.ir.arrays import as_numbers
from benday.ir.types import Array
from benday.models.model import Model
from benday.runtime.batches import Batch
from benday.training.losses.built_in import ClassLoss, Loss
from benday.training.step_spec import GRADIENT, EntryPoint, StepSpec

#: Each length compiles once, so a part with more tokens than its batch announces takes the next of these multiples.
MULTIPLES = (1, 1.25, 1.5, 2, 3, 4, 6, 8)


def inner_tensors(model: Model, outputs: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """Return those of a call's `outputs` and of the tensors that it needs which exist only for padded rows."""
    gradients = [name for name in outputs if name.startswith(GRADIENT)]
    of_activations = [name for name in gradients if name.removeprefix(GRADIENT) not in model.roles]
    return [*(name for name in wanted if name not in model.outputs and name not in model.roles), *of_activations]


class Packing:
    """Decides for each batch whether its rows are packed, and into how many tokens."""

    def __init__(self, model: Model, step_spec: StepSpec) -> None:
        self._model, self._loss = model.without_arrays(model.arrays), step_spec.loss
        self._micro_batches = step_spec.micro_batches
        self._has_warned = False

    def applied(self, entry_point: EntryPoint, batch: Batch) -> EntryPoint:
        """Return the entry point with the packed length for this batch, or for batches along a leading axis."""
        if not isinstance(batch, Mapping) or PACKED_LENGTH not in batch or "attention_mask" not in batch:
            return entry_point
        is_token = as_numbers("attention_mask", batch["attention_mask"]) != 0
        if is_token.ndim < 2 or not is_token.size:
            return entry_point
        if reason := self._obstacle(entry_point, batch, is_token):
            if entry_point.purpose == "step" and not self._has_warned:
                warnings.warn(f"The batches are computed with their padding, since {reason}.", stacklevel=4)
                self._has_warned = True
            return entry_point
        tokens_per_row = int(as_numbers(PACKED_LENGTH, batch[PACKED_LENGTH]).max(initial=1))
        return replace(entry_point, packed_length=self._length_for(is_token, tokens_per_row))

    def _obstacle(self, entry_point: EntryPoint, batch: Batch, is_token: Array) -> str | None:
        """Return why packing would change the results, if it would."""
        if not self._model.can_pack:
            return "only a pretrained model that no Builder has extended can pack its rows"
        for name in inner_tensors(self._model, entry_point.outputs, entry_point.wanted(self._loss)):
            return f"the inner tensor {name!r} is asked for"
        if np.any(is_token[..., 1:] > is_token[..., :-1]):
            return "their rows are not padded on the right"
        loss = entry_point.loss or self._loss
        if entry_point.with_loss and isinstance(loss, Loss) and loss.labels and loss.labels in batch:
            labels = as_numbers(loss.labels, batch[loss.labels])
            is_by_token = labels.shape[: is_token.ndim] == is_token.shape and "decoder_input_ids" not in batch
            if is_by_token and not (isinstance(loss, ClassLoss) and np.all(labels[~is_token] == loss.ignore_index)):
                return "the loss counts labels of padding" if not is_token.all() else None
        return None

    def _length_for(self, is_token: Array, tokens_per_row: int) -> int:
        rows, length = is_token.shape[-2:]
        part_rows = ceil_divide(rows, self._micro_batches)
        lengths = np.maximum(is_token.sum(-1), 1).reshape(-1, rows)
        lengths = np.pad(lengths, [(0, 0), (-rows % part_rows, 0)])  # the first micro-batch is the short one
        needed = lengths.reshape(-1, part_rows).sum(1).max()
        candidates = (math.ceil(multiple * part_rows * tokens_per_row) for multiple in MULTIPLES)
        return min(next((size for size in candidates if size >= needed), part_rows * length), part_rows * length)
