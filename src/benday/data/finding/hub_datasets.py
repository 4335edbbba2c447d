"""Data sets on the Hugging Face hub, named `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""

import hashlib
import json
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from benday.base.errors import InputError
from benday.base.files import replacing
from benday.base.progress import activity, paused
from benday.data.caching.scratch import data_cache_folder

PREFIX = "hf://datasets/"
ADDRESS = re.compile(
    r"hf://datasets/(?P<name>[^/@]+/[^/@]+)(?:@(?P<revision>refs/(?:pr|convert)/[^/]+|[^/]+))?(?:/(?P<path>.*))?"
)


class HubDataset:
    """A data set's files at one commit. They are fetched on demand, into the hub client's own cache."""

    def __init__(self, address: str) -> None:
        found = ADDRESS.fullmatch(address)
        if not found or ".." in re.split("[/@]", unquote(address)):
            raise InputError(f"{address!r} is no data set's address. Write it as {PREFIX}OWNER/NAME[@REVISION][/PATH].")
        self._hub: Any = import_module("huggingface_hub")  # it is slow to import
        self.address, self.name, self.path = address, found["name"], (found["path"] or "").strip("/")
        #: The address without its path.
        self.root = address[: found.end("revision") if found["revision"] else found.end("name")]
        self._commit, self.files = self._listing(unquote(found["revision"] or "main"))

    def _listing(self, revision: str) -> tuple[str, list[str]]:
        """Return the revision's commit and its files. With no connection, they are as an earlier run found them."""
        key = hashlib.sha256(f"{self.name}@{revision}".encode()).hexdigest()[:32]
        remembered = data_cache_folder() / f"{key}.listing"
        try:
            with activity(f"Looking up {self.name}"):
                info = self._hub.HfApi().dataset_info(self.name, revision=revision)
        except Exception as error:  # the client raises its own errors and those of its HTTP library
            is_refusal = type(error).__name__ in ("RepositoryNotFoundError", "RevisionNotFoundError")
            with suppress(OSError, ValueError):
                if not is_refusal:
                    commit, files = json.loads(remembered.read_bytes())
                    return commit, files
            raise self._failure(error) from error
        listing = info.sha, [sibling.rfilename for sibling in info.siblings or ()]
        with suppress(OSError, InputError):
            remembered.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            with replacing(remembered) as file:
                file.write(json.dumps(listing).encode())
        return listing

    def _failure(self, error: Exception) -> InputError:
        if type(error).__name__ == "GatedRepoError":
            return InputError(
                f"The data set {self.name} is gated. Accept its terms on its page on the hub, and log in to the same "
                "account with `hf auth login`."
            )
        return InputError(
            f"{self.address} cannot be fetched: {' '.join(str(error).split())[:300]} Check the name and the "
            "connection; a private data set needs `hf auth login`."
        )

    def fetch(self, file: str) -> Path:
        try:
            with paused():  # the client draws its own bar
                return Path(self._hub.hf_hub_download(self.name, file, repo_type="dataset", revision=self._commit))
        except Exception as error:
            raise self._failure(error) from error
