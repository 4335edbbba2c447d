"""Columns of text that mean something only together with another, which a task that reads one would pass over."""

import re
from collections.abc import Collection

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.labels.classes import MISSING
from benday.data.tables.cells import INDEX_COLUMNS
from benday.data.tables.table import ErrorCell, JsonCell, Table

#: What a model would be given beside each. A numbered or lettered twin, such as sentence2, counts too.
SECOND_TEXTS = {
    "premise": ("hypothesis",),
    "question": ("sentence", "passage", "context"),
    "query": ("document", "passage"),
    "instruction": ("input",),
}
#: What it would learn to write after any text.
ANSWERS = ("completion", "response", "answer", "output", "chosen", "target", "summary", "translation")
OBJECT_LIST = re.compile(r"""\[\s*\{\s*["']""")
ROLE_KEY = re.compile(
    r"""(?i)["'](role|from)["']\s*:\s*["'](system|developer|user|human|assistant|gpt|model|bot)["']"""
)
CONTENT_KEY = re.compile(r"""(?i)["'](content|value)["']\s*:""")


def looks_like_messages(cell: str) -> bool:
    """Return whether a CSV file's cell holds a conversation, as JSON or as Python prints one."""
    return bool(OBJECT_LIST.match(cell) and ROLE_KEY.search(cell) and CONTENT_KEY.search(cell))


def _stem(name: str) -> str:
    return re.sub(r"[ _.-]?[12]$|[ _-](a|b|pair)$", "", name.casefold())


def _belong_together(first: str, second: str) -> bool:
    pairs = (first.casefold(), second.casefold()), (second.casefold(), first.casefold())
    return _stem(first) == _stem(second) or any(other in SECOND_TEXTS.get(one, ()) for one, other in pairs)


def require_no_failed_formula(table: Table, row: int, place: int, cell: str) -> None:
    if isinstance(cell, ErrorCell):
        raise table.fault(row, place, f"is {cell}, a formula's error. Fix the formula or remove the row")


def require_plain_text(table: Table, place: int) -> None:
    """Refuse a column with a cell that is no text: a list, an object, NaN or a formula's error."""
    for row, cell in enumerate(table.columns[place]):
        require_no_failed_formula(table, row, place, cell)
        is_nested = isinstance(cell, JsonCell) and isinstance(cell.value, list | dict)
        # A JSON file's string is text, unless it is a list that Python's `str` has printed by accident.
        may_be_list = table.separator is not None or cell.startswith("[{'")
        if is_nested or (may_be_list and looks_like_messages(cell)):
            problem = (
                "holds a list or an object, such as a chat. Write each row as one text, name a part of it such as "
                f"{table.header[place] + '.0'!r}, or give {option('task', 'chat')} or tag"
            )
            raise table.fault(row, place, problem)
        if isinstance(cell, JsonCell) and cell == "NaN":
            raise table.fault(row, place, "is NaN, which marks a missing text. Fill it in or remove the row")


def require_no_missing_text(table: Table, place: int) -> None:
    """Refuse what pandas or a spreadsheet writes to a CSV file for a missing value, which a model would learn."""
    for row, cell in enumerate(table.columns[place] if table.separator else ()):
        if cell in MISSING or cell == "nan":
            problem = f"is {cell}, which marks a missing text. Fill it in or, if it is meant, use JSON Lines"
            raise table.fault(row, place, problem)


def require_whole_text(table: Table, place: int, labels: Collection[int], writes: bool) -> list[str]:
    """Refuse a column that is only part of each example. Return the names of others that are not read.

    `writes` is whether the model is to learn the text itself.
    """
    require_plain_text(table, place)
    if writes:
        require_no_missing_text(table, place)
    own = table.header[place]
    others = [other for other, cells in enumerate(table.columns) if other not in (place, *labels) and any(cells)]
    for name in (table.header[other] for other in others):
        if _belong_together(own, name) or (writes and name.casefold() in ANSWERS):
            raise InputError(
                f"{table.name} has the column {name!r} beside {own!r}, and only that is read. To classify or regress "
                f"a pair, give {option('text')} for each. Or join the two or, to leave {name!r} out, rename it."
            )
    return [table.header[other] for other in others if table.header[other].lower() not in INDEX_COLUMNS]
