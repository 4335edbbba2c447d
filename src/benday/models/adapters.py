"""Adapters, quantized weights and trainable tokens as plain values, which mean the same for every kind of model."""

import fnmatch
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import NamedTuple, TypeVar

import numpy as np

from benday.base.arguments import positive_number, whole_number
from benday.base.errors import InputError, ModelError, suggest
from benday.base.mapped import release
from benday.base.options import option
from benday.ir.types import Array, DType
from benday.models.quantized_cache import Matrix, quantize_matrices
from benday.nn.adapters.blocks import Blocks

#: It returns a weight by name, such as the value that a trainer has reached.
ArrayOf = Callable[[str], Array]
Targets = Iterable[str] | str | None

MOST_RANK = 4096
ALPHA_PER_RANK = 2  # where only a rank is given, as in `lora`'s defaults
BITS, BLOCKS = (4, 8), (16, 32, 64, 128, 256)
USUAL_BLOCK = 32
#: A last layer with so many outputs scores a vocabulary. An adapter there would force its logits to exist whole.
VOCABULARY = 16_000
#: Why a weight does not train, as `benday inspect` says it.
LORA_BASE, QUANTIZED_MODEL = "the base of LoRA", "a matrix of a quantized model"


@dataclass
class LinearLayer:
    """A linear layer as LoRA and quantization see it, in any kind of model."""

    weight: str  # the name of its weight, or of its codes if it is quantized
    is_transposed: bool  # the weight is stored as [outputs, inputs]
    shape: tuple[int, ...]  # inputs, outputs
    dtype: DType
    is_stored_plainly: bool  # in floats


class Factors(NamedTuple):
    """A LoRA adapter, which adds `scale * x @ down @ up` to the output of a module."""

    module: str
    down: Array  # [inputs, rank], or [experts, inputs, rank] for a layer that has a matrix for each expert
    up: Array  # [rank, outputs], or [experts, rank, outputs]
    scale: float
    magnitudes: Array | None = None  # DoRA then scales each output's weights to this length

    @property
    def rank(self) -> int:
        return int(self.down.shape[-1])

    def change(self, rows: slice, is_transposed: bool) -> Array:
        """Return what merging adds to those rows of the weight, which `is_transposed` if they are its outputs."""
        down, up = self.down, self.up
        if down.ndim == 2:
            return ((down * self.scale) @ up[:, rows]).T if is_transposed else (down[rows] * self.scale) @ up
        outputs, parts = up.shape[2], []
        first, end, _ = rows.indices(len(up) * outputs)
        for expert in range(first // outputs, (end - 1) // outputs + 1):
            own_rows = slice(max(first - expert * outputs, 0), end - expert * outputs)
            parts.append(self._replace(down=down[expert], up=up[expert]).change(own_rows, is_transposed))
        return np.concatenate(parts)


class TokenRows(NamedTuple):
    """What is added to the rows of `tokens` in the weight `table`."""

    table: str
    tokens: Sequence[int]
    changes: Array  # [tokens, width]


class Quantized(NamedTuple):
    """A linear layer's weight in blocks."""

    blocks: Blocks  # a row for each output
    is_transposed: bool  # the weight was stored so too

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the weight as it was stored."""
        shape = len(self.blocks.codes), self.blocks.length
        return shape if self.is_transposed else shape[::-1]

    def decoded(self, outputs: slice = slice(None)) -> Array:
        """Return the weight as it was stored, or its part for those outputs. Mapped tables do not stay resident."""
        codes, scales, zeros = (table[outputs] for table in (self.blocks.codes, self.blocks.scales, self.blocks.zeros))
        matrix = self.blocks._replace(codes=codes, scales=scales, zeros=zeros).decoded()
        for table in (codes, scales, zeros):
            release(table)
        return matrix if self.is_transposed else matrix.T


@dataclass(frozen=True)
class LoraSettings:
    """What new adapters are made from. These are the arguments of `benday.lora`."""

    rank: int
    alpha: float
    targets: Targets = None
    dropout: float = 0
    dora: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        whole_number("rank", self.rank, 1, MOST_RANK)
        if math.isinf(positive_number("alpha", self.alpha)):
            raise InputError("alpha is infinite. Give a number such as twice the rank.")
        whole_number("seed", self.seed, 0, 2**64 - 1)
        _check_dropout(self.dropout)
        if not isinstance(self.dora, bool):
            raise InputError(f"dora is {self.dora!r}. Give True or False.")

    @cached_property
    def _random(self) -> np.random.Generator:
        return np.random.default_rng(int(self.seed))

    def initial_factors(self, module: str, layer: LinearLayer, experts: int | None = None) -> Factors:
        """Return an adapter that changes nothing yet, with PEFT's initial distribution."""
        (inputs, outputs), leading = layer.shape, (experts,) if experts else ()
        down = self._random.uniform(-1, 1, (*leading, inputs, self.rank)) / math.sqrt(inputs)
        return Factors(module, down, np.zeros((*leading, self.rank, outputs)), float(self.alpha) / int(self.rank))


def _check_dropout(dropout: float) -> None:
    if isinstance(dropout, bool) or not isinstance(dropout, Real) or not 0 <= float(dropout) < 1:
        raise InputError(f"LoRA's dropout is {dropout!r}. Give a probability from 0 up to 1, such as 0.05.")


def lora_settings(
    rank: int | None, alpha: float | None, targets: Targets, dropout: float, dora: bool, seed: int
) -> LoraSettings | None:
    """Return what a job's options ask for, if they have a rank. The others are refused without one."""
    if alpha is not None:
        positive_number("LoRA's alpha", alpha)
    if rank is not None:
        alpha = alpha or ALPHA_PER_RANK * whole_number("rank", rank, 1, MOST_RANK)
        return LoraSettings(rank, alpha, targets or None, dropout, dora, seed)
    _check_dropout(dropout)
    given = {"LoRA's targets are": targets, "LoRA's alpha is": alpha, "LoRA's dropout is": dropout, "DoRA is": dora}
    for subject, value in given.items():
        if value:
            raise InputError(f"{subject} given, but not its rank. Add it, as in {option('lora', 8)}.")
    return None


_Layer = TypeVar("_Layer", bound=LinearLayer)


def is_all_linear(targets: object) -> bool:
    """Return whether the targets are PEFT's name for the default: all linear layers but the output head."""
    names = [targets] if isinstance(targets, str) else targets
    return isinstance(names, list | tuple) and list(names) == ["all-linear"]


def targeted_layers(
    layers: Sequence[_Layer], names_of: Callable[[_Layer], list[str]], targets: Iterable[str] | str
) -> list[_Layer]:
    """Return the layers that any of the targets picks: a name, a part of one between dots, or a glob."""
    chosen: set[str] = set()
    for target in targets if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]:
        globs = [f"{before}{target}{after}" for before in ("", "*.") for after in ("", ".*")]
        matches = {
            layer.weight
            for layer in layers
            for name in names_of(layer)
            if name == target or any(fnmatch.fnmatchcase(name, glob) for glob in globs)
        }
        if not matches:
            known = (names_of(layer)[0].removesuffix(".weight") for layer in layers)
            raise InputError(f"{target!r} in targets matches no linear layer. {suggest(str(target), known)}")
        chosen |= matches
    return [layer for layer in layers if layer.weight in chosen]


