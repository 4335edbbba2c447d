"""Steps with a pattern on against steps with it off."""

import numpy as np

import benday as bd
from support.helpers import assert_same


def on_and_off(pattern, model, loss, batch, **options):
    """The two plans, once two steps under each are seen to agree."""
    found, plans = [], []
    for patterns in (None, bd.Patterns(disable=[pattern])):
        trainer = bd.Trainer(
            model, loss, bd.SGD(lr=0.1, momentum=0.5, weight_decay=0.1), patterns=patterns, threads=2, **options
        )
        plans.append(trainer.plan(batch))
        found.append([trainer.step(batch) for _ in range(2)][-1] | dict(trainer.parameters))
    assert all(np.isfinite(each).all() for each in found[0].values())
    assert_same(*found, rtol=2e-4, atol=2e-5)
    return plans
