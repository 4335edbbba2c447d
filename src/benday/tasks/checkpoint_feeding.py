"""The files that go out with a tuned checkpoint must say how the task fed it."""

import json
from dataclasses import asdict, replace
from typing import Any

from benday.data.chats import PLAIN_TEMPLATE
from benday.data.images import ImageSettings
from benday.data.tokens import TextSettings
from benday.formats.onnx.document import Document
from benday.formats.pretrained import PROCESSOR_FILES
from benday.models.pretrained.building import architecture_of
from benday.models.pretrained.decoder import Decoder
from benday.models.pretrained.writing import source_of
from benday.tasks.companions import TOKENIZER, tokenizer_files, tokenizer_in
from benday.tasks.description import Description
from benday.tasks.preprocessing import image_settings

TOKENIZER_CONFIG = "tokenizer_config.json"


def _processor_for(image: ImageSettings) -> dict[str, Any]:
    """One of transformers' that takes every step from its settings."""
    final = {"height": image.height, "width": image.width}
    resized = image.resized or list(final.values())
    return {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": resized[0]} if len(resized) == 1 else dict(zip(final, resized, strict=True)),
        "crop_size": final,
        "do_convert_rgb": image.channels == 3,
        "resample": image.resample,
        "rescale_factor": image.scale,
        "image_mean": image.mean,
        "image_std": image.deviation,
    }


def _tokenizer_for(document: Document, text: TextSettings) -> dict[str, bytes]:
    """The files with which transformers tokenizes and pads as the task did, if the model's own would not do."""
    source, files = source_of(document, "transformers"), tokenizer_files(document, None)
    description, own = tokenizer_in(files, source.config) if files else ("", {})
    stored = json.loads(files.get(TOKENIZER_CONFIG, b"{}"))
    named = {f"{name}_token": text.special(role) for name, role in (("pad", "pad"), ("mask", "mask"), ("eos", "end"))}
    named = {key: each for key, each in named.items() if each is not None and key not in own}
    if description != text.tokenizer or (TOKENIZER in source.own_files and TOKENIZER_CONFIG not in files):
        # The model's own class would put its own normalizer in the place of this one's.
        changes: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": list(document.inputs),
        }
        files[TOKENIZER] = text.tokenizer.encode()
    else:
        is_padded = source.label_layer and issubclass(architecture_of(source.config), Decoder)
        changes, named = {}, {key: each for key, each in named.items() if is_padded and key == "pad_token"}
    changes |= {key: text.spelled(each) for key, each in named.items() if each is not None}
    return files | {TOKENIZER_CONFIG: json.dumps(stored | changes, indent=2).encode()} if changes else {}


def remember_feeding(document: Document, described: Description) -> None:
    source, feeding, files = source_of(document, "transformers"), dict[str, Any](), {}
    if text := described.text:
        feeding = {"max_length": text.max_length, "column": text.column, "second_column": text.second_column}
        files = _tokenizer_for(document, text)
        if text.chat and described.name == "chat":
            feeding["task"] = described.name
            files |= {"chat_template.jinja": PLAIN_TEMPLATE.encode()} if text.chat["source"] == PLAIN_TEMPLATE else {}
    if image := described.image:
        feeding = {"image": asdict(image)}
        usual, has_own = image_settings(document, None), source.files.keys() & set(PROCESSOR_FILES)
        if "pretrained_cfg" not in source.config and (
            not has_own or (usual.height, usual.width) != (image.height, image.width)
        ):
            files = {"preprocessor_config.json": json.dumps(_processor_for(image), indent=2).encode()}
    feeding |= {"labels": described.labels, "has_one_score": True} if described.has_one_score else {}
    feeding |= {"label_columns": described.label_columns} if described.label_columns else {}
    document.pretrained = replace(source.with_files(files), feeding=feeding)
