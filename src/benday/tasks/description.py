"""What a tuned model needs to be used on new files. It is kept in the model's metadata."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.data.feeding import Feeder
from benday.data.images import ImageSettings
from benday.data.tokens import TextSettings
from benday.formats.hub import Repository, is_on_hub
from benday.formats.onnx.document import Document
from benday.formats.onnx.records import read_record, trusting, write_record

KEY, VERSION = "benday.task", 1

POSITION_TABLE = re.compile(r"(position_embeddings?|embed_positions|wpe|pos_emb\w*|positions?)(\.weight)?$")


@dataclass
class Description:
    name: str | None = None  # of the task
    output: str = "logits"  # the tensor that is scored
    labels: list[str] = field(default_factory=list)  # the name of each class
    text: TextSettings | None = None
    image: ImageSettings | None = None
    columns: list[str] = field(default_factory=list)  # those of a table of numbers, in the model's order

    @staticmethod
    def of(document: Document) -> "Description":
        record = read_record(document, KEY, VERSION, {})
        with trusting(KEY):
            settings = {"text": TextSettings, "image": ImageSettings}
            return Description(
                **record | {key: kind(**record[key]) for key, kind in settings.items() if record.get(key)}
            )

    def store(self, document: Document) -> None:
        write_record(document, KEY, VERSION, asdict(self))


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise InputError(f"{str(path)!r} cannot be read: {error}. Check the file.") from error


def settings_in(path: Path | None) -> dict[str, Any]:
    """A JSON file of the kind that lies beside a model."""
    try:
        return dict(json.loads(_read(path))) if path else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{str(path)!r} is not a JSON object: {error}. Mend or remove it.") from error


def image_settings(document: Document, side: int | None) -> ImageSettings:
    path = document.companion("preprocessor_config.json")
    given = settings_in(path) or settings_in(path := document.companion("config.json")).get("pretrained_cfg", {})
    try:
        return ImageSettings.of(document.inputs, given, side)
    except (ValueError, TypeError, LookupError, ArithmeticError) as error:
        raise InputError(f"The image settings in {str(path)!r} are not understood ({error!r}). Mend them.") from error


def _tokenizer_file(document: Document, given: PathLike | None) -> Path:
    if is_on_hub(given):
        repository = Repository(str(given))
        is_file = repository.file.endswith(".json")
        return repository.fetch(repository.file if is_file else str(PurePosixPath(repository.file, "tokenizer.json")))
    if given:
        return Path(given, "tokenizer.json") if Path(given).is_dir() else Path(given)
    if found := document.companion("tokenizer.json"):
        return found
    raise InputError(
        "Text needs a tokenizer. Put tokenizer.json beside the model, or give --tokenizer hf://OWNER/REPO."
    )


def _longest_text(document: Document) -> int | None:
    """The most tokens that the model has positions for, if anything says."""
    limits = [settings_in(document.companion("tokenizer_config.json")).get("model_max_length")]
    for name, role in document.roles.items():
        if document.arrays[name].ndim == 2 and any(map(POSITION_TABLE.search, (name, *role.aliases))):
            rows = max(document.arrays[name].shape) if 1 in document.arrays[name].shape else len(document.arrays[name])
            limits.append(rows - 2 if rows % 32 == 2 and rows > 2 else rows)  # RoBERTa and BART keep two in reserve
    return min((int(each) for each in limits if isinstance(each, int | float)), default=None)


def text_settings(
    document: Document, stored: TextSettings | None, tokenizer: PathLike | None, max_length: int | None, usual: int
) -> TextSettings:
    """The arguments win over what an earlier tuning stored, and that over the files beside the model."""
    fixed = Feeder(document.inputs).fixed_length
    content = stored.tokenizer if stored and not tokenizer else _read(_tokenizer_file(document, tokenizer))
    limit = fixed or _longest_text(document)
    if max_length and limit and (max_length > limit or (fixed and max_length != fixed)):
        raise InputError(f"The model takes {'exactly' if fixed else 'at most'} {limit} tokens. Change --max-length.")
    usual = stored.max_length if stored else usual
    return TextSettings(content, fixed or max_length or min(usual, limit or usual), stored.column if stored else None)
