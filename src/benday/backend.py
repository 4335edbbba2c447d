"""Benday as an ONNX backend. The module itself is the `onnx.backend.base.Backend`."""

import sys
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from benday.api.runner import Runner
from benday.base.errors import InputError
from benday.models.loading import load


class _Prepared(BackendRep):
    def __init__(self, proto: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        model = load(proto, repair=False)
        self._inputs, self._outputs = list(model.inputs), [info.name for info in proto.graph.output]
        self._runner = Runner(model, **{name: options[name] for name in ("patterns", "threads") if name in options})

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a mapping, a list in the model's order, or the one array."""
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self._inputs):
                raise InputError(f"The model takes {self._inputs}, and {len(listed)} inputs were given.")
            inputs = dict(zip(self._inputs, listed, strict=True))
        batch = {k: numpy_helper.to_array(v) if isinstance(v, onnx.TensorProto) else v for k, v in inputs.items()}
        results = self._runner.run(batch)
        return namedtupledict("Outputs", self._outputs)._make(results[name] for name in self._outputs)  # type: ignore[attr-defined,no-any-return]


class _Backend(ModuleType, Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """It answers for the device alone, so that a test suite sees each refusal and skips nothing."""
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """It takes `Runner`'s `patterns` and `threads`."""
        if not cls.supports_device(device):
            raise InputError(f"device is {device!r}. Benday runs on 'CPU'.")
        return _Prepared(model, kwargs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...] | None:
        names = list(filter(None, node.input))
        batch = dict(inputs if isinstance(inputs, Mapping) else zip(names, inputs, strict=False))
        graph = onnx.GraphProto(node=[node])
        graph.input.extend(map(helper.make_empty_tensor_value_info, dict.fromkeys(names)))
        graph.output.extend(map(helper.make_empty_tensor_value_info, filter(None, node.output)))
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(batch)


sys.modules[__name__].__class__ = _Backend
