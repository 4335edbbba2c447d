"""Where a conversation's images come from. An error's subject is the cell that gives them.

A message's text has the character `IMAGE` in the place of each, and the images themselves are listed beside it.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname, urlopen

from benday.base.errors import InputError
from benday.data.processors.media_files import extracted, file_at
from benday.data.tables.table import FileCell, cell_of

IMAGE_PARTS = ("image", "image_url", "input_image")
#: Under which keys a part, or an object inside it, may give its image. The first that it has counts.
SOURCE_KEYS = ("bytes", "image", "image_url", "path", "url", "base64")


def is_image_part(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    return part["type"] in IMAGE_PARTS if part.get("type") else bool(part.get("image")) and not part.get("text")


def source_of(given: Any) -> Any:
    """Return the path, the address or the contents that a part or a column's entry gives, or None if it has none."""
    while isinstance(given, Mapping):
        key = next((key for key in SOURCE_KEYS if given.get(key) is not None), None)
        given = f"data:;base64,{given[key]}" if key == "base64" else given[key] if key else None
    return given


def image_file(source: Any, folders: Sequence[Path], files: Mapping[str, bytes]) -> Path:
    """Return the file of an image. A relative path starts at the first of the `folders` that has it.

    `files` are those inside the row, by the texts that stand for them.
    """
    if not isinstance(source, str):
        source = cell_of(source)
    if isinstance(source, FileCell):
        return extracted(source.content)
    if source in files:
        return extracted(files[source])
    if source.startswith("data:"):
        return extracted(_decoded(source))
    if re.match(r"(?i)https?://", source):
        raise InputError(f"names the image {source!r:.200}, and Benday downloads none. Save it, and give its path")
    path = url2pathname(urlparse(source).path) if source.startswith("file://") else source
    if found := next(filter(None, (file_at(folder, path) for folder in folders)), None):
        return found
    start = str(folders[0].absolute())
    raise InputError(f"names the image {source!r:.200}, which is no file. Give its path from {start!r}")


def _decoded(address: str) -> bytes:
    """Return the contents of a `data:` URL."""
    try:
        with urlopen(address) as response:
            return bytes(response.read())
    except ValueError as error:
        raise InputError(f"has a data: URL that cannot be read ({error}). Encode the image in base64") from error
