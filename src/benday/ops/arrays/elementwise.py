"""Scalar functions, lifted to tensors with broadcasting. A row of the table holds NumPy, C and the derivative."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from benday.ir.access import Access
from benday.ir.definition import DEFINITIONS, Attributes, Backward, Definition, Gradients, Magnitude, register
from benday.ir.graph import Op, Tensor
from benday.ir.layout_preferences import LayoutPreference
from benday.ir.nodes import COPY, Function, Map, Node
from benday.ir.types import BOOL, Array, DType, Type, broadcast_shapes, is_float, require, widened
from benday.ops.base import Primitive, common_dtype, follow_layout
from benday.ops.compose import cast, expand, sum_to, where

Derivative = Callable[..., Gradients]


@dataclass
class Elementwise(Primitive):
    """A scalar function applied to each element: its NumPy reference, its C and its derivative."""

    numpy: Callable[..., Any]
    c: str | None  # for floats; None if it takes none
    #: (gradient of the output, output, *inputs) to the inputs' gradients. Prefer the output: it frees the input.
    derivative: Derivative | None = None
    integer_c: str | None = None  # for integers and truth values; None if it takes none
    result: DType | None = None
    cost: int = 1
    arity: int = 1
    domain: str | None = ""
    magnitude: Magnitude = "following"
    carried: int | None = None
    carried_in_update: int | None = None  # where it only unscales a gradient, negates it or skips a step
    #: As the second operand it leaves the first as it is, and if the function commutes the other way round too.
    neutral: float | None = None
    commutes: bool = False

    is_row_wise = True

    def __post_init__(self) -> None:
        self.overwritable = tuple(range(self.arity))[-2:]

    def carried_operand(self, op: Op) -> int | None:
        return self.carried_in_update if self.carried is None and op.scope.context == "update" else self.carried

    def returns_operand(self, op: Op, position: int) -> bool:
        is_possible = self.neutral is not None and (self.commutes or position == 0)
        return is_possible and bool(op.inputs[1 - position].uniform_value == self.neutral)

    def passed_layout_preferences(
        self, op: Op, layout_preferences: Mapping[Tensor, LayoutPreference]
    ) -> Iterable[tuple[Tensor, LayoutPreference | None]]:
        return [(x, layout_preferences.get(op.output)) for x in op.inputs if x.shape == op.output.shape]

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        dtype = common_dtype(inputs)
        if self._template(dtype) is None:
            require(False, f"it does not take {dtype.name}")
        return [Type(broadcast_shapes(*[tensor.shape for tensor in inputs]), self.result or dtype)]

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return [self.numpy(*(array.astype(widened(array.dtype), copy=False) for array in arrays))]

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        if self.derivative is None:
            return []
        partials = self.derivative(backward.gradient, op.output, *op.inputs)
        return [
            sum_to(expand(partial, op.output.shape), tensor.shape) if partial is not None and wanted else None
            for partial, tensor, wanted in zip(partials, op.inputs, backward.wanted, strict=True)
        ]

    def function(self, dtype: DType) -> Function:
        template = self._template(dtype)
        assert template is not None
        return Function(template, self.cost)

    def function_for(self, op: Op) -> Function:
        return self.function(op.inputs[-1].dtype)

    def _template(self, dtype: DType) -> str | None:
        return self.c if is_float(dtype) else self.integer_c

    def order(self, op: Op, reads: Sequence[Access], output: int) -> list[int]:
        return follow_layout(op.output.rank, [read.broadcast(op.output.shape) for read in reads])

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        spread = [read.broadcast(op.output.shape) for read in reads]
        return [Map(op, spread, list(writes), self.function_for(op))]


def _anywhere(numpy: Callable[..., Any], c: str, derivative: Derivative | None = None, **traits: Any) -> Elementwise:
    return Elementwise(numpy, c, derivative, integer_c=c, **traits)


def _comparison(numpy: Callable[..., Any], c: str, arity: int = 2) -> Elementwise:
    return Elementwise(numpy, c, integer_c=c, result=BOOL, arity=arity)


def _logical(numpy: Callable[..., Any], c: str, arity: int = 2, **traits: Any) -> Elementwise:
    return Elementwise(numpy, None, integer_c=c, arity=arity, **traits)


def _divide(a: Array, b: Array) -> Any:
    """Divide as the kernels do: integers truncate, and give zero when divided by zero."""
    return a / b if is_float(a.dtype) else (a - np.fmod(a, b)) // b


def _power(base: Array, exponent: Array) -> Any:
    if is_float(base.dtype):
        return np.power(base, exponent)
    inverse = np.where(np.abs(base) == 1, np.power(base, exponent % 2), 0)
    return np.where(exponent < 0, inverse, np.power(base, np.maximum(exponent, 0)))


def _power_derivative(g: Tensor, y: Tensor, x: Tensor, p: Tensor) -> Gradients:
    by_base = where(p.apply("Equal", 0), 0, g * (p * x.apply("Pow", p - 1)))
    at_zero = x.apply("Equal", 0).apply("And", p.apply("GreaterOrEqual", 0))
    return by_base, where(at_zero, 0, g * y * x.apply("Log"))


def _extremum_derivative(g: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Gradients:
    """Return the gradients of Max or Min. Equal operands share the gradient, as in PyTorch."""
    share = where(a.apply("Equal", b), g * 0.5, g)
    return where(a.apply("Equal", y), share, 0), where(b.apply("Equal", y), share, 0)


class _Power(Elementwise):
    def decompose(self, op: Op) -> Sequence[Tensor] | None:
        """Write the usual exponents as products, since a library call would keep the loop from vectorising."""
        x, exponent = op.inputs[0], op.inputs[1].uniform_value
        if exponent in (1, 2, 3, 4):
            return [expand(reduce(Tensor.__mul__, [x] * int(exponent)), op.output.shape)]
        if exponent in (-1, -2) and is_float(x.dtype):
            return [expand(1 / (x if exponent == -1 else x * x), op.output.shape)]
        return None


class _Product(Elementwise):
    def magnitude_of(self, op: Op) -> Magnitude:
        """Keep a square in float32, since it usually goes on into a sum."""
        return "any" if op.inputs[0] is op.inputs[1] else self.magnitude


class _Where(Elementwise):
    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        require(inputs[0].dtype == BOOL, "its condition must be bool")
        return [Type(broadcast_shapes(*(tensor.shape for tensor in inputs)), common_dtype(inputs[1:]))]


class _Retyping(Elementwise):
    """The base of the elementwise ops whose result has the element type in their attribute `to`."""

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return [Type(inputs[0].shape, attributes["to"])]


class _Cast(_Retyping):
    is_conversion = True

    def returns_operand(self, op: Op, position: int) -> bool:
        return True


class _BitCast(_Retyping):
    """Reinterprets the bits of each element as another type of the same width."""

    def reference(self, op: Op, arrays: Sequence[Array]) -> Sequence[Array]:
        return [arrays[0].view(op.output.dtype)]

    def lower(self, op: Op, reads: Sequence[Access], writes: Sequence[Access]) -> list[Node]:
        """Convert via the bits as an unsigned integer. The two functions for each float type are in native/scalar.h."""
        old, new = (dtype.name if is_float(dtype) else "" for dtype in (op.inputs[0].dtype, op.output.dtype))
        template = f"{new and f'bits_to_{new}'}({old and f'bits_from_{old}'}({{0}}))"
        return [Map(op, list(reads), list(writes), Function(template))]


def _from_library(numpy: Callable[..., Any], name: str, slope: Callable[[Tensor, Tensor], Tensor]) -> Elementwise:
    return Elementwise(numpy, name + "_{t}({0})", lambda g, y, x: (g * slope(y, x),), cost=80)


def _remainder(a: Array, b: Array) -> Any:
    return np.fmod(a, b if is_float(a.dtype) else np.where(b == -1, 1, b).astype(b.dtype))


def _wrapping(operator: str) -> str:
    """Return the C of integer arithmetic that wraps, as NumPy's does. In signed types, an overflow is undefined."""
    return f"({{t}})((u64){{0}} {operator} (u64){{1}})"


