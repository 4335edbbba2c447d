"""What is written of a tuned model, and what a format must do with that."""

import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from benday.base.errors import InputError, suggest
from benday.base.files import PathLike, check_writable
from benday.base.folders import check_folder
from benday.base.mapped import MappedFile
from benday.base.options import option
from benday.base.registries import registered
from benday.formats.file_names import require_fitting_name
from benday.models import outputs
from benday.models.adapters import ArrayOf
from benday.models.model import Model

_FORMATS: list[type["OutputFormat"]] = []


@dataclass(frozen=True)
class TunedModel:
    """A model with the weights that training has reached."""

    model: Model  # whose arrays may be out of date, or left out
    array_of: ArrayOf  # the present value of each
    stored_of: ArrayOf  # the same, but a frozen weight stays in 16 bits, and where it lies
    changeable: Collection[str]  # the weights that may no longer be the model's
    sources: Collection[MappedFile]  # the files that weights are read from, which must not have changed


class OutputFormat(ABC):
    """Defining a subclass makes its `name` a choice of `format`."""

    name: ClassVar[str]  # as in `format=`
    suffix: ClassVar[str] = ""  # of its file. A format with none writes a folder
    dtypes: ClassVar[tuple[str, ...]] = ()  # the values of `dtype` that it takes, with its default first

    def __init__(self, dtype: str | None = None) -> None:
        if dtype is not None and dtype not in self.dtypes:
            remedy = f"Give one of {', '.join(self.dtypes)}" if self.dtypes else "Leave it out"
            others = [name for name, other in all_formats().items() if dtype in other.dtypes]
            remedy += f", or {option('format', others[0])}" if others else ""
            raise InputError(f"The format {self.name!r} has no {option('dtype', dtype)}. {remedy}.")
        self.has_given_dtype = dtype is not None
        self.dtype = dtype or next(iter(self.dtypes), "float32")

    @property
    def is_lossy(self) -> bool:
        """Whether the weights are rounded on their way into the file."""
        return self.dtype != "float32"

    def __init_subclass__(cls) -> None:
        _FORMATS.append(cls)

    def check_path(self, path: PathLike, spared: Iterable[PathLike] = ()) -> None:
        """Refuse a place that cannot be written, or that is among the job's own files, which are `spared`."""
        require_fitting_name(path, self.name, self.suffix)
        (check_writable if self.suffix else check_folder)(path, spared)

    def check(self, tuned: TunedModel, path: PathLike) -> None:
        """Refuse a model that the format cannot hold. This runs before training too."""
        require_fitting_name(path, self.name, self.suffix)

    @abstractmethod
    def write(self, tuned: TunedModel, path: PathLike) -> None:
        """Write the model atomically, once it has been checked."""

    def stem_of(self, path: Path) -> str:
        """Return what the names of the files beside that output start with."""
        return path.stem if self.suffix else path.name

    def advice(self, path: Path) -> str | None:
        """Return a sentence on how to use what has been written, if that is not evident."""
        return None


def all_formats() -> dict[str, type[OutputFormat]]:
    return dict(sorted({known.name: known for known in registered(_FORMATS, outputs)}.items()))


def format_named(name: str, dtype: str | None = None) -> OutputFormat:
    if not isinstance(name, str) or name not in all_formats():
        raise InputError(f"format is {name!r}. {suggest(str(name), all_formats())}")
    return all_formats()[name](dtype)


def format_for(path: PathLike, format: str | None, is_pretrained: bool) -> str:
    """Return the format that is given, or else the one that the output's name asks for.

    A name with no format's ending is a transformers folder for a pretrained model, and an ONNX file for any other.
    """
    if format is not None:
        return format
    suffix = Path(path).suffix.lower()
    by_suffix = (name for name, known in all_formats().items() if suffix and known.suffix == suffix)
    return next(by_suffix, "transformers" if is_pretrained else "onnx")


def require_base_spared(base: str, path: PathLike) -> None:
    """Refuse to replace the folder of a base that an adapter still needs."""
    check_folder(path, spared=filter(os.path.isabs, [base]))
