"""A language model that reads a few tokens at a time, and keeps the keys and values of those before in fixed slots.

Rows are padded on the left, so all of them write to the same slots. Only their positions differ.
"""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from benday.base.errors import ModelError
from benday.ir.network import NEXT
from benday.models.builder import Symbol
from benday.models.pretrained.architecture import Architecture
from benday.models.pretrained.decoder import EncoderDecoder
from benday.models.pretrained.sequences import Band, Tokens

#: The inputs of a step: its tokens, their slots and positions, which slots are not padding, and each row's length.
IDS, SLOTS, POSITIONS, MASK, LENGTHS = "step_ids", "step_slots", "step_positions", "step_mask", "step_lengths"
#: The axis of a carried tensor that has a slot for each token: of the decoder's own, or of the encoder's.
CAPACITY, SOURCE = "capacity", "length"


class Step(Tokens):
    """Its queries are its own tokens, and its keys are all slots."""

    def __init__(self, model: Architecture) -> None:
        super().__init__(model.text_input(IDS, "step"), model.text_input(MASK, CAPACITY))
        self.slots = model.builder.input(SLOTS, np.int64, ["step"])
        self.positions = model.text_input(POSITIONS, "step")
        self.length = self._op.Reshape(model.builder.input(LENGTHS, np.int64, ["batch"]), [-1, 1, 1, 1, 1])
        every = self._op.Range(0, self._op.Gather(self._op.Shape(self.mask), 1), 1)
        self.ahead = every - self._op.Unsqueeze(self.slots, axes=[1])

    def by_head(self, positions: Symbol) -> Symbol:
        return self._op.Unsqueeze(positions, axes=[1, 3, 4])

    def visible(self, band: Band) -> Symbol:
        if band[1] != 0:
            raise looks_ahead()
        return super().visible(band)


def looks_ahead() -> ModelError:
    return ModelError("This model's attention sees later tokens, so it cannot generate. Give a causal model.")


class Stepping(Architecture):
    """Mixed into an architecture. Each carried tensor is an input, and its next value an output named with `NEXT`."""

    is_decoding = False

    @cached_property
    def step(self) -> Step:
        self.is_decoding = True
        return Step(self)

    @cached_property
    def tokens(self) -> Tokens:
        if isinstance(self, EncoderDecoder):
            return Tokens(self.text_input("input_ids", SOURCE), self.text_input("attention_mask", SOURCE))
        return self.step

    def targets(self) -> Tokens:
        return self.step

    def vocabulary_scores(self, name: str, x: Symbol) -> Symbol:
        """Of the last token alone."""
        return super().vocabulary_scores(name, self.op.Gather(x, [-1], axis=1))

    @cached_property
    def head_shapes(self) -> list[tuple[int, int]]:
        """The count and the size of each tensor of heads so far, which shape inference loses at a Reshape."""
        return []

    def heads(self, x: Symbol, count: int, size: int) -> Symbol:
        self.head_shapes.append((count, size))
        return super().heads(x, count, size)

    def repeated(self, x: Symbol, count: int, times: int, size: int) -> Symbol:
        """A group's keys are kept once."""
        return x

    def carried(self, role: str, new: Symbol, is_own: bool) -> Symbol:
        """The encoder's tensor is made once. The decoder's own grows by a step's tokens."""
        op, name, (count, size) = self.op, self.path(role), self.head_shapes[-1]
        name += "" if is_own else " of the source"
        old = self.builder.input(name, np.float32, ["batch", count, CAPACITY if is_own else SOURCE, size])
        if is_own:
            by_slot = [op.Transpose(each, perm=[2, 1, 0, 3]) for each in (old, new)]
            written = op.ScatterND(by_slot[0], op.Unsqueeze(self.step.slots, axes=[1]), by_slot[1])
            new = op.Transpose(written, perm=[2, 1, 0, 3])
        self.more_outputs[NEXT + name] = new
        return new if is_own else old

    def attend(
        self,
        operands: Sequence[Symbol],
        scale: float,
        dropout: float,
        biases: Sequence[Symbol | None] = (),
        visible: Symbol | None = None,
    ) -> Symbol:
        if not self.is_decoding:
            return super().attend(operands, scale, 0, biases, visible)
        if not visible and not isinstance(self, EncoderDecoder):
            raise looks_ahead()
        op, (heads, size), (groups, _) = self.op, self.head_shapes[-3], self.head_shapes[-1]
        keys, values = (
            self.carried("keys", operands[1], bool(visible)),
            self.carried("values", operands[2], bool(visible)),
        )
        if heads == groups:
            return super().attend([operands[0], keys, values], scale, 0, biases, visible)
        queries = op.Reshape(operands[0], [0, groups, heads // groups, -1, size])
        keys, values = (op.Unsqueeze(each, axes=[2]) for each in (keys, values))
        scores = (queries @ op.Transpose(keys, perm=[0, 1, 2, 4, 3])) * scale
        for bias in filter(None, biases):
            assert bias is self.step.padding, "a bias for each head would have to be grouped too"
            scores += op.Unsqueeze(bias, axes=[1])
        mixed = op.Softmax(op.Where(visible, scores, -math.inf) if visible else scores) @ values
        return op.Reshape(op.Transpose(mixed, perm=[0, 3, 1, 2, 4]), [0, 0, -1])
