"""Users' own ops. docs/guides/own-ops.md has examples."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from benday.base.errors import InputError, ModelError
from benday.formats.onnx.own_ops import OWN_OPS, Body, OwnOp, Tracer
from benday.importer.node import CONVERTERS
from benday.importer.own_ops import OwnDefinition
from benday.importer.support import is_built_in_domain, is_standard
from benday.ir.definition import DEFINITIONS
from benday.ir.network import Signature
from benday.models.builder import Builder, Symbol, traced


def define_op(
    name: str, forward: Callable[..., Any], gradient: Callable[..., Any] | None = None, *, domain: str
) -> None:
    """Add an op in a domain of your own, or replace one. Files, `Builder` and patterns can then use it.

    `forward(op, *inputs, **attributes)` returns its outputs. `gradient(op, inputs, outputs, gradients, **attributes)`
    returns a gradient or None for each input. Both are written as for `Builder`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise InputError(f"name is {name!r}. Give letters, digits and underscores, as in 'MyOp'.")
    if not isinstance(domain, str) or is_built_in_domain(domain):
        raise InputError(
            f"The ops of the domain {domain!r} are built in, so {name} cannot be defined or redefined there. Name a "
            "domain of your own, such as 'com.example'."
        )
    if not callable(forward) or not (gradient is None or callable(gradient)):
        raise InputError(f"The forward and the gradient of {name} must be functions.")
    earlier = OWN_OPS.get((domain, name))
    new_type = f"{domain}.{name}" if name in DEFINITIONS or is_standard(name) else name
    type = earlier.type if earlier else new_type
    if is_standard(name):
        warnings.warn(f"ONNX has a {name} too, so Builder and patterns need domain={domain!r} for yours.", stacklevel=2)

    def backward(count: int) -> Tracer:
        def call(op: Any, *operands: Any, **attributes: Any) -> Any:
            assert gradient is not None
            middle = (count + len(operands)) // 2
            return gradient(op, operands[:count], operands[count:middle], operands[middle:], **attributes)

        return _tracer(call, f"The gradient function of {name}", may_be_none=True)

    own = OwnOp(domain, name, type, _tracer(forward, f"The forward function of {name}"), gradient and backward)
    definition = DEFINITIONS[type] = OwnDefinition(own)
    OWN_OPS[domain, name], CONVERTERS[domain, name] = own, definition.convert


def _tracer(function: Callable[..., Any], subject: str, may_be_none: bool = False) -> Tracer:
    def trace(opset: int | None, operands: Sequence[Signature | None], attributes: Mapping[str, Any]) -> Body:
        def results_of(builder: Builder, symbols: Sequence[Symbol | None]) -> list[Symbol | None]:
            returned = function(builder.op, *symbols, **attributes)
            results = list(returned) if isinstance(returned, tuple | list) else [returned]
            if not results or not all(
                isinstance(result, Symbol) or (result is None and may_be_none) for result in results
            ):
                raise ModelError(f"it returns {returned!r}, where it must return a tensor or several")
            return results

        try:
            return traced(results_of, operands, opset)
        except Exception as error:  # a user's code can raise anything
            types = ", ".join(map(str, operands))
            raise ModelError(f"{subject} fails on {types}: {error.__class__.__name__}: {error}") from error

    return trace
