"""ONNX's own node tests. Generating them takes half a minute, so a process does it once."""

import warnings
from functools import cache

import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests


@cache
def node_cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name.removeprefix("test_"): case for case in load_model_tests(kind="node")}


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
