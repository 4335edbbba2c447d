"""The tasks: the named subclasses of `Task` in the files of `kinds/`, and in plugins."""

from benday.base.errors import ModelError
from benday.base.registries import registered
from benday.models.model import Model
from benday.tasks import kinds
from benday.tasks.config.task_config import TaskConfig
from benday.tasks.task import TASKS, Task


def all_tasks() -> dict[str, type[Task]]:
    """Return the tasks by name. Those that learn from labels come first, and each before those that derive from it."""
    by_name = {str(task.name): task for task in registered(TASKS, kinds)}
    return dict(sorted(by_name.items(), key=lambda item: (item[1].is_of_language, len(item[1].mro()), item[0])))


def task_of(task_config: TaskConfig, model: Model) -> Task:
    if task_config.name and task_config.name not in all_tasks():
        raise ModelError(
            f"The model was tuned for the task {task_config.name!r}, which is unknown. Load its plugin, or "
            "upgrade Benday."
        )
    return (all_tasks()[task_config.name].for_model(model) if task_config.name else Task)(task_config)
