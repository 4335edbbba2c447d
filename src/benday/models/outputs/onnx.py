"""One ONNX file for inference, with dropout off, running statistics in use and adapters merged."""

from pathlib import Path

from benday.base.errors import InputError, ModelError
from benday.base.files import PathLike
from benday.base.options import option
from benday.formats.onnx.editing import switch_to_inference
from benday.formats.onnx.graph import OnnxGraph
from benday.formats.onnx.low_precision import declared_types, store_in_low_precision
from benday.formats.onnx.writing import write_graph
from benday.ir.types import FLOAT32, Array, is_float
from benday.models.adapters import ArrayOf
from benday.models.exporting import OutputFormat, TunedModel
from benday.models.modules.dora import as_plain_lora
from benday.models.modules.model import ModuleModel
from benday.models.onnx.lora import merge_adapters
from benday.models.onnx.quantizing import table_names
from benday.models.onnx.roles import write_roles
from benday.models.pretrained.with_images import require_text_alone
from benday.models.rounding import FLOAT_TYPES, rounded

#: Those of a pretrained model's own files.
PRETRAINED_SUFFIXES = (".json", ".txt", ".model", ".jinja")


class Onnx(OutputFormat):
    name, suffix = "onnx", ".onnx"
    dtypes = tuple(FLOAT_TYPES)

    def check(self, tuned: TunedModel, path: PathLike) -> None:
        super().check(tuned, path)
        require_text_alone(tuned.model, self.name)
        if tuned.model.pretrained and Path(path).suffix.lower() in PRETRAINED_SUFFIXES:
            raise InputError(
                f"{str(path)!r} is no name for the format 'onnx'. Choose another name or {option('format')}."
            )
        if self.has_given_dtype:
            self._graph_for(tuned)

    def write(self, tuned: TunedModel, path: PathLike) -> None:
        self.check_path(path)
        onnx_graph, array_of = self._graph_for(tuned)
        write_graph(onnx_graph, path, array_of, tuned.sources)

    def _graph_for(self, tuned: TunedModel) -> tuple[OnnxGraph, ArrayOf]:
        """Return the graph to write, and the values of its initializers."""
        model, array_of = tuned.model, tuned.array_of
        if isinstance(model, ModuleModel):  # each weight that ONNX has no type for is decoded only while it is written
            model, array_of = model.dequantized(with_values=False), model.decoding(array_of)
            model, array_of = as_plain_lora(model, array_of)
        onnx_graph = model.to_onnx()
        switch_to_inference(onnx_graph)
        merged = merge_adapters(onnx_graph, array_of)
        write_roles(onnx_graph)
        if not self.has_given_dtype:
            return onnx_graph, merged

        # Constants, such as a mask's, and running statistics keep their type.
        dtype = FLOAT_TYPES[self.dtype]
        weights = {*onnx_graph.parameter_names, *model.frozen_weight_names} - table_names(onnx_graph)
        types = {name: own for name, own in declared_types(onnx_graph).items() if name in weights}
        for name, own in types.items():
            if is_float(own) and own not in (FLOAT32, dtype):
                raise ModelError(f"The model's graph computes with {name!r} in {own}. Leave out {option('dtype')}.")
        narrowed = {name for name, own in types.items() if own == FLOAT32 != dtype}
        old_names = store_in_low_precision(onnx_graph, narrowed, dtype) if narrowed else {}

        def stored(name: str) -> Array:
            return rounded(old_names[name], merged(old_names[name]), dtype) if name in old_names else merged(name)

        return onnx_graph, stored
