"""Columns of text that mean something only together with another, which a task that reads one would pass over."""

import re
from collections.abc import Collection, Sequence
from itertools import islice

from benday.base.errors import InputError
from benday.data.tables import JsonCell, Table

#: What a model would be given beside each. A numbered or lettered twin, such as sentence2, counts too.
SECOND_TEXTS = {
    "premise": ("hypothesis",),
    "question": ("sentence", "passage", "context"),
    "query": ("document", "passage"),
    "instruction": ("input",),
}
#: What it would learn to write after any text.
ANSWERS = ("completion", "response", "answer", "output", "chosen", "target", "summary", "translation")
CHAT = re.compile(r"""\[\s*\{\s*["'](role|from|content)["']""")
SAMPLED_ROWS, WORDS_OF_PROSE = 100, 4


def _stem(name: str) -> str:
    return re.sub(r"[ _-]?[12]$|[ _-](a|b|pair)$", "", name.casefold())


def _belong_together(first: str, second: str) -> bool:
    pairs = (first.casefold(), second.casefold()), (second.casefold(), first.casefold())
    return _stem(first) == _stem(second) or any(other in SECOND_TEXTS.get(one, ()) for one, other in pairs)


def _is_prose(cells: Sequence[str]) -> bool:
    sample = list(islice(cells, SAMPLED_ROWS))
    return sum(len(each.split()) for each in sample) >= WORDS_OF_PROSE * len(sample)


def require_whole_text(table: Table, place: int, labels: Collection[int], writes: bool) -> list[str]:
    """Refuses a column that is only part of each example. Returns the names of others that hold prose.

    `writes` is whether the model is to learn the text itself.
    """
    for row, cell in enumerate(table.columns[place]):
        if (isinstance(cell, JsonCell) and isinstance(cell.value, list | dict)) or CHAT.match(cell):
            raise table.fault(row, place, "holds a list or an object, such as a chat. Write each row as one text")
    own = table.header[place]
    others = [each for each, cells in enumerate(table.columns) if each not in (place, *labels) and any(cells)]
    for name in (table.header[each] for each in others):
        if _belong_together(own, name) or (writes and name.casefold() in ANSWERS):
            raise InputError(
                f"{table.name} has the column {name!r} beside {own!r}, and this task reads one text for each row. "
                f"Join the two in one column or, to leave {name!r} out, rename it."
            )
    return [table.header[each] for each in others if _is_prose(table.columns[each])]
