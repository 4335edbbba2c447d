"""The errors that users can catch."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """The base of every error that Benday raises on purpose."""


class ModelError(Error):
    """A model file, or an op in it, cannot be used.

    All unsupported ops are listed at once, when the `Trainer` or `Runner` is made.
    """


class InputError(Error):
    """A batch, a data file or an argument cannot be used. A shape that a node rejects is a `ModelError` too."""


class NonFiniteError(Error):
    """A loss, a weight or a prediction is NaN or infinite.

    `Trainer.step` and `Trainer.gradients` raise it for a loss, unless loss scaling skips the step, and
    `Trainer.evaluate` returns such a loss as it is. `export` and `save` raise it if training has made a weight so.
    """


class MemoryLimitError(Error):
    """No plan fits the memory limit, or the machine. `minimum_bytes` is a limit that would work."""

    def __init__(self, message: str, minimum_bytes: int = 0) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes


class ToolchainError(Error):
    """The C compiler, the build cache, MPI, or a GPU and its software do not work."""


class MismatchError(ModelError, InputError):
    """A node rejects the shapes that reach it, which may be the fault of the model or of the batch."""


class CorruptedStateError(Error):
    """A step was cut short while it changed the state, so part of that is old and part is new."""


class CompilerBugError(Error):
    """A verifier found that Benday's own passes broke an invariant."""


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the known names nearest to `name`."""
    names = list(dict.fromkeys(known))
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    near = [by_lower_case[match] for match in difflib.get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0.5)]
    near = near or [candidate for candidate in names if name.strip("*").lower() in candidate.lower()][:3]
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return "There are none to choose from."
    return f"Choose from {', '.join(map(repr, names[:8]))}{', ...' if len(names) > 8 else ''}."
