"""The marks with which a file says that an answer, or a whole row, is not to be learned."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from benday.base.errors import InputError
from benday.data.tables.table import Table

#: The keys with which other trainers' files say whether to learn a message, and those which say the opposite.
LEARN_KEYS = ("weight", "train", "training", "trainable", "loss", "loss_mask", "step_loss_mask", "loss_scale")
SKIP_KEYS = ("mask", "masked")
#: As columns, these can only be meant for the loss. The others may hold any other data.
WEIGHT_COLUMNS = ("weight", "sample_weight", "loss_weight", "loss_mask", "step_loss_mask", "loss_scale")
#: The columns that say whether a row is a good example, as in unpaired preference data.
VERDICT_COLUMNS = ("label", "labels", "kto_tag", "desirable")
MARK_COLUMNS = (*VERDICT_COLUMNS, *LEARN_KEYS, *SKIP_KEYS, *WEIGHT_COLUMNS)
TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
LIST_OF_FLAGS = re.compile(r"(?i)\[\s*([0-9]|true|false)")
#: A column of these may hold verdicts, but it may as well hold classes.
UNCLEAR_GOOD = {"true", "1", "1.0", "yes", "good", "chosen", "accepted", "desirable"}
UNCLEAR_BAD = {"false", "0", "0.0", "-1", "-1.0", "no", "bad", "rejected", "undesirable"}


def is_wanted(message: Mapping[str, Any]) -> bool:
    """Return whether the message's own keys let it be learned. An error's subject is the cell that holds it."""
    verdict = True
    for key in (*LEARN_KEYS, *SKIP_KEYS):
        if message.get(key) is not None:
            truth = TRUTHS.get(str(message[key]).casefold())
            if truth is None:
                raise InputError(
                    f"has an answer whose {key!r} is {message[key]!r:.40}. An answer is learned whole or not at all, "
                    "so write 1 or 0"
                )
            verdict &= truth == (key in LEARN_KEYS)
    for key in VERDICT_COLUMNS:
        value = str(message.get(key)).casefold()
        if value == "false":
            verdict = False
        elif value in UNCLEAR_BAD:
            raise InputError(
                f"has an answer whose {key!r} is {message[key]!r}, which may be a class or a verdict. Write true or "
                "false to learn only the true answers, or rename the key to learn them all"
            )
    return verdict


def _holds_verdicts(table: Table, place: int) -> bool:
    name = table.header[place]
    key = name.casefold()
    values = {cell.casefold() for cell in table.columns[place]} - {"", "nan"}
    if key not in VERDICT_COLUMNS:
        if values <= TRUTHS.keys():
            return True
        for row, cell in enumerate(table.columns[place]):
            is_weight = key in WEIGHT_COLUMNS and cell.casefold() not in ("", "nan", *TRUTHS)
            if is_weight or LIST_OF_FLAGS.match(cell):
                problem = (
                    f"is {cell:.40}. A row is learned whole or not at all, so write 1 or 0. For one answer of a "
                    'chat, give its message "weight": 0. To learn every row, rename the column'
                )
                raise table.fault(row, place, problem)
        is_unclear = not values.isdisjoint(UNCLEAR_GOOD if key in SKIP_KEYS else UNCLEAR_BAD)
    else:
        if values <= {"true", "false"}:
            return True
        is_unclear = values <= UNCLEAR_GOOD | UNCLEAR_BAD and not values.isdisjoint(UNCLEAR_BAD)
    if is_unclear:
        raise InputError(
            f"The column {name!r} of {table.name} may hold classes or scores, or mark the answers to avoid. Write "
            "true and false if it marks them, or rename the column to learn them all."
        )
    return False


def without_rejected_rows(
    table: Table, read: Collection[int], notes: list[str], names: Collection[str] = MARK_COLUMNS
) -> tuple[Table, list[int]]:
    """Return the table without the rows that a column marks as bad examples, and the places of such columns.

    Only columns with one of the `names` count. Those at the places `read` are the examples' own texts.
    """
    named = (place for place, name in enumerate(table.header) if place not in read and name.casefold() in names)
    places = [place for place in named if _holds_verdicts(table, place)]
    rejected = set[int]()
    for place in places:
        rejecting = table.header[place].casefold() in SKIP_KEYS  # the truth value that leaves a row out
        rejected |= {row for row, cell in enumerate(table.columns[place]) if TRUTHS.get(cell.casefold()) is rejecting}
    if not rejected:
        return table, places
    subject = f"{len(rejected):,} of the {len(table):,} rows of {table.name} are marked as not to be learned"
    if len(rejected) == len(table):
        raise InputError(f"{subject}. Add rows that are to be learned.")
    notes.append(f"{subject}, and are left out.")
    return table.without_rows(rejected), places
