"""The ways in which a pretrained model's one `forward` is called: on padded rows, packed, or to decode."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from benday.data.collation.image_tokens import AXIS_POSITIONS, IMAGE_FEATURES, IMAGE_OFFSETS, IMAGE_TILES, TILE_PLACES
from benday.ir.network import Signature
from benday.ir.types import BOOL, FLOAT32, INT64
from benday.models.modules.model import ModuleModel
from benday.models.modules.traced import TracedModule
from benday.models.pretrained.layers import ImageFeatures, VisionTower
from benday.models.pretrained.vision import VisionArchitecture, vision_of
from benday.nn import Module, Tensor
from benday.nn import functional as F
from benday.nn.sequences.cache import Cache, CacheFormat
from benday.nn.sequences.decoding import DecodingLayout
from benday.nn.sequences.layout import ImageBlocks, PackedLayout, SequenceLayout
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
    if "input_ids" not in inputs or "pixel_values" in inputs:
        return TracedModule(module, inputs)
    traced = TracedModule(module, inputs, _call_on_rows, lambda length: partial(_call_on_rows, packed_length=length))
    if inputs.keys() != {"input_ids", "attention_mask"}:  # rows are compared by their ids alone
        return traced
    return replace(traced, sharing_call=lambda length: partial(_call_sharing_prefixes, packed_length=length))


def traced_with_images(module: Module, vision: VisionArchitecture, takes_tiles: bool) -> TracedModule:
    """Return a language model that is given images. If it `takes_tiles`, the tower is among its children."""
    inputs = dict.fromkeys(("input_ids", "attention_mask"), Signature(INT64, ("batch", "length")))
    inputs |= _image_inputs(vision, "length")
    if takes_tiles:
        del inputs[IMAGE_FEATURES]
        inputs |= vision.tower_inputs()
    call = partial(_call_with_images, vision.block_length)
    return TracedModule(module, inputs, call, lambda length: partial(call, packed_length=length))


def _image_inputs(vision: VisionArchitecture, tokens: str) -> dict[str, Signature]:
    inputs = {
        IMAGE_FEATURES: Signature(FLOAT32, ("batch", tokens, vision.feature_width)),
        IMAGE_OFFSETS: Signature(INT64, ("batch", tokens)),
    }
    if TILE_PLACES in vision.tower_inputs():
        inputs[AXIS_POSITIONS] = Signature(INT64, ("batch", tokens, 3))
    return inputs


def _images_in(layout: SequenceLayout, inputs: Mapping[str, Tensor], block_length: int | None) -> ImageFeatures:
    """Tell the layout where the images are, and return their features in it."""
    offsets = layout.pack(inputs[IMAGE_OFFSETS])
    if block_length:
        layout.image_blocks = ImageBlocks(offsets, block_length)
    if AXIS_POSITIONS in inputs:
        layout.axis_positions = layout.pack(inputs[AXIS_POSITIONS])
    return ImageFeatures(offsets > 0, layout.pack(inputs[IMAGE_FEATURES]))


def _call_with_images(
    block_length: int | None, module: Module, inputs: dict[str, Tensor], packed_length: int = 0
) -> Tensor:
    if IMAGE_TILES in inputs:
        features = tower_in(module)(**{name: inputs[name] for name in (IMAGE_TILES, TILE_PLACES) if name in inputs})
        places = ((inputs[IMAGE_OFFSETS] > 0).long().cumsum(1) - 1).maximum(0)
        inputs = inputs | {IMAGE_FEATURES: features[F.arange(features.shape[0]).unsqueeze(1), places]}
    layout = _layout_of(inputs["attention_mask"], packed_length)
    return module(layout.pack(inputs["input_ids"]), layout, images=_images_in(layout, inputs, block_length))


def tower_in(module: Module) -> VisionTower:
    return next(child for child in module.children() if isinstance(child, VisionTower))


def _layout_of(mask: Tensor, packed_length: int) -> SequenceLayout:
    return PackedLayout(mask, packed_length) if packed_length else SequenceLayout(mask.shape[1], mask)


def _call_sharing_prefixes(module: Module, inputs: dict[str, Tensor], packed_length: int) -> Tensor:
    layout = SharedPrefixLayout(inputs["input_ids"], inputs["attention_mask"], packed_length)
    return module(input_ids=layout.input_ids, layout=layout)


def _call_on_rows(module: Module, inputs: dict[str, Tensor], packed_length: int = 0) -> Tensor:
    """Only an encoder's tokens are packed: a decoder's targets come without a mask."""
    layout = _layout_of(inputs["attention_mask"], packed_length)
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
    vision = vision_of(model.pretrained) if IMAGE_OFFSETS in model.inputs else None
    if vision:
        inputs = inputs | _image_inputs(vision, "step")
    call = partial(_call_to_decode, cache_format, vision.block_length if vision else None)
    return model.with_traced(TracedModule(model.traced.module, inputs, call))


def _call_to_decode(
    cache_format: CacheFormat, block_length: int | None, module: Module, inputs: dict[str, Tensor]
) -> dict[str, Tensor]:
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
    elif IMAGE_OFFSETS in inputs:
        logits = module(inputs[IDS], layout, cache, images=_images_in(layout, inputs, block_length))
    else:
        logits = module(input_ids=inputs[IDS], layout=layout, cache=cache)
    return {"logits": logits} | cache.updates
