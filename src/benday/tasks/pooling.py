"""A model that ends in one vector of unit length for each text, or in its own such output."""

import json
from dataclasses import replace

import numpy as np

from benday.base.errors import ModelError
from benday.data.feeding import Feeder, takes_text
from benday.formats.onnx.document import Document
from benday.formats.pretrained import Pretrained
from benday.models.builder import Builder
from benday.models.model import Model, document_of
from benday.models.pretrained.building import architecture_of, class_for
from benday.models.pretrained.decoder import Decoder
from benday.models.pretrained.rebuilding import rebuilt
from benday.models.pretrained.sentences import MODEL_SETTINGS, MODULES, SWITCHES, Module, pooling_modes, truncated
from benday.models.pretrained.sequences import Tokens
from benday.tasks.companions import modules_beside, settings_beside
from benday.tasks.heads import FEATURES, main_output

EMBEDDING = "sentence_embedding"
POOLING_FILE = "1_Pooling/config.json"
#: What sentence-transformers does with a model that has no modules, and then unit length.
USUAL_MODULES = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}


def is_encoder(document: Document) -> bool:
    """Whether it gives the features of text, or a checkpoint's head only fills in its masks."""
    if source := document.pretrained:
        return (
            source.kind in ("bare", "encoder", "masked")
            and "input_ids" in document.inputs
            and "decoder_input_ids" not in document.inputs
        )
    name = main_output(document)
    is_by_token = len(document.outputs[name].shape or ()) == 3 if name in document.outputs else False
    return takes_text(document.inputs) and (
        EMBEDDING in document.outputs or bool(FEATURES.search(name) and is_by_token)
    )


def _of_checkpoint(document: Document, source: Pretrained) -> Document:
    kind = "encoder" if class_for(source.config, "encoder") else "bare"
    bare = rebuilt(document, replace(source, kind=kind), 0, keeps_labels=False)
    if "decoder_input_ids" in bare.inputs or "input_ids" not in bare.inputs:
        raise ModelError("This architecture has no encoder of text by itself. Choose another model.")
    listed = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{name}"}
        for number, (name, path) in enumerate(USUAL_MODULES.items())
    ]
    # A decoder's last token is the only one that has seen them all.
    mode = (
        "pooling_mode_lasttoken" if issubclass(architecture_of(source.config), Decoder) else "pooling_mode_mean_tokens"
    )
    pooling = {"word_embedding_dimension": (bare.outputs["last_hidden_state"].shape or ())[-1]}
    pooling |= {each: each == mode for each in SWITCHES}
    files = {MODULES: json.dumps(listed, indent=2).encode(), POOLING_FILE: json.dumps(pooling, indent=2).encode()}
    return rebuilt(document, replace(source.with_files(files), kind=kind), 0, keeps_labels=False)


def _modules_for(document: Document) -> list[Module]:
    """Return the modules that follow an ONNX model: those that the files beside it list, or else the usual ones."""
    return modules_beside(document) or [("Pooling", "", settings_beside(document, POOLING_FILE)), ("Normalize", "", {})]


def pooling_settings(document: Document) -> dict[str, object]:
    """Return what decides the nodes that `with_embedding` adds to an ONNX model."""
    if document.pretrained or EMBEDDING in document.outputs:
        return {}
    modules = _modules_for(document)
    return {
        "modules": [name for name, *_ in modules],
        "pooling": pooling_modes(modules[0][2]),
        "truncate_dim": settings_beside(document, MODEL_SETTINGS).get("truncate_dim"),
    }


def with_embedding(document: Document) -> Document:
    """With the output `EMBEDDING`. An ONNX file keeps its other outputs."""
    if EMBEDDING in document.outputs:
        return document
    if document.pretrained:
        return _of_checkpoint(document, document.pretrained)
    if not is_encoder(document):
        raise ModelError(
            f"Vectors are pooled from features such as last_hidden_state, and the model has "
            f"{list(document.outputs)}. Export it bare."
        )
    modules = _modules_for(document)
    names = [name for name, *_ in modules]
    if names not in (["Pooling"], ["Pooling", "Normalize"]):
        raise ModelError(
            f"The ONNX file has only the transformer, and {MODULES} puts {', '.join(names)} after that. Give the "
            f"model's checkpoint, or an ONNX file with the output {EMBEDDING}."
        )
    feeder, b, modes = Feeder(document.inputs), Builder(Model(document)), pooling_modes(modules[0][2])
    if (mode := modes[0] if len(modes) == 1 else modes) not in ("mean", "cls"):
        raise ModelError(f"{POOLING_FILE} asks for {modes}, which needs the model's checkpoint. Give that.")
    x, mask = b[main_output(document)], feeder.named("mask")
    x = x if x.dtype == np.float32 else b.op.Cast(x, to=np.float32)
    if mode == "cls":
        x = b.op.Gather(x, 0, axis=1)
    else:
        x = Tokens(b[feeder.ids], b[mask]).mean(x) if mask else b.op.ReduceMean(x, axes=[1], keepdims=0)
    settings, is_normalized = settings_beside(document, MODEL_SETTINGS), "Normalize" in names
    is_last = settings.get("truncate_dim") is None
    if is_normalized:
        x = b.op.Div(x, b.op.Max(b.op.ReduceL2(x, axes=[1]), 1e-12), name=EMBEDDING if is_last else None)
    if x.name != EMBEDDING:
        x = b.op.Identity(truncated(x, settings), name=EMBEDDING)
    return document_of(b.build(*document.outputs, x))
