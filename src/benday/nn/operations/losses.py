"""The parts of losses that the compiler has ops of its own for. Classes are along the last axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benday.base.errors import ModelError
from benday.ir.graph import Tensor as IrTensor
from benday.ir.types import BOOL, INT64, is_float, require, widened
from benday.nn.operations.operation import IrContext, OnnxValue, OnnxWriter, Operation, TensorType
from benday.ops.compose import cast
from benday.ops.layers.divergence import TeacherHead
from benday.ops.layers.losses import LEAST_PROBABILITY, RowScores, checked_labels, score_rows


@dataclass(frozen=True)
class CheckLabels(Operation):
    """Class numbers, with the ignored ones set to zero. One that is out of range stops the step."""

    name = "the loss"
    classes: int
    ignore_index: int | None
    subject: str  # what the message calls the labels

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        dtype = inputs[0].dtype
        require(not is_float(dtype), f"its labels are {dtype.name}, not integers")
        return TensorType(inputs[0].shape, INT64)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return checked_labels(inputs[0], self.classes, self.ignore_index, self.subject)[0]

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        labels = onnx.node("Cast", inputs[0], to=INT64)
        if self.ignore_index is None:
            return labels
        return onnx.node("Where", onnx.node("Equal", labels, onnx.scalar(self.ignore_index)), onnx.scalar(0), labels)


@dataclass(frozen=True)
class CheckFractions(Operation):
    """Its input. A value outside [0, 1] stops the step."""

    subject: str

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return inputs[0].apply("CheckFraction", subject=self.subject)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        return inputs[0].name


def _picked(onnx: OnnxWriter, scores: OnnxValue | str, labels: OnnxValue) -> str:
    positions = onnx.node("Unsqueeze", labels, onnx.sizes(-1))
    return onnx.node("Squeeze", onnx.node("GatherElements", scores, positions, axis=-1), onnx.sizes(-1))


@dataclass(frozen=True)
class CrossEntropy(Operation):
    """(logits, checked labels, which of them count, perhaps class weights) to the loss of each label."""

    name = "cross_entropy"
    label_smoothing: float
    most_scored: int = 0  # how many labels may count, if that is known

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[1].shape, widened(inputs[0].dtype))

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return self._scores(inputs).losses

    def _scores(self, inputs: Sequence[IrTensor]) -> RowScores:
        logits, labels, counts, *weights = inputs
        return score_rows(logits, labels, counts, next(iter(weights), None), self.label_smoothing, self.most_scored)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        logits, labels, counts, *weights = inputs
        terms = onnx.node("Neg", onnx.node("LogSoftmax", logits, axis=-1))
        terms = onnx.node("Mul", terms, weights[0]) if weights else terms
        losses = _picked(onnx, terms, labels)
        if self.label_smoothing:
            excess = onnx.node("Sub", onnx.node("ReduceMean", terms, onnx.sizes(-1), keepdims=0), losses)
            losses = onnx.node("Add", losses, onnx.node("Mul", excess, np.array(self.label_smoothing, logits.dtype)))
        return onnx.node("Where", counts, losses, np.zeros((), logits.dtype))


@dataclass(frozen=True)
class IsPredicted(CrossEntropy):
    """Whether each label counts and has the largest logit. It comes from the kernel of that same cross-entropy."""

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[1].shape, BOOL)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        labels, counts = inputs[1:3]
        return cast(self._scores(inputs).best, INT64).apply("Equal", labels).apply("And", counts)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        best = onnx.node("ArgMax", inputs[0], axis=-1, keepdims=0)
        return onnx.node("And", onnx.node("Equal", best, inputs[1]), inputs[2])


@dataclass(frozen=True)
class Divergence(Operation):
    """(logits, each row's token of the teacher, which rows count, its features, its head) to each row's divergence."""

    name = "the divergence from the teacher"
    teacher_cap: float

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[1].shape, widened(inputs[0].dtype))

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        logits, tokens, counts, features, weights = inputs
        return score_rows(logits, tokens, counts, TeacherHead(features, weights, self.teacher_cap), 0).losses

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        raise NotImplementedError("Only an objective has this operation, and that is never written as ONNX.")


@dataclass(frozen=True)
class NegativeLogLikelihood(Operation):
    """(scores, checked labels) to the loss of each label. Unless `log`, the scores are probabilities."""

    name = "nll_loss"
    log: bool

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[1].shape, widened(inputs[0].dtype))

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return inputs[0].apply("NegativeLogLikelihood", inputs[1], log=self.log)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        picked = _picked(onnx, inputs[0], inputs[1])
        if not self.log:
            picked = onnx.node("Log", onnx.node("Max", picked, np.array(LEAST_PROBABILITY, inputs[0].dtype)))
        return onnx.node("Neg", picked)


@dataclass(frozen=True)
class CtcPaths(Operation):
    """(emissions, is_frame, can_skip), as `ops/layers/ctc.py` defines them."""

    name = "ctc_loss"

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[0].shape[1:], inputs[0].dtype)

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return context.graph.emit("CtcPaths", *inputs)

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        raise ModelError("ONNX has no CTC loss. Compute it in the loss function, and not in the model's forward.")
