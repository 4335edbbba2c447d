"""The weights of a run's best epoch. Large ones wait in a temporary file, so they take no memory."""

import shutil
from collections.abc import Collection
from contextlib import suppress
from tempfile import SpooledTemporaryFile
from typing import IO, BinaryIO

import numpy as np

from benday.api.learner import Learner

MOST_IN_MEMORY = 4 << 20


class BestWeights:
    """As one .npy array after another."""

    def __init__(self, learner: Learner) -> None:
        self._learner, self.names = learner, [*learner.recipe.trainable, *learner.recipe.statistics]
        self._file: IO[bytes] | None = None
        self.position: int | None = None  # the batches that they had seen

    def keep(self, position: int, source: BinaryIO | None = None, stored: Collection[str] = ()) -> None:
        """Keep the learner's present weights, but take the `stored` ones from `source`, a file that `write` made."""
        try:
            file = self._filled(SpooledTemporaryFile(MOST_IN_MEMORY), source, set(stored))  # noqa: SIM115
        except OSError:  # a full temporary folder must not end a run
            file = self._filled(SpooledTemporaryFile(), source, set(stored))  # noqa: SIM115
        self.close()
        self._file, self.position = file, position

    def _filled(self, file: IO[bytes], source: BinaryIO | None, stored: set[str]) -> IO[bytes]:
        try:
            if source:
                source.seek(0)
            for name in self.names:
                shape, dtype = self._learner.recipe.whole_type(name)
                array = np.load(source).view(dtype) if source and name in stored else self._learner.weight(name)
                np.save(file, np.ascontiguousarray(array).reshape(shape))
            file.flush()
        except BaseException:
            with suppress(OSError):
                file.close()
            raise
        return file

    def _rewound(self) -> IO[bytes]:
        assert self._file is not None
        self._file.seek(0)
        return self._file

    def restore(self) -> None:
        file = self._rewound()
        for name in self.names:
            self._learner.set_weight(name, np.load(file).view(self._learner.recipe.whole_type(name).dtype), alone=True)

    def write(self, target: BinaryIO) -> None:
        shutil.copyfileobj(self._rewound(), target)

    def close(self) -> None:
        if self._file:
            self._file.close()

    __del__ = close
