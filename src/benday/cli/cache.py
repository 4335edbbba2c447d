"""`benday cache`"""

import os
from typing import Annotated

import typer

from benday.backends.cache import current_cache
from benday.base.errors import ToolchainError
from benday.base.sizes import format_bytes
from benday.cli import options, terminal
from benday.data.caching import token_cache


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove everything in it. Running jobs go on.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show where compiled kernels and tokenized data are kept, and their size."""
    found = current_cache()
    if clear:
        found.trim(0)
        token_cache.trim(0)
    size, data_size, data_limit = found.size(), token_cache.cached_bytes(), token_cache.cache_limit()
    if clear and size and not os.access(found.folder, os.W_OK):
        raise ToolchainError(f"The build cache in {str(found.folder)!r} cannot be written to. Check its permissions.")
    if as_json:
        of_data = {"data_bytes": data_size, "data_limit_bytes": data_limit}
        terminal.print_json({"folder": str(found.folder), "bytes": size, "limit_bytes": found.limit} | of_data)
    else:
        terminal.print_text(f"{found.folder}: {format_bytes(size)} of at most {format_bytes(found.limit)}")
        terminal.print_text(
            f"Tokenized data takes {format_bytes(data_size)} more, of at most {format_bytes(data_limit)}."
        )
