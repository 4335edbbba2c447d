"""The tasks: the named subclasses of `Task` in the files of `kinds/`."""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules

from benday.base.errors import ModelError
from benday.tasks import kinds
from benday.tasks.description import Description
from benday.tasks.task import Task


@cache
def all_tasks() -> dict[str, type[Task]]:
    """By name. Those that learn from labels come first, and each before those that derive from it."""
    files = [import_module(f"{kinds.__name__}.{each.name}") for each in iter_modules(kinds.__path__)]
    found = [
        each for file in files for each in vars(file).values() if isinstance(each, type) and issubclass(each, Task)
    ]
    found.sort(key=lambda each: (each.is_of_language, len(each.mro())))
    return {each.name: each for each in found if each.name}


def task_of(description: Description) -> Task:
    if description.name and description.name not in all_tasks():
        raise ModelError(f"The model was tuned for the task {description.name!r}, which is unknown. Upgrade Benday.")
    return (all_tasks()[description.name] if description.name else Task)(description)
