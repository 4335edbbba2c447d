"""`benday cache`"""

import os
from typing import Annotated

import typer

from benday.backends.cache import current_cache
from benday.base.errors import ToolchainError
from benday.base.sizes import format_bytes
from benday.cli import options, terminal
from benday.data.caching import token_cache
from benday.models import quantized_cache


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove everything in it. Running jobs go on.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show where compiled kernels, tokenized data and quantized weights are kept, and their size."""
    found, data, weights = current_cache(), token_cache.CACHE, quantized_cache.CACHE
    if clear:
        for part in (found, data, weights):
            part.trim(0)
    size = found.size()
    if clear and size and not os.access(found.folder, os.W_OK):
        raise ToolchainError(f"The build cache in {str(found.folder)!r} cannot be written to. Check its permissions.")
    if as_json:
        terminal.print_json(
            {"folder": str(found.folder), "bytes": size, "limit_bytes": found.limit}
            | {"data_bytes": data.size(), "data_limit_bytes": data.limit}
            | {"weight_bytes": weights.size(), "weight_limit_bytes": weights.limit}
        )
    else:
        terminal.print_text(f"{found.folder}: {format_bytes(size)} of at most {format_bytes(found.limit)}")
        for subject, files in (("Tokenized data takes", data), ("Quantized weights take", weights)):
            terminal.print_text(f"{subject} {format_bytes(files.size())} more, of at most {format_bytes(files.limit)}.")
