"""The operations by which hybrid models mix tokens without attention."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from benday.base.errors import ModelError
from benday.ir.graph import Tensor as IrTensor
from benday.ir.types import FLOAT32, require
from benday.nn.operations.operation import IrContext, OnnxValue, OnnxWriter, Operation, TensorType, empty_result
from benday.nn.operations.sizes import Size


@dataclass(frozen=True)
class CausalConv(Operation):
    """(x, taps) or (x, taps, positions), as `ops/layers/causal_convolution.py` defines them."""

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return (
            context.graph.emit("CausalConv", *inputs) if inputs[0].size else empty_result(inputs[0].shape, inputs[:2])
        )

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        x, taps = inputs  # only packed rows and decoding steps have positions, and neither is exported
        width, length = int(taps.shape[0]), x.shape[1]
        padded = onnx.node("Pad", x, onnx.sizes(0, width - 1, 0, 0, 0, 0))
        terms = []
        for distance in range(width):
            first = width - 1 - distance
            earlier = onnx.node("Slice", padded, onnx.sizes(first), onnx.sizes(first + length), onnx.sizes(1))
            terms.append(onnx.node("Mul", earlier, onnx.node("Gather", taps, onnx.scalar(distance))))
        return onnx.node("Sum", *terms)


@dataclass(frozen=True)
class GatedDeltaRule(Operation):
    """(queries, keys, values, log decays, betas) and perhaps a state, as `ops/layers/delta_rule.py` defines them."""

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        require(all(operand.dtype == FLOAT32 for operand in inputs), "its operands must be float32")
        return inputs[2]

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        return (
            context.graph.emit("GatedDeltaRule", *inputs) if inputs[2].size else empty_result(inputs[2].shape, inputs)
        )

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        """Spell it as a loop over the tokens."""
        queries, keys, values, log_decays, betas = inputs
        (batch, length, key_heads, depth), (_, _, heads, width) = keys.shape, values.shape

        def by_token(x: OnnxValue | str, own_heads: Size, *matrix: Size) -> str:
            """Return `x` as [length, batch, heads of keys, heads in each one's group, rows, columns]."""
            shaped = onnx.node("Reshape", x, onnx.sizes(batch, length, key_heads, own_heads // key_heads, *matrix))
            return onnx.node("Transpose", shaped, perm=[1, 0, 2, 3, 4, 5])

        def step(state: str, token: Sequence[str]) -> tuple[str, str]:
            query, key, key_column, value, decay, beta = token
            state = onnx.node("Mul", state, decay)
            update = onnx.node("Mul", onnx.node("Sub", value, onnx.node("MatMul", key, state)), beta)
            state = onnx.node("Add", state, onnx.node("Mul", key_column, update))
            return state, onnx.node("MatMul", query, state)

        tokens = [by_token(x, key_heads, 1, depth) for x in (queries, keys)]
        tokens += [by_token(keys, key_heads, depth, 1), by_token(values, heads, 1, width)]
        tokens += [by_token(x, heads, 1, 1) for x in (onnx.node("Exp", log_decays), betas)]
        state_shape = onnx.sizes(batch, key_heads, heads // key_heads, depth, width)
        results = onnx.scan(onnx.node("Expand", np.zeros((), FLOAT32), state_shape), tokens, step)
        return onnx.node("Reshape", onnx.node("Transpose", results, perm=[1, 0, 2, 3, 4, 5]), onnx.sizes(*values.shape))


@dataclass(frozen=True)
class GatedDeltaState(Operation):
    """Given the result of a `GatedDeltaRule` that started from a state, and that state, the state after it."""

    def output_type(self, inputs: Sequence[TensorType]) -> TensorType:
        return inputs[1]

    def to_ir(self, context: IrContext, inputs: Sequence[IrTensor]) -> IrTensor:
        assert inputs[0].producer is not None
        return inputs[0].producer.outputs[1]

    def to_onnx(self, onnx: OnnxWriter, inputs: Sequence[OnnxValue]) -> str:
        raise ModelError("A decoding step with a recurrent state cannot be written as ONNX. Save the model itself.")
