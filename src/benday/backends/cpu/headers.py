"""Which files of native/ a file of generated kernels needs."""

from collections.abc import Iterable

#: How the names of the functions in gguf_blocks.h begin.
GGUF_DECODER = "decode_gguf_"


def headers_for(sources: Iterable[str]) -> list[str]:
    """Return the headers for kernels with those sources. GGUF's decoders are included only where they are used."""
    reads_gguf = any(GGUF_DECODER in source for source in sources)
    return ["scalar.h", "gguf_blocks.h"] if reads_gguf else ["scalar.h"]


def prelude_for(sources: Iterable[str]) -> str:
    """Return the lines that come before those kernels in their file."""
    return "".join(f'#include "{header}"\n' for header in headers_for(sources))
