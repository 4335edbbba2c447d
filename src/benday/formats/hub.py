"""Files on the Hugging Face hub, named `hf://OWNER/REPO[/FILE]`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from benday.base.errors import Error, InputError, ModelError, suggest
from benday.base.extras import import_extra

SCHEME = "hf://"
#: They say how a model's inputs are made.
COMPANIONS = ("tokenizer.json", "tokenizer_config.json", "preprocessor_config.json", "config.json")
USUAL_NAMES = ("onnx/model.onnx", "model.onnx", "onnx/decoder_model.onnx", "decoder_model.onnx")
DERIVED = re.compile(r"[._-](quant\w*|q\d\w*|q?u?int\d\w*|b?fp?16|bnb4|O\d)\.onnx$")


def is_on_hub(source: object) -> bool:
    return isinstance(source, str) and source.startswith(SCHEME)


class Repository:
    def __init__(self, address: str) -> None:
        parts = address.removeprefix(SCHEME).strip("/").split("/")
        if len(parts) < 2 or {"", ".."}.intersection(parts):
            raise InputError(f"{address!r} is not a hub address. Write it as hf://OWNER/REPO or hf://OWNER/REPO/FILE.")
        self.address, self.name, self.file = address, "/".join(parts[:2]), "/".join(parts[2:])
        self._hub: Any = import_extra("huggingface_hub", "hub", f"Loading {address}")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:  # the client raises its own errors and those of its HTTP library
            raise ModelError(
                f"{self.address} cannot be fetched: {' '.join(str(error).split())[:300]} Check the name and the "
                "connection; a private or gated model needs `hf auth login`."
            ) from error

    @cached_property
    def files(self) -> list[str]:
        """With no connection, those that earlier runs have fetched."""
        with self._explaining():
            try:
                return list(self._hub.list_repo_files(self.name))
            except Exception:
                cached = [
                    self._hub.try_to_load_from_cache(self.name, each)
                    for each in (*COMPANIONS, *USUAL_NAMES, self.file)
                    if each
                ]
                if not (found := next((Path(each) for each in cached if isinstance(each, str)), None)):
                    raise
        root = next(each for each in found.parents if each.parent.name == "snapshots")
        return [each.relative_to(root).as_posix() for each in root.rglob("*") if each.is_file()]

    def fetch(self, file: str) -> Path:
        if file not in self.files:
            raise ModelError(f"{SCHEME}{self.name} has no file {file!r}. {suggest(file, self.files)}")
        with self._explaining():
            return Path(self._hub.hf_hub_download(self.name, file))

    def fetch_companions(self, folder: PurePosixPath) -> None:
        for file in (str(each / name) for each in (folder, PurePosixPath()) for name in COMPANIONS):
            if file in self.files:
                self.fetch(file)

    def model_file(self) -> str:
        """The file that the address names, or else the float model."""
        if self.file:
            return self.file
        models = [each for each in self.files if each.endswith(".onnx")]
        plain = [each for each in models if not DERIVED.search(each)]
        has_encoder = any("encoder_model" in each for each in plain)  # then the decoder is only half of the model
        usual = [each for each in USUAL_NAMES if each in plain and not (has_encoder and "decoder" in each)]
        if usual or len(plain) == 1:
            return (usual or plain)[0]
        if not models:
            raise ModelError(f"{self.address} has no ONNX file. Export one, or choose a repository that has.")
        raise ModelError(
            f"{self.address} has {', '.join(plain or models)}. Name one, as in {self.address}/{(plain or models)[0]}."
        )
