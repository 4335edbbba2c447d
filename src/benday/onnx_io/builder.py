"""Builds ordinary ONNX models, or extends them, from Python."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

from benday.errors import InputError, ModelError, suggest
from benday.ir.types import SUPPORTED, Array, DType, is_float
from benday.onnx_io.document import Document, Role
from benday.onnx_io.model import Model, document_of
from benday.onnx_io.protos import Dimension, fresh_name, opsets_of, replace_all, signature_of, tensor_names

DEFAULT_OPSET = 21
OLDEST_OPSET = 7  # older files load, but their ops do not broadcast as arithmetic on tensors expects
#: Shape inference reads the values of initializers up to this size, which may hold shapes.
SHAPE_SIZED = 64
INFERENCE_ERRORS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError)


def _operator(op_type: str, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    return lambda self, other: self.builder._add_node(op_type, *((other, self) if reflected else (self, other)))


class Symbol:
    """A tensor of the model under construction."""

    __array_ufunc__ = None  # so that an array on the left defers to the operators below

    def __init__(self, builder: Builder, name: str) -> None:
        self.builder, self.name = builder, name

    @property
    def dtype(self) -> DType | None:
        return signature_of(self.builder._info(self.name)).dtype

    @property
    def shape(self) -> tuple[Dimension, ...] | None:
        return signature_of(self.builder._info(self.name)).shape

    __add__, __radd__ = _operator("Add"), _operator("Add", reflected=True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", reflected=True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", reflected=True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", reflected=True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", reflected=True)
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")

    def __neg__(self) -> Any:
        return self.builder._add_node("Neg", self)

    def __abs__(self) -> Any:
        return self.builder._add_node("Abs", self)

    def __repr__(self) -> str:
        return f"<{self.name}: {signature_of(self.builder._info(self.name))}>"


class _Ops:
    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __getattr__(self, op_type: str) -> Callable[..., Any]:
        if op_type.startswith("_"):
            raise AttributeError(op_type)
        return partial(self._builder._add_node, op_type)


class Builder:
    """Starts a model, or extends a copy of `model`.

    `builder.op.TYPE(*inputs, name=None, outputs=None, **attributes)` adds any ONNX op. An input may be a tensor, a
    number, a list, an array or None, and may be given by its name in the specification, so `axes=[1]` works at every
    opset. `name` names the output, or is a list of names; `outputs` says how many there are.
    """

    def __init__(self, model: Model | None = None, *, opset: int | None = None) -> None:
        self._document = _empty_document(opset or DEFAULT_OPSET) if model is None else document_of(model).copy()
        self._opset = opsets_of(self._document.skeleton).get("", DEFAULT_OPSET)
        if opset not in (None, self._opset):
            raise InputError(f"The model has opset {self._opset}, not {opset}. Leave opset out when extending a model.")
        self._names = set(tensor_names(self._document.graph))
        self._types = _infer_types(self._document)
        self._constants = {
            name: numpy_helper.from_array(array, name)
            for name, array in self._document.arrays.items()
            if array.size <= SHAPE_SIZED
        }

    @property
    def op(self) -> _Ops:
        """Made on each use: a stored one would close a cycle, and keep the weights in memory until a collection."""
        return _Ops(self)

    def input(self, name: str, dtype: DTypeLike, shape: Sequence[Dimension]) -> Symbol:
        """A new input. A dimension that is a string or None is dynamic."""
        try:
            code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            dimensions = [each if isinstance(each, str | None) else int(each) for each in shape]
        except (TypeError, ValueError, KeyError) as error:
            raise InputError(f"The input {name!r} needs a NumPy dtype and a list of dimensions: {error}") from error
        info = helper.make_tensor_value_info(self._claim(name), code, dimensions)
        self._document.graph.input.append(info)
        self._types[name] = info.type
        return Symbol(self, name)

    def parameter(self, name: str, array: ArrayLike) -> Symbol:
        """A new weight that trains, starting from a copy of `array`. Python numbers become float32."""
        values = np.array(array, None if isinstance(array, np.ndarray | np.generic) else np.float32)
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        if not is_float(values.dtype):
            raise InputError(f"The parameter {name!r} is {values.dtype.name}. Convert it to float32.")
        self._document.add_initializer(self._claim(name), values, Role(True, "made by Builder.parameter"))
        self._types[name] = _type_of(values)
        return Symbol(self, name)

    def __getitem__(self, name: str) -> Symbol:
        if name not in self._names:
            raise InputError(f"The model has no tensor {name!r}. {suggest(name, tensor_names(self._document.graph))}")
        return Symbol(self, name)

    def build(self, *outputs: Symbol | str) -> Model:
        """The model so far, with these outputs. With none, it keeps those of the model that it extends."""
        document = self._document.copy()
        if outputs:
            names = dict.fromkeys(self._own(self[each] if isinstance(each, str) else each) for each in outputs)
            replace_all(document.graph.output, map(self._info, names))
        if not document.graph.output:
            raise InputError("A model needs an output. Pass at least one tensor to build.")
        for name in document.statistics_names:
            document.roles[name] = replace(document.roles[name], trains=False, reason="a running statistic")
        return Model(document)

    def _info(self, name: str) -> onnx.ValueInfoProto:
        return onnx.ValueInfoProto(name=name, type=self._types.get(name))

    def _claim(self, name: str) -> str:
        if not isinstance(name, str) or not name or name in self._names:
            raise InputError(f"The name {name!r} is not text, is empty or is taken. Choose another.")
        self._names.add(name)
        return name

    def _own(self, symbol: Symbol) -> str:
        if not isinstance(symbol, Symbol) or symbol.builder is not self:
            raise InputError(f"{symbol!r} is not a tensor of this builder. Look it up by name: builder['name'].")
        return symbol.name

    def _schema(self, op_type: str) -> onnx.defs.OpSchema:
        if onnx.defs.has(op_type, self._opset):
            return onnx.defs.get_schema(op_type, self._opset)
        if onnx.defs.has(op_type):
            raise ModelError(f"{op_type} is newer than the model's opset, {self._opset}. Build it from older ops.")
        raise ModelError(
            f"ONNX has no op {op_type!r}. {suggest(op_type, (s.name for s in onnx.defs.get_all_schemas()))}"
        )

    def _add_node(
        self,
        op_type: str,
        /,
        *operands: Any,
        name: str | Sequence[str] | None = None,
        outputs: int | None = None,
        **attributes: Any,
    ) -> Any:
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
        if isinstance(name, str):
            name = [name] if count == 1 else [f"{name}_{position}" for position in range(count)]
        node = onnx.NodeProto(op_type=op_type)
        node.attribute.extend(_attribute(schema, key, value) for key, value in attributes.items() if value is not None)
        node.input.extend(self._operand(schema, inputs, position) for position in range(len(inputs)))
        node.output.extend(map(self._claim, name) if name else (fresh_name(op_type, self._names) for _ in range(count)))
        node.name = node.output[0]
        self._infer(schema, node)
        self._document.graph.node.append(node)
        if op_type == "Constant" and node.attribute[0].HasField("t"):
            self._constants[node.name] = node.attribute[0].t
        symbols = tuple(Symbol(self, output) for output in node.output)
        return symbols[0] if count == 1 else symbols

    def _operand(self, schema: onnx.defs.OpSchema, inputs: list[Any], position: int) -> str:
        """The name of an input. A plain value becomes a constant of the type that the op wants there."""
        value = inputs[position]
        if value is None or isinstance(value, Symbol | str):
            return "" if value is None else self._own(self[value] if isinstance(value, str) else value)
        formals = [schema.inputs[min(each, len(schema.inputs) - 1)] for each in range(len(inputs))]
        siblings = [
            other
            for other, formal in zip(inputs, formals, strict=True)
            if isinstance(other, Symbol) and (formal.type_str == formals[position].type_str or schema.name == "Pow")
        ]
        array = np.asarray(value)
        if array.dtype not in SUPPORTED:
            raise InputError(f"Input {position} of {schema.name} is {value!r}. Give a tensor, a number or an array.")
        if siblings and siblings[0].dtype is not None:
            converted = array.astype(siblings[0].dtype)
            if not is_float(converted.dtype) and not np.array_equal(converted, array):
                raise InputError(
                    f"{schema.name} mixes {value!r} with {siblings[0]!r}. Cast the tensor to a float first."
                )
            array = converted
        elif not isinstance(value, np.ndarray | np.generic):
            whole = (array.dtype.kind == "i" or not array.size) and "tensor(int64)" in formals[position].types
            array = array.astype(np.int64 if whole else bool if array.dtype == bool else np.float32)
        if schema.name == "BatchNormalization" and position >= 3:  # training must be able to change it
            name = fresh_name(formals[position].name, self._names)
            self._document.add_initializer(name, array.copy(), Role(False, "a running statistic"))
            self._types[name] = _type_of(array)
            return name
        constant = self._add_node("Constant", value=array)
        if siblings and siblings[0].dtype is None and self._opset >= 15:
            constant = self._add_node("CastLike", constant, siblings[0])
        return str(constant.name)

    def _infer(self, schema: onnx.defs.OpSchema, node: onnx.NodeProto) -> None:
        read = [name for name in node.input if name]
        if not all(name in self._types for name in read) or any(each.HasField("g") for each in node.attribute):
            return
        try:
            self._types |= onnx.shape_inference.infer_node_outputs(
                schema,
                node,
                {name: self._types[name] for name in read} | {"": onnx.TypeProto()},
                {name: self._constants[name] for name in read if name in self._constants},
                opset_imports=list(self._document.skeleton.opset_import),
            )
        except INFERENCE_ERRORS as error:
            self._names.difference_update(node.output)
            operands = ", ".join(repr(Symbol(self, name)) for name in read)
            raise ModelError(f"{node.op_type}({operands}) is invalid: {' '.join(str(error).split())}") from None


def _empty_document(opset: int) -> Document:
    if not OLDEST_OPSET <= opset <= onnx.defs.onnx_opset_version():
        raise InputError(f"opset is {opset}. Choose from {OLDEST_OPSET} to {onnx.defs.onnx_opset_version()}.")
    imports = [helper.make_opsetid("", opset)]
    version = helper.find_min_ir_version_for(imports)
    graph = onnx.GraphProto(name="main")
    return Document(helper.make_model(graph, opset_imports=imports, ir_version=version, producer_name="benday"), {})


def _type_of(array: Array) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


def _infer_types(document: Document) -> dict[str, onnx.TypeProto]:
    proto = document.copy().skeleton
    declared = {info.name for info in proto.graph.input}
    small = {name: array for name, array in document.arrays.items() if array.size <= SHAPE_SIZED}
    replace_all(proto.graph.initializer, (numpy_helper.from_array(array, name) for name, array in small.items()))
    types = {name: _type_of(array) for name, array in document.arrays.items()}
    proto.graph.input.extend(helper.make_value_info(name, each) for name, each in types.items() if name not in declared)
    try:
        graph = onnx.shape_inference.infer_shapes(proto, data_prop=True).graph
    except INFERENCE_ERRORS:
        graph = proto.graph  # the importer will say what is wrong, with real shapes
    infos = (*graph.value_info, *graph.input, *graph.output)
    return {info.name: info.type for info in infos if info.type.tensor_type.elem_type} | types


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
