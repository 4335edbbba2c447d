"""Describes a product of plain matrices to cuBLASLt, with the copies that bring them into types that it takes."""

from collections.abc import Sequence
from typing import NamedTuple

from benday.backends.cuda.fused import FusedGrid
from benday.backends.cuda.product import TiledProduct
from benday.backends.cuda.writer import Kernel, Workshop
from benday.base.sizes import round_up
from benday.ir.access import Access
from benday.ir.matrices import Matrices
from benday.ir.nodes import COPY, Contraction, Map, Node
from benday.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8, DType, widened

#: cudaDataType_t
TYPE_CODES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
#: What NVIDIA recommends for its largest cards.
WORKSPACE_BYTES = 32 << 20
#: Its fastest kernels need each row to start at a multiple of 16 bytes.
ROW_MULTIPLE = 8
#: A, B, D and the workspace.
LIBRARY_POINTERS = 4


class Layout(NamedTuple):
    """A batch of matrices as cuBLASLt sees them, in which a column is a run in memory."""

    type_code: int
    is_transposed: int
    rows: int
    columns: int
    leading: int
    batch: int
    batch_stride: int

    @staticmethod
    def of(access: Access) -> "Layout":
        """Return the layout of the access's transpose, so the product's operands must change places."""
        inner, outer = (2, 1) if access.strides[2] == 1 else (1, 2)
        sizes = access.shape[inner], access.shape[outer], access.strides[outer], access.shape[0], access.strides[0]
        return Layout(TYPE_CODES[access.value.dtype], int(inner == 1), *sizes)


def layouts_in(words: Sequence[int]) -> list[Layout]:
    size = len(Layout._fields)
    return [Layout(*words[start : start + size]) for start in range(0, len(words), size)]


def library_kernels(workshop: Workshop, node: Node, matrices: Matrices, writes_arena: bool) -> list[Kernel]:
    """Return a cuBLASLt call for a product, with the copies before and after it.

    No gate can stop the library, so it writes only where a launch that should not have run does no harm.
    """

    def in_scratch(access: Access, dtype: DType) -> Access:
        inner, outer = (2, 1) if access.strides[2] == 1 else (1, 2)
        leading = round_up(access.shape[inner], ROW_MULTIPLE)
        strides = {0: leading * access.shape[outer] * (access.shape[0] > 1), inner: 1, outer: leading}
        value = workshop.scratch_value(dtype, access.shape[0] * access.shape[outer] * leading)
        return Access(value, access.shape, tuple(strides[axis] for axis in range(3)))

    def copies(*pairs: tuple[Access, Access]) -> list[Kernel]:
        return [
            FusedGrid(workshop, [Map(node.op, [old], [new], COPY)], [new]).build() for old, new in pairs if old != new
        ]

    dtype, result = workshop.product_type(matrices[:2], matrices.result), matrices.result
    left, right = (matrix if matrix.value.dtype == dtype else in_scratch(matrix, dtype) for matrix in matrices[:2])
    if not writes_arena or result.value.dtype not in (dtype, widened(dtype)):
        result = in_scratch(result, widened(dtype))
    shape = (*result.shape, left.shape[2])
    product = Contraction(
        node.op, [left.arrange(shape, [0, 1, None, 2]), right.arrange(shape, [0, None, 2, 1])], [result]
    )
    # Our own kernel stands by, and is built only if the library has no algorithm for this card.
    own = TiledProduct(workshop, [product], [result], dtype).build()
    workspace = Access(workshop.scratch_value(UINT8, WORKSPACE_BYTES), (), ())
    words = [word for matrix in (right, left, result) for word in Layout.of(matrix)]
    call = own._replace(pointers=[right, left, result, workspace, *own.pointers], library_words=words)
    return [*copies((matrices.left, left), (matrices.right, right)), call, *copies((result, matrices.result))]
