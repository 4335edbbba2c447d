"""A text model that reads its rows end to end, with no padding between them, and the batches that it takes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from benday.formats.onnx.document import Document
from benday.ir.types import INT32, INT64, Array
from benday.models.builder import Symbol
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.building import architecture_of
from benday.models.pretrained.rebuilding import rebuilt
from benday.models.pretrained.sequences import Tokens

PACKED = "packed "  # before the name of an input with a value for each token
#: For each packed token, its row and its position there. For each padded token, its place among the packed.
ROWS, POSITIONS, PLACES = "rows of tokens", "positions of tokens", "places of tokens"
#: The kinds of head that treat each token by itself, and so can take them packed too.
BY_TOKEN = ("tokens", "masked", "next")


class PackedTokens(Tokens):
    """One long row. Its `length` is that of the padded rows."""

    def __init__(self, model: "Packing") -> None:
        super().__init__(model.packed_input("input_ids"))
        op, rows = self._op, model.builder.input(ROWS, INT32, ["tokens"])
        self.positions = model.builder.input(POSITIONS, INT64, ["tokens"])
        self.places = model.builder.input(PLACES, INT64, ["batch", "length"])
        self.length = op.Gather(op.Shape(self.places), 1)
        self._slots = op.Range(0, op.Gather(op.Shape(self.ids), 1), 1)
        self.ahead = self._slots - op.Unsqueeze(self._slots, axes=[1])
        self.is_same_row = op.Equal(op.Unsqueeze(rows, axes=[1]), op.Unsqueeze(rows, axes=[0]))

    def running_total(self, counts: Symbol) -> Symbol:
        sums = super().running_total(counts)
        return sums - self._op.Gather(sums - counts, self._slots - self.positions, axis=1)


class Packing(Architecture):
    """Mixed into an architecture whose head is `BY_TOKEN`. Its scores are packed too."""

    def packed_input(self, name: str) -> Symbol:
        return self.builder.input(PACKED + name, INT64, [1, "tokens"])

    def text_input(self, name: str, length: str = "length") -> Symbol:
        return self.packed_input(name) if self.is_in_body else super().text_input(name, length)

    @cached_property
    def packed(self) -> PackedTokens:
        return PackedTokens(self)

    @cached_property
    def padded(self) -> Tokens:
        return Tokens(self.text_input("input_ids"), self.text_input("attention_mask"))

    @property
    def tokens(self) -> Tokens:
        return self.packed if self.is_in_body else self.padded

    def apart(self, scores: Symbol) -> Symbol:
        return self.op.Where(self.packed.is_same_row, scores, -np.inf)


class PackingBody(Packing):
    """For a head that pools each row. That gets them padded."""

    def features(self, prefix: str | None = None) -> Symbol:
        self._hidden = super().features(prefix)
        self._padded_hidden = self.op.Gather(self.op.Squeeze(self._hidden, axes=[0]), self.packed.places)
        return self._padded_hidden

    def first_token(self, x: Symbol) -> Symbol:
        """Taken from the packed row, it can move ahead of most of the last layer."""
        if x is not self._padded_hidden:
            return super().first_token(x)
        firsts = self.op.Gather(self._hidden, self.op.Gather(self.packed.places, 0, axis=1), axis=1)
        return self.op.Squeeze(firsts, axes=[0])


@dataclass(frozen=True)
class Packer:
    """It stands between padded batches and the packed form of their model, which has the same weights."""

    document: Document
    is_by_token: bool
    is_shifted: bool  # the loss scores each token by the label of the next
    ignored: int  # the label that does not count

    @staticmethod
    def of(document: Document, is_shifted: bool, ignored: int) -> "Packer | None":
        source = document.pretrained
        if not source or source.kind not in (*BY_TOKEN, "text") or not architecture_of(source.config).can_pack:
            return None
        found = rebuilt(document, source, None, True, Packing if source.kind in BY_TOKEN else PackingBody)
        if found.initializer_shapes != document.initializer_shapes:  # as when two adapters of a layer have become one
            return None
        found = replace(found, arrays=dict(document.arrays), roles=dict(document.roles))
        return Packer(found, source.kind in BY_TOKEN, is_shifted, ignored)

    def without_weights(self) -> "Packer":
        return replace(self, document=self.document.without_arrays(self.document.arrays))

    def pack(self, batch: Mapping[str, Array], width: int = 0) -> dict[str, Array]:
        """Its rows must be padded on the right. The packed one is at least so wide, and its rest is a row too."""
        is_real = batch["attention_mask"] != 0
        is_real[:, :1] = True
        rows, positions = np.nonzero(is_real)
        places = np.zeros(is_real.shape, INT64)
        places[is_real] = np.arange(len(rows))

        def filled(values: Array, filling: int = 0) -> Array:
            return np.pad(values, (0, max(width, len(rows), 1) - len(rows)), constant_values=filling)

        packed = {ROWS: filled(rows.astype(INT32), len(is_real)), POSITIONS: filled(positions), PLACES: places}
        for name in batch.keys() & {"input_ids", "token_type_ids"}:
            packed[PACKED + name] = filled(batch[name][is_real])[None]
        if self.is_by_token and "labels" in batch:
            labels = np.where(self.is_shifted & (positions == 0), self.ignored, batch["labels"][is_real])
            packed["labels"] = filled(labels, self.ignored)[None]
        return {**batch, **packed}

    def unpack(self, results: dict[str, Array], packed: Mapping[str, Array], *by_token: str) -> dict[str, Array]:
        """Return the results for each token in padded rows. Padding gets those of the first token."""
        if self.is_by_token:
            for name in results.keys() & {"logits", *by_token}:
                results[name] = results[name][0][packed[PLACES]]
        return results
