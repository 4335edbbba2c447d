"""Which patterns there are, and which of them a compile uses."""

from collections.abc import Iterable
from importlib.metadata import entry_points
from types import ModuleType
from typing import get_args

from benday.api.patterns import Pattern, UserRule
from benday.base.errors import InputError, suggest
from benday.patterns.catalog import BUILT_IN
from benday.patterns.rule import Level
from benday.runtime.compiling.pattern_set import PatternSet

LEVELS: tuple[Level, ...] = get_args(Level)
ENTRY_POINT_GROUP = "benday.patterns"
PLANNING_PASSES = ("InPlace", "Fuse")

_from_files: list[Pattern] = []


def _patterns_in(provided: object, source: str, may_be_none: bool = False) -> list[Pattern]:
    """Return the patterns that a plugin provides: as an instance, a class, or a module that defines such classes."""
    if isinstance(provided, ModuleType | dict):
        names = provided if isinstance(provided, dict) else vars(provided)
        classes = [value for value in names.values() if isinstance(value, type) and issubclass(value, Pattern)]
        own = [cls for cls in classes if cls.__module__ == names["__name__"] and cls.matches is not Pattern.matches]
        if not own and not may_be_none:
            raise InputError(
                f"{source} defines no pattern, op, architecture or task. Give it a subclass of benday.Pattern with "
                "matches and apply, a call of benday.define_op, or a subclass of Architecture or Task."
            )
        return [cls() for cls in dict.fromkeys(own)]
    pattern = provided() if isinstance(provided, type) and issubclass(provided, Pattern) else provided
    if not isinstance(pattern, Pattern):
        raise InputError(f"{source} is {provided!r}. Give the name of a pattern, or a benday.Pattern.")
    return [pattern]


def add_plugin_patterns(names: dict[str, object], source: str, may_be_none: bool) -> None:
    """Have the patterns among a plugin's names join the levels of every `Patterns` that is made afterwards."""
    _from_files.extend(_patterns_in(names, source, may_be_none))


def _installed() -> list[Pattern]:
    patterns = []
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        source = f"The installed pattern {entry.name!r} ({entry.value})"
        try:
            patterns += _patterns_in(entry.load(), source)
        except Exception as error:  # a user's code can raise anything
            raise InputError(f"{source} cannot be loaded: {error!r}. Repair or uninstall its package.") from error
    return patterns


class Patterns(PatternSet):
    """The patterns of a level, with those in `enable` (names or `Pattern`s) and without those in `disable`.

    The names "InPlace" and "Fuse" switch the two planning passes, which the level "default" includes.
    """

    def __init__(
        self, level: Level = "default", *, enable: Iterable[str | Pattern] = (), disable: Iterable[str] = ()
    ) -> None:
        enabled, disabled = (
            [value] if isinstance(value, str | Pattern) else list(value) for value in (enable, disable)
        )
        given = [
            p for entry in enabled if not isinstance(entry, str) for p in _patterns_in(entry, "An entry of enable")
        ]
        provided = [UserRule(pattern) for pattern in (*_installed(), *_from_files)]
        rules = [
            *map(UserRule, given),
            *(rule for rule in provided if rule.name not in {p.name for p in given}),
            *BUILT_IN,
        ]
        levels = {rule.name: rule.level for rule in rules} | dict.fromkeys(PLANNING_PASSES, "default")
        for subject, value in (("level", level), *((f"The level of {name}", own) for name, own in levels.items())):
            if value not in LEVELS:
                raise InputError(f"{subject} is {value!r}. {suggest(str(value), LEVELS)}")
        on = {*(entry for entry in enabled if isinstance(entry, str)), *(pattern.name for pattern in given)}
        off = {entry.name if isinstance(entry, Pattern) else entry for entry in disabled}
        for name in (on | off) - levels.keys():
            raise InputError(f"There is no pattern {name!r}. {suggest(str(name), levels)}")
        for name in on & off:
            raise InputError(f"The pattern {name!r} is both enabled and disabled. Choose one.")
        by_level = {name for name, own in levels.items() if LEVELS.index(own) <= LEVELS.index(level)}
        names = [name for name in levels if name in (on | by_level) - off]
        super().__init__([rule for rule in rules if rule.name in names], names)

    def __repr__(self) -> str:
        return f"Patterns('none', enable={self._names})"


def checked_patterns(patterns: object) -> Patterns:
    if not isinstance(patterns, Patterns | None):
        raise InputError(f"patterns is {patterns!r}. Give a benday.Patterns, such as Patterns('minimal').")
    return patterns or Patterns()
