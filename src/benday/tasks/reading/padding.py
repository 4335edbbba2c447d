"""The side on which rows of tokens are padded, so that a row's result does not depend on the rest of its batch."""

import numpy as np

from benday.api.runner import trial_runner
from benday.data.collation.text_inputs import TextInputs
from benday.ir.types import INT64, Array
from benday.models.model import Model

TRIAL_TOKENS, TRIAL_PADDING = 4, 3


def can_pad_left(model: Model, text_inputs: TextInputs, row: Array, padding_id: int) -> bool:
    """Return whether to follow a tokenizer that pads on the left. `row` is any row of the data.

    A model that can pack its rows counts positions from the start of the padded row, and finds its last token by the
    mask. Any other may do the same, or may read the last place of the row, so it is tried.
    """
    if model.can_pack:
        return False
    if text_inputs.named("positions") or text_inputs.fixed_length or not text_inputs.named("mask"):
        return True  # it is told the positions, or all its rows have one width
    runner, ids = trial_runner(model, next(iter(model.outputs))), row[:TRIAL_TOKENS].astype(INT64)
    batch_size = (model.inputs[text_inputs.ids].shape or (None,))[0]

    def result(before: int, after: int) -> Array:
        """Return the first output for the row with that much padding, at its own tokens if it is by token."""
        repeats = (batch_size if isinstance(batch_size, int) else 1, 1)
        padded = np.tile(np.pad(ids, (before, after), constant_values=padding_id), repeats)
        mask = np.tile(np.pad(np.ones(len(ids), bool), (before, after)), repeats)
        (output,) = runner.run(text_inputs.inputs(padded, mask, np.zeros_like(padded))).values()
        is_by_token = output.ndim > 2 and output.shape[1] == padded.shape[1]
        return (output[:, before : before + len(ids)] if is_by_token else output).astype(float)

    alone, left, right = result(0, 0), result(TRIAL_PADDING, 0), result(0, TRIAL_PADDING)
    if left.shape != alone.shape:
        return True
    left_error, right_error = np.abs(left - alone).max(), np.abs(right - alone).max()
    return not left_error > max(10 * right_error, 1e-4 * np.abs(alone).max())
