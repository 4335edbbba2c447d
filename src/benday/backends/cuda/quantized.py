"""Describes a product's quantized operand to native/quantized.cuh, which decodes it on its way into a tile."""

from benday.backends.codegen.syntax import ZERO, Address, Expression, Index, Lambda, Statement, Variable
from benday.backends.codegen.writer import Loop
from benday.backends.cuda.writer import GridWriter, calculated
from benday.ir.encodings import BLOCK_SIZES
from benday.ir.nodes import Contraction, GgufProduct, NBitsProduct
from benday.ops.layers.quantized import DECODED_RUN


def decoding(writer: GridWriter, product: Contraction, offset: Variable, start: Expression) -> Lambda:
    """Return the function that decodes the run which begins at element `start + offset` of the matrix."""
    matrix, body = product.reads[1], list[Statement]()
    length = product.op.attributes["length"]
    loops = [Loop(matrix.footprint // length, {}), Loop(length, {})]
    row, column = writer.unravel(body, start + offset, loops).values()
    tables: list[Index] = [Address(writer.operand(table), ZERO) for table in product.tables]
    if isinstance(product, GgufProduct):
        encoding, size = product.encoding, BLOCK_SIZES[product.encoding.block_type]
        name = f"gguf_run<run_of_{encoding.block_type.lower()}, {size.elements // DECODED_RUN}, {size.bytes}>"
        numbers = encoding.row_bytes(length), encoding.interleaved_head_size
    else:
        assert isinstance(product, NBitsProduct)
        name = f"nbits_run<{product.bits}>"
        numbers = product.block.bit_length() - 1, product.tables[1].shape[-1] // loops[0].extent
    arguments = [row, column, *map(writer.argument, numbers), *tables]
    return Lambda([offset], body, calculated(f"{name}({', '.join(['{}'] * len(arguments))})", *arguments))
