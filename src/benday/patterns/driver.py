"""Runs rules over a graph until none applies. After an edit, only the ops around it are looked at again."""

from collections import Counter
from collections.abc import Sequence

from benday.errors import ModelError
from benday.ir.graph import Graph, Op
from benday.ir.types import RuleError
from benday.patterns.edit import Edit
from benday.patterns.pattern import Rule, UserRule

#: An op may descend from this many rewrites. No rule that makes progress comes near it.
MOST_GENERATIONS = 64
REWRITES_PER_OP = 50


def apply_rules(graph: Graph, rules: Sequence[Rule], applied: Counter[str]) -> None:
    """Users' patterns go first, and see the ops as the file has them. Clean-ups go next, to bare the larger forms."""
    users = [rule for rule in rules if isinstance(rule, UserRule)]
    clean_ups = [rule for rule in rules if rule.level == "minimal"]
    graph.prune()
    for stage in filter(None, dict.fromkeys((tuple(users), tuple(clean_ups), tuple(rules)))):
        _run(graph, stage, applied)
    for op in graph.ops:
        for region in op.regions:
            apply_rules(region, rules, applied)


def _run(graph: Graph, rules: Sequence[Rule], applied: Counter[str]) -> None:
    by_type: dict[str, list[Rule]] = {}
    pending = dict.fromkeys(reversed(graph.ordered()))  # a stack with no repeats
    lineages: dict[Op, tuple[str, ...]] = {}
    budget = REWRITES_PER_OP * len(pending) + 1000
    while pending:
        op, _ = pending.popitem()
        if op not in graph.ops:
            continue
        if op.type not in by_type:
            by_type[op.type] = [rule for rule in rules if not rule.roots or op.type in rule.roots]
        for rule in by_type[op.type]:
            edit = _try(rule, op)
            made = edit.finish()
            if edit.is_empty:
                continue
            applied[rule.name] += 1
            lineage, budget = (*lineages.get(op, ()), rule.name), budget - 1
            if len(lineage) > MOST_GENERATIONS or not budget:
                raise ModelError(
                    f"The pattern {' and '.join(dict.fromkeys(lineage[-8:]))} loops: it has rewritten {op!r} again and "
                    "again. Its matches() must stop holding for what its apply() makes."
                )
            lineages.update(dict.fromkeys((op, *made), lineage))
            readers = [reader for each in edit.changed for output in each.outputs for reader in output.consumers[:4]]
            pending.update((each, None) for each in (*readers, *edit.changed, op, *made) if each is not graph.sink)
            break


def _try(rule: Rule, op: Op) -> Edit:
    edit, graph = Edit(op), op.graph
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
    return edit