def nothing_to_adapt(has_linear_layers: bool) -> ModelError:
    remedy = (
        "Name targets, or train" if has_linear_layers else "LoRA leaves convolutions and recurrent layers alone. Train"
    )
    return ModelError(f"The model has no linear layer to adapt. {remedy} without it, as with {option('trainable')}.")


def is_stack(shape: Sequence[int]) -> bool:
    """Return whether a weight of that shape holds several matrices."""
    return sum(size > 1 for size in shape) > 2


def warn_of_stacked_weights(names: Sequence[str], method: str) -> None:
    """Say that LoRA or quantization leaves out these weights, which products read as stacks of matrices."""
    if names:
        warnings.warn(
            f"{method} leaves out {len(names):,} of the weights that products read, such as {names[0]!r}, since each "
            "is a stack of matrices. To include them, make each matrix a linear layer.",
            stacklevel=2,
        )


def joined_by_module(adapters: Iterable[Factors]) -> list[Factors]:
    """Join several adapters of one layer into one of a higher rank."""
    found: dict[str, Factors] = {}
    for adapter in adapters:
        if first := found.get(adapter.module):
            up = np.concatenate([first.up, adapter.up * (adapter.scale / first.scale)], -2)
            adapter = first._replace(down=np.concatenate([first.down, adapter.down], -1), up=up)
        found[adapter.module] = adapter
    return list(found.values())


def check_bits(bits: int, block: int = USUAL_BLOCK) -> None:
    if whole_number("bits", bits, 1, 64) not in BITS:
        raise InputError(f"bits is {bits}. Give 4 or 8.")
    if whole_number("block", block, 1, 2**31) not in BLOCKS:
        raise InputError(f"block is {block}. Give one of {', '.join(map(str, BLOCKS))}.")


def quantize_weights(
    weights: Sequence[tuple[LinearLayer, Array]], bits: int, block: int, is_blank: bool
) -> list[Quantized]:
    """Return each layer's weight in blocks. With `is_blank` they have only the right sizes, enough for a plan."""
    matrices = [
        Matrix(layer.weight, weight if layer.is_transposed else weight.T, layer.dtype) for layer, weight in weights
    ]
    found = quantize_matrices(matrices, int(bits), int(block), is_blank)
    return [Quantized(blocks, layer.is_transposed) for blocks, (layer, _) in zip(found, weights, strict=True)]


def nothing_to_quantize() -> ModelError:
    return ModelError(
        "The model has no float32 or float16 linear layer to quantize: convolutions, embeddings and heads are "
        "left as they are, and so is what is quantized already. Use it without."
    )
