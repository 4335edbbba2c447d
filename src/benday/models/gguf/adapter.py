"""From LoRA adapters to the GGUF file that llama.cpp applies to their base."""

from collections.abc import Collection
from pathlib import Path

import numpy as np

from benday.base.errors import ModelError
from benday.base.files import PathLike, replacing_path
from benday.base.options import option
from benday.formats.gguf.writing import TensorInfo, write_gguf
from benday.formats.hub import SCHEME, is_on_hub
from benday.formats.pretrained import Pretrained
from benday.ir.types import FLOAT32, Array
from benday.models.adapters import ArrayOf
from benday.models.gguf.mapping import settings_of
from benday.models.gguf.prompts import Prompts
from benday.models.gguf.writing import require_decoder
from benday.models.loading import load
from benday.models.model import Model
from benday.models.modules.weights import Kind, kinds_of
from benday.models.pretrained.writing import check_checkpoint, source_of

FORMAT = "gguf-lora"


def _refusal(subject: str) -> ModelError:
    return ModelError(f"llama.cpp's adapters cannot hold {subject}. Write the format 'gguf', which merges everything.")


def check_adapter(model: Model, array_of: ArrayOf, changeable: Collection[str]) -> None:
    """Refuse a model that differs from its base in more than its adapters."""
    model, source, _ = require_decoder(model, FORMAT)
    if not model.adapter_scales:
        raise ModelError(f"The format {FORMAT!r} holds adapters, and this model has none. Add {option('lora', 8)}.")
    settings_of(source.config, len(model.roles))
    check_checkpoint(model, array_of)
    if model.trainable_tokens:
        raise _refusal("the rows of the tokens that this model has to learn")
    kinds = kinds_of(model.traced.module)
    for name in (*changeable, *source.changed):
        if kinds[name] is not Kind.ADAPTER:
            raise _refusal(f"new values for {name!r}")
    _require_prompts_of_base(source)


def _require_prompts_of_base(source: Pretrained) -> None:
    """llama.cpp takes the tokenizer, the chat template and the end tokens from the base's file."""
    is_repository_name = not Path(source.base).is_absolute() and not is_on_hub(source.base)
    base = load(f"{SCHEME}{source.base}@{source.revision or 'main'}" if is_repository_name else source.base)
    own, of_base = Prompts(source), Prompts(source_of(base))
    own_metadata, base_metadata = own.metadata(), of_base.metadata()
    if any(own_metadata[key] != base_metadata[key] for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.pre")):
        raise _refusal("another tokenizer than the base's")
    # Two templates may agree on a plain conversation, and differ on one with tools or reasoning.
    own_template, base_template = (prompts.template and prompts.template.source for prompts in (own, of_base))
    if own.chat is not None and (own.chat != of_base.chat or own_template != base_template):
        raise _refusal("another chat template than the base's")
    if not set(own.ends) <= set(of_base.ends):
        raise _refusal("another end token than the base's")


def write_adapter(model: Model, path: PathLike, array_of: ArrayOf) -> None:
    """Write each adapter's two matrices in float32.

    llama.cpp scales all of them by one alpha over their rank, so any other scale is worked into the second matrix.
    """
    model, source, layout = require_decoder(model, FORMAT)
    adapters = model.adapters(array_of)
    alpha = adapters[0].scale * len(adapters[0].up)
    tensors: dict[str, Array] = {}
    for module, down, up, scale in adapters:
        name, second = layout.tensor_name(f"{module}.weight"), up.T.astype(FLOAT32)
        assert name is not None
        order = layout.row_order(name, len(second), source.config)
        tensors[f"{name}.lora_a"] = down.T
        tensors[f"{name}.lora_b"] = (second if order is None else second[order]) * np.float32(scale * len(up) / alpha)
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(alpha)}
    infos = {name: TensorInfo(tensor.shape, "F32") for name, tensor in tensors.items()}
    with replacing_path(path) as temporary:
        write_gguf(temporary, layout.name, "ALL_F32", metadata, infos, lambda name: [tensors[name]])
