"""A number that is known only when the C runs. Python's arithmetic on it prints that C, in float64."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


def _operator(template: str) -> Callable[[Formula, Formula | float], Formula]:
    return lambda own, other: Formula(template.format(own.text, text_of(other)))


@dataclass(frozen=True)
class Formula:
    """A float64 expression in C. In Python it is always true, so a test for zero must be made outside it."""

    text: str

    __add__, __radd__ = _operator("({0} + {1})"), _operator("({1} + {0})")
    __sub__, __rsub__ = _operator("({0} - {1})"), _operator("({1} - {0})")
    __mul__, __rmul__ = _operator("({0} * {1})"), _operator("({1} * {0})")
    __truediv__, __rtruediv__ = _operator("({0} / {1})"), _operator("({1} / {0})")
    __pow__, __rpow__ = _operator("pow({0}, {1})"), _operator("pow({1}, {0})")


def text_of(number: Formula | float) -> str:
    return number.text if isinstance(number, Formula) else repr(float(number))
