"""Benday trains and fine-tunes ONNX models by compiling a whole training step into native kernels."""

from benday.errors import Error, InputError, ModelError, NonFiniteError, ToolchainError
from benday.onnx_io.builder import Builder
from benday.onnx_io.model import Model, load
from benday.patterns.faces import find_consumers, find_producers, traverse, weight_of
from benday.patterns.pattern import Pattern
from benday.patterns.selection import Patterns
from benday.report.plan import Plan
from benday.runner import Runner
from benday.trainer import Trainer
from benday.training.losses import L1, MSE, NLL, CrossEntropy
from benday.training.optimizers import SGD, Adam, AdamW

__all__ = [
    "L1",
    "MSE",
    "NLL",
    "SGD",
    "Adam",
    "AdamW",
    "Builder",
    "CrossEntropy",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "NonFiniteError",
    "Pattern",
    "Patterns",
    "Plan",
    "Runner",
    "ToolchainError",
    "Trainer",
    "find_consumers",
    "find_producers",
    "load",
    "traverse",
    "weight_of",
]
