"""Looks behind the public names, for the tests that must."""

import benday as bd
from benday.ir.graph import evaluate


def engine_of(subject):
    return subject._step.engine if isinstance(subject, bd.Trainer) else subject._engine


def profile_of(trainer, batch):
    """The seconds of each kernel of a step."""
    step = trainer._step
    return step.engine.profile(step.request, batch, step.coefficients())


def stored(trainer):
    """The bytes of each tensor in its weight store."""
    store = engine_of(trainer).store
    keys = [*store.layout.slots, *store.layout.offloaded, *(("weight", name) for name in store.layout.frozen)]
    return {key: store.read(key).tobytes() for key in keys}


def by_references(runner, program, given):
    """A program's results by the ops' NumPy references."""
    store = engine_of(runner).store
    feeds = (store.read(feed.key) if feed.is_stored else given[feed.name] for feed in program.feeds)
    found = evaluate(program.graph.outputs, dict(zip(program.graph.inputs, feeds, strict=True)))
    return dict(zip(program.results, found, strict=False))
