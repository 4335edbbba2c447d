"""From a tuned decoder to a GGUF file with its adapters merged, and a Modelfile beside that."""

import json
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from benday.base.errors import InputError, ModelError, NonFiniteError
from benday.base.files import PathLike, check_writable, replacing, replacing_path
from benday.base.folders import keep_edited
from benday.base.mapped import MappedFile, release, require_unchanged
from benday.formats.gguf.tensor_types import FILE_TYPES, tensor_types
from benday.formats.gguf.writing import TensorInfo, write_gguf
from benday.formats.pretrained import GENERATION_CONFIG, Pretrained
from benday.ir.arrays import is_finite
from benday.ir.types import FLOAT16, Array
from benday.models.adapters import ArrayOf
from benday.models.gguf.layout import ROPE_FACTORS, GgufLayout
from benday.models.gguf.mapping import layout_of, settings_of, tensor_mapping_of
from benday.models.gguf.modelfile import HEADING, is_edited, modelfile
from benday.models.gguf.prompts import Prompts
from benday.models.gguf.sampling import LEFT_OUT, sampling_metadata
from benday.models.gguf.tensors import FileTensor
from benday.models.model import Model
from benday.models.modules.model import ModuleModel
from benday.models.pretrained.writing import check_checkpoint, float_pieces, float_weights, require_pretrained
from benday.models.rounding import require_in_range


def require_decoder(model: Model, format: str) -> tuple[ModuleModel, Pretrained, GgufLayout]:
    """Return the model, where it came from and its layout, or refuse a model that llama.cpp does not run."""
    model, source = require_pretrained(model, format)
    layout = layout_of(source.config)
    if source.kind != "causal-lm":
        raise ModelError(
            f"Benday writes GGUF for a model that generates text, and this one has the head {source.kind!r}. Write "
            "the format 'transformers' or 'onnx'."
        )
    return model, source, layout


def modelfile_beside(path: PathLike) -> Path:
    return Path(path).with_suffix(".Modelfile")


def check_modelfile_path(path: PathLike) -> None:
    """Refuse to write a GGUF file if its Modelfile would replace one that is the user's."""
    if not Path(path).name.isprintable():
        raise InputError(f"A Modelfile cannot spell the name {Path(path).name!r}. Choose another.")
    check_writable(beside := modelfile_beside(path), spared=[path])
    if beside.exists() and not beside.read_bytes().startswith(HEADING.encode()):
        raise InputError(f"Writing {str(path)!r} would replace {str(beside)!r}, which Benday did not write. Move that.")


class GgufModel:
    """What goes into the file of a model. Making it refuses a model for which llama.cpp would answer differently."""

    def __init__(self, model: Model, array_of: ArrayOf) -> None:
        model, self._source, self._layout = require_decoder(model, "gguf")
        check_checkpoint(model, array_of)
        shapes, self._weight_of = float_weights(model, array_of)
        self._pieces_of = float_pieces(model, array_of)
        self._settings = dict(settings_of(self._source.config, len(shapes)))
        self._rope_factors: Array | None = self._settings.pop(ROPE_FACTORS, None)
        self._mapping = tensor_mapping_of(self._source.config)
        self._weight_names, self._tensors = dict[str, str](), dict[str, FileTensor]()
        for weight_name, shape in shapes.items():
            if (name := self._layout.tensor_name(weight_name)) is None:
                raise ModelError(f"GGUF has no place for the weight {weight_name!r}. Write the format 'transformers'.")
            experts = model.expert_counts.get(weight_name)
            for tensor in self._mapping.file_tensors(name, shape, experts, self._layout.joins_experts):
                self._weight_names[tensor.name], self._tensors[tensor.name] = weight_name, tensor
        self._shapes = {name: tensor.shape for name, tensor in self._tensors.items()}
        if self._rope_factors is not None:
            self._shapes[ROPE_FACTORS] = self._rope_factors.shape
        self._prompts = Prompts(self._source)
        self._tokenizer_metadata = self._prompts.metadata()

    def warn_of_differences(self) -> None:
        if left_out := [key for key in LEFT_OUT if self._prompts.generation.get(key)]:
            warnings.warn(
                f"GGUF has no place for {' and '.join(left_out)} of the model's generation settings. Give llama.cpp "
                "the like as options.",
                stacklevel=1,
            )
        if modelfile("", self._prompts) is None:
            warnings.warn("The chat template cannot be put into Ollama's form, so there is no Modelfile.", stacklevel=1)

    def _metadata(self) -> dict[str, Any]:
        source = self._source
        metadata: dict[str, Any] = {"general.type": "model"}
        metadata |= sampling_metadata(self._prompts.generation, self._settings["context_length"])
        metadata |= {f"{self._layout.name}.{key}": value for key, value in self._settings.items()}
        if source.processor_config:
            metadata["benday.processor_config"] = json.dumps(source.processor_config)
        if generation := source.settings_in(GENERATION_CONFIG):
            metadata["benday.generation_config"] = json.dumps(generation)
        return metadata | self._tokenizer_metadata

    def write(self, path: PathLike, dtype: str, sources: Collection[MappedFile]) -> None:
        file_type = FILE_TYPES[dtype]
        types = tensor_types(self._shapes, file_type, self._settings["block_count"])

        def checked(name: str, weight: Array) -> Array:
            if types[name] not in ("F32", "BF16"):  # a quantized block's scale is float16 too
                require_in_range(self._weight_names[name], weight, FLOAT16)
            if types[name] not in ("F32", "BF16", "F16") and not is_finite(weight):  # a quantizer would hide that
                raise NonFiniteError(
                    f"The weight {self._weight_names[name]!r} is not finite, so it cannot be quantized. The model "
                    "is damaged; download or tune it again."
                )
            return weight

        def pieces_of(name: str) -> Iterator[Array]:
            if name == ROPE_FACTORS and self._rope_factors is not None:
                yield self._rope_factors
            elif self._mapping.keeps_rows(tensor := self._tensors[name]):
                for rows in tensor.runs:
                    for piece in self._pieces_of(self._weight_names[name], rows):
                        yield self._mapping.to_file(name, checked(name, piece))
            else:
                weight = self._weight_of(self._weight_names[name])
                yield self._mapping.to_file(name, checked(name, weight))
                release(weight)

        tensors = {name: TensorInfo(shape, types[name]) for name, shape in self._shapes.items()}
        with replacing_path(path) as temporary:
            write_gguf(temporary, self._layout.name, file_type.name, self._metadata(), tensors, pieces_of)
            require_unchanged(sources)
        self._write_modelfile(Path(path))

    def _write_modelfile(self, gguf_path: Path) -> None:
        path = modelfile_beside(gguf_path)
        if path.exists() and is_edited(path.read_text("utf-8", errors="replace")):
            place = keep_edited(path, path.with_suffix(""), "Modelfile")
            warnings.warn(f"{path.name} had your edits, so it is kept as {place}.", stacklevel=1)
        if text := modelfile(gguf_path.name, self._prompts):
            with replacing(path) as file:
                file.write(text.encode())
        else:
            path.unlink(missing_ok=True)  # it was for another model
