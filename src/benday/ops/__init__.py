"""One definition per op type, a file per family. Importing the package registers them all."""

from benday.ops import (
    activations,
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
