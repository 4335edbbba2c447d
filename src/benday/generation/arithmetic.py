"""How finely a decoding step computes. Its speed is that of reading the weights and the KV cache.

- A model of float32 weights is computed in float32 throughout.
- A model of 16-bit or quantized weights has a 16-bit KV cache.
- A quantized model's products also round their activations to int8, and its output head gets 8 bits.
- A vision tower of 16-bit weights computes in bfloat16, where the processor multiplies that faster.

No loss is rounded in these ways. The answers that a seq2seq task generates for its metrics are.
"""

import math
from dataclasses import replace

from benday.backends.backend import Backend
from benday.backends.cpu.backend import CpuBackend
from benday.backends.cpu.cached_attention import KEY_PANEL
from benday.base.system import bfloat16_method
from benday.ir.types import BFLOAT16, DType
from benday.models.adapters import quantize_weights
from benday.models.modules.dora import with_fixed_gains
from benday.models.modules.layers import linear_layers, quantize_layers
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.calls import for_decoding
from benday.nn.sequences.cache import CacheFormat
from benday.ops.layers.quantized import ROUNDED_GROUP
from benday.runtime.machine import Machine

HEAD_BITS, LARGEST_HEAD_BLOCK = 8, 128


def decoding_step(pretrained: ModuleModel, machine: Machine, exact: bool) -> tuple[ModuleModel, Backend]:
    """Return the model of one decoding step, and its back end. If `exact`, or on a GPU, nothing is rounded."""
    pretrained, backend = with_fixed_gains(pretrained), machine.backend(has_gemv=True)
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


def tower_precision(tower: ModuleModel, machine: Machine) -> DType | None:
    """Return the 16-bit type that a vision tower may compute in, if there is one."""
    is_faster = machine.device == "cpu" and bfloat16_method() != "widening"
    return BFLOAT16 if is_faster and _has_16_bit_weights(tower) else None


def _has_16_bit_weights(model: ModuleModel) -> bool:
    """Return whether most of its weights are stored in 16 bits."""
    in_16_bits = sum(array.size for array in model.arrays.values() if array.dtype.itemsize == 2)
    return 2 * in_16_bits > sum(array.size for array in model.arrays.values())


def with_quantized_head(model: ModuleModel) -> ModuleModel:
    """Return the model with its output head in blocks of 8 bits. An embedding that was tied to it keeps its values.

    A head stays as it is if it trains, is quantized already, or has a width that the integer products cannot take.
    """
    head = linear_layers(model.traced)[-1]
    block = math.gcd(head.shape[0], LARGEST_HEAD_BLOCK)
    if not head.is_stored_plainly or model.roles[head.weight].trains or block < ROUNDED_GROUP:
        return model
    (weight,) = quantize_weights([(head, model.arrays[head.weight])], HEAD_BITS, block, is_blank=False)
    module = model.to_module()
    quantize_layers(module, {head.name: weight})
    return model.with_module(module)
