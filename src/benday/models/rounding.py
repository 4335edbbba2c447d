"""Weights in a narrower float type, for a file."""

import numpy as np

from benday.base.errors import NonFiniteError
from benday.base.options import option
from benday.ir.types import BFLOAT16, FLOAT16, FLOAT32, Array, DType

#: The values of `dtype` that every format but GGUF has, with the default first.
FLOAT_TYPES: dict[str, DType] = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}
LARGEST: dict[DType, float] = {FLOAT16: 65504.0, BFLOAT16: (2 - 2**-7) * 2.0**127}


def require_in_range(name: str, weight: Array, dtype: DType) -> None:
    """Refuse a weight with a finite value that would be infinite in that type."""
    if weight.dtype == dtype or dtype not in LARGEST:
        return
    limit, rows = LARGEST[dtype], np.atleast_1d(weight)
    for part in np.array_split(rows, max(min(len(rows), weight.size >> 20), 1)):
        sizes = np.abs(part.astype(FLOAT32, copy=False))
        if np.any((sizes > limit) & (sizes < np.inf)):
            raise NonFiniteError(
                f"The weight {name!r} has values beyond {limit:.5g}, the range of {dtype}. Give "
                f"{option('dtype', 'bfloat16' if dtype == FLOAT16 else 'float32')}."
            )


def rounded(name: str, weight: Array, dtype: DType) -> Array:
    """Return the weight in that type, or refuse one that it cannot hold."""
    require_in_range(name, weight, dtype)
    return weight.astype(dtype, copy=False)
