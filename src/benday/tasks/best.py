"""The weights of a run's best epoch. They wait on disk, so they take no memory."""

import tempfile
from pathlib import Path

import numpy as np

from benday.errors import InputError
from benday.files import replacing
from benday.trainer import Trainer, recipe_of


class BestWeights:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._folder = trainer, tempfile.TemporaryDirectory(prefix="benday-")
        self._names = [*recipe_of(trainer).trainable, *recipe_of(trainer).document.statistics_names]
        self.path = Path(self._folder.name, "best")  # beside the checkpoint, if there is one

    def keep(self) -> None:
        with replacing(self.path) as file:
            for name in self._names:
                np.save(file, self._trainer.parameters[name])

    def restore(self) -> None:
        try:
            with self.path.open("rb") as file:
                for name in self._names:
                    self._trainer.parameters[name] = np.load(file).view(self._trainer.parameters[name].dtype)
        except (OSError, ValueError, EOFError) as error:
            raise InputError(
                f"The best epoch's weights cannot be read from {str(self.path)!r}: {error}. Put that file back, or "
                "train again with a new checkpoint file."
            ) from error
