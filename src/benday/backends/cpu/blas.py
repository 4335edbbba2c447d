"""Sends large plain products to a BLAS: on Apple silicon to Accelerate, which alone can use the chip's matrix unit."""

import ctypes
import os
import platform
import sys
from dataclasses import replace

from benday.backends.codegen.syntax import ZERO, Address, Do, Index, Procedure, Statement
from benday.backends.codegen.writer import Loop, Position, Writer
from benday.backends.cpu.headers import BLAS_PRODUCT
from benday.backends.cpu.product import LOW_PRECISION_FORMATS
from benday.base.errors import ToolchainError
from benday.ir.access import Access
from benday.ir.matrices import Matrices
from benday.ir.target import Target
from benday.ir.types import FLOAT32

ACCELERATE = "/System/Library/Frameworks/Accelerate.framework/Accelerate"
#: As in native/blas.h.
WIDENED_LINES = 512


def blas_library() -> str | None:
    """Return the library that BENDAY_BLAS names, by default Accelerate on Apple silicon, or None for no library."""
    is_apple_silicon = sys.platform == "darwin" and platform.machine() == "arm64"
    name = os.environ.get("BENDAY_BLAS") or (ACCELERATE if is_apple_silicon else "none")
    return None if name.lower() == "none" else name


def with_blas(target: Target) -> Target:
    """Return the target whose large float32 products go to the library. Smaller ones gain more from being fused."""
    return replace(target, library_types=(FLOAT32,), fewest_library_multiplies=1 << 24, shortest_library_side=64)


def sgemm_address() -> int:
    """Load the library, which then stays loaded, and return the address of its `cblas_sgemm`."""
    try:
        return ctypes.cast(ctypes.CDLL(blas_library()).cblas_sgemm, ctypes.c_void_p).value or 0
    except (OSError, AttributeError) as error:
        raise ToolchainError(
            f"The BLAS {blas_library()!r} cannot be used: {error}. Set BENDAY_BLAS to a library that has cblas_sgemm, "
            "or to none."
        ) from error


def blas_product(writer: Writer, matrices: Matrices) -> Procedure:
    """Build the kernel that calls the library. It is one task, since the library has threads of its own."""
    left, right, result = matrices
    batch = Loop(result.shape[0], {matrix: matrix.strides[0] for matrix in matrices})
    top, position, depth = list[Statement](), Position(), left.shape[2]
    body = writer.nest(top, [batch], position)

    def start_of(matrix: Access) -> Address:
        return Address(writer.operand(matrix), writer.offset(matrix, position))

    def lines_of(matrix: Access, line_axis: int, depth_axis: int) -> list[Index]:
        """Return the members of `struct lines`, and the scratch memory in which a 16-bit operand is widened."""
        format, count = LOW_PRECISION_FORMATS.get(matrix.value.dtype, 0), matrix.shape[line_axis]
        scratch = writer.scratch(FLOAT32, min(count, WIDENED_LINES) * depth if format else 0)
        numbers = format, count, matrix.strides[line_axis], matrix.strides[depth_axis]
        return [start_of(matrix), *map(writer.argument, numbers), Address(scratch, ZERO)]

    operand = "(struct lines){{{}, {}, {}, {}, {}}}, {}"
    arguments = [*lines_of(left, 1, 2), *lines_of(right, 2, 1), writer.argument(depth), start_of(result)]
    arguments.append(writer.argument(result.strides[1]))
    body.append(Do(f"{BLAS_PRODUCT}(worker, {operand}, {operand}, {{}}, {{}}, {{}})", arguments))
    return writer.finish(top)
