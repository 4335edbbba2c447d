"""Recognizes what users often name in the place of a model, and tells them what to do."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from benday.base.errors import ModelError
from benday.formats.file_names import MODEL_SUFFIXES
from benday.formats.hub import is_on_hub

PYTORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pkl")
#: `torch.save` writes a zip archive, and wrote a bare pickle before that.
PYTORCH_SIGNATURES = (b"PK\x03\x04", b"\x80\x02")
MODEL_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@[\w./-]+)?")
HUB_PAGE = re.compile(r"(?:https?:/+)?(?:www\.)?(?:huggingface\.co|hf\.co)/([\w.-]+/[\w.-]+)")


def refuse_mistaken_source(source: object) -> None:
    """Raise if `source` is a model id without hf://, a file of `torch.save`, or a training checkpoint."""
    if not isinstance(source, str | os.PathLike):
        return
    name = os.fsdecode(source)
    if is_on_hub(name):
        if name.endswith(PYTORCH_SUFFIXES):
            raise _pytorch_file(name)
    elif not os.path.lexists(name):
        _refuse_model_id(name)
    elif os.path.isfile(name):
        if _is_from_pytorch(name):
            raise _pytorch_file(name)
        if _is_training_checkpoint(name):
            raise ModelError(
                f"{name!r} is a training checkpoint, which holds the state of a run and not a model. To finish that "
                f"run and write its model, repeat its `benday train` command with --checkpoint {name}. In Python, give "
                "the file to finetune(checkpoint=...) or to Trainer.restore."
            )


def _refuse_model_id(name: str) -> None:
    """Raise if a path that does not exist looks like the name of a model on the hub."""
    if page := HUB_PAGE.match(name):
        raise ModelError(f"{name!r} is a web page. For that model on the Hugging Face hub, write hf://{page[1]}.")
    if MODEL_ID.fullmatch(name) and not name.endswith((*MODEL_SUFFIXES, ".json")):
        address = f"hf://{name}" if "/" in name.partition("@")[0] else f"hf://OWNER/{name}"
        raise ModelError(
            f"There is no file or folder {name!r}. Check the path or, for a model on the Hugging Face hub, write "
            f"{address}."
        )


def _is_from_pytorch(path: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return Path(path).suffix.lower() in PYTORCH_SUFFIXES and file.read(4).startswith(PYTORCH_SIGNATURES)
    return False


def _pytorch_file(name: str) -> ModelError:
    return ModelError(
        f"{name!r} is a PyTorch file. That is a pickle, which can run code, so Benday never opens it. In PyTorch, "
        "write a transformers model with save_pretrained and give that folder, or export any other model with "
        "torch.onnx.export."
    )


def _is_training_checkpoint(path: str) -> bool:
    try:
        file: Any = safe_open(path, "numpy")
    except (SafetensorError, OSError, ValueError):
        return False
    return str((file.metadata() or {}).get("format")).startswith("benday.")
