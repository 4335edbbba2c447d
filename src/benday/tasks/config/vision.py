"""How a vision-language model's images are prepared, from the files that came with it."""

from typing import Any

from benday.base.errors import InputError, ModelError
from benday.base.options import option
from benday.data.collation.image_tokens import ImageCatalog
from benday.data.processors.text import TextSettings
from benday.formats.pretrained import PROCESSOR_FILES, Pretrained
from benday.formats.settings_files import json_bytes
from benday.models.model import Model
from benday.models.pretrained.registry import trusting
from benday.models.pretrained.with_images import require_vision
from benday.models.pretrained.writing import source_of, with_files

#: Newer models have the image processor's settings inside the second file, under this key.
OWN_FILE, SHARED_FILE = PROCESSOR_FILES
KEY = "image_processor"


def _stored_settings(source: Pretrained) -> dict[str, Any]:
    with trusting(OWN_FILE):
        settings = dict(source.settings_in(SHARED_FILE).get(KEY) or source.settings_in(OWN_FILE))
    if not settings:
        raise ModelError(f"The model has no {OWN_FILE}, which says how its images are prepared. Put its own there.")
    return settings


def _settings(model: Model) -> dict[str, Any]:
    given = {key: value for key, value in _stored_settings(source_of(model)).items() if value is not None}
    return {**require_vision(model).processor_defaults, **given}


def with_image_size(model: Model, side: int | None) -> Model:
    """Return the model with a processor for images of about that size, which the tuned model then keeps."""
    if side is None:
        return model
    vision, source = require_vision(model), source_of(model)
    with trusting(OWN_FILE):
        changes = vision.for_image_size(_settings(model), side)
    if changes is None:
        if side != vision.tile_side:
            raise InputError(f"The model takes images of {vision.tile_side} pixels. Leave out {option('image_size')}.")
        return model
    files = {name: source.files[name] for name in PROCESSOR_FILES if name in source.files}
    settings, shared = _stored_settings(source) | changes, source.settings_in(SHARED_FILE)
    if shared.get(KEY):
        return with_files(model, files | {SHARED_FILE: json_bytes(shared | {KEY: settings})})
    return with_files(model, files | {OWN_FILE: json_bytes(settings)})


def new_catalog(model: Model, text: TextSettings) -> ImageCatalog:
    """Return a catalog for the model's images, which has none yet."""
    vision = require_vision(model)

    def spelled(token: int) -> str:
        if token not in text.loaded.added_tokens:
            raise ModelError(f"The tokenizer has no token {token} for images. Give the model's own tokenizer.")
        return text.loaded.added_tokens[token]

    with trusting(OWN_FILE):
        return ImageCatalog(vision.processor(_settings(model), spelled), vision.image_id)
