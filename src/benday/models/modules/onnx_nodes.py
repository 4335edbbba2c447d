"""From a module's trace with free axes to an ONNX graph. Each operation brings its own spelling in standard ops."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from benday.base.errors import ModelError
from benday.base.names import fresh_name
from benday.formats.onnx.assembly import DEFAULT_OPSET, empty_graph
from benday.formats.onnx.editing import import_domain, prepend_nodes, set_inputs, set_outputs
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.nodes import NewNode, loop_body, type_code
from benday.formats.onnx.training_marks import mark_nodes
from benday.ir.arrays import digest_of_arrays
from benday.ir.network import Signature
from benday.ir.types import INT64, Array
from benday.models.modules.traced import TracedModule
from benday.nn.adapters.lora import AddAdapter
from benday.nn.module import join_names
from benday.nn.operations.operation import OnnxValue
from benday.nn.operations.sizes import Factor, Size, SymbolicSize
from benday.nn.tensor import Constant
from benday.nn.value import Value

FORMULAS = {"min": "Min", "max": "Max"}


class Exporter:
    """Writes the nodes of a module. It is the `OnnxWriter` of their operations."""

    def __init__(self, traced: TracedModule, must_train: bool) -> None:
        """A graph that `must_train` also has a tensor for each module's output, for a `Builder` to go on from."""
        if traced.branch:
            raise ModelError(
                f"{traced.branch.line}: what forward computes depends on whether {traced.branch.text}, and one ONNX "
                "graph must serve all sizes. Give that axis a number in the inputs, or compute the same for all."
            )
        self._traced, self._trace, self._must_train = traced, traced.inference, must_train
        trains_alike = traced.training.digest(for_inference=True) == self._trace.digest(for_inference=True)
        if must_train and not trains_alike:
            raise ModelError(
                "forward computes something else in training, beyond dropout and batch normalization, and an ONNX "
                "graph cannot say so. Make this change in the module itself."
            )
        in_training = traced.training.values if trains_alike else self._trace.values
        self._in_training = {id(value): twin for value, twin in zip(self._trace.values, in_training, strict=True)}

        self.is_for_training_only = False
        #: The outputs of the nodes that join each adapter to its layer, by the name of its `lora_A`.
        self.adapter_sums: dict[str, list[str]] = {}
        self._nodes: list[NewNode] = []
        self._marks: dict[int, dict[str, object]] = {}  # by the position of the node
        self._taken = {*self._trace.named, *self._trace.leaf_names.values(), *traced.inputs}
        self._shared: dict[object, str] = {}  # constants and sizes, which are made once
        self._counts: Counter[str] = Counter()
        self._scope = ""

    def onnx_graph(self, outputs: Mapping[str, Signature]) -> OnnxGraph:
        """Return the graph, whose initializers are still to be added."""
        names: dict[int, str] = {}
        for value in self._trace.needed_for(self._trace.named if self._must_train else outputs):
            self._scope, first_node = value.scope, len(self._nodes)
            name = self._write(value, names)
            is_fresh = bool(value.operation) and len(self._nodes) > first_node and self._nodes[-1].output == name
            for public_name in self._trace.names_of.get(id(value), ()):
                if is_fresh:
                    self._nodes[-1], name, is_fresh = self._nodes[-1]._replace(output=public_name), public_name, False
                elif self._must_train or public_name in outputs:
                    self._nodes.append(NewNode("Identity", [name], public_name))
                    name = public_name
            names[id(value)] = name
            if isinstance(value.operation, AddAdapter):
                total = next(node.output for node in self._nodes[first_node:] if node.op_type == "Add")
                self.adapter_sums.setdefault(join_names(value.scope, f"lora_A{value.operation.suffix}"), []).append(
                    total
                )

        onnx_graph = empty_graph(DEFAULT_OPSET)
        prepend_nodes(onnx_graph, self._nodes)
        mark_nodes(onnx_graph, {self._nodes[position].output: mark for position, mark in self._marks.items()})
        for domain in {node.domain for node in self._nodes if node.domain}:
            import_domain(onnx_graph, domain)
        set_inputs(onnx_graph, self._traced.inputs)
        set_outputs(onnx_graph, outputs)
        return onnx_graph

    def _write(self, value: Value, names: Mapping[int, str]) -> str:
        if isinstance(value, Constant):
            return self._constant(value.values)
        if value.operation is None:
            return self._trace.leaf_names[id(value)]
        operation = self._in_training[id(value)].operation or value.operation
        self.is_for_training_only = repr(operation) != repr(value.operation)
        return operation.to_onnx(self, [OnnxValue(names[id(x)], x.shape, x.dtype) for x in value.inputs])

    def _new_name(self, op_type: str) -> str:
        stem = f"/{self._scope}/{op_type}" if self._scope else f"/{op_type}"
        self._counts[stem] += 1
        return fresh_name(stem if self._counts[stem] == 1 else f"{stem}_{self._counts[stem] - 1}", self._taken)

    def _constant(self, values: Array) -> str:
        key = digest_of_arrays([values])
        if key not in self._shared:
            self._shared[key] = self._new_name("Constant")
            self._nodes.append(NewNode("Constant", [], self._shared[key], values))
        return self._shared[key]

    def node(self, op_type: str, *inputs: OnnxValue | str | Array, **attributes: Any) -> str:
        names = [x.name if isinstance(x, OnnxValue) else x if isinstance(x, str) else self._constant(x) for x in inputs]
        domain, output = attributes.pop("domain", None), self._new_name(op_type)
        attributes = {key: type_code(x) if isinstance(x, np.dtype) else x for key, x in attributes.items()}
        self._nodes.append(NewNode(op_type, names, output, None, attributes, output, domain))
        return output

    def scan(self, state: str, stacks: Sequence[str], step: Callable[[str, Sequence[str]], tuple[str, str]]) -> str:
        inputs, first_node = [self._new_name("ScanInput") for _ in (state, *stacks)], len(self._nodes)
        outputs, name = step(inputs[0], inputs[1:]), self._new_name("Scan")
        attributes = {
            "body": loop_body(name, inputs, self._nodes[first_node:], outputs),
            "num_scan_inputs": len(stacks),
        }
        last_state = [self._new_name("ScanState")]
        self._nodes[first_node:] = [NewNode("Scan", [state, *stacks], name, None, attributes, name, None, last_state)]
        return name

    def mark(self, output: str, **settings: object) -> str:
        assert self._nodes[-1].output == output
        self._marks[len(self._nodes) - 1] = settings
        return output

    def sizes(self, *sizes: Size) -> str:
        if all(isinstance(size, int) for size in sizes):
            return self._constant(np.array(sizes, INT64))
        key = "sizes", repr(sizes)
        if key not in self._shared:
            if isinstance(sizes[0], SymbolicSize) and len(sizes) == 1:
                self._shared[key] = self._polynomial(sizes[0])
            else:
                self._shared[key] = self.node("Concat", *map(self.sizes, sizes), axis=0)
        return self._shared[key]

    def scalar(self, size: Size) -> str:
        if isinstance(size, int):
            return self._constant(np.array(size, INT64))
        if ("scalar", repr(size)) not in self._shared:
            self._shared["scalar", repr(size)] = self.node("Squeeze", self.sizes(size), self.sizes(0))
        return self._shared["scalar", repr(size)]

    def _polynomial(self, size: SymbolicSize) -> str:
        total = ""
        for factors, coefficient in size.terms.items():
            term = self.sizes(coefficient) if coefficient != 1 or not factors else ""
            for factor in map(self._factor, factors):
                term = self.node("Mul", term, factor) if term else factor
            total = self.node("Add", total, term) if total else term
        return total

    def _factor(self, factor: Factor) -> str:
        if factor not in self._shared and isinstance(factor, str):
            name = next(name for name in self._traced.inputs if factor in self._traced.axis_names(name))
            axis = self._traced.axis_names(name).index(factor)
            self._shared[factor] = self.node("Shape", name, start=axis, end=axis + 1)
        elif factor not in self._shared and not isinstance(factor, str):
            left, right = self.sizes(factor.left), self.sizes(factor.right)
            if factor.function == "floor_divide":
                self._shared[factor] = self.node("Div", self.node("Sub", left, self.node("Mod", left, right)), right)
            else:
                self._shared[factor] = self.node(FORMULAS[factor.function], left, right)
        return self._shared[factor]
