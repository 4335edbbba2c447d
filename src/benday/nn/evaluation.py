"""Working out a tensor with NumPy, outside any trace: for the initial values of a parameter or a buffer."""

from typing import NoReturn

from benday.base.errors import ModelError
from benday.ir import graph as ir
from benday.ir.network import Mode
from benday.ir.types import Array, RuleError
from benday.nn.context import calling_line, current_trace
from benday.nn.tensor import Tensor
from benday.nn.tracing.eager import EagerEmitter


def _no_random_key() -> NoReturn:
    raise RuleError("dropout runs only in a Trainer. Call eval() on the module first")


def evaluate(tensor: Tensor) -> Array:
    if current_trace.get():
        raise ModelError(f"{calling_line()}: a tensor has no values while forward is traced. Keep to tensor methods.")
    emitted = EagerEmitter(ir.Graph(), Mode("evaluate"), _no_random_key).emit(tensor)
    return ir.evaluate([emitted], {})[0].copy()
