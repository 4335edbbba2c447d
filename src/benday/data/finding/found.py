"""Data that has been found, and the choice among its splits."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.finding.source import DataSource
from benday.data.finding.splits import TEST, TRAIN, VALIDATION, split_named

#: For each use of data, the splits that serve it, from the best to the worst.
PREFERRED_SPLITS = {TRAIN: (TRAIN,), VALIDATION: (VALIDATION, TEST), TEST: (TEST, VALIDATION, TRAIN)}


@dataclass
class FoundData:
    """The splits of some data. Each is made only when it is chosen, since that may download it."""

    address: str  # empty for rows in memory
    splits: Mapping[str, Callable[[], DataSource]]  # data that is named for no split is under ""
    other_files: Sequence[str] = ()  # those of its folder that are in no split

    @staticmethod
    def of(source: DataSource) -> "FoundData":
        return FoundData("", {"": lambda: source})

    def choose(self, use: str, notes: list[str], with_validation: bool = False) -> tuple[DataSource, DataSource | None]:
        """Return the split that serves a `use` best, and the validation split if that is wanted and there is one.

        A test split never validates a run unasked, since validation chooses the weights that are kept.
        """
        names, validation = list(self.splits), []
        if len(names) > 1:
            names = next(filter(None, map(self._named, PREFERRED_SPLITS[use])), [])
            validation = self._named(VALIDATION) if with_validation else []
        if len(names) != 1 or len(validation) > 1:
            raise self._unclear(use, names if len(names) != 1 else validation, with_validation)

        if names[0]:
            unused = [name or "the other data files" for name in self.splits if name not in (*names, *validation)]
            validating = f", and {validation[0]} validates" if validation else ""
            leaving = f" Left out: {', '.join(unused):.200}." if unused else ""
            notes.append(f"The split {names[0]} is read{validating}.{leaving}")
        if self.other_files:
            notes.append(
                f"Left out {len(self.other_files):,} other files of {self.address!r}, such as {self.other_files[0]!r}."
            )
        return self.splits[names[0]](), self.splits[validation[0]]() if validation else None

    def _named(self, kind: str) -> list[str]:
        """Return the splits of one kind. A plain `train` wins over `train_small` beside it."""
        names = [name for name in self.splits if split_named(name.rpartition("/")[2]) == kind]
        return [kind] if kind in names and not any("/" in name for name in names) else names

    def _unclear(self, use: str, candidates: list[str], with_validation: bool) -> InputError:
        listed = [name for name in self.splits if name]
        subject = repr(self.address) if self.address else "The data"
        problem = "several that would do" if candidates else f"none that is named {use}"
        remedy = f"Name one, as in {self.address}/{(candidates or listed)[0]}" if self.address else "Give one of them"
        if with_validation:
            remedy += f", and perhaps another as {option('validation')}"
        return InputError(f"{subject} has the splits {', '.join(listed):.300}, and {problem}. {remedy}.")
