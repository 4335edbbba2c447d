"""The built-in rules: those that each file of this package lists as its `RULES`."""

from importlib import import_module
from pkgutil import iter_modules

from benday import patterns
from benday.patterns.rule import Rule

_FILES = [import_module(f"{patterns.__name__}.{module_info.name}") for module_info in iter_modules(patterns.__path__)]
#: Where several apply to one op in one stage, the earlier wins. The files come in alphabetical order.
BUILT_IN: list[Rule] = [rule for file in _FILES for rule in getattr(file, "RULES", ())]
