"""From LoRA adapters to the GGUF file that llama.cpp applies to their base."""

from collections.abc import Collection

import numpy as np

from benday.base.errors import ModelError
from benday.base.files import PathLike, replacing_path
from benday.base.options import option
from benday.formats.gguf.reading import read_gguf
from benday.formats.gguf.writing import TensorInfo, write_gguf
from benday.formats.hub import SCHEME, is_repository_name
from benday.formats.model_folder import ModelFolder
from benday.formats.pretrained import Pretrained
from benday.ir.types import FLOAT32, Array
from benday.models.adapters import ArrayOf
from benday.models.gguf.layout import GATE_UP_EXPERTS, GgufLayout, tensor_kind
from benday.models.gguf.mapping import settings_of, tensor_mapping_of
from benday.models.gguf.prompts import Prompts
from benday.models.gguf.reading import gguf_paths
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
    model, source, layout = require_decoder(model, FORMAT)
    if not model.adapter_scales:
        raise ModelError(f"The format {FORMAT!r} holds adapters, and this model has none. Add {option('lora', 8)}.")
    settings_of(source.config, len(model.roles))
    check_checkpoint(model, array_of)
    if model.magnitude_names:
        raise _refusal("DoRA's magnitudes")
    if model.trainable_tokens:
        raise _refusal("the rows of the tokens that this model has to learn")
    kinds = kinds_of(model.traced.module)
    for name in (*changeable, *source.changed):
        if kinds[name] is not Kind.ADAPTER:
            raise _refusal(f"new values for {name!r}")
    for adapter in model.adapters(array_of):
        in_file = layout.tensor_name(f"{adapter.module}.weight")
        if in_file is None or tensor_kind(in_file) in layout.without_adapters:
            raise _refusal(f"an adapter on {adapter.module!r}")
    _require_prompts_of_base(source)


def _address_of_base(source: Pretrained) -> str:
    return f"{SCHEME}{source.base}@{source.revision or 'main'}" if is_repository_name(source.base) else source.base


def _base_joins_experts(source: Pretrained, layout: GgufLayout) -> bool:
    """An adapter must name its tensors as the base's file does, and that may have the experts in either form."""
    if not (folder := ModelFolder(_address_of_base(source))).is_gguf:
        return layout.joins_experts
    return GATE_UP_EXPERTS in map(tensor_kind, read_gguf(gguf_paths(folder))[1])


def _require_prompts_of_base(source: Pretrained) -> None:
    """llama.cpp takes the tokenizer, the chat template and the end tokens from the base's file."""
    own, of_base = Prompts(source), Prompts(source_of(load(_address_of_base(source))))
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
    alpha, mapping = adapters[0].scale * adapters[0].rank, tensor_mapping_of(source.config)
    joins_experts = bool(model.expert_counts) and _base_joins_experts(source, layout)
    tensors: dict[str, Array] = {}
    for adapter in adapters:
        name = layout.tensor_name(f"{adapter.module}.weight")
        assert name is not None
        first, columns = adapter.down.swapaxes(-1, -2), mapping.column_order(name)
        second = adapter.up.swapaxes(-1, -2).astype(FLOAT32).reshape(-1, adapter.rank)
        second *= np.float32(adapter.scale * adapter.rank / alpha)
        if (rows := mapping.row_order(name, len(second))) is not None:
            second = second[rows]
        experts = len(first) if first.ndim == 3 else None
        for tensor in mapping.file_tensors(name, second.shape, experts, joins_experts):
            own_rows = np.concatenate([second[run] for run in tensor.runs])
            tensors[f"{tensor.name}.lora_a"] = first if columns is None else first[:, columns]
            tensors[f"{tensor.name}.lora_b"] = own_rows.reshape(*first.shape[:-2], -1, adapter.rank)
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(alpha)}
    infos = {name: TensorInfo(tensor.shape, "F32") for name, tensor in tensors.items()}
    with replacing_path(path) as temporary:
        write_gguf(temporary, layout.name, "ALL_F32", metadata, infos, lambda name: [tensors[name]])
