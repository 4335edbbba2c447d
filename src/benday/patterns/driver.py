"""Runs rules over a graph until none applies. After an edit, only the ops around it are looked at again."""

from collections import Counter, deque
from collections.abc import Sequence
from functools import cache

from benday.base.errors import ModelError
from benday.ir.graph import Graph, Op
from benday.ir.target import Target
from benday.ir.types import RuleError
from benday.patterns.edit import Edit
from benday.patterns.rule import Rule, Stage

#: A rule that makes progress comes nowhere near so many applications.
REWRITES_PER_OP = 20


def apply_rules(graph: Graph, rules: Sequence[Rule], target: Target, applied: Counter[str]) -> None:
    """Apply the rules to the graph and its regions until none matches, counting each use in `applied`.

    Users' patterns go first, and see the ops as the file has them. Then each stage adds rules to the last.
    """
    users = tuple(rule for rule in rules if rule.goes_first)
    stages = (tuple(rule for rule in rules if rule.stage <= stage) for stage in Stage)
    graph.prune()
    earlier: Sequence[Rule] = ()
    for stage in filter(None, dict.fromkeys((users, *stages))):
        _run(graph, stage, [rule for rule in stage if rule not in earlier], target, applied)
        earlier = stage
    for op in graph.ops:
        for region in op.regions:
            apply_rules(region, rules, target, applied)


def _run(graph: Graph, rules: Sequence[Rule], added: Sequence[Rule], target: Target, applied: Counter[str]) -> None:
    """Run one stage until no rule applies. An op is offered only to the `added` rules, until an edit touches it."""

    @cache
    def rules_for(op_type: str, is_touched: bool) -> list[Rule]:
        return [rule for rule in (rules if is_touched else added) if not rule.roots or op_type in rule.roots]

    pending = dict.fromkeys(reversed(graph.ordered()), False)  # a stack with no repeats
    recent: deque[str] = deque(maxlen=8)
    budget = REWRITES_PER_OP * len(pending) + 200
    edit = Edit(graph, target)
    while pending:
        op, is_touched = pending.popitem()
        for rule in rules_for(op.type, is_touched) if op in graph.ops else ():
            _try(rule, op, edit)
            made = edit.finish()
            if edit.is_empty:  # it has left nothing behind, and serves the next rule
                continue
            applied[rule.name] += 1
            recent.append(rule.name)
            budget -= 1
            if not budget:
                raise ModelError(
                    f"The pattern {' and '.join(dict.fromkeys(recent))} loops: it has rewritten {op!r} again and "
                    "again. Its matches() must stop holding for what its apply() makes."
                )
            readers = [reader for op in edit.changed for output in op.outputs for reader in output.consumers[:4]]
            touched = (*readers, *edit.changed, op, *made)
            pending.update((near, True) for near in touched if near is not graph.sink)
            edit = Edit(graph, target)
            break


def _try(rule: Rule, op: Op, edit: Edit) -> None:
    graph = op.graph
    outside, graph.scope = graph.scope, op.scope
    try:
        rule.rewrite(op, edit)
    except Exception as error:  # a user's code can raise anything
        cause = str(error) if isinstance(error, RuleError) else f"{type(error).__name__}: {error}"
        raise ModelError(
            f"The pattern {rule.name} failed on {op!r}: {cause.rstrip('.')}. Fix or disable it."
        ) from error
    finally:
        graph.scope = outside