_NEGATED = "({t})-(u64){0}"
_SELECT = "{0} ? {1} : {2}"
_SUMMING: dict[str, Any] = {"arity": 2, "neutral": 0, "magnitude": "passed on"}
_SCALING: dict[str, Any] = {"arity": 2, "neutral": 1}
_erf = np.vectorize(math.erf, otypes=[np.float64])

TABLE: dict[str, Elementwise] = {
    "Add": Elementwise(np.add, "{0} + {1}", lambda g, y, a, b: (g, g), _wrapping("+"), **_SUMMING, commutes=True),
    "Sub": Elementwise(np.subtract, "{0} - {1}", lambda g, y, a, b: (g, -g), _wrapping("-"), **_SUMMING),
    "Mul": _Product(
        np.multiply,
        "{0} * {1}",
        lambda g, y, a, b: (g * b, g * a),
        _wrapping("*"),
        **_SCALING,
        commutes=True,
        carried_in_update=0,
    ),
    "Div": Elementwise(
        _divide,
        "{0} / {1}",
        lambda g, y, a, b: (g / b, -g * y / b),
        integer_c="{1} == 0 ? 0 : {1} < 0 && {1} == -1 ? " + _NEGATED + " : {0} / {1}",  # both cases would trap
        cost=4,
        **_SCALING,
    ),
    "Pow": _Power(
        _power,
        "pow_{t}({0}, {1})",
        _power_derivative,
        integer_c="integer_power({0}, {1})",
        cost=100,
        **_SCALING,
        magnitude="any",
    ),
    "Max": _anywhere(
        np.maximum, "(({0} > {1}) | ({0} != {0})) ? {0} : {1}", _extremum_derivative, arity=2, magnitude="passed on"
    ),
    "Min": _anywhere(
        np.minimum, "(({0} < {1}) | ({0} != {0})) ? {0} : {1}", _extremum_derivative, arity=2, magnitude="passed on"
    ),
    "Neg": Elementwise(np.negative, "-{0}", lambda g, y, x: (-g,), _NEGATED, carried_in_update=0),
    "Abs": Elementwise(np.abs, "fabs_{t}({0})", lambda g, y, x: (g * x.apply("Sign"),), "{0} >= 0 ? {0} : " + _NEGATED),
    "Sign": _anywhere(np.sign, "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}"),
    "Floor": Elementwise(np.floor, "floor_{t}({0})", integer_c="{0}"),
    "Relu": _anywhere(
        lambda x: np.maximum(x, 0), "{0} < 0 ? 0 : {0}", lambda g, y, x: (where(y.apply("LessOrEqual", 0), 0, g),)
    ),
    "Reciprocal": Elementwise(np.reciprocal, "1 / {0}", lambda g, y, x: (-g * y * y,), cost=4, magnitude="any"),
    "Sqrt": Elementwise(np.sqrt, "sqrt_{t}({0})", lambda g, y, x: (g / (2 * y),), cost=6),
    "Exp": Elementwise(np.exp, "exp_{t}({0})", lambda g, y, x: (g * y,), cost=12, magnitude="any"),
    "Log": Elementwise(np.log, "log_{t}({0})", lambda g, y, x: (g / x,), cost=20, magnitude="any"),
    "Tanh": Elementwise(np.tanh, "tanh_{t}({0})", lambda g, y, x: (g * (1 - y * y),), cost=24),
    "Sigmoid": Elementwise(
        lambda x: 1 / (1 + np.exp(-x)), "1 / (1 + exp_{t}(-{0}))", lambda g, y, x: (g * (y * (1 - y)),), cost=16
    ),
    "Erf": Elementwise(
        _erf, "erf_{t}({0})", lambda g, y, x: (g * ((-x * x).apply("Exp") * (2 / math.sqrt(math.pi))),), cost=24
    ),
    "NormalPdf": Elementwise(
        lambda x: np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
        "normal_pdf_{t}({0})",
        lambda g, y, x: (-g * x * y,),
        cost=12,
        domain=None,
    ),
    "NormalCdf": Elementwise(
        lambda x: 0.5 + 0.5 * _erf(x * math.sqrt(0.5)),
        "normal_cdf_{t}({0})",
        lambda g, y, x: (g * x.apply("NormalPdf"),),
        cost=20,
        domain=None,
    ),
    "Expm1": Elementwise(np.expm1, "expm1_{t}({0})", lambda g, y, x: (g * x.apply("Exp"),), cost=40),
    "Log1p": Elementwise(np.log1p, "log1p_{t}({0})", lambda g, y, x: (g / (1 + x),), cost=28),
    "Sin": _from_library(np.sin, "sin", lambda y, x: x.apply("Cos")),
    "Cos": _from_library(np.cos, "cos", lambda y, x: -x.apply("Sin")),
    "Tan": _from_library(np.tan, "tan", lambda y, x: 1 + y * y),
    "Asin": _from_library(np.arcsin, "asin", lambda y, x: 1 / (1 - x * x).apply("Sqrt")),
    "Acos": _from_library(np.arccos, "acos", lambda y, x: -1 / (1 - x * x).apply("Sqrt")),
    "Atan": _from_library(np.arctan, "atan", lambda y, x: 1 / (1 + x * x)),
    "Sinh": _from_library(np.sinh, "sinh", lambda y, x: x.apply("Cosh")),
    "Cosh": _from_library(np.cosh, "cosh", lambda y, x: x.apply("Sinh")),
    "Asinh": _from_library(np.arcsinh, "asinh", lambda y, x: 1 / (x * x + 1).apply("Sqrt")),
    "Acosh": _from_library(np.arccosh, "acosh", lambda y, x: 1 / (x * x - 1).apply("Sqrt")),
    "Atanh": _from_library(np.arctanh, "atanh", lambda y, x: 1 / (1 - x * x)),
    "Round": Elementwise(np.rint, "rint_{t}({0})", integer_c="{0}"),
    "RoundThrough": Elementwise(np.rint, "rint_{t}({0})", lambda g, y, x: (g,), domain=None),  # straight through
    # It has the sign of the first operand. An integer's is zero where the processor would trap.
    "Remainder": Elementwise(
        _remainder,
        "fmod_{t}({0}, {1})",
        lambda g, y, a, b: (g, -g * ((a - y) / b).apply("Round")),
        integer_c="{1} == 0 || ({1} < 0 && {1} == -1) ? 0 : {0} % {1}",
        cost=30,
        arity=2,
        domain=None,
    ),
    "ShiftLeft": _logical(np.left_shift, "(u64){0} << {1}", domain=None),  # by fewer places than the type has
    "ShiftRight": _logical(np.right_shift, "{0} >> {1}", domain=None),
    "Equal": _comparison(np.equal, "{0} == {1}"),
    "Less": _comparison(np.less, "{0} < {1}"),
    "LessOrEqual": _comparison(np.less_equal, "{0} <= {1}"),
    "Greater": _comparison(np.greater, "{0} > {1}"),
    "GreaterOrEqual": _comparison(np.greater_equal, "{0} >= {1}"),
    "IsNaN": _comparison(np.isnan, "{0} != {0}", arity=1),
    "Not": _logical(np.logical_not, "!{0}", arity=1),
    "And": _logical(np.bitwise_and, "{0} & {1}"),
    "Or": _logical(np.bitwise_or, "{0} | {1}"),
    "Xor": _logical(np.bitwise_xor, "{0} ^ {1}"),
    "Where": _Where(
        np.where,
        _SELECT,
        lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
        _SELECT,
        arity=3,
        magnitude="passed on",
        carried_in_update=1,
    ),
    "Cast": _Cast(lambda x: x, "{0}", lambda g, y, x: (cast(g, x.dtype),), "{0}", carried=0),
    "BitCast": _BitCast(lambda x: x, "{0}", None, "{0}"),
    # A tensor with storage of its own. Planning may still let it share its operand's.
    "Copy": _anywhere(lambda x: x, COPY.template, lambda g, y, x: (g,), domain=None, carried=0),
}
DEFINITIONS.update(TABLE)


@register
class Sum(Definition):
    """The sum of any number of operands. Autodiff joins the partial gradients of a tensor with one."""

    domain = ""
    magnitude = "passed on"
    is_row_wise = True

    def infer(self, inputs: Sequence[Tensor], attributes: Attributes) -> Sequence[Type]:
        return TABLE["Add"].infer(inputs, attributes)

    def gradient(self, op: Op, backward: Backward) -> Gradients:
        return [sum_to(backward.gradient, tensor.shape) for tensor in op.inputs]

    def decompose(self, op: Op) -> Sequence[Tensor]:
        return [reduce(Tensor.__add__, op.inputs)]

    def returns_operand(self, op: Op, position: int) -> bool:
        return len(op.inputs) == 1
