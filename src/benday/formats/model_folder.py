"""A pretrained model's folder, here or on the hub. A file is fetched when it is first asked for."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from benday.base.errors import ModelError
from benday.base.folders import MANIFEST, file_digest
from benday.formats.gguf.locating import begins_as_gguf, gguf_models, has_gguf_name
from benday.formats.hub import Repository, is_on_hub
from benday.formats.safetensors import read_tensors
from benday.formats.settings_files import parse_settings, read_small_file
from benday.ir.types import Array

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "adapter_model.bin")
#: A path that ends in one of these names a pretrained model, and stands for its folder.
ENDINGS = (".safetensors", ".safetensors.index.json", CONFIG)
EDITABLE = (".json", ".jinja", ".txt")


class ModelFolder:
    """Reads the files of a pretrained model, from a local folder or from a repository on the hub."""

    def __init__(self, source: str, may_lack_owner: bool = False) -> None:
        self.source = source
        self.repository = Repository(source, may_lack_owner) if is_on_hub(source) else None
        place = PurePosixPath(self.repository.file) if self.repository else Path(source).absolute()
        #: Whether `named_file` is a GGUF file, which holds the whole model by itself.
        self.is_gguf = begins_as_gguf(source) or (has_gguf_name(place.name) and not os.path.isdir(source))
        self.named_file = place.name if self.is_gguf or place.name.endswith(ENDINGS) else None
        self._place = place.parent if self.named_file else place

    @property
    def is_root(self) -> bool:
        """Whether the folder is the root of a repository on the hub."""
        return bool(self.repository and not self._place.parts)

    def has(self, name: str) -> bool:
        if "\0" in name or PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:  # both separators
            raise ModelError(f"{self.source!r} names the file {name!r}, which is outside its folder. Fix that.")
        path = self._place / name
        return str(path) in self.repository.files if self.repository else os.path.isfile(path)

    def names_in(self, inner: str) -> list[str]:
        """Return the relative paths of the files in the subfolder `inner`."""
        paths = map(PurePosixPath, self.repository.files) if self.repository else Path(self._place, inner).glob("*")
        names = (f"{inner}/{path.name}" for path in paths if path.parent == self._place / inner)
        return sorted(filter(self.has, names))

    def only_gguf(self) -> "ModelFolder | None":
        """Return the folder's GGUF model, or None if it has none. If it has several, list them in an error."""
        if self.repository:
            paths = map(PurePosixPath, self.repository.files)
            names = gguf_models(str(path.relative_to(self._place)) for path in paths if self._place in path.parents)
        else:
            names = gguf_models(path.name for path in Path(self._place).glob("*") if path.is_file())
        if not names:
            return None
        sources = [f"{self.source.rstrip('/')}/{name}" for name in names]
        if len(names) > 1:
            example = next((source for source in sources if "q8_0" in source.lower()), sources[0])
            raise ModelError(f"{self.source!r} has the GGUF files {', '.join(names)}. Name one, as in {example}.")
        return ModelFolder(sources[0])

    def path(self, name: str) -> Path:
        if self.is_gguf and not self.has(name) and not self.repository:
            raise ModelError(f"There is no file {str(self._place / name)!r}. Check the path, or download it.")
        if not self.has(name) and not self.repository:
            raise ModelError(f"{str(self._place)!r} has no file {name!r}. Put the model's own there.")
        return self.repository.fetch(str(self._place / name)) if self.repository else Path(self._place, name)

    def content(self, name: str) -> bytes:
        return read_small_file(self.path(name))

    def require_as_written(self, digests: Mapping[str, str]) -> None:
        """Refuse a folder whose files have been lost or damaged since Benday recorded their digests.

        Its settings and templates may be edited. An unfinished copy of one is empty, or is filled up with zeros.
        """
        remedy = f"Copy or download the folder again. If that change was meant, take the file's line out of {MANIFEST}."
        for name, digest in digests.items():
            if not self.has(name):
                if self.repository and self.repository.is_unreachable:
                    continue
                raise ModelError(f"{self.source!r} lacks {name!r}, which Benday wrote there. {remedy}")
            if name.endswith(EDITABLE):
                content = self.content(name)
                if content and b"\0" not in content:
                    continue
            try:
                is_same = file_digest(self.path(name)) == digest
            except OSError as error:
                raise ModelError(f"{name!r} of {self.source!r} cannot be read: {error.strerror}. Check it.") from error
            if not is_same:
                raise ModelError(f"{name!r} of {self.source!r} has changed since Benday wrote it. {remedy}")

    def settings(self, name: str) -> Any:
        return parse_settings(self.content(name), str(self.path(name)))

    @property
    def is_adapter(self) -> bool:
        return self.has(ADAPTER_CONFIG) and self.named_file in (None, ADAPTER_CONFIG, ADAPTER_WEIGHTS)

    @property
    def has_weights(self) -> bool:
        return any(map(self.has, (WEIGHTS, INDEX, ADAPTER_WEIGHTS)))

    def refuse_pickles(self) -> None:
        for name in filter(self.has, PICKLES):
            raise ModelError(
                f"{self.source!r} has its weights only in {name}. That is a pickle, which can run code, so Benday "
                "never opens it. Save them as safetensors, as save_pretrained does."
            )

    def weights(self) -> dict[str, Array]:
        named = None if self.named_file == CONFIG else self.named_file
        name = named or (INDEX if self.has(INDEX) and not self.has(WEIGHTS) else WEIGHTS)
        if not self.has(name):
            self.refuse_pickles()
        if not name.endswith(".json"):
            return read_tensors(self.path(name))
        places = self.settings(name).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(place, str) for place in places.values()):
            raise ModelError(f"{name!r} of {self.source!r} has no weight_map. Download it again.")
        shards = {place: read_tensors(self.path(place)) for place in sorted(set(places.values()))}
        return {weight: shards[place][weight] for weight, place in places.items() if weight in shards[place]}


def find_checkpoint(source: object, can_build: Callable[[ModelFolder], bool]) -> ModelFolder | None:
    """Return the folder that `source` names, or None if it is to be read as ONNX.

    A repository that has both stands for its ONNX file only if Benday cannot build its pretrained model.
    """
    if not isinstance(source, str | os.PathLike) or str(source).endswith(".onnx"):
        return None
    folder = ModelFolder(os.fsdecode(source))
    if folder.named_file:
        return folder
    has_onnx = folder.repository.has_model_file() if folder.repository else not os.path.isdir(source)
    if folder.has_weights and (not has_onnx or can_build(folder)):
        return folder
    listed = folder.repository.files if folder.repository else []
    if not has_onnx and not any(name.endswith(".onnx") for name in listed):
        if gguf_file := folder.only_gguf():
            return gguf_file
        folder.refuse_pickles()
    if not has_onnx and not folder.repository:
        raise ModelError(
            f"The folder {folder.source!r} has no {WEIGHTS}. Name an ONNX or GGUF file, or a pretrained model's folder."
        )
    return None
