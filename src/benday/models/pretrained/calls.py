"""The ways in which a pretrained model's one `forward` is called: on padded rows, packed, or to decode."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from benday.ir.network import Signature
from benday.ir.types import BOOL, INT64
from benday.models.modules.model import ModuleModel
from benday.models.modules.traced import TracedModule
from benday.nn import Module, Tensor
from benday.nn.sequences.cache import Cache, CacheFormat
from benday.nn.sequences.decoding import DecodingLayout
from benday.nn.sequences.layout import PackedLayout, SequenceLayout
from benday.nn.sequences.shared_prefixes import SharedPrefixLayout

#: The inputs of a decoding step: its tokens, with their slots in the KV cache and their positions; and for each entry
#: of the batch, its row of the cache, which of its tokens is scored, and the length of its sequence.
IDS, SLOTS, POSITIONS = "step_ids", "step_slots", "step_positions"
ROWS, LAST, LENGTHS = "step_rows", "step_last", "step_lengths"
#: One more input has no elements, and only tells the sizes of the cache.
CACHE_SHAPE = "cache_shape"
#: The axes of a tensor in the KV cache: its rows, and one with an entry for each token of the decoder or the encoder.
ROW_COUNT, CAPACITY, SOURCE = "cache_rows", "capacity", "length"
STEP_INPUTS = {
    **dict.fromkeys((IDS, SLOTS, POSITIONS), Signature(INT64, ("batch", "step"))),
    **dict.fromkeys((ROWS, LAST, LENGTHS), Signature(INT64, ("batch",))),
    CACHE_SHAPE: Signature(BOOL, (ROW_COUNT, CAPACITY, 0)),
}


def traced_module(module: Module, inputs: Mapping[str, Signature]) -> TracedModule:
    if "input_ids" not in inputs:
        return TracedModule(module, inputs)
    traced = TracedModule(module, inputs, _call_on_rows, lambda length: partial(_call_on_rows, packed_length=length))
    if inputs.keys() != {"input_ids", "attention_mask"}:  # rows are compared by their ids alone
        return traced
    return replace(traced, sharing_call=lambda length: partial(_call_sharing_prefixes, packed_length=length))


def _call_sharing_prefixes(module: Module, inputs: dict[str, Tensor], packed_length: int) -> Tensor:
    layout = SharedPrefixLayout(inputs["input_ids"], inputs["attention_mask"], packed_length)
    return module(input_ids=layout.input_ids, layout=layout)


def _call_on_rows(module: Module, inputs: dict[str, Tensor], packed_length: int = 0) -> Tensor:
    """Only an encoder's tokens are packed: a decoder's targets come without a mask."""
    mask = inputs["attention_mask"]
    layout = PackedLayout(mask, packed_length) if packed_length else SequenceLayout(mask.shape[1], mask)
    arguments: dict[str, Any] = {"layout": layout}
    for name, tensor in inputs.items():
        if name == "decoder_input_ids":
            arguments |= {name: tensor, "decoder_layout": SequenceLayout(tensor.shape[1])}
        elif name != "attention_mask":
            arguments[name] = layout.pack(tensor)
    return module(**arguments)


def for_decoding(model: ModuleModel, cache_format: CacheFormat) -> ModuleModel:
    """Return the same tree and weights as a model of one decoding step.

    Each tensor of its KV cache is an input, whose next value is an output of that name after `NEXT`.
    """
    source = {name: signature for name, signature in model.inputs.items() if name != "decoder_input_ids"}
    inputs = STEP_INPUTS | source if "decoder_input_ids" in model.inputs else STEP_INPUTS
    return model.with_traced(TracedModule(model.traced.module, inputs, partial(_call_to_decode, cache_format)))


def _call_to_decode(cache_format: CacheFormat, module: Module, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    cache = Cache(inputs[CACHE_SHAPE], inputs[ROWS], inputs[SLOTS], cache_format)
    layout = DecodingLayout(cache, inputs[POSITIONS], inputs[LENGTHS], inputs[LAST])
    if "input_ids" in inputs:
        ids, mask = inputs["input_ids"], inputs["attention_mask"]
        source_layout = SequenceLayout(mask.shape[1], mask)
        logits = module(
            input_ids=ids, layout=source_layout, decoder_input_ids=inputs[IDS], decoder_layout=layout, cache=cache
        )
    elif "input_features" in inputs:
        features = inputs["input_features"]
        logits = module(input_features=features, decoder_input_ids=inputs[IDS], decoder_layout=layout, cache=cache)
    else:
        logits = module(input_ids=inputs[IDS], layout=layout, cache=cache)
    return {"logits": logits} | cache.updates
