"""The small files that come with a model, read with limits on their size and depth."""

import json
from pathlib import Path
from typing import Any

from benday.base.errors import ModelError
from benday.base.sizes import format_bytes

#: The largest tokenizers take a tenth of this.
MOST_BYTES = 256 << 20
#: Real settings nest a few levels. Deeper ones would overflow the stack of whatever copies or writes them.
MOST_DEPTH = 64


def read_small_file(path: Path) -> bytes:
    try:
        if (size := path.stat().st_size) > MOST_BYTES:
            raise ModelError(
                f"{str(path)!r} has {format_bytes(size)}, far more than any tokenizer or settings. Download it again."
            )
        return path.read_bytes()
    except OSError as error:
        raise ModelError(f"{str(path)!r} cannot be read: {error.strerror}. Check the file.") from error


def parse_settings(content: bytes, name: str) -> Any:
    """Return the JSON object in the file `name`, or the list in a modules.json."""
    remedy = "Fix it, or download it again."
    try:
        settings = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{name!r} is not JSON: {error}. {remedy}") from error
    if not isinstance(settings, list if name.endswith("modules.json") else dict):
        raise ModelError(f"{name!r} does not hold settings. {remedy}")
    if _is_too_deep(settings):
        raise ModelError(f"{name!r} is nested more than {MOST_DEPTH} levels deep. {remedy}")
    return settings


def _is_too_deep(settings: Any) -> bool:
    level = [settings]
    for _ in range(MOST_DEPTH):
        members = (container.values() if isinstance(container, dict) else container for container in level)
        level = [value for values in members for value in values if isinstance(value, dict | list)]
    return bool(level)


def json_bytes(settings: Any) -> bytes:
    return json.dumps(settings, indent=2).encode()
