"""Which files of native/ a file of generated kernels needs."""

from collections.abc import Iterable, Sequence

from benday.backends.codegen.syntax import Do, Index

#: How the names of the functions in some headers begin.
GGUF_DECODER = "decode_gguf_"
INT8_GGUF_PRODUCT = "multiply_int8_gguf_"
INT8_BLOCK_PRODUCT = "multiply_int8_blocks_"
CACHED_ATTENTION = "attend_to_cache_of_"
DELTA_RULE = "gated_delta_rule"
BLAS_PRODUCT = "multiply_by_blas"
#: The headers that are included only where one of their functions is called.
OPTIONAL_HEADERS = {
    GGUF_DECODER: "gguf_blocks.h",
    INT8_GGUF_PRODUCT: "int8_gguf.h",
    INT8_BLOCK_PRODUCT: "int8_blocks.h",
    CACHED_ATTENTION: "cached_attention.h",
    DELTA_RULE: "delta_rule.h",
    BLAS_PRODUCT: "blas.h",
}


def call_of(function: str, arguments: Sequence[Index]) -> Do:
    """Return the statement that calls a function of these headers."""
    return Do(f"{function}({', '.join(['{}'] * len(arguments))})", arguments)


def headers_for(sources: Iterable[str]) -> list[str]:
    """Return the headers for kernels with those sources."""
    text = "".join(sources)
    return ["scalar.h", *(header for prefix, header in OPTIONAL_HEADERS.items() if prefix in text)]


def prelude_for(sources: Iterable[str]) -> str:
    """Return the lines that come before those kernels in their file."""
    return "".join(f'#include "{header}"\n' for header in headers_for(sources))
