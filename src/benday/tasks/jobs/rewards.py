"""Users' reward functions: finding them, calling them, and checking what they return."""

import inspect
import math
import runpy
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from benday.base.errors import InputError, suggest
from benday.base.options import option
from benday.data.collation.answers import PromptDataset
from benday.ir.types import Array
from benday.tasks.task_options import Reward, RewardFunction

PROMPTS, COMPLETIONS = "prompts", "completions"


def _function_named(address: str) -> RewardFunction:
    path, _, name = address.rpartition(":")
    if not path.endswith(".py"):
        raise InputError(
            f"{option('reward')} is {address!r}. Give a file and a function in it, as in rewards.py:score."
        )
    try:
        defined = runpy.run_path(path, run_name="benday_reward")
    except Exception as error:  # a user's code can raise anything
        raise InputError(f"The file {path!r} cannot be loaded: {type(error).__name__}: {error}") from error
    functions = {key: value for key, value in defined.items() if callable(value)}
    if name not in functions:
        raise InputError(f"The file {path!r} has no function {name!r}. {suggest(name, functions)}")
    return functions[name]  # type: ignore[no-any-return]


class Rewards:
    """The sum of a job's reward functions."""

    def __init__(self, given: Reward | Sequence[Reward] | None) -> None:
        listed = [given] if isinstance(given, str) or callable(given) else list(given or ())
        if not listed or not all(isinstance(reward, str) or callable(reward) for reward in listed):
            raise InputError(
                f"The task grpo needs a function that scores answers. Give {option('reward', 'FILE.py:NAME')}."
            )
        self._functions = [_function_named(reward) if isinstance(reward, str) else reward for reward in listed]
        self.names = [str(getattr(function, "__name__", type(function).__name__)) for function in self._functions]

    def require_arguments(self, columns: Sequence[str]) -> None:
        """Refuse a function that needs an argument which the data has no column for."""
        for name, function in zip(self.names, self._functions, strict=True):
            try:
                inspect.signature(function).bind(**_taken_by(function, dict.fromkeys([*columns, COMPLETIONS])))
            except TypeError as error:
                raise InputError(
                    f"The reward {name} cannot be called ({error}). It can take {COMPLETIONS}, {', '.join(columns)}."
                ) from error

    def of(self, dataset: PromptDataset, rows: Array, completions: list[str]) -> Array:
        """Return the reward of each completion. `rows` has the dataset's row for each."""
        total = np.zeros(len(rows))
        for name, function in zip(self.names, self._functions, strict=True):
            try:
                result = _called(function, dataset, rows, completions)
            except Exception as error:  # a user's code can raise anything
                place = _failing_place(function, dataset, rows, completions)
                raise InputError(f"The reward {name} raised {type(error).__name__} for {place}: {error}.") from error
            total += _checked(result, name, dataset, rows)
        return total


def _taken_by(function: RewardFunction, arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}


def _called(function: RewardFunction, dataset: PromptDataset, rows: Array, completions: list[str]) -> object:
    cells = list(map(dataset.cells_of, rows.tolist()))
    columns = {name: [own[name] for own in cells] for name in cells[0]}
    return function(**_taken_by(function, columns | {COMPLETIONS: list(completions)}))


def _places(dataset: PromptDataset, rows: Array) -> str:
    return (
        " and ".join(map(dataset.place_of, dict.fromkeys(rows.tolist()))) if len(set(rows.tolist())) < 5 else "a batch"
    )


def _failing_place(function: RewardFunction, dataset: PromptDataset, rows: Array, completions: list[str]) -> str:
    """Return the first row for which the function raises by itself, or else all of them."""
    for row in dict.fromkeys(rows.tolist()):
        own = np.flatnonzero(rows == row)
        try:
            _called(function, dataset, rows[own], [completions[place] for place in own])
        except Exception:
            return dataset.place_of(row)
    return _places(dataset, rows)


def _checked(result: Any, name: str, dataset: PromptDataset, rows: Array) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(rows):
        found = f"{len(values)} numbers" if isinstance(values, list | tuple) else repr(values)[:60]
        raise InputError(
            f"The reward {name} returned {found} for the {len(rows)} completions of {_places(dataset, rows)}. Return "
            "a list with one number for each."
        )
    for row, value in zip(rows.tolist(), values, strict=True):
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            raise InputError(
                f"The reward {name} returned {value!r:.60} for {dataset.place_of(row)}. Return a finite number."
            )
    return list(map(float, values))
