"""Folders in which each file adds a class, such as an architecture, a task or a format."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


@cache
def _import_all(folder: ModuleType) -> None:
    for file in iter_modules(folder.__path__):
        import_module(f"{folder.__name__}.{file.name}")


def registered(classes: list[_Class], folder: ModuleType) -> list[_Class]:
    """Return the `classes`, once each file of the folder has added its own. Those of plugins come last."""
    _import_all(folder)
    return sorted(classes, key=lambda known: not known.__module__.startswith("benday."))
