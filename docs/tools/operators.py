"""The tables of ONNX's operators and of the limits on a model, from the importer."""

import onnx
from formatting import table

from benday.formats.onnx import limits
from benday.importer.converters.selections import DECIDED_BY
from benday.importer.node import converted_ops
from benday.importer.support import INTEGER_OPS, LINEAR_FORMS, refusal
from benday.ops.layers.windows import MOST_PHASES

OPSET = 29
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
        return [name, "yes", "yes", f"Only {LINEAR_FORMS[op_type]}."]
    if reason := refusal(op_type, domain, {domain: OPSET}):
        return [name, "no", "no", f"{reason.capitalize()}."]
    is_flat = onnx.defs.has(op_type, domain) and not has_slope(onnx.defs.get_schema(op_type, domain))
    is_flat = op_type == "BitCast" or (is_flat and op_type not in ("If", "QuantizeLinear", "ZipMap"))
    trains = "no" if op_type in INTEGER_OPS else "nothing to differentiate" if is_flat else "yes"
    note = "It computes on integers." if op_type in INTEGER_OPS else NOTES.get(name, "")
    return [name, "yes", trains, note]


def operators():
    standard = {("", schema.name) for schema in onnx.defs.get_all_schemas() if onnx.defs.has(schema.name, OPSET)}
    linear = {("ai.onnx.ml", name) for name in LINEAR_FORMS}
    return table(["Op", "Runs", "Trains", "Note"], [row(*key) for key in sorted(standard | linear | converted_ops())])


def operator_limits():
    numbers = {
        "The opset": OPSET,
        "Nodes, with functions expanded": limits.MOST_NODES,
        "Nesting of subgraphs and functions": limits.DEEPEST_NESTING,
        "Nodes made by unrolling loops": limits.MOST_UNROLLED_NODES,
        "Iterations of a Loop or Scan, times those around it": limits.MOST_ITERATIONS,
        "Elements of a constant that is computed while compiling": limits.LARGEST_CONSTANT,
        "Product of the strides of a transposed convolution, or of a window op's gradient": MOST_PHASES,
    }
    return table(["What", "At most"], [[name, f"{number:,}"] for name, number in numbers.items()])
