"""Finds the source and the target in a table whose rows hold an object with a text for each language."""

from dataclasses import replace

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.finding.source import DataSource
from benday.data.tables.nested import keys_inside, unpack_nested
from benday.data.tables.table import ColumnSpec, Table
from benday.tasks.reading.reader import Reader

TRANSLATION = "translation"


def table_of_pairs(
    reader: Reader, source: DataSource, sources: ColumnSpec, targets: ColumnSpec
) -> tuple[Table, ColumnSpec, ColumnSpec]:
    """Read the table, and return it with its columns of sources and of targets.

    Of two languages under `translation`, the first is translated into the second, unless an option names either.
    """
    or_nested = sources if reader.texts_named else replace(sources, names=(*sources.names, TRANSLATION))
    table = reader.table(source, [or_nested, targets], with_labels=True)
    for place in ColumnSpec((TRANSLATION,)).places(table.header)[:1]:
        if not sources.places(table.header):
            unpack_nested(table, [f"{table.header[place]}.{key}" for key in keys_inside(table, place)[:1]])
    languages = [name for name in table.header if name.casefold().startswith(f"{TRANSLATION}.")]
    named = [[table.header[place] for place in column.places(table.header)] for column in (sources, targets)]
    misses_option = (reader.texts_named and not named[0]) or (reader.labels_named and not named[1])
    if not languages or all(named) or misses_option:
        return table, sources, targets

    others = [name for name in languages if name not in (*named[0], *named[1])]
    if len(others) != named.count([]):
        first, second = (*languages, "COLUMN")[:2]
        raise InputError(
            f"{table.name} has the languages {', '.join(languages):.300}. Choose two, as in {option('text', first)} "
            f"{option('label', second)}."
        )
    first, second = (own[0] if own else others.pop(0) for own in named)
    if not any(named):
        reader.notes.append(
            f"The model learns to translate {first} into {second}. For the other direction, give "
            f"{option('text', second)}."
        )
    return table, ColumnSpec((first,)), ColumnSpec((second,))
