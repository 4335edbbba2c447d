"""Records 20 steps of each PyTorch optimizer, with groups, a schedule and clipping, on a problem in float64.

Run it with the `benchmark` extra installed: python tests/recorded/record_optimizers.py
"""

import json
from pathlib import Path

import numpy as np
import torch

CASES = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.2, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {}),
    ("Adam", {"betas": [0.8, 0.9], "amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {}),
    ("Adamax", {}),
    ("Adamax", {"betas": [0.7, 0.9], "eps": 0.01, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.9, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ("Adadelta", {}),
    ("Adadelta", {"rho": 0.5, "eps": 1e-3, "weight_decay": 0.1}),
]


def final_weights(name, settings, adorned):
    """`adorned` adds the schedule, a group for the bias, and clipping."""
    x, labels = torch.tensor(np.sin(np.arange(18.0)).reshape(6, 3)), torch.tensor(np.arange(12.0).reshape(6, 2) % 3 / 2)
    w, b = (torch.tensor(np.cos(np.arange(np.prod(s))).reshape(s), requires_grad=True) for s in ((3, 2), (2,)))
    groups = [{"params": [w]}, {"params": [b]} | ({"weight_decay": 0.5, "lr": 0.02} if adorned else {})]
    optimizer = getattr(torch.optim, name)(groups, **settings)
    for step in range(20):
        if adorned:
            optimizer.param_groups[0]["lr"] = 0.01 * min(step + 1, 5)
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(x @ w + b, labels).backward()
        if adorned:
            torch.nn.utils.clip_grad_norm_([w, b], 0.2)
        optimizer.step()
    return {"w": w.tolist(), "b": b.tolist()}


if __name__ == "__main__":
    rows = [
        [name, settings, each, final_weights(name, settings, each)]
        for name, settings in CASES
        for each in (False, True)
    ]
    Path(__file__).with_name("optimizers.json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
