"""What is known while a `forward` is being traced: the mode, the module that is running, and the user's line."""

from __future__ import annotations

import linecache
import os
import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
#: The code between a user's line and the tensors: this package, and what hands an objective its model and batch.
_OWN_FILES = (os.path.join(_PACKAGE, "nn", ""), os.path.join(_PACKAGE, "training", "losses", "forward_passes.py"))


class SourceLine(NamedTuple):
    """A line of the user's code, for messages."""

    file: str
    number: int

    @property
    def is_in_nn(self) -> bool:
        return self.file.startswith(_OWN_FILES)

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{self.file}, line {self.number}" + (f" (`{code}`)" if code else "")


def calling_line() -> SourceLine:
    """Return the innermost line on the stack that is not a part of `benday.nn`."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_OWN_FILES) and frame.f_back:
        frame = frame.f_back
    return SourceLine(frame.f_code.co_filename, frame.f_lineno)


@dataclass
class TraceContext:
    """The state of one run of `forward`."""

    is_training: bool
    module_names: Mapping[int, str]  # by the `id` of each module
    scope: str = ""  # the name of the module whose `forward` is running
    module_outputs: dict[str, Any] = field(default_factory=dict)  # what each module's first call returned
    #: The attributes that modules had before `forward` assigned to them, by the `id` of each module.
    saved_attributes: dict[int, tuple[object, dict[str, Any]]] = field(default_factory=dict)


current_trace: ContextVar[TraceContext | None] = ContextVar("current_trace", default=None)


def current_scope() -> str:
    context = current_trace.get()
    return context.scope if context else ""
