"""Sequence packing: into how many tokens a call packs the padded rows of its batch.

A batch asks for packing by its array `packed_length`. It stays in padded rows, so it can be cut into micro-batches and
shared among ranks like any other, and the compiled step moves the tokens of each part together. Where
that is exact, it also computes once what rows begin with in common. The array `shared_length` says how much of that to
expect, and `scored_share` how many tokens have labels. A batch that must always have one shape gives
`reserved_tokens` instead. Each only sets a size: the batch's values decide what fits.
"""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from benday.data.collation.prefixes import inherited_lengths
from benday.data.collation.texts import PACKED_LENGTH, RESERVED_TOKENS, SCORED_SHARE, SHARED_LENGTH
from benday.ir.arrays import as_numbers
from benday.ir.types import Array
from benday.models.model import Model
from benday.runtime.batches import Batch
from benday.training.losses.built_in import ClassLoss, CrossEntropy, Loss
from benday.training.step_spec import GRADIENT, EntryPoint, StepSpec

#: Each length compiles once, so a part with more tokens than its batch announces takes the next of these multiples.
MULTIPLES = (1, 1.25, 1.5, 2, 3, 4, 6, 8)
#: One whose rows have far more in common than it announces takes one of these.
FRACTIONS = tuple(1 / multiple for multiple in reversed(MULTIPLES[1:]))


