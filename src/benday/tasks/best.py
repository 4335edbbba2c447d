"""The weights of a run's best epoch. They wait on disk, so they take no memory."""

import tempfile
from pathlib import Path

import numpy as np

from benday.api.learner import Learner
from benday.base.errors import InputError
from benday.base.files import replacing


class BestWeights:
    def __init__(self, learner: Learner) -> None:
        self._learner, self._folder = learner, tempfile.TemporaryDirectory(prefix="benday-")
        self._names = [*learner.recipe.trainable, *learner.recipe.statistics]
        self.path = Path(self._folder.name, "best")  # beside the checkpoint, if there is one

    def keep(self) -> None:
        with replacing(self.path) as file:
            for name in self._names:
                np.save(file, self._learner.weight(name).copy())

    def restore(self) -> None:
        try:
            with self.path.open("rb") as file:
                for name in self._names:
                    self._learner.set_weight(name, np.load(file).view(self._learner.weight(name).dtype))
        except (OSError, ValueError, EOFError) as error:
            raise InputError(
                f"The best epoch's weights cannot be read from {str(self.path)!r}: {error}. Put that file back, or "
                "train again with a new checkpoint file."
            ) from error
