"""The base classes of the rewrite rules that the pattern driver runs."""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import Literal

from benday.ir.graph import Op, Tensor
from benday.patterns.edit import Edit

Level = Literal["none", "minimal", "default", "all"]


class Stage(IntEnum):
    """When a rule starts to apply. The driver runs the stages in order, and each keeps the rules of those before."""

    CLEANING = 0  # exposes the larger forms
    RECOGNIZING = 1
    BLOCKING = 2  # waits until selections have moved
    FOLDING = 3  # hides the forms that the others look for


class Rule(ABC):
    """A local rewrite of the graph, which the driver offers the ops that it can be rooted at."""

    level: Level = "default"
    #: Whether it first runs by itself, and so sees the ops as the file has them.
    goes_first = False
    stage = Stage.RECOGNIZING
    #: The op types that it can be rooted at. If empty, it is offered every op.
    roots: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return type(self).__name__

    @abstractmethod
    def rewrite(self, op: Op, edit: Edit) -> None:
        """Change the graph through `edit`, or leave it alone."""


class Replacement(Rule, ABC):
    """A rule that only offers another way to compute its op's output."""

    @abstractmethod
    def replacement(self, op: Op) -> Tensor | None: ...

    def rewrite(self, op: Op, edit: Edit) -> None:
        if tensor := self.replacement(op):
            edit.replace(op, [tensor])
