"""Tracing with free axes, whose sizes a `forward` may compare.

A comparison is answered both ways in turn. If one way raises, as after `assert length <= limit`, it only checks the
input. If both give a trace and the two differ, the model branches on a size, and no one graph serves all shapes.
"""

from collections.abc import Callable
from typing import NamedTuple

from benday.base.errors import Error
from benday.nn.context import SourceLine, calling_line
from benday.nn.operations.sizes import decide_comparison
from benday.nn.tracing.trace import Trace

MOST_TRIALS = 64


class Comparison(NamedTuple):
    """A comparison of sizes that `forward` has made, and where."""

    text: str
    line: SourceLine


class SymbolicTrace(NamedTuple):
    """A trace with free axes."""

    trace: Trace
    branch: Comparison | None  # with one, the trace holds only for some sizes


def trace_all_sizes(run: Callable[[], Trace]) -> SymbolicTrace:
    pending: list[list[bool]] = [[]]
    traces: list[Trace] = []
    errors: list[Exception] = []
    first_comparison = None
    while pending and len(traces) + len(errors) < MOST_TRIALS:
        given = pending.pop()
        outcome, asked = _try(run, given)
        answers = [*given, *[True] * (len(asked) - len(given))]
        pending += [[*answers[:position], False] for position in range(len(given), len(asked))]
        first_comparison = first_comparison or next(iter(asked), None)
        if isinstance(outcome, Trace):
            traces.append(outcome)
        else:
            errors.append(outcome)
    own_errors = [error for error in errors if isinstance(error, Error)]
    if not traces:
        raise (own_errors or errors)[0]
    # Where tracing itself gave up, real sizes might have got through.
    differs = len(traces) > 1 and len({trace.digest() for trace in traces}) > 1
    return SymbolicTrace(traces[0], first_comparison if differs or pending or own_errors else None)


def _try(run: Callable[[], Trace], answers: list[bool]) -> tuple[Trace | Exception, list[Comparison]]:
    """Trace with those answers to the first comparisons, and with True for any others."""
    asked: list[Comparison] = []
    decided: dict[str, bool] = {}

    def decide(text: str) -> bool:
        if text not in decided:
            decided[text] = answers[len(asked)] if len(asked) < len(answers) else True
            asked.append(Comparison(text, calling_line()))
        return decided[text]

    token = decide_comparison.set(decide)
    try:
        return run(), asked
    except Exception as error:
        return error, asked
    finally:
        decide_comparison.reset(token)
