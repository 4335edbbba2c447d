"""Random float32 stacks of a transformer's layers, and the same computation in float64 NumPy.

The graphs of `random_graphs.py` are float64, so they cannot reach the kernels that exist only for float32: products
with quantized or bfloat16 weights, mixed precision, and the products of a few rows that generation uses.
"""

import numpy as np

import benday as bd
from benday.formats.onnx.graph import Role
from benday.ir.types import BFLOAT16
from support.internals import stored_weight

WEIGHT_FORMS = ("4 bits", "bfloat16", "8 bits", "float32")
#: Batch size and length. Up to four rows make a matrix-vector product, and the others cross tiles and strips.
FEW_ROWS = ((1, 1), (2, 1), (1, 3), (2, 2), (5, 1))
MANY_ROWS = ((1, 7), (3, 9), (2, 25), (1, 101))
#: A quantized matrix is read in blocks only if 16 divides its input width.
WIDTHS = (16, 32, 40, 48, 64, 96, 160, 544)


def softmax(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


class RandomLayers:
    """A model from `x` to `y`, both [batch, length, width], with a scalar `total` to differentiate.

    `arrays` has the inputs and weights in float64, and `reference(arrays)` computes the model from them.
    """

    def __init__(self, seed, weight_form, has_few_rows):
        self.random, self.builder, self.weight_form = np.random.default_rng(seed), bd.Builder(), weight_form
        self.arrays, self.batch, self._formulas, self._shapes = {}, {}, {}, {}
        shape = (*self._choose(FEW_ROWS if has_few_rows else MANY_ROWS), self._choose(WIDTHS))
        self.batch["x"] = self.random.normal(size=shape).astype(np.float32)
        self.arrays["x"], self._shapes["x"] = self.batch["x"].astype(float), shape

        # A product comes between any two other layers, since what it fuses with decides how its loops are cut.
        layers = (self._in_groups, self._in_groups, self._attention, self._residual, self._gated, self._last_token)
        x = self._in_groups(self.builder.input("x", np.float32, shape))
        for _ in range(self.random.integers(1, 4)):
            x = self._choose(layers)(self._linear(x, self._choose(WIDTHS)))
        self._last = x.name
        self._direction = self.random.normal(size=self._shapes[x.name]).astype(np.float32)
        y = self.builder.op.Identity(x, name="y")
        self.model = self.builder.build(y, self.builder.op.ReduceSum(y * self._direction, keepdims=0, name="total"))
        if weight_form.endswith("bits"):
            self._quantize(int(weight_form[0]))

    def reference(self, arrays):
        """Return `y` and `total`."""
        values = dict(arrays)
        for name, (formula, operands) in self._formulas.items():
            values[name] = formula(*(values[operand] for operand in operands))
        return values[self._last], np.sum(values[self._last] * self._direction)

    def slope(self, name, direction, step=1e-5):
        """Return the derivative of `total` as the array `name` moves in a direction, by central differences."""
        ahead = self.reference(self.arrays | {name: self.arrays[name] + step * direction})[1]
        behind = self.reference(self.arrays | {name: self.arrays[name] - step * direction})[1]
        return (ahead - behind) / (2 * step)

    def _choose(self, options):
        return options[self.random.integers(len(options))]

    def _divisor(self, number):
        return self._choose([divisor for divisor in range(2, number) if number % divisor == 0])

    def _record(self, result, shape, formula, *operands):
        self._formulas[result.name] = formula, [operand.name for operand in operands]
        self._shapes[result.name] = shape
        return result

    def _weight(self, shape, mean=0.0, deviation=1.0, dtype=np.float32):
        name, array = f"weight{len(self.arrays)}", self.random.normal(mean, deviation, shape).astype(dtype)
        self.arrays[name] = array.astype(float)
        return stored_weight(self.builder, name, array, Role(dtype == np.float32, "a test's weight"))

    def _quantize(self, bits):
        self.model = bd.quantize(self.model, bits=bits, block=self._choose((16, 32, 64)))
        for name, weight in self.model.quantized_weights(self.model.arrays.get).items():
            self.arrays[name] = weight.decoded().astype(float)

    def _linear(self, x, outputs):
        *rows, inputs = self._shapes[x.name]
        dtype = BFLOAT16 if self.weight_form == "bfloat16" else np.float32
        if self.random.random() < 0.5:
            weight = self._weight((inputs, outputs), deviation=inputs**-0.5, dtype=dtype)
            return self._record(x @ weight, (*rows, outputs), np.matmul, x, weight)
        weight = self._weight((outputs, inputs), deviation=inputs**-0.5, dtype=dtype)
        product = x @ self.builder.op.Transpose(weight)
        return self._record(product, (*rows, outputs), lambda x, weight: x @ weight.T, x, weight)

    def _in_groups(self, x):
        """Scale each group of features, or each place within a group, and perhaps interleave the groups."""
        op, shape = self.builder.op, self._shapes[x.name]
        groups = self._divisor(shape[2])
        if shape[2] % 16 == 0 and shape[2] > 16 and self.random.random() < 0.6:
            groups = shape[2] // 16  # only groups of such sizes fuse with a quantized product
        grouped = (*shape[:2], groups, shape[2] // groups)
        factor = self._weight(self._choose([(1, groups, 1), grouped[3:], (shape[1], 1, grouped[3])]), 1, 0.3)
        order = self._choose([(0, 1, 2, 3), (0, 1, 3, 2)])
        result = op.Reshape(op.Transpose(op.Tanh(op.Reshape(x, grouped) * factor), perm=order), shape)

        def formula(x, factor):
            return np.tanh(x.reshape(grouped) * factor).transpose(order).reshape(shape)

        return self._record(result, shape, formula, x, factor)

    def _residual(self, x):
        shape = self._shapes[x.name]
        branch, bias = self._linear(x, shape[2]), self._weight(shape[2:])
        return self._record(x + (branch + bias), shape, lambda x, branch, bias: x + branch + bias, x, branch, bias)

    def _gated(self, x):
        *rows, width = self._shapes[x.name]
        half = width // 2
        gate, value = self.builder.op.Split(x, split=[half, half], axis=-1)
        result = self.builder.op.Tanh(gate) * value
        return self._record(result, (*rows, half), lambda x: np.tanh(x[..., :half]) * x[..., half:], x)

    def _last_token(self, x):
        batch, length, width = self._shapes[x.name]
        result = self.builder.op.Tanh(self.builder.op.Slice(x, [length - 1], [length], [1]))
        return self._record(result, (batch, 1, width), lambda x: np.tanh(x[:, -1:]), x)

    def _attention(self, x):
        """Attention within segments of the row, as in a packed batch. It may be causal too."""
        op, shape = self.builder.op, self._shapes[x.name]
        length, heads = shape[1], self._divisor(shape[2])
        in_heads, scale = (*shape[:2], heads, shape[2] // heads), (shape[2] // heads) ** -0.5
        operands = x, self._linear(x, shape[2]), self._linear(x, shape[2])
        name = f"segments{len(self.batch)}"
        self.batch[name] = np.cumsum(self.random.random(length) < 0.2).astype(np.int32)
        segments = self.builder.input(name, np.int32, [length])
        is_causal, is_earlier = self.random.random() < 0.5, np.tri(length, dtype=bool)
        is_visible = (self.batch[name][:, None] == self.batch[name]) & (is_earlier | (not is_causal))

        queries, keys, values = (op.Transpose(op.Reshape(part, in_heads), perm=[0, 2, 1, 3]) for part in operands)
        scores = (queries @ op.Transpose(keys, perm=[0, 1, 3, 2])) * scale
        if is_causal:
            scores = op.Where(is_earlier, scores, -np.inf)
        is_same_segment = op.Equal(op.Unsqueeze(segments, axes=[1]), op.Unsqueeze(segments, axes=[0]))
        mixed = op.Softmax(op.Where(is_same_segment, scores, -np.inf)) @ values

        def formula(*parts):
            queries, keys, values = (part.reshape(in_heads).swapaxes(1, 2) for part in parts)
            weights = softmax(np.where(is_visible, queries @ keys.swapaxes(2, 3) * scale, -np.inf))
            return (weights @ values).swapaxes(1, 2).reshape(shape)

        return self._record(op.Reshape(op.Transpose(mixed, perm=[0, 2, 1, 3]), shape), shape, formula, *operands)
