"""`benday cache`"""

import os
from typing import Annotated

import typer

from benday.backends.cache import current_cache
from benday.base.errors import ToolchainError
from benday.base.sizes import format_bytes
from benday.cli import options, terminal


def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Remove everything in it. Running jobs go on.")] = False,
    as_json: options.Json = False,
) -> None:
    """Show where the build cache is, and its size."""
    found = current_cache()
    if clear:
        found.trim(0)
    size = found.size()
    if clear and size and not os.access(found.folder, os.W_OK):
        raise ToolchainError(f"The build cache in {str(found.folder)!r} cannot be written to. Check its permissions.")
    if as_json:
        terminal.print_json({"folder": str(found.folder), "bytes": size, "limit_bytes": found.limit})
    else:
        terminal.print_text(f"{found.folder}: {format_bytes(size)} of at most {format_bytes(found.limit)}")
