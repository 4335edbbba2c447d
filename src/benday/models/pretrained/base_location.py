"""How an adapter's folder names a base that is a local folder or file. It is shared, so it has no absolute path."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from benday.base.errors import ModelError
from benday.base.files import PathLike, real_path
from benday.formats.gguf.locating import begins_as_gguf, has_gguf_name
from benday.formats.hub import SCHEME, is_on_hub
from benday.formats.model_folder import ADAPTER_CONFIG, CONFIG, ModelFolder

REPOSITORY_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class BaseLocation(NamedTuple):
    """Where an adapter's local base lies, with no absolute path in it."""

    name: str  # for PEFT, which starts from the working folder
    path: str  # for Benday: from the adapter's folder, or from "~"


def locate_base(base: Path, adapter: PathLike) -> BaseLocation:
    """Name `base` by as few of the folders above it as possible."""
    adapter, home, working = real_path(adapter), real_path(os.path.expanduser("~")), Path.cwd()
    spellings = [real_path(base)] if ".." in base.parts else [base, real_path(base)]
    from_adapter, from_working = [], []
    for spelling in spellings:
        is_in_home = spelling.is_relative_to(home) and home != home.parent
        if is_in_home and not adapter.is_relative_to(home):
            from_adapter.append(Path("~", spelling.relative_to(home)))
        else:
            with suppress(ValueError):  # on Windows, no relative path leads to another drive
                from_adapter.append(Path(os.path.relpath(spelling, adapter)))
        shows_no_user = working.is_relative_to(home) if is_in_home else working != working.parent
        if spelling.is_relative_to(working) and shows_no_user:
            from_working.append(spelling.relative_to(working))
    path = min(from_adapter, key=lambda path: sum(part != ".." for part in path.parts), default=Path("..", base.name))
    # With "./", no library takes a missing folder for a repository of that name.
    if from_working:
        return BaseLocation(f"./{from_working[0].as_posix()}", path.as_posix())
    is_beside = path.parent == Path("..")
    return BaseLocation(path.as_posix() if is_beside else f"./{base.name}", path.as_posix())


def find_base(adapter: ModelFolder, settings: Mapping[str, Any], notes: Mapping[str, Any]) -> ModelFolder:
    """Return the base of the adapter with those settings and that manifest."""
    name, folder = str(settings.get("base_model_name_or_path") or ""), adapter.path(ADAPTER_CONFIG).parent
    places = [name, os.path.join(folder, name)] if name else []
    recorded = notes.get("base_location", {})
    if name and recorded.get("name") == name:  # otherwise the user has named another base
        place = os.path.join(folder, os.path.expanduser(str(recorded.get("path"))))
        if os.path.isfile(os.path.join(place, CONFIG)) or begins_as_gguf(place):
            return ModelFolder(place)
    for place in places:
        if os.path.isdir(place) or begins_as_gguf(place):
            return ModelFolder(place)
    if is_on_hub(name):
        return ModelFolder(name)
    if has_gguf_name(name):
        raise ModelError(
            f"The adapter's base is the file {name!r}, which is not there. Set base_model_name_or_path in its "
            f"{ADAPTER_CONFIG} to where that is now."
        )
    if not REPOSITORY_NAME.fullmatch(name):
        raise ModelError(
            f"The adapter's base is {name!r}, which is neither a folder nor a repository. Set base_model_name_or_path "
            f"in its {ADAPTER_CONFIG}."
        )
    revision = settings.get("revision")
    return ModelFolder(SCHEME + name + (f"@{revision}" if revision else ""), may_lack_owner=True)
