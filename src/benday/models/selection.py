"""Picking weights by names and globs, as in `trainable`, `frozen` and an optimizer's groups."""

import fnmatch
from collections.abc import Callable, Iterable

from benday.base.errors import InputError, suggest
from benday.ir.types import is_float
from benday.models.model import Model


def select(model: Model, patterns: Iterable[str] | str, argument: str) -> list[str]:
    """Return the float weights that any of the names or globs picks out."""
    picks = selector(model, argument, [name for name, array in model.arrays.items() if is_float(array.dtype)])
    chosen = {name for pattern in ([patterns] if isinstance(patterns, str) else patterns) for name in picks(pattern)}
    return [name for name in model.roles if name in chosen]


def selector(model: Model, argument: str, among: Iterable[str]) -> Callable[[str], list[str]]:
    """From a name or a glob to the initializers of `among` that it picks out. It keeps no array alive.

    An exact name picks any of them. A glob picks only parameters, unless it matches none, so that "encoder.*" leaves
    masks and statistics alone. A module's name picks what "name.*" would.
    """
    roles = model.roles
    candidates = {name: (name, *roles[name].aliases) for name in among}

    def picks(pattern: str) -> list[str]:
        if not isinstance(pattern, str):
            raise InputError(f"{argument} holds {pattern!r}. Give names or globs, such as 'encoder.*'.")
        matches = [name for name, names in candidates.items() if pattern in names]
        for glob in (pattern, f"{pattern}.*"):
            if not matches:
                matches = [
                    name for name, names in candidates.items() if any(fnmatch.fnmatchcase(n, glob) for n in names)
                ]
                matches = [name for name in matches if roles[name].trains] or matches
        if not matches:
            known = (name for names in candidates.values() for name in names)
            raise InputError(f"{pattern!r} in {argument} matches no float initializer. {suggest(pattern, known)}")
        return matches

    return picks
