"""Random models, with each tensor's value in NumPy."""

import math
from dataclasses import dataclass

import numpy as np

import benday as bd

PRIORITIES = [-1, 0, 1e-5, 5, 100, 1e7]
#: Those of the vectors, register tiles, strips, blocks, unrolled and kept rows, and chunks of a split sum.
BLOCK_SIZES = (4, 6, 8, 16, 24, 32, 48, 49, 64, 96, 192, 256, 384, 512, 528, 1024, 4096, 16384)


@dataclass
class Scale:
    extents: list[int]
    most_elements: int  # a larger tensor only shrinks


SMALL = Scale([1, 2, 3, 4], 100)
LARGE = Scale([1, 2, *(size + step for size in BLOCK_SIZES for step in (-1, 0, 1))], 300_000)
UNARY = {
    "Relu": lambda x: np.maximum(x, 0),
    "Neg": np.negative,
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Identity": lambda x: x,
    "Softmax": lambda x: (
        np.exp(x - x.max(-1, keepdims=True)) / np.exp(x - x.max(-1, keepdims=True)).sum(-1, keepdims=True)
    ),
}
BINARY = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
REDUCTIONS = {"ReduceSum": np.sum, "ReduceMean": np.mean}


class RandomGraph:
    """Grows a model, and beside it each tensor's value in NumPy."""

    def __init__(self, random, scale):
        self.scale = scale
        self.random, self.b, self.values, self.batch, self.priorities = random, bd.Builder(), {}, {}, {}

    def choose(self, options):
        options = list(options)
        return options[self.random.integers(len(options))]

    def extent_beside(self, elements):
        """One that keeps a tensor with so many other elements within the scale."""
        return self.choose(
            each for each in self.scale.extents if each * elements <= self.scale.most_elements or each == 1
        )

    def source(self, shape):
        name, array = f"source{len(self.values)}", self.random.normal(size=shape)
        if self.random.random() < 0.5:
            self.b.parameter(name, array)
        else:
            self.b.input(name, np.float64, shape)
            self.batch[name] = array
        self.values[name] = array
        return name

    def operand(self, fits=lambda shape: True, otherwise=None):
        """Recent tensors are likelier, which makes long chains."""
        names = [name for name, array in self.values.items() if fits(array.shape)]
        if not names or (otherwise and self.random.random() < 0.15):
            return self.source(otherwise)
        return self.choose(names[-2:] if self.random.random() < 0.6 else names)

    def add(self, op, value, *inputs, **attributes):
        name = f"t{len(self.values)}"
        getattr(self.b.op, op)(*inputs, name=name, **attributes)
        self.values[name] = value
        variants = [f"{op}LhsInplace", f"{op}RhsInplace"] if op in BINARY else [f"{op}Inplace"]
        if op not in ("MatMul", *REDUCTIONS) and self.random.random() < 0.4:
            self.priorities[name] = {variant: self.choose(PRIORITIES) for variant in variants}

    def grow(self):
        name = self.operand()
        x = self.values[name]
        axis = int(self.random.integers(x.ndim))
        kinds = [
            "unary",
            "binary",
            "binary",
            "transpose",
            "reshape",
            "slice",
            "concat",
            "concat",
            "expand",
            "reduce",
            "matmul",
        ]
        match self.choose(kinds if x.size < self.scale.most_elements else ["slice", "reduce"]):
            case "unary":
                op = self.choose(UNARY)
                self.add(op, UNARY[op](x), name)
            case "binary":

                def fits(shape):
                    return len(shape) <= x.ndim and all(
                        a in (1, b) for a, b in zip(shape[::-1], x.shape[::-1], strict=False)
                    )

                op, pair = self.choose(BINARY), [name, self.operand(fits, x.shape[axis:])][:: self.choose([1, -1])]
                self.add(op, BINARY[op](*map(self.values.get, pair)), *pair)
            case "transpose":
                permutation = self.random.permutation(x.ndim).tolist()
                self.add("Transpose", x.transpose(permutation), name, perm=permutation)
            case "reshape":
                first = 1 + int(self.choose(np.flatnonzero(x.size % np.arange(1, x.size + 1) == 0)))
                shape = self.choose([[x.size], [first, x.size // first], [math.gcd(first, 2), -1, x.size // first]])
                self.add("Reshape", x.reshape(shape), name, shape)
            case "slice":
                start, step = int(self.random.integers(x.shape[axis])), self.choose([1, 1, 2, -1])
                stop = int(self.random.integers(start, x.shape[axis])) + 1 if step > 0 else -1000
                self.add(
                    "Slice",
                    x[(slice(None),) * axis + (slice(start, stop, step),)],
                    name,
                    [start],
                    [stop],
                    [axis],
                    [step],
                )
            case "concat":

                def fits(shape):
                    return len(shape) == x.ndim and np.array_equal(np.delete(shape, axis), np.delete(x.shape, axis))

                parts = [name, *(self.operand(fits, x.shape) for _ in range(self.choose([1, 1, 2])))]
                self.add("Concat", np.concatenate([self.values[each] for each in parts], axis), *parts, axis=axis)
            case "expand":
                shape = [*[2] * (x.ndim < 3), *(3 if extent == 1 else extent for extent in x.shape)]
                self.add("Expand", np.broadcast_to(x, shape), name, shape)
            case "reduce":
                op, keep = self.choose(REDUCTIONS), x.ndim == 1 or self.random.random() < 0.7
                self.add(op, REDUCTIONS[op](x, axis, keepdims=keep), name, [axis], keepdims=int(keep))
            case "matmul":
                rows, depth = x.size // x.shape[-1], x.shape[-1]

                def fits(shape):
                    return len(shape) == 2 and shape[0] == depth and rows * shape[1] < 4 * self.scale.most_elements

                other = self.operand(fits, (depth, self.extent_beside(max(rows, depth))))
                self.add("MatMul", x @ self.values[other], name, other)
                if depth > 4:  # or it would saturate what follows, and leave only rounding to compare
                    product = list(self.values)[-1]
                    self.add("Mul", self.values[product] * depth**-0.5, self.b[product], depth**-0.5)


def build(number, scale):
    graph, shape = RandomGraph(np.random.default_rng(number), scale), []
    for _ in range(graph.choose([1, 2, 2, 3])):
        shape.insert(graph.random.integers(len(shape) + 1), graph.extent_beside(math.prod(shape)))
    graph.source(shape)
    for _ in range(graph.random.integers(3, 14)):
        graph.grow()
    names, b = list(graph.values), graph.b
    scored = dict.fromkeys([names[-1], graph.choose(names)])
    terms = [
        b.op.ReduceSum(b[name] * graph.random.normal(size=graph.values[name].shape), keepdims=0) for name in scored
    ]
    model = b.build(b.op.Sum(*terms, name="total"))
    for name, priorities in graph.priorities.items():
        model.prefer_inplace(name, priorities)
    requested = [name for name in names if graph.random.random() < 0.15]
    gradients = [f"grad:{name}" for name in names if graph.random.random() < (0.7 if name in graph.batch else 0.05)]
    return graph, model, [names[-1], *requested, *gradients]


def stepped(graph, model, outputs, **options):
    """One step of SGD at rate 1 leaves each parameter's gradient in the parameter."""
    trainer = bd.Trainer(model, "total", bd.SGD(lr=1), outputs=outputs, **options)
    return trainer.step(graph.batch) | {f"next {name}": each for name, each in trainer.parameters.items()}


def assert_agrees(found, graph, plain):
    """With NumPy where that has the value, and else with the step that had nothing on."""
    for name, array in found.items():
        expected = graph.values.get(name, plain[name])
        np.testing.assert_allclose(
            array, expected, rtol=1e-7, atol=1e-9 * np.abs(expected).max(initial=1), err_msg=name
        )
