"""The CTC loss, against PyTorch's recorded results and a sum over every path in float64."""

from itertools import groupby, product

import numpy as np
import pytest

import benday as bd
from benday import nn
from benday.nn import functional as F
from support import speech_cases as cases

LOGITS, TARGETS, FRAMES, LENGTHS = cases.ctc_arrays()


class Logits(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(LOGITS)

    def forward(self, x):
        return self.weight + x.sum()


@pytest.mark.parametrize("patterns", ["default", "none"])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_loss_and_its_gradient_are_pytorchs(reduction, patterns):
    def loss(model, batch):
        arrays = (batch[name] for name in ("targets", "frames", "lengths"))
        return F.ctc_loss(model(batch).log_softmax(2), *arrays, reduction=reduction, zero_infinity=True)

    model = bd.trace(Logits(), {"x": (np.float32, ["batch"])})
    trainer = bd.Trainer(model, loss, bd.SGD(lr=1), patterns=bd.Patterns(patterns))
    found = trainer.step({"x": np.zeros(len(FRAMES), "f4"), "targets": TARGETS, "frames": FRAMES, "lengths": LENGTHS})
    expected, gradient = cases.recorded(f"ctc {reduction}")
    assert found["loss"] == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(LOGITS - next(iter(trainer.parameters.values())), gradient, atol=1e-5)


def test_each_row_has_the_probability_of_all_its_paths_and_an_impossible_one_none():
    log_probabilities, expected = LOGITS - np.logaddexp.reduce(LOGITS.astype(float), 2, keepdims=True), []
    for row, (targets, frames) in enumerate(cases.CTC_ROWS):
        paths = product(range(4), repeat=frames)
        spelling = [path for path in paths if [label for label, _ in groupby(path) if label] == targets]
        expected.append(sum(np.exp(log_probabilities[range(frames), row, path].sum()) for path in spelling))
    found = F.ctc_loss(F.tensor(LOGITS).log_softmax(2), F.tensor(TARGETS), FRAMES, LENGTHS, reduction="none")
    assert expected[3] == 0
    np.testing.assert_allclose(np.exp(-found.numpy()), expected, rtol=1e-5)
