"""Random tensors have the right moments, and differ from call to call."""

import numpy as np
import pytest

import benday as bd
from support.helpers import parse

#: Node to the mean and the deviation, where x is 0.25 everywhere.
DRAWS = {
    "RandomUniform <shape = [200, 200], low = 2.0, high = 5.0> ()": (3.5, 3 / 12**0.5),
    "RandomUniformLike(x)": (0.5, 12**-0.5),
    "RandomNormal <shape = [200, 200], mean = -1.0, scale = 2.0> ()": (-1, 2),
    "RandomNormalLike <dtype = 11> (x)": (0, 1),
    "Bernoulli(x)": (0.25, 3**0.5 / 4),
    "Multinomial <sample_size = 40000> (logits)": (0.75, 3**0.5 / 4),
}


@pytest.mark.parametrize("node", DRAWS)
def test_moments(node):
    model = parse(f"(float[200,200] x) => (float[] y) {{ y = {node} }}", logits=np.log([[1, 3]], dtype="f"))
    runner, batch = bd.Runner(bd.load(model)), {"x": np.full((200, 200), 0.25)}
    first, second = runner.run(batch)["y"], runner.run(batch)["y"]
    assert (first.mean(), first.std()) == pytest.approx(DRAWS[node], abs=0.02 * DRAWS[node][1])
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02
