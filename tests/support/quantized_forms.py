"""The ways in which files store a quantized matrix."""

import ml_dtypes
import numpy as np

from support.helpers import normal

RANDOM = np.random.default_rng(0)


def levels(dtype, *shape, low=0, high=256):
    return RANDOM.integers(low, high, shape).astype(dtype)


def scales(*shape):
    return RANDOM.uniform(0.01, 0.05, shape).astype(np.float32)


def dequantized(attributes, **constants):
    return f"w = DequantizeLinear {attributes} ({', '.join(constants)}) y = MatMul(h, w)", constants


def packed(bits, **zero):
    attributes = f"<K = 40, N = 6, bits = {bits}, block_size = 16>"
    constants = {"q": levels(np.uint8, 6, 3, 2 * bits), "s": scales(18), **zero}
    return f"y = com.microsoft.MatMulNBits {attributes} (h, {', '.join(constants)})", constants


FORMS = {
    "per tensor": dequantized("", q=levels(np.uint8, 40, 6), s=scales(), z=np.uint8(120)),
    "per column": dequantized("", q=levels(np.int8, 40, 6), s=scales(6), z=levels(np.int8, 6, high=9)),
    "int4 blocks": dequantized(
        "<axis = 0, block_size = 16>", q=levels(ml_dtypes.int4, 40, 6, low=-8, high=8), s=scales(3, 6)
    ),
    "float8": dequantized("", q=normal(40, 6).astype(ml_dtypes.float8_e4m3fn), s=scales()),
    "4 bits": packed(4),
    "4 bits with zero points": packed(4, z=levels(np.uint8, 12)),
    "8 bits with zero points": packed(8, z=levels(np.uint8, 18)),
    "4 bits with float zero points": packed(4, z=scales(18) * 200),
}
