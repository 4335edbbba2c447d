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
    changeable: Collection[str]  # the weights that may no longer be the model's
    sources: Collection[MappedFile]  # the files that weights are read from, which must not have changed


class OutputFormat(ABC):
    """Defining a subclass makes its `name` a choice of `format`."""

    name: ClassVar[str]  # as in `format=`
    suffix: ClassVar[str] = ""  # of its file. A format with none writes a folder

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


def all_formats() -> dict[str, type[OutputFormat]]:
    return dict(sorted({known.name: known for known in registered(_FORMATS, outputs)}.items()))


def format_named(name: str) -> OutputFormat:
    if not isinstance(name, str) or name not in all_formats():
        raise InputError(f"format is {name!r}. {suggest(str(name), all_formats())}")
    return all_formats()[name]()


def require_base_spared(base: str, path: PathLike) -> None:
    """Refuse to replace the folder of a base that an adapter still needs."""
    check_folder(path, spared=filter(os.path.isabs, [base]))
