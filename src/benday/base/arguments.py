"""Checks of the numbers that users pass."""

from typing import Any

import numpy as np

from benday.base.errors import InputError


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
        raise InputError(f"{name} is {value!r}. Give a whole number from {least} to {most}.")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating) or not value > 0:
        raise InputError(f"{name} is {value!r}. Give a number above 0.")
    return float(value)
