"""Replaces attention's masks of queries by keys with a band and vectors, which take linear memory."""

import math
from dataclasses import replace

import numpy as np

from benday.ir.graph import Op, Tensor
from benday.ir.types import widened
from benday.ops.compose import where
from benday.ops.layers.attention import OPTIONAL, POSITIONS, Form, attend, operands_of, scores_shape
from benday.patterns.diagonals import DiagonalSplit
from benday.patterns.matching import made_by
from benday.patterns.rule import Replacement, Stage

#: Some of an op's `MASKS`, by role.
Masks = dict[str, Tensor]
BIASES = ("bias", "offset")
MASKS = (*BIASES, "mask", "fill")
#: A smaller matrix of finite biases is kept, since the kernel reads that faster than a mask with a bias and a fill.
SMALLEST_FINITE_MATRIX = 1 << 20


class CompressMasks(Replacement):
    """Diagonals that are masked with -inf become the op's band, and the rest is worked out from vectors.

    A finite mask cannot become a band: a query that sees only padding still attends to the keys that it hides.
    """

    stage = Stage.BLOCKING
    roots = ("Attention",)

    def replacement(self, op: Op) -> Tensor | None:
        operands, form = operands_of(op), op.attributes["form"]
        rows, columns = scores_shape(*op.inputs[:2])[-2:]
        given = {role: operands[role] for role in MASKS if role in operands}
        has_matrix = any(tensor.shape[-2:] == (rows, columns) for tensor in given.values())
        is_compressed = form.adds_fill or ("mask" in given and made_by(given["mask"], "Diagonals"))
        if not has_matrix or is_compressed or min(rows, columns) == 1 or op.scope.phase != "forward":
            return None
        if any(role in operands for role in POSITIONS):  # its band is not one of diagonals
            return None
        split = DiagonalSplit(op.graph, list(given.values()), rows, columns)
        least, most = form.band or (1 - rows, columns - 1)
        runs = {run: _simplified(split.on_run(run, given)) for run in split.runs if run[0] <= most and run[-1] >= least}
        visible = [run for run, masks in runs.items() if not _hides_all(masks)]
        if not visible:
            return None
        band = max(least, visible[0][0]), min(most, visible[-1][-1])
        is_narrower = band != (least, most)
        if is_narrower:
            form = replace(form, band=band)
        runs = {run: masks for run, masks in runs.items() if run[0] <= band[1] and run[-1] >= band[0]}

        def count_matrices(masks: Masks) -> int:
            return sum(split.is_matrix(x) and not made_by(x, "Diagonals") for x in masks.values())

        joined = _joined(runs, form, op)
        saved = count_matrices(given) - count_matrices(joined[0]) if joined else 0
        if joined and (saved > 0 or (saved == 0 and is_narrower)):
            given, form = joined
        elif not is_narrower:
            return None
        others = {role: operands[role] for role in OPTIONAL if role in operands and role not in MASKS}
        return attend(operands["queries"], operands["keys"], operands["values"], form, **given, **others)


def _simplified(masks: Masks) -> Masks:
    """Return the masks without those that change nothing."""
    chosen = masks["mask"].uniform_value if "mask" in masks else True
    if chosen is None:
        roles: tuple[str, ...] = MASKS
    else:
        roles = BIASES if chosen else ("mask", "fill")
    return {role: x for role, x in masks.items() if role in roles and not (role in BIASES and x.uniform_value == 0)}


def _is_all_filled(masks: Masks) -> bool:
    return "mask" in masks and masks["mask"].uniform_value is False


def _hides_all(masks: Masks) -> bool:
    hiding = {role for role, tensor in masks.items() if tensor.uniform_value == -math.inf}
    hides_filled = "mask" not in masks or "fill" in hiding
    return hides_filled and (_is_all_filled(masks) or not hiding.isdisjoint(BIASES))


def _as_one_bias(masks: Masks, zero: Tensor) -> Tensor | None:
    """Return what the masks add to the scores, or None if they replace some scores by a finite fill."""
    terms = [masks[role] for role in BIASES if role in masks] or [zero]
    bias = sum(terms[1:], terms[0])
    if "mask" not in masks:
        return bias
    return where(masks["mask"], bias, masks["fill"]) if masks["fill"].uniform_value == -math.inf else None


def _joined(runs: dict[range, Masks], form: Form, op: Op) -> tuple[Masks, Form] | None:
    """Return one op's masks for all the runs, which is possible if those are of at most two kinds."""
    kinds = list({tuple(masks.items()): masks for masks in runs.values()}.values())
    if len(kinds) == 1:
        return kinds[0], form
    rows, columns = scores_shape(*op.inputs[:2])[-2:]
    if len(kinds) > 2 or rows * columns < SMALLEST_FINITE_MATRIX:
        return None
    inside, outside = sorted(kinds, key=_is_all_filled)
    is_inside = np.zeros(rows + columns - 1, bool)
    for run, masks in runs.items():
        is_inside[run.start + rows - 1 : run.stop + rows - 1] = masks == inside
    shape = (*(1,) * (op.output.rank - 2), rows, columns)
    mask = op.graph.constant(is_inside).apply("Diagonals", shape=shape)
    if _is_all_filled(outside) and "mask" not in inside:
        return inside | {"mask": mask, "fill": outside["fill"]}, form
    zero = op.graph.constant(0, widened(op.output.dtype))
    bias, fill = (_as_one_bias(masks, zero) for masks in (inside, outside))
    if not bias or not fill:
        return None
    return _simplified({"bias": bias, "mask": mask, "fill": fill}), replace(form, adds_fill=True)


RULES = [CompressMasks()]
