"""How a model's texts and images are prepared, from its own files and the user's arguments."""

import re
from dataclasses import replace

from benday.base.errors import InputError
from benday.base.files import PathLike
from benday.data.feeding import Feeder
from benday.data.images import ImageSettings
from benday.data.processors import Processing, from_timm, from_transformers
from benday.data.tokens import TextSettings
from benday.data.vocabularies import lowering_case
from benday.formats.onnx.document import Document
from benday.models.pretrained.sentences import TRANSFORMER_SETTINGS
from benday.tasks.companions import settings_beside, tokenizer_files, tokenizer_in

POSITION_TABLE = re.compile(r"(position_embeddings?|embed_positions|wpe|pos_emb\w*|positions?)(\.weight)?$")
NO_LIMIT = 2**62  # transformers writes 1e30 for a tokenizer that has none


def _image_processing(document: Document) -> Processing:
    places = (
        ("processor_config.json", "image_processor"),
        ("preprocessor_config.json", None),
        ("config.json", "pretrained_cfg"),
    )
    for name, key in places:
        content = settings_beside(document, name)
        if "architecture" in content:  # timm's older configs have those settings at the top
            content = {"pretrained_cfg": content} | content
        if given := content.get(key) if key else content:
            try:
                return (from_timm if key == "pretrained_cfg" else from_transformers)(given)
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
                raise InputError(
                    f"Benday does not understand these image settings of the model's {name}: {error}. Prepare the "
                    "pixels with the model's own processor and give a .npz file, or take those settings out."
                ) from error
    return from_transformers({"size": document.pretrained and document.pretrained.config.get("image_size")})


def image_settings(document: Document, side: int | None) -> ImageSettings:
    try:
        return ImageSettings.of(document.inputs, _image_processing(document), side)
    except (ValueError, TypeError, ArithmeticError) as error:
        raise InputError(f"The image settings beside the model are not understood ({error}). Mend them.") from error


def longest_text(document: Document) -> int | None:
    """The most tokens that the model has positions for, if anything says."""
    own_limit = settings_beside(document, "tokenizer_config.json").get("model_max_length")
    feeding = document.pretrained.feeding if document.pretrained else {}
    if own_limit == feeding.get("max_length"):  # it only says where the last tuning cut its texts
        own_limit = feeding.get("model_max_length", own_limit)
    limits = [own_limit]
    limits += [document.pretrained and document.pretrained.longest]
    for name, role in () if document.pretrained else document.roles.items():
        if document.arrays[name].ndim == 2 and any(map(POSITION_TABLE.search, (name, *role.aliases))):
            rows = max(document.arrays[name].shape) if 1 in document.arrays[name].shape else len(document.arrays[name])
            limits.append(rows - 2 if rows % 32 == 2 and rows > 2 else rows)  # RoBERTa and BART keep two in reserve
    return min((int(each) for each in limits if isinstance(each, int | float) and 1 <= each < NO_LIMIT), default=None)


def tuned_columns(document: Document, stored: TextSettings | None) -> list[str] | None:
    """The one column of text, or the two, that the model was tuned on. None if it was not tuned on text."""
    own = vars(stored) if stored else document.pretrained.feeding if document.pretrained else {}
    return list(filter(None, map(own.get, ("column", "second_column")))) if "max_length" in own else None


def text_settings(
    document: Document, stored: TextSettings | None, tokenizer: PathLike | None, max_length: int | None, usual: int
) -> TextSettings:
    """The arguments win over what an earlier tuning stored, and that over the files beside the model."""
    fixed = Feeder(document.inputs).fixed_length

    limit = fixed or longest_text(document)
    if max_length and limit and (max_length > limit or (fixed and max_length != fixed)):
        raise InputError(f"The model takes {'exactly' if fixed else 'at most'} {limit} tokens. Change --max-length.")
    feeding = document.pretrained.feeding if document.pretrained else {}
    of_sentences = settings_beside(document, TRANSFORMER_SETTINGS)
    # Newer versions of sentence-transformers keep the length with the tokenizer.
    sentence_length = of_sentences.get("max_seq_length") or (limit if of_sentences else None)
    if sentence_length is not None and (not isinstance(sentence_length, int) or sentence_length < 1):
        raise InputError(f"{TRANSFORMER_SETTINGS} has max_seq_length = {sentence_length!r:.50}. Give a whole number.")
    usual = stored.max_length if stored else feeding.get("max_length") or sentence_length or usual
    length = fixed or max_length or min(usual, limit or usual)
    if stored and not tokenizer:
        return replace(stored, max_length=length)
    config = settings_beside(document, "config.json")
    description, own = tokenizer_in(tokenizer_files(document, tokenizer), config)
    description = lowering_case(description) if of_sentences.get("do_lower_case") else description
    return TextSettings(description, length, *tuned_columns(document, stored) or ()).following(own, config)
