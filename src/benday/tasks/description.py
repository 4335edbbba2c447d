"""What a tuned model needs to be used on new files. It is kept in the model's metadata."""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.data.feeding import Feeder
from benday.data.images import ImageSettings
from benday.data.processors import Processing, from_timm, from_transformers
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


def _image_processing(document: Document) -> Processing:
    places = (
        ("processor_config.json", "image_processor"),
        ("preprocessor_config.json", None),
        ("config.json", "pretrained_cfg"),
    )
    for name, key in places:
        content = settings_in(path := document.companion(name))
        if given := content.get(key) if key else content:
            try:
                return (from_timm if key == "pretrained_cfg" else from_transformers)(given)
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
                raise InputError(
                    f"Benday does not understand these image settings of {str(path)!r}: {error}. Prepare the pixels "
                    "with the model's own processor and give a .npz file, or take those settings out."
                ) from error
    return from_transformers({})


def image_settings(document: Document, side: int | None) -> ImageSettings:
    try:
        return ImageSettings.of(document.inputs, _image_processing(document), side)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise InputError(f"The image settings beside the model are not understood ({error}). Mend them.") from error


def _tokenizer_file(document: Document, given: PathLike | None) -> Path:
    if is_on_hub(given):
        repository = Repository(str(given))
        file = PurePosixPath(repository.file, "" if repository.file.endswith(".json") else "tokenizer.json")
        repository.fetch_companions(file.parent)
        return repository.fetch(str(file))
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

    limit = fixed or _longest_text(document)
    if max_length and limit and (max_length > limit or (fixed and max_length != fixed)):
        raise InputError(f"The model takes {'exactly' if fixed else 'at most'} {limit} tokens. Change --max-length.")
    usual = stored.max_length if stored else usual
    length = fixed or max_length or min(usual, limit or usual)
    if stored and not tokenizer:
        return replace(stored, max_length=length)
    path = _tokenizer_file(document, tokenizer)
    beside = (path.with_name(name) for name in ("special_tokens_map.json", "tokenizer_config.json"))
    own = {key: value for each in beside if each.is_file() for key, value in settings_in(each).items() if value}
    settings = TextSettings(_read(path), length, stored.column if stored else None)
    return settings.following(own, settings_in(document.companion("config.json")))
