"""A model may have more data files than a process may keep open."""

import numpy as np
import onnx
import pytest

import benday as bd
from support.helpers import parse

resource = pytest.importorskip("resource")
LAYERS, MOST_OPEN_FILES = 300, 256


def test_a_model_with_a_file_for_each_tensor_loads(tmp_path):
    weights = {f"w{layer}": np.full(2048, layer, np.float32) for layer in range(LAYERS)}
    nodes = " ".join(f"x{layer + 1} = Add(x{layer}, w{layer})" for layer in range(LAYERS))
    model = parse(f"(float[2048] x0) => (float[2048] x{LAYERS}) {{ {nodes} }}", **weights)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (MOST_OPEN_FILES, limits[1]))
    try:
        bd.load(tmp_path / "model.onnx").save(tmp_path / "copy.onnx")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    parameters = bd.load(tmp_path / "copy.onnx").parameters
    for name, weight in weights.items():
        np.testing.assert_array_equal(parameters[name], weight)
