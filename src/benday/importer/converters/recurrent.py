"""LSTM, GRU and RNN: one product projects the whole sequence, then a loop runs the recurrence."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from benday.importer.converters.activations import elu, hard_sigmoid, leaky, softplus, thresholded
from benday.importer.node import OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import INT64, require
from benday.ops.compose import (
    arange,
    cast,
    concat,
    flip,
    full,
    move_axis,
    pick,
    reshape,
    split,
    transpose,
    unsqueeze,
    where,
)
from benday.ops.control_flow.loops import scan

Activation = Callable[[Tensor], Tensor]

#: Name to (function of x, alpha and beta; the defaults of those of the two that it takes).
ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[float, ...]]] = {
    "relu": (lambda x: x.apply("Relu"), ()),
    "tanh": (lambda x: x.apply("Tanh"), ()),
    "sigmoid": (lambda x: x.apply("Sigmoid"), ()),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1, 0)),
    "leakyrelu": (leaky, (0.01,)),
    "thresholdedrelu": (thresholded, (1,)),
    "scaledtanh": (lambda x, alpha, beta: (x * beta).apply("Tanh") * alpha, (1, 1)),
    "hardsigmoid": (hard_sigmoid, (0.2, 0.5)),
    "elu": (elu, (1,)),
    "softsign": (lambda x: x / (1 + x.apply("Abs")), ()),
    "softplus": (softplus, ()),
}


@dataclass
class Step:
    """What a cell is given in one iteration."""

    node: OnnxNode
    activations: list[Activation]
    state: list[Tensor]
    projected: Tensor  # the input's part of each gate, with the input's bias
    weights: Tensor  # [hidden, gates * hidden]
    bias: Tensor  # the recurrence's own
    peepholes: Tensor | None
    rounded: Activation  # what the state goes through before its product

    def gate(self, number: int, x: Tensor) -> Tensor:
        limit = self.node.get("clip")
        return self.activations[number](x if limit is None else x.apply("Min", limit).apply("Max", -limit))

    def parts(self, x: Tensor) -> list[Tensor]:
        hidden = self.weights.shape[0]
        return split(x, x.rank - 1, [hidden] * (x.shape[-1] // hidden))

    def recurrence(self) -> Tensor:
        return self.rounded(self.state[0]).apply("MatMul", self.weights) + self.bias


def _plain_cell(step: Step) -> list[Tensor]:
    return [step.gate(0, step.projected + step.recurrence())]


def _lstm_cell(step: Step) -> list[Tensor]:
    cell = step.state[1]
    entry, output, forget, candidate = step.parts(step.projected + step.recurrence())
    peepholes = step.parts(step.peepholes) if step.peepholes else None
    entry = step.gate(0, entry + peepholes[0] * cell if peepholes else entry)
    forget = (
        1 - entry if step.node["input_forget"] else step.gate(0, forget + peepholes[2] * cell if peepholes else forget)
    )
    cell = forget * cell + entry * step.gate(1, candidate)
    output = step.gate(0, output + peepholes[1] * cell if peepholes else output)
    return [output * step.activations[2](cell), cell]


def _gru_cell(step: Step) -> list[Tensor]:
    hidden, size = step.state[0], step.weights.shape[0]
    update, reset, candidate = step.parts(step.projected)
    if step.node["linear_before_reset"]:
        by_update, by_reset, by_candidate = step.parts(step.recurrence())
        by_candidate = step.gate(0, reset + by_reset) * by_candidate
    else:
        weights, biases = split(step.weights, 1, [2 * size, size]), split(step.bias, 0, [2 * size, size])
        by_update, by_reset = step.parts(hidden.apply("MatMul", weights[0]) + biases[0])
        by_candidate = (step.gate(0, reset + by_reset) * hidden).apply("MatMul", weights[1]) + biases[1]
    update = step.gate(0, update + by_update)
    return [(1 - update) * step.gate(1, candidate + by_candidate) + update * hidden]


#: Op type to its cell, its number of gates, and its default activations.
CELLS = {
    "RNN": (_plain_cell, 1, ["Tanh"]),
    "GRU": (_gru_cell, 3, ["Sigmoid", "Tanh"]),
    "LSTM": (_lstm_cell, 4, ["Sigmoid", "Tanh", "Tanh"]),
}


def _activations(node: OnnxNode, names: list[str]) -> Iterator[Activation]:
    supplies = [iter(node.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    for name in names:
        require(name.lower() in ACTIVATIONS, f"it has the unknown activation {name!r}")
        function, defaults = ACTIVATIONS[name.lower()]
        values = [next(supply, default) for supply, default in zip(supplies, defaults, strict=False)]
        yield partial(function, **dict(zip(("alpha", "beta"), values, strict=False)))


@converts(*CELLS)
def recurrent(node: OnnxNode, rounded: Activation = lambda x: x) -> list[Tensor]:
    cell, gates, default_names = CELLS[node.proto.op_type]
    x, projection, recurrence = node.x, node.input(1), node.input(2)
    require(x.rank == projection.rank == recurrence.rank == 3, "its input and weights must have three axes")
    require(node["direction"] in ("forward", "reverse", "bidirectional"), f"its direction is {node['direction']!r}")
    batch_first = int(bool(node.get("layout")))
    x = move_axis(x, batch_first, 0)
    backwards = [False, True] if node["direction"] == "bidirectional" else [node["direction"] == "reverse"]
    (length, batch, _), hidden, directions = x.shape, recurrence.shape[2], len(backwards)
    fits = hidden > 0 and projection.shape[:2] == recurrence.shape[:2] == (directions, gates * hidden)
    require(fits, f"its weights do not fit {directions} direction(s) of {hidden} hidden units")

    def given(position: int, shape: tuple[int, ...]) -> Tensor:
        tensor = node.optional(position) or full(node.graph, shape, 0, x.dtype)
        require(tensor.shape == shape, f"its input {position} has shape {list(tensor.shape)}, not {list(shape)}")
        return tensor

    biases = given(3, (directions, 2 * gates * hidden))
    state_shape = (batch, directions, hidden) if batch_first else (directions, batch, hidden)
    initial = [given(position, state_shape) for position in ((5, 6) if cell is _lstm_cell else (5,))]
    activations = list(_activations(node, node.get("activations") or default_names * directions))
    require(len(activations) >= directions * len(default_names), "it has too few activations")
    masks = []
    if node.optional(4):
        times = reshape(arange(node.graph, length), (length, 1, 1))
        subject, remedy = f"sequence_lens of node {node.graph.scope.name!r}", "Give each row's number of steps."
        lengths = cast(given(4, (batch,)), INT64)
        lengths = lengths.apply("CheckIndex", low=0, limit=length + 1, ignore=None, subject=subject, remedy=remedy)
        masks.append(times.apply("Less", reshape(lengths, (batch, 1))))

    def run(direction: int) -> list[Tensor]:
        def body(state: list[Tensor], rows: list[Tensor], fixed: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            own = activations[direction * len(default_names) :]
            peepholes = fixed[2] if fixed[2:] else None
            following = cell(Step(node, own, state, rows[0], fixed[0], fixed[1], peepholes, rounded))
            if not masks:
                return following, following[:1]
            kept = [where(rows[1], new, old) for new, old in zip(following, state, strict=True)]
            return kept, [where(rows[1], following[0], 0)]

        input_bias, own_bias = split(pick(biases, 0, direction), 0, [gates * hidden] * 2)
        projected = x.apply("MatMul", transpose(pick(projection, 0, direction), (1, 0))) + input_bias
        fixed = [transpose(pick(recurrence, 0, direction), (1, 0)), own_bias]
        fixed += [pick(given(7, (directions, 3 * hidden)), 0, direction)] if node.optional(7) else []
        reversed_axes = [0] if backwards[direction] else []
        rows = [flip(tensor, reversed_axes) for tensor in (projected, *masks)]
        finals, (outputs,) = scan(
            length, [pick(tensor, batch_first, direction) for tensor in initial], rows, fixed, body
        )
        if masks and length:  # a row with no steps has no state either, as in onnxruntime
            finals = [where(pick(masks[0], 0, 0), final, 0) for final in finals]
        return [unsqueeze(flip(outputs, reversed_axes), 2), *(unsqueeze(final, batch_first) for final in finals)]

    outputs, *finals = zip(*map(run, range(directions)), strict=True)
    # Joined as [time, batch, direction, hidden], which is how exporters go on to read it.
    joined = transpose(concat(outputs, 2), (1, 0, 2, 3) if batch_first else (0, 2, 1, 3))
    return [joined, *(concat(final, batch_first) for final in finals)]
