"""The files that llama.cpp and Ollama run: a whole model, or adapters for one."""

import shlex
from collections.abc import Iterable
from pathlib import Path

from benday.base.files import PathLike, check_writable
from benday.base.progress import activity
from benday.formats.gguf.locating import part_names
from benday.formats.gguf.tensor_types import FILE_TYPES
from benday.formats.pretrained import Pretrained
from benday.models.exporting import OutputFormat, TunedModel
from benday.models.gguf import adapter
from benday.models.gguf.writing import GgufModel, check_modelfile_path, modelfile_beside
from benday.models.pretrained.with_images import require_text_alone
from benday.models.pretrained.writing import source_of


def _files_of_base(source: Pretrained) -> list[Path]:
    """Return the path of the base, or those of all its parts if it is a split GGUF file."""
    base = Path(source.base)
    return [base.parent / name for name in part_names(base.name)]


class Gguf(OutputFormat):
    name, suffix = "gguf", ".gguf"
    dtypes = tuple(FILE_TYPES)
    _checked: GgufModel  # which `write` takes from `check`, since reading a large tokenizer takes seconds

    def check_path(self, path: PathLike, spared: Iterable[PathLike] = ()) -> None:
        super().check_path(path, spared)
        check_modelfile_path(path)

    def check(self, tuned: TunedModel, path: PathLike) -> None:
        self.check_path(path)
        require_text_alone(tuned.model, self.name)
        with activity("Reading the tokenizer"):
            self._checked = GgufModel(tuned.model, tuned.stored_of)
        self._checked.warn_of_differences()
        source = source_of(tuned.model)
        base_files = _files_of_base(source)
        # A whole model may replace the file that was loaded, but in the place of one part of several it would not load.
        if source.is_adapter or len(base_files) > 1:
            check_writable(path, spared=base_files)

    def write(self, tuned: TunedModel, path: PathLike) -> None:
        self._checked.write(path, self.dtype, tuned.sources)

    def advice(self, path: Path) -> str:
        commands = [shlex.join(["llama-cli", "-m", str(path)])]
        if (modelfile := modelfile_beside(path)).exists():
            commands.append(shlex.join(["ollama", "create", path.stem, "-f", str(modelfile)]))
        return "Use it with " + " or ".join(f"`{command}`" for command in commands) + "."


class GgufLora(OutputFormat):
    name, suffix = adapter.FORMAT, ".gguf"
    dtypes = ("float32",)

    def check(self, tuned: TunedModel, path: PathLike) -> None:
        super().check(tuned, path)
        require_text_alone(tuned.model, self.name)
        adapter.check_adapter(tuned.model, tuned.array_of, tuned.changeable)
        check_writable(path, spared=_files_of_base(source_of(tuned.model)))

    def write(self, tuned: TunedModel, path: PathLike) -> None:
        adapter.write_adapter(tuned.model, path, tuned.array_of)

    def advice(self, path: Path) -> str:
        return f"Use it with `{shlex.join(['llama-cli', '-m', 'BASE.gguf', '--lora', str(path)])}`."
