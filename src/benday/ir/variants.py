"""Checks a user's priorities for in-place variants."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real

from benday.base.errors import InputError, suggest


def checked_priorities(subject: str, variants: Iterable[str], priorities: object) -> dict[str, float]:
    if not isinstance(priorities, Mapping):
        raise InputError(
            f"The priorities for {subject} are {priorities!r}. Give a dict, such as {{'ReluInplace': 100}}."
        )
    known = list(variants)
    for variant, priority in priorities.items():
        if variant not in known:
            raise InputError(f"{subject} has no in-place variant {variant!r}. {suggest(str(variant), known)}")
        if not isinstance(priority, Real) or not math.isfinite(priority):
            raise InputError(f"The priority of {variant} for {subject} is {priority!r}. Give a finite number.")
    return {variant: float(priority) for variant, priority in priorities.items()}
