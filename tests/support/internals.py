"""Looks behind the public names, for the tests that must."""

import numpy as np

import benday as bd
from benday.ir.graph import evaluate


def engine_of(subject):
    return subject._step.engine if isinstance(subject, bd.Trainer) else subject._engine


def profile_of(trainer, batch):
    """The seconds of each kernel of a step."""
    step = trainer._step
    return step.engine.profile(step.entry_point, batch, step.coefficients())


def stored(trainer):
    """The bytes of each tensor in its weight store."""
    store = engine_of(trainer).store
    keys = [*store.layout.state_tensors, *store.layout.offloaded, *(("weight", name) for name in store.layout.frozen)]
    return {key: store.read(key).tobytes() for key in keys}


def by_references(runner, program, given):
    """A program's results by the ops' NumPy references."""
    store = engine_of(runner).store
    feeds = (store.read(feed.key) if feed.is_stored else given[feed.name] for feed in program.feeds)
    found = evaluate(program.graph.outputs, dict(zip(program.graph.inputs, feeds, strict=True)))
    return dict(zip(program.results, found, strict=False))


def stored_weight(builder, name, array, role):
    """A float32 tensor of the builder's model that stays in 16 bits if it comes so, as a pretrained model's does."""
    builder._assembler.add_initializer(name, array.astype(np.float32), role)
    onnx_graph = builder._assembler._onnx_graph
    onnx_graph.arrays[name] = array
    onnx_graph.low_precision_names |= {name} if array.dtype != np.float32 else set()
    return builder[name]
