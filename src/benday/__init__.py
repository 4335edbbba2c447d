"""Benday trains and fine-tunes ONNX models by compiling a whole training step into native kernels."""

from benday import backend
from benday.errors import Error, InputError, MemoryLimitError, ModelError, NonFiniteError, ToolchainError
from benday.onnx_io.builder import Builder
from benday.onnx_io.model import Model, load, lora
from benday.patterns.faces import find_consumers, find_producers, traverse, weight_of
from benday.patterns.pattern import Pattern
from benday.patterns.selection import Patterns
from benday.report.plan import Plan
from benday.runner import Runner
from benday.tasks.finetuning import finetune
from benday.tasks.predicting import predict
from benday.tasks.preparing import prepare
from benday.trainer import Trainer
from benday.training.adaptive import Adadelta, Adagrad, Adamax, Lamb, RMSprop
from benday.training.losses import L1, MSE, NLL, BinaryCrossEntropy, CrossEntropy
from benday.training.optimizers import SGD, Adam, AdamW

__all__ = [
    "L1",
    "MSE",
    "NLL",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "BinaryCrossEntropy",
    "Builder",
    "CrossEntropy",
    "Error",
    "InputError",
    "Lamb",
    "MemoryLimitError",
    "Model",
    "ModelError",
    "NonFiniteError",
    "Pattern",
    "Patterns",
    "Plan",
    "RMSprop",
    "Runner",
    "ToolchainError",
    "Trainer",
    "backend",
    "find_consumers",
    "find_producers",
    "finetune",
    "load",
    "lora",
    "predict",
    "prepare",
    "traverse",
    "weight_of",
]