def inner_tensors(model: Model, outputs: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """Return those of a call's `outputs` and of the tensors that it needs which exist only for padded rows."""
    gradients = [name for name in outputs if name.startswith(GRADIENT)]
    of_activations = [name for name in gradients if name.removeprefix(GRADIENT) not in model.roles]
    outside_rows = {*model.outputs, *model.roles, *model.auxiliary_losses}
    return [*(name for name in wanted if name not in outside_rows), *of_activations]


def _announced(batch: Batch, name: str) -> float:
    """Return the largest value of one of the arrays that announce a size, or zero if the batch lacks it."""
    return float(as_numbers(name, batch[name]).max(initial=0)) if name in batch else 0


def _first_to_hold(needed: int, sizes: Iterable[float], otherwise: int) -> int:
    """Return the first of the sizes that is enough, or `otherwise` if that is less."""
    return min(next((size for size in map(math.ceil, sizes) if size >= needed), otherwise), otherwise)


class Packing:
    """Decides for each batch whether its rows are packed, into how many tokens, and how many of those are scored."""

    def __init__(self, model: Model, step_spec: StepSpec) -> None:
        self._model, self._loss = model.without_arrays(model.arrays), step_spec.loss
        self._part_rows = step_spec.micro_batch_rows
        self._has_warned = False
        self._can_share_prefixes = cache(self._model.can_share_prefixes)

    def applied(self, entry_point: EntryPoint, batch: Batch) -> EntryPoint:
        """Return the entry point with the sizes for this batch, or for batches along a leading axis."""
        if not isinstance(batch, Mapping):
            return entry_point
        entry_point = self._packed(entry_point, batch)
        most_scored = self._most_scored(entry_point, batch) if SCORED_SHARE in batch else 0
        return replace(entry_point, most_scored=most_scored) if most_scored else entry_point

    def _packed(self, entry_point: EntryPoint, batch: Batch) -> EntryPoint:
        if (PACKED_LENGTH not in batch and RESERVED_TOKENS not in batch) or "attention_mask" not in batch:
            return entry_point
        is_token = as_numbers("attention_mask", batch["attention_mask"]) != 0
        if is_token.ndim < 2 or not is_token.size:
            return entry_point
        if RESERVED_TOKENS in batch:
            return self._within_reserved(entry_point, batch, is_token)
        if reason := self._obstacle(entry_point, batch, is_token):
            if entry_point.purpose == "step" and not self._has_warned:
                warnings.warn(f"The batches are computed with their padding, since {reason}.", stacklevel=5)
                self._has_warned = True
            return entry_point
        lengths, tokens_per_row = np.maximum(is_token.sum(-1), 1), max(int(_announced(batch, PACKED_LENGTH)), 1)
        part_rows = self._part_rows(lengths.shape[-1])
        padded_length = part_rows * is_token.shape[-1]
        sizes = (multiple * part_rows * tokens_per_row for multiple in MULTIPLES)
        length = _first_to_hold(self._largest_sum(lengths), sizes, padded_length)
        if part_rows > 1 and "input_ids" in batch and self._can_share_prefixes(entry_point.has_gradients):
            ids = as_numbers("input_ids", batch["input_ids"])
            shared = min(max(int(_announced(batch, SHARED_LENGTH)), 0), tokens_per_row - 1)
            if ids.shape == is_token.shape:
                reserved = shared + part_rows * (tokens_per_row - shared)
                if (shorter := self._sharing_length(ids, lengths, shared, reserved, length)) < length:
                    return replace(entry_point, packed_length=shorter, shares_prefixes=True)
        return replace(entry_point, packed_length=length)

    def _within_reserved(self, entry_point: EntryPoint, batch: Batch, is_token: Array) -> EntryPoint:
        """Return the entry point with shared prefixes and just the length that the batch reserves, or else padded."""
        if self._obstacle(entry_point, batch, is_token) or not self._can_share_prefixes(entry_point.has_gradients):
            return entry_point
        ids, lengths = as_numbers("input_ids", batch["input_ids"]), np.maximum(is_token.sum(-1), 1)
        reserved = self._largest_sum(as_numbers(RESERVED_TOKENS, batch[RESERVED_TOKENS]))
        fits = all(int((own - inherited).sum()) <= reserved for own, inherited in self._inherited_by_part(ids, lengths))
        return replace(entry_point, packed_length=reserved, shares_prefixes=True) if fits else entry_point

    def _inherited_by_part(self, ids: Array, lengths: Array) -> Iterator[tuple[Array, Array]]:
        """Yield the `inherited_lengths` of each micro-batch."""
        rows = lengths.shape[-1]
        for step_ids, step_lengths in zip(ids.reshape(-1, *ids.shape[-2:]), lengths.reshape(-1, rows), strict=True):
            for part in self._parts(rows):
                yield inherited_lengths(row[:n] for row, n in zip(step_ids[part], step_lengths[part], strict=True))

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

    def _parts(self, rows: int) -> list[slice]:
        """Return the rows of each micro-batch. The first is the short one."""
        size = self._part_rows(rows)
        return [slice(max(end - size, 0), end) for end in range(rows, 0, -size)]

    def _largest_sum(self, by_row: Array) -> int:
        """Return the most that a number for each row, along the last axis, adds up to in any micro-batch."""
        return max(int(by_row[..., part].sum(-1).max()) for part in self._parts(by_row.shape[-1]))

    def _sharing_length(self, ids: Array, lengths: Array, shared: int, reserved: int, unshared: int) -> int:
        """Return the packed length with shared prefixes, or the `unshared` one if they are not worth a compile.

        `reserved` is enough if each row but one inherits `shared` tokens.
        """
        needed = expected = 0  # the most tokens of any micro-batch: in fact, and if it shared just what is announced
        for own, of_others in self._inherited_by_part(ids, lengths):
            # The repeats that fill a short batch are no reason to compile another length.
            inherited = np.where(of_others == own, np.minimum(of_others, shared), of_others)
            needed = max(needed, int((own - inherited).sum()))
            expected = max(expected, int(own.sum()) - shared * (len(own) - 1))
        sizes = [shared + multiple * (reserved - shared) for multiple in MULTIPLES]
        shares_far_more_than_announced = needed <= FRACTIONS[-1] * expected
        if shares_far_more_than_announced:
            return _first_to_hold(needed, [*(fraction * reserved for fraction in FRACTIONS), *sizes], unshared)
        return _first_to_hold(needed, sizes, unshared) if shared else unshared

    def _most_scored(self, entry_point: EntryPoint, batch: Batch) -> int:
        """Return a bound on the labels that count in a micro-batch, or zero if the announced one does not hold."""
        loss = entry_point.loss or self._loss
        # A subclass may count other labels.
        if not entry_point.with_loss or type(loss) is not CrossEntropy or loss.labels not in batch:
            return 0
        if loss.tensor in entry_point.outputs:  # all its rows are needed
            return 0
        labels = as_numbers(str(loss.labels), batch[str(loss.labels)])
        is_by_token = labels.ndim >= 2 and labels.shape[:-1] == as_numbers(SCORED_SHARE, batch[SCORED_SHARE]).shape
        if not is_by_token or not labels.size:
            return 0
        counts = (labels[..., int(loss.shift) :] != loss.ignore_index).sum(-1)
        tokens = entry_point.packed_length or self._part_rows(counts.shape[-1]) * labels.shape[-1]
        share = _announced(batch, SCORED_SHARE)
        bound = int(share * tokens) if 0 < share < 1 else 0
        return bound if self._largest_sum(counts) <= bound else 0
