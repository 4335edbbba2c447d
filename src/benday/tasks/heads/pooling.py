"""sentence-transformers' pooling as nodes of an ONNX graph."""

import numpy as np

from benday.base.errors import ModelError
from benday.data.collation.text_inputs import TextInputs
from benday.ir.types import FLOAT32, DType
from benday.models.builder import Builder, Symbol
from benday.models.model import Model
from benday.models.pretrained.sentences import (
    MODEL_SETTINGS,
    MODULES,
    POOLING_FILE,
    SentenceModule,
    pooling_modes,
    truncate_dim,
)
from benday.tasks.config.model_files import modules_beside, settings_beside
from benday.tasks.heads.head import EMBEDDING


def mean_of_tokens(x: Symbol, attention_mask: Symbol, dtype: DType) -> Symbol:
    op = x.builder.op
    weights = op.Unsqueeze(op.Cast(attention_mask, to=dtype), axes=[2])
    counts = op.Max(op.ReduceSum(weights, axes=[1], keepdims=0), np.ones((), dtype))
    return op.ReduceSum(x * weights, axes=[1], keepdims=0) / counts  # type: ignore[no-any-return]


def _modules_for(model: Model) -> list[SentenceModule]:
    """Return the modules that the files beside the model list, or else the usual ones."""
    return modules_beside(model) or [("Pooling", "", settings_beside(model, POOLING_FILE)), ("Normalize", "", {})]


def pooling_settings(model: Model) -> dict[str, object]:
    """Return what decides the nodes that `with_pooling` adds."""
    modules = _modules_for(model)
    return {
        "modules": [name for name, *_ in modules],
        "pooling": pooling_modes(modules[0][2]),
        "truncate_dim": settings_beside(model, MODEL_SETTINGS).get("truncate_dim"),
    }


def with_pooling(model: Model, features: str) -> Model:
    """Return the model with the further output `EMBEDDING`, made from the tensor `features`."""
    modules = _modules_for(model)
    names = [name for name, *_ in modules]
    if names not in (["Pooling"], ["Pooling", "Normalize"]):
        raise ModelError(
            f"The ONNX file has only the transformer, and {MODULES} puts {', '.join(names)} after that. Give the "
            f"model's safetensors, or an ONNX file with the output {EMBEDDING}."
        )
    builder, modes = Builder(model), pooling_modes(modules[0][2])
    if modes not in (["mean"], ["cls"]):
        raise ModelError(f"{POOLING_FILE} asks for {modes}, which needs the model's safetensors. Give their folder.")
    op, x, mask = builder.op, builder[features], TextInputs(model.inputs).named("mask")
    x = x if x.dtype == FLOAT32 else op.Cast(x, to=FLOAT32)
    if modes == ["cls"]:
        x = op.Gather(x, 0, axis=1)
    else:
        x = mean_of_tokens(x, builder[mask], FLOAT32) if mask else op.ReduceMean(x, axes=[1], keepdims=0)
    width = truncate_dim(settings_beside(model, MODEL_SETTINGS))
    if "Normalize" in names:
        x = op.Div(x, op.Max(op.ReduceL2(x, axes=[1]), 1e-12), name=None if width else EMBEDDING)
    if width:
        x = op.Slice(x, starts=[0], ends=[width], axes=[1])
    if x.name != EMBEDDING:
        x = op.Identity(x, name=EMBEDDING)
    return builder.build(*model.outputs, x)
