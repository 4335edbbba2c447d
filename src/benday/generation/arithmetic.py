"""How finely a decoding step computes. Its speed is that of reading the weights and the KV cache.

- A model of float32 weights is computed in float32 throughout.
- A model of 16-bit or quantized weights has a 16-bit KV cache.
- A quantized model's products also round their activations to int8, and its output head is quantized to 8 bits.

Training and validation never come here, so no loss is rounded in these ways.
"""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from benday.backends.backend import Backend
from benday.backends.cpu.backend import CpuBackend
from benday.backends.cpu.cached_attention import KEY_PANEL
from benday.base.mapped import files_behind, require_unchanged
from benday.base.progress import activity
from benday.base.system import default_threads
from benday.ir.encodings import BLOCK_SIZES, EncodedMatrix, Encoding
from benday.ir.types import FLOAT16, FLOAT32, UINT8, Array
from benday.models.modules.layers import linear_layers
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.calls import for_decoding
from benday.nn.adapters.blocks import PIECE
from benday.nn.sequences.cache import CacheFormat
from benday.runtime.machine import Machine

HEAD_ENCODING = Encoding("Q8_0")


def decoding_step(pretrained: ModuleModel, machine: Machine, exact: bool) -> tuple[ModuleModel, Backend]:
    """Return the model of one decoding step, and its back end. If `exact`, or on a GPU, nothing is rounded."""
    backend = machine.backend(has_gemv=True)
    if not isinstance(backend, CpuBackend):
        return for_decoding(pretrained, CacheFormat()), backend
    is_quantized = not exact and bool(pretrained.quantization or pretrained.encodings)
    is_16_bit = is_quantized or (not exact and _has_16_bit_weights(pretrained))
    # A deep product in parts would be split by its number of rows, and its sums would then depend on the batch.
    target = replace(
        backend.target, key_panel=KEY_PANEL, rounds_activations=is_quantized, shortest_product_part=math.inf
    )
    model = with_quantized_head(pretrained) if is_quantized else pretrained
    return for_decoding(model, CacheFormat(is_16_bit, KEY_PANEL)), replace(backend, target=target)


def _has_16_bit_weights(model: ModuleModel) -> bool:
    """Return whether most of its weights are stored in 16 bits."""
    in_16_bits = sum(array.size for array in model.arrays.values() if array.dtype.itemsize == 2)
    return 2 * in_16_bits > sum(array.size for array in model.arrays.values())


def with_quantized_head(model: ModuleModel) -> ModuleModel:
    """Return the model with its output head in blocks of 8 bits, and so too an embedding that is tied to that.

    A head stays as it is if it trains, is quantized already, or does not fit the blocks.
    """
    head = linear_layers(model.traced)[-1]
    is_frozen = not model.roles[head.weight].trains
    fits = head.is_transposed and head.shape[0] % BLOCK_SIZES[HEAD_ENCODING.block_type].elements == 0
    if not (head.is_stored_plainly and is_frozen and fits):
        return model
    with activity("Quantizing the output head"):
        blocks = _q8_0_blocks(model.arrays[head.weight])
    if blocks is None:
        return model
    module = model.to_module()
    dict(module.named_parameters())[head.weight].share_blocks(EncodedMatrix(blocks, HEAD_ENCODING))
    return model.with_module(module)


def _q8_0_blocks(matrix: Array) -> Array | None:
    """Return a matrix in Q8_0, or None if float16 scales cannot stand for it."""
    size, files = BLOCK_SIZES["Q8_0"], files_behind([matrix])
    blocks = np.empty((len(matrix), matrix.shape[1] // size.elements, size.bytes), UINT8)
    step = max(1, PIECE // matrix.shape[1])

    @np.errstate(invalid="ignore", over="ignore")  # such values show in the scales
    def encode_rows(first: int) -> bool:
        piece = blocks[first : first + step].reshape(-1, size.bytes)
        values = matrix[first : first + step].astype(FLOAT32).reshape(-1, size.elements)
        # NumPy reduces far faster down columns than along short rows.
        least_scales = np.abs(values.T, order="C").max(0) / 127
        scales = least_scales.astype(FLOAT16)
        scales.view(np.uint16)[...] += scales < least_scales  # rounded up, so that no code passes 127
        piece[:, :2] = scales[:, None].view(UINT8)
        values /= np.where(scales > 0, scales, 1).astype(FLOAT32)[:, None]
        piece[:, 2:].view(np.int8)[...] = np.rint(values, out=values)
        return bool(np.isfinite(scales).all())

    with ThreadPoolExecutor(default_threads()) as pool:
        are_finite = list(pool.map(encode_rows, range(0, len(matrix), step)))
    require_unchanged(files)
    for file in files:
        file.give_back_pages()
    return blocks.reshape(len(matrix), -1) if all(are_finite) else None
