"""One definition per op type, a file per family. Importing the package registers them all."""

from benday.ops import (
    activations,
    attention,
    collectives,
    contraction,
    control,
    convolution,
    elementwise,
    indexing,
    joining,
    losses,
    normalization,
    pooling,
    random,
    reductions,
    updates,
    views,
)

__all__ = [
    "activations",
    "attention",
    "collectives",
    "contraction",
    "control",
    "convolution",
    "elementwise",
    "indexing",
    "joining",
    "losses",
    "normalization",
    "pooling",
    "random",
    "reductions",
    "updates",
    "views",
]
