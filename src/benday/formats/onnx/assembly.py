"""Adds inputs, weights and nodes to an ONNX model, checked against ONNX's schemas and with their types inferred."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from benday.base.errors import InputError, ModelError, suggest
from benday.base.names import fresh_name
from benday.formats.onnx.graph import OnnxGraph, Role
from benday.formats.onnx.inference import INFERENCE_ERRORS, body_of, infer_types, result_types, small_arrays, type_proto
from benday.formats.onnx.own_ops import Body, OwnOp, own_op_named
from benday.formats.onnx.protos import opsets_of, replace_all, signature_of
from benday.ir.network import Dimension, Signature
from benday.ir.types import SUPPORTED, Array, is_float

DEFAULT_OPSET = 21
OLDEST_OPSET = 7  # older files load, but their ops do not broadcast as arithmetic on tensors expects


class Assembler:
    """Builds an `OnnxGraph` node by node, and keeps track of its tensors' names and types."""

    def __init__(self, source: OnnxGraph | None, opset: int | None) -> None:
        """Start from a copy of `source`, or from an empty graph if that is None."""
        self._onnx_graph = empty_graph(opset or DEFAULT_OPSET) if source is None else source.copy()
        self._opset = self._onnx_graph.opset or DEFAULT_OPSET
        if opset not in (None, self._opset):
            raise InputError(f"The model has opset {self._opset}, not {opset}. Leave opset out when extending a model.")
        self._names = set(self._onnx_graph.tensor_names)
        self._node_names = {node.name for node in self._onnx_graph.graph.node}
        self._types = infer_types(self._onnx_graph)
        self._constants = {
            name: numpy_helper.from_array(array, name) for name, array in small_arrays(self._onnx_graph).items()
        }

    def known(self, name: str) -> str:
        if name not in self._names:
            raise InputError(f"The model has no tensor {name!r}. {suggest(name, self._onnx_graph.tensor_names)}")
        return name

    def signature(self, name: str) -> Signature:
        return signature_of(self._info(name))

    def describe(self, name: str) -> str:
        return f"<{name}: {self.signature(name)}>"

    def add_input(self, name: str, dtype: DTypeLike, shape: Sequence[Dimension]) -> None:
        try:
            code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            dimensions = [extent if isinstance(extent, str | None) else int(extent) for extent in shape]
        except (TypeError, ValueError, KeyError) as error:
            raise InputError(f"The input {name!r} needs a NumPy dtype and a list of dimensions: {error}") from error
        info = helper.make_tensor_value_info(self._claim(name), code, dimensions)
        self._onnx_graph.graph.input.append(info)
        self._types[name] = info.type

    def add_initializer(self, name: str, array: Array, role: Role) -> None:
        self._onnx_graph.add_initializer(self._claim(name), array, role)
        self._types[name] = type_proto(self._onnx_graph.type_of(name))

    def finished(self, outputs: Collection[str]) -> OnnxGraph:
        """Return a copy of the graph so far. With no `outputs`, it keeps those that it has."""
        onnx_graph = self._onnx_graph.copy()
        if outputs:
            replace_all(onnx_graph.graph.output, map(self._info, outputs))
        return onnx_graph

    def _info(self, name: str) -> onnx.ValueInfoProto:
        return onnx.ValueInfoProto(name=name, type=self._types.get(name))

    def _claim(self, name: str) -> str:
        if not isinstance(name, str) or not name or name in self._names:
            raise InputError(f"The name {name!r} is not text, is empty or is taken. Choose another.")
        self._names.add(name)
        return name

    def _schema(self, op_type: str) -> onnx.defs.OpSchema:
        if onnx.defs.has(op_type, self._opset):
            return onnx.defs.get_schema(op_type, self._opset)
        if onnx.defs.has(op_type):
            raise ModelError(f"{op_type} is newer than the model's opset, {self._opset}. Build it from older ops.")
        raise ModelError(
            f"ONNX has no op {op_type!r}. {suggest(op_type, (s.name for s in onnx.defs.get_all_schemas()))}"
        )

    def add_node(
        self,
        op_type: str,
        /,
        *operands: Any,
        name: str | Sequence[str] | None = None,
        outputs: int | None = None,
        domain: str | None = None,
        **attributes: Any,
    ) -> list[str]:
        """Add a node, and return the names of its outputs. An operand that is a string is the name of a tensor."""
        if own := own_op_named(op_type, domain):
            return self._add_own_node(own, operands, name, outputs, attributes)
        if domain:
            raise ModelError(f"There is no op {op_type!r} in the domain {domain!r}. Define it with define_op.")
        schema = self._schema(op_type)
        inputs = list(operands)
        for position, formal in enumerate(schema.inputs):
            if formal.name in attributes and position >= len(operands):
                inputs += [*[None] * (position - len(inputs)), attributes.pop(formal.name)]
        if len(inputs) > schema.max_input:
            raise ModelError(
                f"At opset {self._opset}, {op_type} takes {[formal.name for formal in schema.inputs]}, not "
                f"{len(inputs)} inputs. Pass the rest by name: its attributes are {sorted(schema.attributes)}."
            )
        count = outputs or (
            len(name) if name and not isinstance(name, str) else _output_count(schema, inputs, attributes)
        )
        node = onnx.NodeProto(op_type=op_type)
        node.attribute.extend(_attribute(schema, key, value) for key, value in attributes.items() if value is not None)
        node.input.extend(self._operand(schema, inputs, position) for position in range(len(inputs)))
        self._name(node, name, count)
        self._infer(schema, node)
        self._onnx_graph.graph.node.append(node)
        if op_type == "Constant" and node.attribute[0].HasField("t"):
            self._constants[node.output[0]] = node.attribute[0].t
        return list(node.output)

    def _name(self, node: onnx.NodeProto, name: str | Sequence[str] | None, count: int) -> None:
        if isinstance(name, str):
            name = [name] if count == 1 else [f"{name}_{position}" for position in range(count)]
        node.output.extend(
            map(self._claim, name) if name else (fresh_name(node.op_type, self._names) for _ in range(count))
        )
        node.name = fresh_name(node.output[0], self._node_names)  # onnxruntime refuses two nodes of one name

    def _add_own_node(
        self,
        op: OwnOp,
        operands: Sequence[Any],
        name: str | Sequence[str] | None,
        outputs: int | None,
        attributes: dict[str, Any],
    ) -> list[str]:
        """Add a node of a user's op. It has no schema, so a number takes the type of the first tensor beside it."""
        node = own_node(op, attributes)
        tensors = [self.known(operand) for operand in operands if isinstance(operand, str)]
        for value in operands:
            if value is not None and not isinstance(value, str):
                is_number = isinstance(value, int | float) and tensors
                value = self._operand(self._schema("Add"), [*tensors[: bool(is_number)], value], bool(is_number))
            node.input.append(value or "")
        body = body_of(op, node, self._types, self._opset)
        asked = outputs or (len(name) if name and not isinstance(name, str) else len(body.results))
        if asked > len(body.results):
            raise ModelError(f"{op.name} has {len(body.results)} outputs, not {asked}.")
        self._name(node, name, asked)
        self._types |= result_types(body, node)
        if op.domain not in opsets_of(self._onnx_graph.skeleton):
            self._onnx_graph.skeleton.opset_import.append(helper.make_opsetid(op.domain, 1))
        self._onnx_graph.graph.node.append(node)
        return list(node.output)

    def add_operand(self, name: str, signature: Signature) -> None:
        """Add an input whose type and shape may be unknown."""
        code = helper.np_dtype_to_tensor_dtype(signature.dtype) if signature.dtype is not None else 0
        info = helper.make_tensor_value_info(self._claim(name), code, signature.shape)
        self._onnx_graph.graph.input.append(info)
        if code:
            self._types[name] = info.type

    def as_body(self, inputs: list[str], results: list[str]) -> Body:
        """Return the graph as a function's body. Each result gets a node of its own, as a function's outputs must."""
        if self._onnx_graph.arrays:
            raise ModelError(f"it makes the weight {min(self._onnx_graph.arrays)!r}, which it must take as an input")
        results = [result and self.add_node("Identity", result)[0] for result in results]
        return Body(self.finished(list(filter(None, results))).skeleton, inputs, results)

    def _operand(self, schema: onnx.defs.OpSchema, inputs: list[Any], position: int) -> str:
        """Return the name of an input. A plain value becomes a constant of the type that the op wants there."""
        value = inputs[position]
        if value is None or isinstance(value, str):
            return "" if value is None else self.known(value)
        formals = [schema.inputs[min(index, len(schema.inputs) - 1)] for index in range(len(inputs))]
        siblings = [
            other
            for other, formal in zip(inputs, formals, strict=True)
            if isinstance(other, str) and (formal.type_str == formals[position].type_str or schema.name == "Pow")
        ]
        array = np.asarray(value)
        if array.dtype not in SUPPORTED:
            raise InputError(f"Input {position} of {schema.name} is {value!r}. Give a tensor, a number or an array.")
        dtype = self.signature(siblings[0]).dtype if siblings else None
        if dtype is not None:
            converted = array.astype(dtype)
            if not is_float(converted.dtype) and not np.array_equal(converted, array):
                raise InputError(
                    f"{schema.name} mixes {value!r} with {self.describe(siblings[0])}. Cast that to a float first."
                )
            array = converted
        elif not isinstance(value, np.ndarray | np.generic):
            is_integer = (array.dtype.kind == "i" or not array.size) and "tensor(int64)" in formals[position].types
            array = array.astype(np.int64 if is_integer else bool if array.dtype == bool else np.float32)
        if schema.name == "BatchNormalization" and position >= 3:  # training must be able to change it
            name = fresh_name(formals[position].name, self._names)
            self._onnx_graph.add_initializer(name, array.copy(), Role(False, "a running statistic"))
            self._types[name] = type_proto(self._onnx_graph.type_of(name))
            return name
        (constant,) = self.add_node("Constant", value=array)
        if siblings and dtype is None and self._opset >= 15:
            (constant,) = self.add_node("CastLike", constant, siblings[0])
        return constant

    def _infer(self, schema: onnx.defs.OpSchema, node: onnx.NodeProto) -> None:
        read = [name for name in node.input if name]
        if not all(name in self._types for name in read) or any(
            attribute.HasField("g") for attribute in node.attribute
        ):
            return
        try:
            self._types |= onnx.shape_inference.infer_node_outputs(
                schema,
                node,
                {name: self._types[name] for name in read} | {"": onnx.TypeProto()},
                {name: self._constants[name] for name in read if name in self._constants},
                opset_imports=list(self._onnx_graph.skeleton.opset_import),
            )
        except INFERENCE_ERRORS as error:
            self._names.difference_update(node.output)
            operands = ", ".join(map(self.describe, read))
            raise ModelError(f"{node.op_type}({operands}) is invalid: {' '.join(str(error).split())}") from None


