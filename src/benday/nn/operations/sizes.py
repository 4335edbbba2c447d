"""Sizes of tensor axes, which are integers or, along a free axis such as the batch, symbolic expressions."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, NoReturn

from benday.ir.types import RuleError


@dataclass(frozen=True)
class Formula:
    """A function of two sizes that no polynomial expresses."""

    function: Literal["floor_divide", "min", "max"]
    left: Size
    right: Size

    def __repr__(self) -> str:
        if self.function == "floor_divide":
            return f"(({self.left})//({self.right}))"
        return f"{self.function}({self.left}, {self.right})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Formula) and repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))


#: A factor is the name of a free axis, or a formula.
Factor = str | Formula
#: From each product of factors to its coefficient.
Polynomial = Mapping[tuple[Factor, ...], int]

#: While a model is traced, this answers a comparison that depends on a free axis. It is given the comparison as text.
decide_comparison: ContextVar[Callable[[str], bool] | None] = ContextVar("decide_comparison", default=None)


class UnknownSizeError(RuleError):
    """Python needs the number behind a symbolic size."""


class SymbolicSize:
    """A polynomial over free axes, each of which is taken to be at least 1. It has the arithmetic of an integer."""

    def __init__(self, terms: Polynomial) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), repr(term[0]))))

    @staticmethod
    def named(axis: str) -> SymbolicSize:
        return SymbolicSize({(axis,): 1})

    @property
    def axis_name(self) -> str | None:
        """The name of the free axis that this size is, unless it is a longer expression."""
        (factors, coefficient), *others = self.terms.items()
        is_one_axis = not others and coefficient == 1 and len(factors) == 1
        return factors[0] if is_one_axis and isinstance(factors[0], str) else None

    def __add__(self, other: Size) -> Size:
        if not is_size(other):
            return NotImplemented
        return _simplified([*self.terms.items(), *_terms(other).items()])

    def __mul__(self, other: Size) -> Size:
        if not is_size(other):
            return NotImplemented
        return _simplified(
            (tuple(sorted((*factors, *other_factors), key=repr)), coefficient * other_coefficient)
            for factors, coefficient in self.terms.items()
            for other_factors, other_coefficient in _terms(other).items()
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if is_size(other) else NotImplemented

    def __rsub__(self, other: int) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other) if is_size(other) else NotImplemented

    def __rfloordiv__(self, other: int) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, int | SymbolicSize):
            return NotImplemented
        difference = self - other
        if isinstance(difference, int):
            return difference == 0
        if _lower_bound(difference) > 0 or _lower_bound(-difference) > 0:
            return False
        return _decide(f"{self} == {other}")

    def __ge__(self, other: Size) -> bool:
        return _is_at_least(self, other) if is_size(other) else NotImplemented

    def __le__(self, other: Size) -> bool:
        return _is_at_least(other, self) if is_size(other) else NotImplemented

    def __gt__(self, other: Size) -> bool:
        return not _is_at_least(other, self) if is_size(other) else NotImplemented

    def __lt__(self, other: Size) -> bool:
        return not _is_at_least(self, other) if is_size(other) else NotImplemented

    def __bool__(self) -> bool:
        return self != 0

    def __hash__(self) -> int:
        return hash(repr(self))

    def __index__(self) -> NoReturn:
        raise UnknownSizeError(
            f"Python needs a number here, and the size is {self}, which depends on a free axis. Use it in tensor "
            "arithmetic, slices and shapes only, or give that axis a number in the inputs"
        )

    def __truediv__(self, other: object) -> float:
        if not isinstance(other, int | float | SymbolicSize):
            return NotImplemented
        return self.__index__()

    __rtruediv__ = __pow__ = __truediv__

    def __repr__(self) -> str:
        products = []
        for factors, coefficient in self.terms.items():
            shown = [str(coefficient)] if coefficient != 1 or not factors else []
            products.append("*".join([*shown, *map(str, factors)]))
        return " + ".join(products).replace("+ -", "- ")


Size = int | SymbolicSize
Shape = tuple[Size, ...]


def is_size(value: object) -> bool:
    return isinstance(value, int | SymbolicSize)


def as_size(value: Size) -> Size:
    """Return a NumPy integer as a Python one, and refuse a float."""
    try:
        return value if isinstance(value, SymbolicSize) else operator.index(value)
    except TypeError:
        raise RuleError(f"a size must be an integer, not {value!r}") from None


def _terms(size: Size) -> Polynomial:
    return size.terms if isinstance(size, SymbolicSize) else {(): size}


def _simplified(terms: Iterable[tuple[tuple[Factor, ...], int]]) -> Size:
    sums: dict[tuple[Factor, ...], int] = {}
    for factors, coefficient in terms:
        sums[factors] = sums.get(factors, 0) + coefficient
    sums = {factors: coefficient for factors, coefficient in sums.items() if coefficient}
    return SymbolicSize(sums) if any(sums) else sums.get((), 0)


def _floor_divide(dividend: Size, divisor: Size) -> Size:
    """Divide term by term where that is exact."""
    formula = SymbolicSize({(Formula("floor_divide", dividend, divisor),): 1})
    if len(_terms(divisor)) > 1:
        for multiple in _terms(dividend).values():
            if is_same(dividend, divisor * multiple):
                return multiple
        return formula
    ((divisor_factors, divisor_coefficient),) = _terms(divisor).items()
    quotient = []
    for factors, coefficient in _terms(dividend).items():
        remaining = list(factors)
        for factor in divisor_factors:
            if factor not in remaining:
                return formula
            remaining.remove(factor)
        if coefficient % divisor_coefficient and factors:  # a constant term may round down by itself
            return formula
        quotient.append((tuple(remaining), coefficient // divisor_coefficient))
    return _simplified(quotient)


def _lower_bound(size: Size) -> float:
    bound = 0.0
    for factors, coefficient in _terms(size).items():
        least = [_lower_bound_of_factor(factor) for factor in factors]
        if factors and (coefficient < 0 or min(least) < 0):
            return -math.inf
        bound += coefficient * math.prod(least)
    return bound


def _lower_bound_of_factor(factor: Factor) -> float:
    if isinstance(factor, str):
        return 1
    left, right = _lower_bound(factor.left), _lower_bound(factor.right)
    if factor.function == "floor_divide":
        return 0 if left >= 0 and right > 0 else -math.inf
    return min(left, right) if factor.function == "min" else max(left, right)


def _decide(comparison: str) -> bool:
    decide = decide_comparison.get()
    return decide(comparison) if decide else False


def _is_at_least(size: Size, other: Size) -> bool:
    if is_surely_at_least(size, other):
        return True
    if is_surely_at_least(other, size + 1):
        return False
    return _decide(f"{size} >= {other}")


def is_same(size: Size, other: Size) -> bool:
    """Return whether two sizes are equal whatever the free axes are."""
    if isinstance(size, SymbolicSize):
        return isinstance(other, SymbolicSize) and size.terms == other.terms
    return not isinstance(other, SymbolicSize) and size == other


def is_multiple_of_axes(size: Size) -> bool:
    """Return whether it is a product of free axes and a number, and so is zero only for an empty tensor."""
    terms = size.terms if isinstance(size, SymbolicSize) else {}
    return len(terms) == 1 and all(isinstance(factor, str) for factors in terms for factor in factors)


def may_be_same(size: Size, other: Size) -> bool:
    """Return whether two sizes are equal for some free axes, as far as their difference shows."""
    difference = size - other
    return not isinstance(difference, int) or difference == 0


def is_surely_at_least(size: Size, other: Size) -> bool:
    if _lower_bound(size - other) >= 0:
        return True
    for factors, coefficient in _terms(other).items() if len(_terms(other)) == 1 else ():
        if coefficient == 1 and len(factors) == 1 and isinstance(factors[0], Formula) and factors[0].function == "min":
            return is_surely_at_least(size, factors[0].left) or is_surely_at_least(size, factors[0].right)
    return False


def smaller(size: Size, other: Size) -> Size:
    if is_surely_at_least(other, size):
        return size
    return other if is_surely_at_least(size, other) else SymbolicSize({(Formula("min", size, other),): 1})


def larger(size: Size, other: Size) -> Size:
    if is_surely_at_least(size, other):
        return size
    return other if is_surely_at_least(other, size) else SymbolicSize({(Formula("max", size, other),): 1})


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def free_axes(size: Size) -> Iterator[str]:
    """Yield the names of the free axes that a size depends on."""
    for factors in _terms(size):
        for factor in factors:
            if isinstance(factor, str):
                yield factor
            else:
                yield from free_axes(factor.left)
                yield from free_axes(factor.right)


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            so_far = result[axis]
            if is_same(size, 1) or is_same(size, so_far):
                continue
            if is_same(so_far, 1):
                result[axis] = size
            elif isinstance(size, int) and isinstance(so_far, int):
                raise RuleError(
                    f"the shapes do not broadcast: axis {axis - rank} is {so_far} in one and {size} in another"
                )
            elif isinstance(size, int):
                result[axis] = size
            elif not isinstance(so_far, int):
                result[axis] = larger(size, so_far)
    return tuple(result)


def concrete(shape: Iterable[Size]) -> tuple[int, ...]:
    """Return a shape that has no free axis as plain integers."""
    return tuple(map(operator.index, shape))
