"""Ops that hold subgraphs. A loop stays a loop, unless its shapes or its end depend on the iteration."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from benday.base.errors import MismatchError
from benday.formats.onnx.limits import MOST_ITERATIONS, MOST_UNROLLED_NODES, LimitError
from benday.formats.onnx.protos import all_nodes, captured_names, label_of
from benday.importer.node import OnnxNode, converts
from benday.ir.graph import Tensor
from benday.ir.types import BOOL, INT64, UINT64, RuleError, normalize_axis, require
from benday.ops.arrays.random import derive_key
from benday.ops.compose import cast, concat, flip, iota, move_axis, pick, reshape, unsqueeze
from benday.ops.control_flow.branches import Arm, branch
from benday.ops.control_flow.loops import scan

#: (the iteration's number, carried values, rows, what the body sees around it) to the next values and rows to stack.
Iteration = Callable[[Tensor, list[Tensor], list[Tensor], list[Tensor]], list[Tensor]]


class _Subgraphs:
    """Imports a node's subgraphs into any graph that has been handed its `surroundings`."""

    def __init__(self, node: OnnxNode) -> None:
        self.node, importer = node, node.importer
        self.names = [name for name in captured_names(node.proto) if importer[name].value is None]
        self.surroundings = [importer.key(), *(importer[name] for name in self.names)]

    def call(
        self, attribute: str, arguments: Sequence[Tensor], around: Sequence[Tensor], number: Tensor | None = None
    ) -> list[Tensor]:
        body, (key, *captured) = self.node[attribute], around
        require(len(body.input) == len(arguments), f"its {attribute} takes {len(body.input)}, not {len(arguments)}")
        for inner, outer in zip(around, self.surroundings, strict=True):
            inner.stand_for(outer)
        given = dict(zip((*self.names, *(info.name for info in body.input)), (*captured, *arguments), strict=True))
        own_key = derive_key(key, cast(number, UINT64)) if number else key
        return self.node.importer.subgraph(body, key.graph, given, lambda: own_key)

    def rolled(self, count: int, carried: list[Tensor], scanned: list[Tensor], iteration: Iteration) -> list[Tensor]:
        def step(state: list[Tensor], rows: list[Tensor], around: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            results = iteration(rows[0], state, rows[1:], around)
            require(len(results) >= len(state), "its body yields fewer values than it carries")
            return results[: len(state)], results[len(state) :]

        loops = self.node.importer.loops
        if loops.iterations * count > MOST_ITERATIONS:
            raise LimitError(f"The loop {label_of(self.node.proto)!r} has more iterations", MOST_ITERATIONS)
        outside, loops.iterations = loops.iterations, loops.iterations * count
        try:
            finals, stacks = scan(count, carried, [iota(self.node.graph, (count,)), *scanned], self.surroundings, step)
        finally:
            loops.iterations = outside
        return [*finals, *stacks]

    def unrolled(
        self, goes_on: Callable[[int, list[Tensor]], bool], state: list[Tensor], scanned: list[Tensor], body: Iteration
    ) -> list[Tensor]:
        loops = self.node.importer.loops
        stacked: list[list[Tensor]] = []
        while goes_on(number := len(stacked), state):
            loops.unrolled_nodes += 1 + sum(1 for _ in all_nodes(self.node["body"].node))
            if loops.unrolled_nodes > MOST_UNROLLED_NODES:
                raise LimitError(f"The loop {label_of(self.node.proto)!r} unrolls to more nodes", MOST_UNROLLED_NODES)
            rows = [pick(tensor, 0, number) for tensor in scanned]
            results = body(self.node.graph.constant(number, INT64), state, rows, self.surroundings)
            state = results[: len(state)]
            stacked.append([unsqueeze(result, 0) for result in results[len(state) :]])
        return [*state, *(concat(column, 0) for column in zip(*stacked, strict=True))]


@converts("If")
def conditional(node: OnnxNode) -> Sequence[Tensor]:
    importer, condition = node.importer, node.x
    require(condition.size == 1, f"its condition has shape {list(condition.shape)}, not one element")
    if (known := importer.known(condition)) is not None:
        return importer.subgraph(node["then_branch" if known.item() else "else_branch"], node.graph, {}, importer.key)
    subgraphs = _Subgraphs(node)

    def arm(name: str) -> Arm:
        return lambda around: subgraphs.call(name, [], around)

    return branch(condition, subgraphs.surroundings, arm("then_branch"), arm("else_branch"))


@converts("Loop")
def loop(node: OnnxNode) -> list[Tensor]:
    subgraphs, carried = _Subgraphs(node), [node.input(position) for position in range(2, len(node.inputs))]
    count = max(0, int(node.static(0).item())) if node.optional(0) else None
    first, has_stacks = node.optional(1), len(node["body"].output) > 1 + len(carried)
    require(count is not None or first, "it has neither a trip count nor a condition, so it never ends")

    def whole(number: Tensor, state: list[Tensor], _: list[Tensor], around: list[Tensor]) -> list[Tensor]:
        condition, *results = subgraphs.call("body", [number, *state], around, number)
        return [reshape(condition, state[0].shape), *results]

    def regular(number: Tensor, state: list[Tensor], rows: list[Tensor], around: list[Tensor]) -> list[Tensor]:
        condition, *results = whole(number, [number.graph.constant(True, BOOL), *state], rows, around)
        require(not first or not count or condition.uniform_value, "its condition changes")
        return results

    def guarded(number: Tensor, state: list[Tensor], rows: list[Tensor], around: list[Tensor]) -> list[Tensor]:
        end = 1 + len(state)
        arms = (lambda own: whole(own[0], own[1:end], rows, own[end:])), (lambda own: own[1:end])
        return branch(state[0], [number, *state, *around], *arms)

    def goes_on(number: int, state: list[Tensor]) -> bool:
        return number != count and (not first or bool(node.importer.static(state[0], from_floats=False).item()))

    start = first or node.graph.constant(True, BOOL)
    if (start.value is not None or has_stacks) and not goes_on(0, [start]):
        count = 0
    if count is not None and not (first and count > MOST_ITERATIONS):  # exporters give a while loop a huge count
        if start.value is not None or has_stacks:
            with suppress(RuleError, MismatchError):
                return subgraphs.rolled(count, carried, [], regular)
        if first and not has_stacks:
            with suppress(RuleError, MismatchError):
                return subgraphs.rolled(count, [first, *carried], [], guarded)[1:]
    return subgraphs.unrolled(goes_on, [start, *carried], [], whole)[1:]


@converts("Scan")
def scan_over(node: OnnxNode) -> list[Tensor]:
    subgraphs, is_batched = _Subgraphs(node), node.opset < 9
    require(not (is_batched and node.optional(0)), "sequence_lens is not supported")
    operands = [node.input(position) for position in range(is_batched, len(node.inputs))]
    held = len(operands) - node["num_scan_inputs"]
    require(0 <= held < len(operands), f"num_scan_inputs is {node['num_scan_inputs']}")

    def ways(side: str, tensors: list[Tensor]) -> list[tuple[Tensor, int, list[int]]]:
        """Return each tensor with its axis, and with what to flip once that axis is first."""
        axes = node.get(f"scan_{side}_axes") or [0] * len(tensors)
        directions = node.get("directions" if is_batched and side == "input" else f"scan_{side}_directions")
        listed = zip(tensors, axes, directions or [0] * len(tensors), strict=True)
        return [(x, normalize_axis(axis, x.rank), [0] if reverse else []) for x, axis, reverse in listed]

    def body(number: Tensor, state: list[Tensor], rows: list[Tensor], around: list[Tensor]) -> list[Tensor]:
        return subgraphs.call("body", [*state, *rows], around, number)

    def run(given: list[Tensor]) -> list[Tensor]:
        scanned = [flip(move_axis(x, axis, 0), flipped) for x, axis, flipped in ways("input", given[held:])]
        results = subgraphs.rolled(scanned[0].shape[0], given[:held], scanned, body)
        return [*results[:held], *(move_axis(flip(x, f), 0, axis) for x, axis, f in ways("output", results[held:]))]

    if not is_batched:
        return run(operands)
    if operands[0].shape[0] * sum(1 for _ in all_nodes(node["body"].node)) > MOST_UNROLLED_NODES:
        raise LimitError(f"The loop {label_of(node.proto)!r} unrolls to more nodes", MOST_UNROLLED_NODES)
    by_row = (run([pick(operand, 0, row) for operand in operands]) for row in range(operands[0].shape[0]))
    return [concat([unsqueeze(result, 0) for result in column], 0) for column in zip(*by_row, strict=True)]