def own_node(op: OwnOp, attributes: Mapping[str, Any]) -> onnx.NodeProto:
    """Return a node of a user's op with these attributes, and no inputs or outputs yet."""
    node = onnx.NodeProto(op_type=op.name, domain=op.domain)
    for key, value in attributes.items():
        value = numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
        try:
            if value is not None:
                node.attribute.append(
                    helper.make_attribute(key, value.item() if isinstance(value, np.generic) else value)
                )
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"The attribute {key!r} of {op.name} cannot be {value!r}. Give a number, a text, a list or an array."
            ) from error
    return node


def empty_graph(opset: int) -> OnnxGraph:
    if not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        raise InputError(f"opset is {opset}. Choose from {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}.")
    imports = [helper.make_opsetid("", opset)]
    version = helper.find_min_ir_version_for(imports)
    graph = onnx.GraphProto(name="main")
    return OnnxGraph(helper.make_model(graph, opset_imports=imports, ir_version=version, producer_name="benday"), {})


def _output_count(schema: onnx.defs.OpSchema, inputs: list[Any], attributes: dict[str, Any]) -> int:
    if schema.name == "Split":
        sizes = attributes.get("split", inputs[1] if len(inputs) > 1 else None)
        return int(attributes.get("num_outputs", len(sizes) if isinstance(sizes, Sequence | np.ndarray) else 1))
    if schema.name == "BatchNormalization" and attributes.get("training_mode"):
        return 3
    bodies = [value for value in attributes.values() if isinstance(value, onnx.GraphProto)]
    return len(bodies[0].output) - (schema.name == "Loop") if bodies else max(1, schema.min_output)


def _attribute(schema: onnx.defs.OpSchema, key: str, value: Any) -> onnx.AttributeProto:
    if key not in schema.attributes:
        known = [*schema.attributes, *(formal.name for formal in schema.inputs)]
        raise ModelError(f"{schema.name} has no attribute or input {key!r} at this opset. {suggest(key, known)}")
    declared: Any = schema.attributes[key].type
    kind = declared.value
    try:
        if kind == onnx.AttributeProto.TENSOR and not isinstance(value, onnx.TensorProto):
            value = numpy_helper.from_array(np.asarray(value))
        elif kind in (onnx.AttributeProto.FLOAT, onnx.AttributeProto.FLOATS):
            value = np.asarray(value, float).tolist()
        elif kind == onnx.AttributeProto.INT and isinstance(value, str | type | np.dtype):
            value = helper.np_dtype_to_tensor_dtype(np.dtype(value))
        elif isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        return helper.make_attribute(key, value, attr_type=kind)
    except (TypeError, ValueError, KeyError) as error:
        raise ModelError(f"The attribute {key!r} of {schema.name} cannot be {value!r}: {error}") from error
