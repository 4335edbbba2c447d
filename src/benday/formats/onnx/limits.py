"""How large a model may be. Each limit is far above what real models need. See docs/reference/operators.md."""

import onnx

from benday.base.errors import ModelError
from benday.ir.types import require

MOST_NODES = 100_000  # with functions expanded
DEEPEST_NESTING = 24  # of subgraphs and functions together
MOST_UNROLLED_NODES = 20_000
MOST_ITERATIONS = 1 << 24  # of a Loop or a Scan, times those of the loops around it
LARGEST_CONSTANT = 1 << 26  # elements worked out at compile time; the file's own tensors may be any size
NEWEST_OPSET = onnx.defs.onnx_opset_version()
ONNX_VERSION = onnx.__version__


class LimitError(ModelError):
    """A model exceeds one of the limits on its size."""

    def __init__(self, excess: str, limit: int) -> None:
        super().__init__(f"{excess} than the limit of {limit:,}. Split or simplify the model.")


def check_constant(size: int) -> None:
    require(
        size <= LARGEST_CONSTANT, f"it needs a constant of {size:,} elements, and the limit is {LARGEST_CONSTANT:,}"
    )
