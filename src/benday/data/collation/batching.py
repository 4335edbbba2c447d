"""How many rows make a batch, and what becomes of those left over."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from benday.base.errors import InputError
from benday.base.sizes import ceil_divide
from benday.data.collation.dataset import Dataset
from benday.data.collation.text_inputs import is_cache
from benday.ir.network import Signature
from benday.ir.types import Array


@dataclass(frozen=True)
class Batching:
    """The batch size, and whether a short last batch is kept, filled up or dropped."""

    size: int
    is_fixed: bool  # the model takes no other size
    fills: bool = False  # a short batch of training repeats rows, which saves it a compile of its own

    @staticmethod
    def choose(
        inputs: Mapping[str, Signature], requested: int | None, ranks: int = 1, usual: int = 32, fills: bool = False
    ) -> "Batching":
        first_axes = (
            signature.shape[0] for name, signature in inputs.items() if signature.shape and not is_cache(name)
        )
        fixed = next((extent * ranks for extent in first_axes if isinstance(extent, int)), None)
        if fixed and requested not in (None, fixed):
            raise InputError(
                f"The model takes batches of exactly {fixed}, not {requested}. Export it with a dynamic axis."
            )
        return Batching(fixed or requested or usual, bool(fixed), fills)

    @property
    def drops(self) -> bool:
        """Whether training leaves out the rows that are left over."""
        return self.is_fixed and not self.fills

    def count(self, dataset: Dataset) -> int:
        if self.drops and len(dataset) < self.size:
            raise InputError(f"{dataset.name} has {len(dataset)} rows, but the model takes batches of {self.size}.")
        return len(dataset) // self.size if self.drops else ceil_divide(len(dataset), self.size)

    def total_steps(self, dataset: Dataset, epochs: int | None, steps: int | None, usual_epochs: int = 1) -> int:
        """Return the length of the run in steps, by whichever of `epochs` and `steps` is reached first."""
        by_epochs = self.count(dataset) * (epochs or usual_epochs) if epochs or not steps else None
        return min(filter(None, (steps, by_epochs)))

    def filled(self, rows: Array, dataset: Dataset) -> Array:
        return np.resize(rows, self.size) if self.fills and (self.is_fixed or len(dataset) > self.size) else rows


@contextmanager
def naming_rows(dataset: Dataset, rows: Array) -> Iterator[None]:
    """Add the batch's row numbers to any `InputError`.

    Its message gives positions in the batch, and the user knows only those in the file.
    """
    try:
        yield
    except InputError as error:
        listed = f"{', '.join(map(str, rows[:8]))}{', ...' if len(rows) > 8 else ''}"
        raise type(error)(f"{error} (This batch holds rows {listed} of {dataset.name}, counted from 0.)") from error
