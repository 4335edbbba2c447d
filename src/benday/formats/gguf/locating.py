"""Which files make up a GGUF model."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import PurePosixPath

MAGIC = b"GGUF"
SUFFIX = ".gguf"
#: How llama-gguf-split names the parts of a model.
PART_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)


def has_gguf_name(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def begins_as_gguf(path: str) -> bool:
    """Return whether a local file is GGUF by its contents. Ollama keeps its models under names with no suffix."""
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    return False


def part_names(name: str) -> list[str]:
    """Return the names of all the parts of the model that the file `name` belongs to, in order."""
    found = PART_NAME.fullmatch(name)
    if not found or not int(found["count"]):
        return [name]
    numbers = range(1, int(found["count"]) + 1)
    return [f"{found['stem']}-{number:05}-of-{found['count']}{found['suffix']}" for number in numbers]


def gguf_models(names: Iterable[str]) -> list[str]:
    """Return one name for each GGUF model among those files. A vision projector or an importance matrix is no model."""
    first_parts = {part_names(name)[0] for name in names if has_gguf_name(name)}
    return sorted(name for name in first_parts if not re.search(r"mmproj|imatrix\.gguf$", PurePosixPath(name).name))
