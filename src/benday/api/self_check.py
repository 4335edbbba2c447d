"""Trains a small model for a few steps, and compares the results with PyTorch's recorded ones.

`benday doctor` does this on every device, and a `Trainer` does it before its first step on a new GPU.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import numpy as np

from benday import nn
from benday.api.selection import checked_patterns
from benday.backends.cache import current_cache, digest_of
from benday.backends.cuda import cublas, nvrtc
from benday.backends.cuda.driver import OR_CPU, Card
from benday.base.console import say
from benday.base.errors import ToolchainError
from benday.ir.types import Array
from benday.models.modules.tracing import trace
from benday.nn import functional
from benday.runtime.compiling.compile_cache import source_digest
from benday.runtime.training.parameters import attach_loss, select_parameters
from benday.runtime.training.settings import Precision, TrainerSettings
from benday.runtime.training.step import TrainStep
from benday.training.losses.built_in import CrossEntropy
from benday.training.optimizers.standard import AdamW

#: The MLPs' products are large enough for cuBLASLt, and the layers have enough kernels for some to share launches.
WORDS, WIDTH, HEADS, INNER, LAYERS = 101, 128, 2, 1024, 5
ROWS, LENGTH, STEPS = 2, 72, 2
#: With the usual epsilon, the update of a tiny gradient would be decided by rounding.
LEARNING_RATE, EPSILON = 0.01, 0.05
TOLERANCES: dict[Precision, float] = {"float32": 1e-3, "bfloat16": 0.1, "float16": 0.03}


class Weights(nn.Module):
    """A layer's weight and bias, as zeros.

    The layers of `nn` would draw from the random seed, so that the modules which a program makes after the check would
    start from other weights than on a GPU that has passed before.
    """

    def __init__(self, *shape: int, has_bias: bool = True) -> None:
        super().__init__()
        self.weight = nn.Parameter.empty(*shape)
        self.bias = nn.Parameter.empty(shape[0]) if has_bias else None


class Linear(Weights):
    """A linear layer, whose weight is [outputs, inputs]."""

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        return functional.linear(x, self.weight, self.bias)


class Block(nn.Module):
    """A transformer's layer."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = Linear(3 * WIDTH, WIDTH, has_bias=False), Linear(WIDTH, WIDTH)
        self.up, self.down = Linear(INNER, WIDTH), Linear(WIDTH, INNER)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, -1)
        queries, keys, values = (part.reshape(ROWS, LENGTH, HEADS, -1).transpose(1, 2) for part in parts)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(ROWS, LENGTH, WIDTH))
        result: nn.Tensor = x + self.down(functional.gelu(self.up(self.mlp_norm(x))))
        return result


class LanguageModel(nn.Module):
    """An embedding, a convolution, transformer layers and a tied head: a sample of each kind of kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.convolution = Weights(WORDS, WIDTH, has_bias=False), Weights(WIDTH, WIDTH, 3)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))

    def forward(self, ids: nn.Tensor) -> nn.Tensor:
        x = functional.embedding(ids, self.embedding.weight).transpose(1, 2)
        x = functional.conv1d(x, self.convolution.weight, self.convolution.bias, padding=1).transpose(1, 2)
        return functional.linear(self.blocks(x), self.embedding.weight)


def fixed_random(name: str) -> np.random.RandomState:
    """Return a generator of the old kind, whose numbers NumPy promises never to change."""
    return np.random.RandomState(list(name.encode()))


def first_weight(name: str, shape: tuple[int, ...]) -> Array:
    is_scale = name.endswith("norm.weight")
    return fixed_random(name).normal(float(is_scale), 0.04, shape).astype(np.float32)


def batches() -> Iterator[dict[str, Array]]:
    for tokens in fixed_random("tokens").randint(WORDS, size=(STEPS, ROWS, LENGTH + 1), dtype=np.int64):
        yield {"ids": tokens[:, :-1], "labels": tokens[:, 1:]}


def summary_of_change(name: str, trained: Array) -> list[float]:
    """Return the norm of a weight's change, and its dot product with a random direction."""
    change = trained.astype(np.float64) - first_weight(name, trained.shape)
    return [float(np.linalg.norm(change)), float(np.vdot(change, fixed_random("direction").normal(size=change.shape)))]


