"""Describes a product of plain matrices to cuBLASLt, with the copies that bring them into a form that suits it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from benday.backends.cuda.fused import FusedGrid
from benday.backends.cuda.product import TiledProduct
from benday.backends.cuda.writer import Kernel, Workshop
from benday.base.sizes import round_up
from benday.ir.access import Access, Value
from benday.ir.matrices import for_library
from benday.ir.nodes import COPY, Contraction, Map, Node
from benday.ir.target import Target
from benday.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, UINT8, DType, widened

#: cudaDataType_t
TYPE_CODES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
#: What NVIDIA recommends for its largest cards.
WORKSPACE_BYTES = 32 << 20
#: Its fast kernels need each row to start at a multiple of so many bytes.
ROW_ALIGNMENT = 16
#: A, B, C, D and the workspace.
LIBRARY_POINTERS = 5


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


def library_kernels(
    workshop: Workshop, nodes: Sequence[Node], target: Target, writes_temporary: bool
) -> list[Kernel] | None:
    """Return a cuBLASLt call with the copies before and after it, or None if the nodes are not for the library.

    The nodes are a product, and perhaps its addition to another matrix. No gate can stop the library, so it writes in
    place only to temporary memory, where a launch that should not have run does no harm.
    """
    product, *following = nodes
    if len(following) > 1 or not isinstance(product, Contraction):
        return None
    addends = [read for node in following for read in node.reads if read.value is not product.write.value]
    if following and (following[0].op.type != "Add" or len(addends) != 1 or not addends[0].in_memory):
        return None
    arranged = [for_library(replace(product, writes=[side]), target) for side in (nodes[-1].write, *addends)]
    matrices = [found for found in arranged if found]
    if len(matrices) < len(arranged) or any(found[:2] != matrices[0][:2] for found in matrices):
        return None

    given_left, given_right, given_result = matrices[0]
    dtype = workshop.product_type([given_left, given_right], given_result)
    result_type = dtype if given_result.value.dtype == dtype else widened(dtype)
    left, right = (_prepared(workshop, matrix, dtype) for matrix in (given_left, given_right))
    added = [_prepared(workshop, found.result, result_type) for found in matrices[1:]]
    result = _prepared(workshop, given_result, result_type, is_usable=writes_temporary)

    def copies(*pairs: tuple[Access, Access]) -> list[Kernel]:
        changed = ((old, new) for old, new in pairs if old != new)
        return [FusedGrid(workshop, [Map(product.op, [old], [new], COPY)], [new]).build() for old, new in changed]

    # Our own kernel stands by, and is compiled only if the library has no algorithm for this card.
    shape = (*result.shape, left.shape[2])
    operands = [left.arrange(shape, [0, 1, None, 2]), right.arrange(shape, [0, None, 2, 1])]
    term = result._replace(value=Value("product", widened(dtype))) if added else result
    own_nodes = [Contraction(product.op, operands, [term])]
    addition = [replace(node, reads=[term, *added], writes=[result]) for node in following]
    own = TiledProduct(workshop, [*own_nodes, *addition], [result], dtype).build()

    workspace = Access(workshop.scratch_value(UINT8, WORKSPACE_BYTES), (), ())
    words = [word for matrix in (right, left, result, *added) for word in Layout.of(matrix)]
    pointers = [right, left, *(added or [result]), result, workspace, *own.pointers]
    given_added = (found.result for found in matrices[1:])
    before = copies((given_left, left), (given_right, right), *zip(given_added, added, strict=True))
    return [*before, own._replace(pointers=pointers, library_words=words), *copies((result, given_result))]


def _prepared(workshop: Workshop, matrix: Access, dtype: DType, is_usable: bool = True) -> Access:
    """Return the matrix if it has that type and its rows are aligned, and else a place in scratch memory that does."""
    inner, outer = (2, 1) if matrix.strides[2] == 1 else (1, 2)
    multiple = ROW_ALIGNMENT // dtype.itemsize
    has_aligned_rows = matrix.strides[outer] % multiple == matrix.strides[0] % multiple == 0
    if is_usable and matrix.value.dtype == dtype and has_aligned_rows and workshop.is_aligned(matrix, ROW_ALIGNMENT):
        return matrix
    leading = round_up(matrix.shape[inner], multiple)
    strides = {0: leading * matrix.shape[outer] * (matrix.shape[0] > 1), inner: 1, outer: leading}
    value = workshop.scratch_value(dtype, matrix.shape[0] * matrix.shape[outer] * leading)
    return Access(value, matrix.shape, tuple(strides[axis] for axis in range(3)))
