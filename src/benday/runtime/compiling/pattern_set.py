"""The patterns that a compile runs."""

from benday.patterns.rule import Rule


class PatternSet:
    """What `benday.Patterns` has chosen: the rules to run, and the names of all that is on, with planning passes."""

    def __init__(self, rules: list[Rule], names: list[str]) -> None:
        self._rules = rules
        self._names = names


def resolve(patterns: PatternSet) -> tuple[list[Rule], list[str]]:
    """Return the rules and the names. They are no attributes of the public class."""
    return patterns._rules, patterns._names