class Outcome(NamedTuple):
    """The largest relative error of a check, and what has it."""

    precision: Precision
    error: float
    subject: str

    @property
    def is_right(self) -> bool:
        return self.error <= TOLERANCES[self.precision]

    def __str__(self) -> str:
        verdict = "right" if self.is_right else "WRONG"
        return (
            f"{verdict} (largest error {self.error:.1e}, in {self.subject}; {TOLERANCES[self.precision]:g} is allowed)"
        )


def _train(device: str, precision: Precision) -> tuple[list[float], Mapping[str, Array]]:
    """Return each step's loss, and the weights after the last."""
    model, loss = attach_loss(trace(LanguageModel(), {"ids": (np.int64, [ROWS, LENGTH])}), CrossEntropy("logits"))
    settings = TrainerSettings(device=device, precision=precision, loss_scale=256 if precision == "float16" else None)
    names, optimizer = select_parameters(model, loss, settings), AdamW(lr=LEARNING_RATE, eps=EPSILON, weight_decay=0)
    step = TrainStep(model, loss, names, optimizer, settings, checked_patterns(None))
    step.load_weights(model, None)
    store = step.engine.store
    for name in names.trained:
        store.write(("weight", name), first_weight(name, store.read(("weight", name)).shape))
    losses = [float(step.run(batch)["loss"]) for batch in batches()]
    return losses, {name: store.read(("weight", name)) for name in names.trained}


def check(device: str, precision: Precision) -> Outcome:
    """Train on a device, and compare the losses and the weights' changes with those of PyTorch in float64."""
    recorded = json.loads((files("benday.api") / "self_check.json").read_text(encoding="utf-8"))
    losses, weights = _train(device, precision)
    errors = {"the loss": float(np.abs(np.divide(losses, recorded["losses"]) - 1).max())}
    for name, expected in recorded["changes"].items():
        errors[name] = float(np.abs(np.subtract(summary_of_change(name, weights[name]), expected)).max() / expected[0])
    subject = list(errors)[np.argmax(list(errors.values()))]  # which takes NaN for the largest
    return Outcome(precision, errors[subject], subject)


def _mark_of(card: Card) -> str:
    """Return the name of the file in the cache that says that this GPU has passed, with this software."""
    versions = card.driver_version, nvrtc.version(), cublas.version(), source_digest()
    return f"{digest_of(card.name, str(versions))}.checked"


def check_card(card: Card) -> Iterator[Outcome]:
    """Check a GPU in float32 and in its 16-bit type, and remember it if it passes."""
    outcomes = []
    for precision in ("float32", card.low_precision):
        outcomes.append(check(f"cuda:{card.number}", precision))
        yield outcomes[-1]
    cache = current_cache()
    with suppress(OSError):  # a cache that cannot be written only costs time
        if all(outcome.is_right for outcome in outcomes):
            cache.write(_mark_of(card), b"")
        else:
            (cache.folder / _mark_of(card)).unlink(missing_ok=True)


@cache
def require_right_results(card: Card) -> None:
    """Check a GPU, unless it has passed before, and raise if its results are wrong."""
    if current_cache().read(_mark_of(card)) is not None:
        return
    say(f"Checking once that {card.name} gives the right results.")
    for outcome in check_card(card):
        if not outcome.is_right:
            raise ToolchainError(
                f"Benday will not train on {card.name}, since a few {outcome.precision} steps of a test model came out "
                f"{outcome}. Please report this with what `benday doctor` prints, {OR_CPU}."
            )
