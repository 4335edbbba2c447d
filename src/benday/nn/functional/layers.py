"""Linear layers, embeddings, normalization and attention, as functions of their weights."""

from collections.abc import Sequence

import numpy as np

from benday.ir.types import BOOL, require
from benday.nn.context import current_trace
from benday.nn.functional.tensors import ones, zeros
from benday.nn.operations.attention import Attention
from benday.nn.operations.indexing import IndexSelect
from benday.nn.operations.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from benday.nn.operations.products import Linear
from benday.nn.operations.sizes import broadcast_shapes, may_be_same
from benday.nn.parameter import Buffer
from benday.nn.tensor import Tensor, apply, as_tensor
from benday.nn.value import checking


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = apply(Linear(), as_tensor(input), as_tensor(weight))
    return product if bias is None else product + bias


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """Look up rows of `weight`. The row `padding_idx` gets no gradient from here."""
    fixed_row = None if padding_idx is None else padding_idx % int(weight.shape[0])
    return apply(IndexSelect(0, fixed_row), weight, as_tensor(input))


def _weight_or_ones(weight: Tensor | None, normalized_shape: Sequence[int], input: Tensor) -> Tensor:
    return ones(normalized_shape, dtype=input.dtype) if weight is None else weight.reshape(normalized_shape)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    biases = [] if bias is None else [bias]
    return apply(LayerNorm(eps), input, _weight_or_ones(weight, normalized_shape, input), *biases)


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    eps = float(np.finfo(np.float32).eps) if eps is None else eps
    return apply(RMSNorm(eps), input, _weight_or_ones(weight, normalized_shape, input))


def _per_channel(input: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    channels = input.size(1)
    return ones(channels) if weight is None else weight, zeros(channels) if bias is None else bias


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return apply(GroupNorm(num_groups, eps), input, *_per_channel(input, weight, bias))


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each channel. Only a training step updates the running statistics."""
    weight, bias = _per_channel(input, weight, bias)
    context = current_trace.get()
    if running_mean is not None and running_var is not None and (not training or (context and context.is_training)):
        with checking("batch_norm", input):
            are_buffers = isinstance(running_mean, Buffer) and isinstance(running_var, Buffer)
            require(are_buffers, "its running statistics must be buffers of a module")
        return apply(BatchNorm(eps, momentum, training), input, weight, bias, running_mean, running_var)
    axes, column = (0, *range(2, input.ndim)), (-1, *[1] * (input.ndim - 2))
    variance = input.var(axes, unbiased=False, keepdim=True)
    normalized = (input - input.mean(axes, keepdim=True)) * (variance + eps).rsqrt()
    return normalized * weight.reshape(column) + bias.reshape(column)


def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    return input / input.norm(p, dim, keepdim=True).maximum(eps)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    shape = broadcast_shapes(x1.shape, x2.shape)
    return (normalize(x1.expand(shape), 2, dim, eps) * normalize(x2.expand(shape), 2, dim, eps)).sum(dim)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention as one op, which never stores the scores. A boolean mask says what is visible; a float one is added."""
    with checking("attention", query, key, value):
        require(0 <= dropout_p < 1, f"dropout_p is {dropout_p}, and must be from 0 up to 1")
        require(min(query.ndim, key.ndim, value.ndim) >= 2, "each operand needs an axis of positions and of features")
        own_axes = 3 if enable_gqa else 2
        batch = broadcast_shapes(*(x.shape[:-own_axes] for x in (query, key, value)))
        require(may_be_same(query.shape[-1], key.shape[-1]), "queries and keys must have the same number of features")
        scale = int(query.shape[-1]) ** -0.5 if scale is None else float(scale)
    operands = [x.expand(*batch, *x.shape[-own_axes:]) for x in (query, key, value)]
    roles: tuple[str, ...] = ()
    if attn_mask is not None:
        operands.append(as_tensor(attn_mask))
        roles = ("mask",) if operands[-1].dtype == BOOL else ("bias",)
        with checking("attention", *operands):
            require(operands[-1].dtype in (BOOL, query.dtype), "its mask must be boolean or of the queries' type")
    after = 0 if is_causal else None
    return apply(
        Attention(scale, roles, after=after, dropout=float(dropout_p), allows_blind_queries=bool(roles)), *operands
    )
