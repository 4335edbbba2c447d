"""Benday trains and fine-tunes models by compiling a whole training step into native kernels."""

from benday import backend, nn
from benday.api.graph_views import find_consumers, find_producers, traverse, weight_of
from benday.api.own_ops import define_op
from benday.api.patterns import Pattern
from benday.api.runner import Runner
from benday.api.selection import Patterns
from benday.api.trainer import Trainer
from benday.base.errors import Error, InputError, MemoryLimitError, ModelError, NonFiniteError, ToolchainError
from benday.loop.finetuning import finetune
from benday.models.builder import Builder
from benday.models.loading import load
from benday.models.model import Model, lora, quantize
from benday.models.modules.tracing import trace
from benday.report.plan import Plan
from benday.tasks.jobs.evaluating import evaluate
from benday.tasks.jobs.exporting import export
from benday.tasks.jobs.generating import generate
from benday.tasks.jobs.predicting import predict
from benday.tasks.jobs.preparing import prepare
from benday.training.losses.built_in import L1, MSE, NLL, BinaryCrossEntropy, CrossEntropy
from benday.training.optimizers.adaptive import Adadelta, Adagrad, Adamax, Lamb, RMSprop
from benday.training.optimizers.muon import Muon
from benday.training.optimizers.standard import SGD, Adam, AdamW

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
    "Muon",
    "NonFiniteError",
    "Pattern",
    "Patterns",
    "Plan",
    "RMSprop",
    "Runner",
    "ToolchainError",
    "Trainer",
    "backend",
    "define_op",
    "evaluate",
    "export",
    "find_consumers",
    "find_producers",
    "finetune",
    "generate",
    "load",
    "lora",
    "nn",
    "predict",
    "prepare",
    "quantize",
    "trace",
    "traverse",
    "weight_of",
]
