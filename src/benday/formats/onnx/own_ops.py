"""The table of users' own ops. api/own_ops.py fills it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from benday.base.errors import InputError
from benday.ir.network import Signature

#: In the graph, this lies beside the node's own attributes: the opset, and which of its inputs are given.
CALL = "_call"
#: Marks the function of an op whose gradient is its own.
HAS_GRADIENT = "Its gradient is defined in Python."


@dataclass(frozen=True)
class Body:
    """What a user's function made of operands of given types. An absent input or result has an empty name."""

    model: onnx.ModelProto
    inputs: list[str]
    results: list[str]


#: Makes a `Body` from an opset, the operands' types and the attributes.
Tracer = Callable[[int | None, Sequence[Signature | None], Mapping[str, Any]], Body]


@dataclass(frozen=True, eq=False)
class OwnOp:
    """An op that a user has defined with `define_op`."""

    domain: str
    name: str
    #: Its type in the graph, which has the domain in front if ONNX or Benday has an op of that name.
    type: str
    forward: Tracer
    #: Takes the number of inputs, and returns a tracer of the inputs, the outputs, and the outputs' gradients.
    gradient: Callable[[int], Tracer] | None


#: By domain and name.
OWN_OPS: dict[tuple[str, str], OwnOp] = {}


def own_op_of(node: onnx.NodeProto) -> OwnOp | None:
    return OWN_OPS.get((node.domain, node.op_type)) if OWN_OPS else None


def own_op_named(name: str, domain: str | None) -> OwnOp | None:
    """Return the user's op that `Builder` or a pattern names, or None. Without a domain, a standard op comes first."""
    if domain or onnx.defs.has(name):
        return OWN_OPS.get((domain or "", name))
    found = [op for op in OWN_OPS.values() if op.name == name]
    if len(found) > 1:
        raise InputError(f"{name} is defined in {[op.domain for op in found]}. Choose one with domain=.")
    return found[0] if found else None
