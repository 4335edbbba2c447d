"""Files on the Hugging Face hub, named `hf://OWNER/REPO[@REVISION][/PATH]`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cached_property
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

from benday.base.errors import Error, InputError, ModelError, suggest
from benday.base.progress import paused
from benday.formats.pretrained import VOCABULARIES

SCHEME = "hf://"
#: The files that say how a model's inputs are made, and how it generates text.
FILES_BESIDE = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "1_Pooling/config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
)
#: A tokenizer can be made of these.
VOCABULARY_FILES = (*VOCABULARIES, "added_tokens.json")
ADDRESS = re.compile(
    r"(?:models/)?(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<file>.+))?"
)
#: Adapters name their bases as people did, and the hub still knows "gpt2".
OLD_ADDRESS = re.compile(r"(?P<name>[^/@]+)(?:@(?P<revision>.+))?(?P<file>)")
USUAL_NAMES = ("onnx/model.onnx", "model.onnx", "onnx/decoder_model.onnx", "decoder_model.onnx")
DERIVED = re.compile(r"[._-](quant\w*|q\d\w*|q?u?int\d\w*|b?fp?16|bnb4|O\d)\.onnx$")


def is_on_hub(source: object) -> bool:
    return isinstance(source, str) and source.startswith(SCHEME)


def is_repository_name(base: str) -> bool:
    """Return whether a `Pretrained.base` is OWNER/REPO, and neither a local path nor the hf:// address of a file."""
    return not Path(base).is_absolute() and not is_on_hub(base)


class Repository:
    """A repository on the Hugging Face hub at one revision, whose files are fetched on demand."""

    def __init__(self, address: str, may_lack_owner: bool = False) -> None:
        path = address.removeprefix(SCHEME).strip("/")
        found = ADDRESS.fullmatch(path) or (may_lack_owner and OLD_ADDRESS.fullmatch(path))
        if not found or {"", ".."}.intersection(re.split("[/@]", unquote(path))):
            raise InputError(f"{address!r} is not a hub address. Write it as hf://OWNER/REPO[@REVISION][/PATH].")
        self.address, self.name, self.file = address, found["name"], found["file"] or ""
        self.revision = unquote(found["revision"] or "main")
        self._failure: Exception | None = None  # of the listing, after which only the cache is used
        self._hub: Any = import_module("huggingface_hub")  # it is slow to import

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:  # the client raises its own errors and those of its HTTP library
            if type(error).__name__ == "GatedRepoError":
                raise ModelError(
                    f"{self.name} is gated. Ask for access on its page on the hub, and accept its terms there. Once "
                    "that is granted, log in to the same account with `hf auth login`."
                ) from error
            raise ModelError(
                f"{self.address} cannot be fetched: {' '.join(str(error).split())[:300]} Check the name and the "
                "connection; a private model needs `hf auth login`."
            ) from error

    @cached_property
    def files(self) -> list[str]:
        """The names of the repository's files. With no connection, they are those that earlier runs have fetched."""
        with self._explaining():
            try:
                return list(self._hub.list_repo_files(self.name, revision=self.revision))
            except Exception as error:
                cached = Path(self._hub.constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
                reference = cached / "refs" / self.revision
                root = cached / "snapshots" / (reference.read_text().strip() if reference.is_file() else self.revision)
                if not (files := [path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()]):
                    raise
                self._failure = error
                return files

    @property
    def is_unreachable(self) -> bool:
        return bool(self.files and self._failure)

    def _lacking(self, subject: str, remedy: str) -> ModelError:
        if self._failure:
            reason = " ".join(str(self._failure).split())[:200]
            return ModelError(
                f"{self.address} cannot be reached ({reason}), and the cache has {subject} of it. Load it once with a "
                "connection."
            )
        return ModelError(f"{self.address} has {subject}. {remedy}")

    def fetch(self, file: str) -> Path:
        if file not in self.files:
            raise self._lacking(f"no file {file!r}", suggest(file, self.files))
        is_cached = isinstance(self._hub.try_to_load_from_cache(self.name, file, revision=self.revision), str)
        with self._explaining(), nullcontext() if is_cached else paused():  # a download has the client's own bar
            return Path(
                self._hub.hf_hub_download(self.name, file, revision=self.revision, local_files_only=bool(self._failure))
            )

    def fetch_files_beside(self, folder: PurePosixPath) -> None:
        places = (folder, *folder.parents)
        has_tokenizer = any(str(place / "tokenizer.json") in self.files for place in places)
        names = (*FILES_BESIDE, *(() if has_tokenizer else VOCABULARY_FILES))
        for file in (str(place / name) for place in places for name in names):
            if file in self.files:
                self.fetch(file)

    def has_model_file(self) -> bool:
        files = self.files
        try:
            return self.model_file() in files
        except ModelError:
            return False

    def model_file(self) -> str:
        """Return the file that the address names, or else the float ONNX model in that folder."""
        folder = self.file and f"{self.file}/"
        if self.file and not any(file.startswith(folder) for file in self.files):
            return self.file
        models = [
            file.removeprefix(folder) for file in self.files if file.startswith(folder) and file.endswith(".onnx")
        ]
        plain = [model for model in models if not DERIVED.search(model)]
        has_encoder = any("encoder_model" in model for model in plain)  # then the decoder is only half of the model
        usual = [name for name in USUAL_NAMES if name in plain and not (has_encoder and "decoder" in name)]
        if usual or len(plain) == 1:
            return folder + (usual or plain)[0]
        if not models:
            raise self._lacking("no ONNX file or model.safetensors", "Choose a repository that has one.")
        raise ModelError(
            f"{self.address} has {', '.join(plain or models)}. Name one, as in {self.address}/{(plain or models)[0]}."
        )
