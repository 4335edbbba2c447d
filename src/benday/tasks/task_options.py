"""The options that only some tasks take."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from benday.base.errors import InputError
from benday.base.options import option

RewardFunction = Callable[..., Sequence[float]]
#: A function, or `FILE.py:NAME`.
Reward = RewardFunction | str


@dataclass(frozen=True)
class TaskOptions:
    """Each is the argument of `prepare` with its name, and None if that was not given."""

    beta: float | None = None
    reward: Reward | Sequence[Reward] | None = None
    samples: int | None = None
    max_new_tokens: int | None = None
    teacher: Any = None
    query_prefix: str | None = None
    document_prefix: str | None = None
    matryoshka: Sequence[int] | str | None = None
    train_vision: bool | None = None

    @property
    def given(self) -> list[str]:
        """The names of the options that were given."""
        return [field.name for field in fields(self) if getattr(self, field.name) is not None]

    def require_taken(self, task: str | None, taken_by: Mapping[str, Collection[str]]) -> None:
        """Refuse an option that the task has no use for. `taken_by` has each task's options."""
        for name in self.given:
            if name not in taken_by.get(task or "", ()):
                tasks = [other for other, taken in taken_by.items() if name in taken]
                raise InputError(
                    f"{option(name)} is for the task {' or '.join(tasks)}. Give {option('task', tasks[0])}, or leave "
                    "it out."
                )
