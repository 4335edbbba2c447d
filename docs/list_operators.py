"""Writes operators.md from the importer's tables."""

from pathlib import Path

import onnx

from benday.formats.onnx import limits
from benday.importer.converters.selections import DECIDED_BY
from benday.importer.node import converted_ops
from benday.importer.support import INTEGER_OPS, LINEAR_FORMS, refusal
from benday.ops.layers.windows import MOST_PHASES

OPSET = 29
PAGE = f"""# Operators

`python docs/list_operators.py` writes this page from the code.

Benday takes opsets 1 to {OPSET}, with tensors of bool, integers of 8 to 64 bits, float16, bfloat16, float32 and
float64. Narrower types are taken only as the constants of DequantizeLinear. Shapes are static for each compile; an
input whose value decides one, such as that of a Reshape, is compiled for each value.

An op that runs also trains: it has a gradient for each float input that does not decide a shape. The exceptions are
marked. A step function such as Floor has the gradient zero.

## Conformance

`make test-all` runs ONNX's node tests through `benday.backend`, and compares the gradient of each that has a float
input and output with finite differences. Of onnx 1.24's 2,228 cases, 1,937 pass.
[The rest](../tests/support/node_cases_left_out.toml) are listed with their reasons.

## Control flow

- A Loop or Scan stays a loop in the compiled step, so its length adds no code. A Loop is unrolled if its shapes or its
  end depend on the iteration's number.
- A Loop may end early on data if it has a trip count and stacks nothing. Otherwise its length must be known.
- An If may depend on data if both branches give the same shapes. Only the chosen one runs, in the gradient too.

## Limits

| What | Limit |
|---|---|
| Nodes, with functions expanded | {limits.MOST_NODES:,} |
| Nesting of subgraphs and functions | {limits.DEEPEST_NESTING} |
| Nodes made by unrolling loops | {limits.MOST_UNROLLED_NODES:,} |
| Iterations of a Loop or Scan, times those around it | {limits.MOST_ITERATIONS:,} |
| Elements of a constant worked out while compiling | {limits.LARGEST_CONSTANT:,} |
| Product of the strides of a transposed convolution, or of a window op's gradient | {MOST_PHASES:,} |
| Any one tensor | The machine's memory |

Integer division and remainder by zero give zero.

## Each op

| Op | Runs | Trains | Note |
|---|---|---|---|
"""
NOTES = {
    **dict.fromkeys(DECIDED_BY, "Only where constants and shapes decide the result's shape."),
    **dict.fromkeys(("SplitToSequence", "SequenceAt"), "Only as a pair, which is how PyTorch spells a split."),
    **dict.fromkeys(("OptionalGetElement", "OptionalHasElement"), "Only on tensors."),
    **dict.fromkeys(("DFT", "STFT"), "A matrix product, so its cost is the square of the length."),
    "TopK": "One pass over the axis for each of the k.",
    "RoiAlign": "Needs a sampling_ratio above 0.",
    "Scan": "Without opset 8's sequence_lens.",
    "QuantizeLinear": "Straight through, where a DequantizeLinear reads it or a view of it.",
    "com.microsoft.GatherBlockQuantized": "Its table is frozen, and a matrix.",
    "com.microsoft.GroupQueryAttention": "Causal, with no head sink, norms or quantized cache.",
    "ai.onnx.ml.ZipMap": "It yields a matrix, with a column for each label in the node's order.",
    "ai.onnx.ml.OneHotEncoder": "Only on numbers.",
    "com.microsoft.MatMulNBits": "Its weights are frozen. No group indices. Floats at any accuracy_level.",
    "com.microsoft.Attention": "No rotary embedding, shared past buffer or mask with four axes.",
}


def has_slope(schema):
    def any_float(formals):
        return any("float" in name or "double" in name for formal in formals for name in formal.types)

    return any_float(schema.inputs) and any_float(schema.outputs)


def row(domain, op_type):
    name = f"{domain}.{op_type}".lstrip(".")
    if op_type in LINEAR_FORMS:
        return f"| {name} | yes | yes | Only {LINEAR_FORMS[op_type]}. |\n"
    if reason := refusal(op_type, domain, {domain: OPSET}):
        return f"| {name} | no | no | {reason.capitalize()}. |\n"
    is_flat = onnx.defs.has(op_type, domain) and not has_slope(onnx.defs.get_schema(op_type, domain))
    is_flat = op_type == "BitCast" or (is_flat and op_type not in ("If", "QuantizeLinear", "ZipMap"))
    trains = "no" if op_type in INTEGER_OPS else "nothing to differentiate" if is_flat else "yes"
    note = "It computes on integers." if op_type in INTEGER_OPS else NOTES.get(name, "")
    return f"| {name} | yes | {trains} | {note} |\n"


def page():
    standard = {("", each.name) for each in onnx.defs.get_all_schemas() if onnx.defs.has(each.name, OPSET)}
    linear = {("ai.onnx.ml", each) for each in LINEAR_FORMS}
    return PAGE + "".join(row(*key) for key in sorted(standard | linear | converted_ops()))


if __name__ == "__main__":
    Path(__file__).with_name("operators.md").write_text(page())
