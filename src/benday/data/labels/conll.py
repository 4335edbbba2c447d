"""Reads CoNLL text: a word on each line, in columns, and an empty line after each sentence.

Corpora differ in which columns hold the word and its tag. Few have a line of headings, so those are usually found from
what the columns hold. A file that leaves them in doubt is refused.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import dropwhile, pairwise
from typing import NamedTuple

from benday.base.errors import InputError
from benday.base.options import option
from benday.data.labels.tagged import MARKED_TAG, OUTSIDE, Sentence
from benday.data.tables.cells import is_number

CONLL_SUFFIXES = (".conll", ".conllu", ".conllx", ".iob", ".iob2", ".bio")
#: CoNLL-U has ten columns, of which the fourth holds the part of speech.
UNIVERSAL_COLUMNS, UNIVERSAL_TAG = 10, 3
#: A word's number. CoNLL-U gives a contraction a range, and a word that is only implied a fraction.
WORD_NUMBER = re.compile(r"[0-9]{1,9}([-.][0-9]+)?")
WORD_HEADINGS = ("word", "words", "token", "tokens", "form")
TAG_HEADINGS = ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags")
#: The tags of noun phrases, in English and in German. A column that has them marks phrases, and not entities.
PHRASE_TAGS = {"B-NP", "I-NP", "B-NC", "I-NC"}
#: A comment that numbers its sentence, as in "#sent 1". The number may happen to be a tag too.
NUMBERING_COMMENT = re.compile(r"(?i)# ?(sent|sentence|doc|document|id)([_-]?id)?[:=]? [0-9]+")
QUOTED = re.compile(r'".+"')
EMPTY_CELLS = ("", "_", "-")
#: With more tags than this, and twice as many tags as words, the columns must have been mistaken.
FEW_TAGS = 20
MOST_NUMBERS_AMONG_WORDS = 0.7


def _remedy() -> str:
    return f"Give their numbers, counted from 1, as in {option('text', '2')} and {option('label', '3')}."


class Line(NamedTuple):
    """One line of a CoNLL file: its line number and its columns."""

    number: int
    cells: list[str]


Block = list[Line]


def _cells(line: str) -> list[str]:
    """Split a line at its tabs, or else at its spaces. Between tabs, a word may itself be white space."""
    line = line.rstrip()
    return [cell.strip() or cell for cell in (line.split("\t") if "\t" in line else re.split(" +", line.lstrip(" ")))]


def _split_at_empty_lines(text: str) -> Iterator[Block]:
    block: Block = []
    for number, line in enumerate([*text.split("\n"), ""], 1):
        if line.strip() and not line.startswith("-DOCSTART-"):
            block.append(Line(number, _cells(line)))
        elif block:
            yield block
            block = []


def _starts_with_hash(line: Line) -> bool:
    return line.cells[0].startswith("#")


def _blocks(text: str) -> tuple[list[Block], list[str]]:
    """Return the lines of each sentence, without comments, and the headings of the columns if there are any."""
    blocks = list(_split_at_empty_lines(text))
    lines = [line for block in blocks for line in block]
    if all(QUOTED.fullmatch(line.cells[-1]) for line in lines):  # as R and spreadsheets may write them
        for line in lines:
            line.cells[:] = [cell[1:-1].replace('""', '"') if QUOTED.fullmatch(cell) else cell for cell in line.cells]
    headings = [cell.casefold() for cell in blocks[0][0].cells] if blocks else []
    if set(headings) & set(WORD_HEADINGS) and set(headings) & set(TAG_HEADINGS):
        del blocks[0][0]
    else:
        headings = []
    return _without_comments(blocks), headings


def _without_comments(blocks: Sequence[Block]) -> list[Block]:
    sure = [line.cells for block in blocks for line in block if not _starts_with_hash(line)]
    if not sure:
        return [block for block in blocks if block]
    width = Counter(map(len, sure)).most_common(1)[0][0]
    last_cells = {line.cells[-1] for block in blocks for line in dropwhile(_starts_with_hash, block)}
    is_numbered = width > 1 and all(WORD_NUMBER.fullmatch(cells[0]) for cells in sure)
    has_scheme = _marks_entities(last_cells)

    def is_comment(cells: list[str]) -> bool:
        """Tell a comment from a word.

        A hashtag or a pound sign may begin a sentence too, but then it has a tag as other words do.
        """
        if is_numbered or len(cells) != width or NUMBERING_COMMENT.fullmatch(" ".join(cells)):
            return True
        if cells[-1] in last_cells or cells[-1] in (OUTSIDE, "#") or MARKED_TAG.fullmatch(cells[-1]):
            return False
        # No other word has this tag, but hashtags may have a part of speech of their own.
        is_hashtag = cells[0] != "#" and " " not in cells[0]
        return not is_hashtag or has_scheme or (width == 2 and bool(re.search(r"[0-9= ]", cells[-1])))

    kept = []
    for block in blocks:
        start = 0
        while start < len(block) and _starts_with_hash(block[start]) and is_comment(block[start].cells):
            start += 1
        if block[start:]:
            kept.append(block[start:])
    return kept


def _column(blocks: Iterable[Block], place: int) -> list[str]:
    return [line.cells[place] for block in blocks for line in block]


def _counts_words(blocks: Sequence[Block]) -> bool:
    """Return whether the first column numbers the words of each sentence."""
    if not all(map(WORD_NUMBER.fullmatch, _column(blocks, 0))):
        return False
    numbers = ([int(cell) for cell in _column([block], 0) if cell.isdecimal()] for block in blocks)
    return all(after in (before + 1, 0, 1) for sentence in numbers for before, after in pairwise(sentence))


def _is_identifier(blocks: Sequence[Block], place: int) -> bool:
    """Return whether a column holds numbers or offsets, or names the sentence or document."""
    is_same_in_sentence = all(len(set(_column([block], place))) == 1 for block in blocks)
    has_sentences = any(len(block) > 1 for block in blocks)
    cells = _column(blocks, place)
    numbers = sum(is_number(cell) or bool(WORD_NUMBER.fullmatch(cell)) for cell in cells)
    return (is_same_in_sentence and has_sentences) or numbers > MOST_NUMBERS_AMONG_WORDS * len(cells)


def _marks_entities(cells: Iterable[str]) -> bool:
    tags = set(cells)
    return tags != {OUTSIDE} and all(tag == OUTSIDE or MARKED_TAG.fullmatch(tag) for tag in tags)


def _word_place(blocks: Sequence[Block], width: int) -> int:
    if width > 1 and _counts_words(blocks):
        place = 1
    elif width == 2 and _marks_entities(_column(blocks, 0)) and not _marks_entities(_column(blocks, 1)):
        return 1  # the tag comes first
    else:
        place = 0
    while place < width - 2 and _is_identifier(blocks, place) and not _is_universal(blocks, width):
        place += 1
    return place


def _is_universal(blocks: Sequence[Block], width: int) -> bool:
    return width == UNIVERSAL_COLUMNS and _counts_words(blocks)


def _entity_types(cells: Iterable[str]) -> set[str]:
    """Return the types in a column of marked tags, such as PER for B-PER."""
    return {tag[2:] for tag in set(cells)} - {""}


def _is_nested(inner: Sequence[str], outer: Sequence[str], needs_shared_type: bool) -> bool:
    """Return whether `inner` holds entities within those of `outer`, and not another kind of tag for the same words."""
    coverage = {(inside != OUTSIDE, outside != OUTSIDE) for inside, outside in zip(inner, outer, strict=True)}
    is_strictly_within = (True, False) not in coverage and (False, True) in coverage
    types = _entity_types(outer) & _entity_types(inner) if needs_shared_type else _entity_types(outer)
    return is_strictly_within and bool(types)


def _tag_places(blocks: Sequence[Block], width: int, word_place: int) -> list[int]:
    """Return the column of the tags, or all that could be it."""
    if _is_universal(blocks, width):
        return [UNIVERSAL_TAG]
    if width == 2:
        return [] if _counts_words(blocks) else [1 - word_place]
    columns = {place: _column(blocks, place) for place in range(word_place + 1, width)}
    columns = {place: cells for place, cells in columns.items() if not set(cells) <= {*EMPTY_CELLS}}
    if not columns:
        return []
    last = list(columns)[-1:]
    marked = [place for place, cells in columns.items() if _marks_entities(cells)]
    entities = [place for place in marked if PHRASE_TAGS.isdisjoint(columns[place])]
    is_plain = word_place == 0
    if not entities:
        return last if is_plain or marked == last or set(columns[last[0]]) == {OUTSIDE} else list(columns)
    if is_plain and last[0] not in marked:
        final = set(columns[last[0]])
        if final != {OUTSIDE} and not any(re.search(r"[a-z0-9]", cell) for cell in final):
            return last  # parts of speech, and not a link, an offset or an annotator's name
        has_types = any(_entity_types(columns[place]) for place in entities)
        if final != {OUTSIDE} and not has_types and not _is_identifier(blocks, last[0]):
            return [*entities, *last]  # a bare B or I may only say where the last column's tags begin
    # Corpora of nested entities number their words, or end in a column for a depth that is seldom reached.
    suggests_nesting = _counts_words(blocks) or set(columns[last[0]]) == {OUTSIDE}
    outer = columns[entities[0]]
    if all(_is_nested(columns[place], outer, needs_shared_type=not suggests_nesting) for place in entities[1:]):
        return entities[:1]
    return last if is_plain and last[0] in entities else entities


def _headed_places(blocks: Sequence[Block], headings: Sequence[str], names: Collection[str]) -> list[int]:
    """Return the columns whose heading is one of the names."""
    width = len(blocks[0][0].cells)
    if len(headings) == width - 1 and all(map(is_number, _column(blocks, 0))):  # R gives row numbers no heading
        headings = ["", *headings]
    return [place for place, heading in enumerate(headings[:width]) if heading in names]


def _find_words(blocks: Sequence[Block], headings: Sequence[str], width: int) -> int:
    headed, by_contents = _headed_places(blocks, headings, WORD_HEADINGS), _word_place(blocks, width)
    return headed[0] if headed and by_contents not in headed else by_contents


def _find_tags(blocks: Sequence[Block], headings: Sequence[str], width: int, word_place: int) -> list[int]:
    """Return the column of the tags, or all that could be it. Among several with a tag's heading, entities win."""
    headed = _headed_places(blocks, headings, TAG_HEADINGS)
    entities = [place for place in headed if _marks_entities(_column(blocks, place))]
    return entities or headed or _tag_places(blocks, width, word_place)


def _without_language(words: list[str]) -> list[str]:
    """Remove the language that WikiANN's files put before every word, as in en:London."""
    prefix = re.match(r"[a-z]{2,3}(-[a-z]+)*:", words[0])
    if prefix and len(words) > 1 and all(word.startswith(prefix[0]) for word in words):
        return [word.removeprefix(prefix[0]) for word in words]
    return words


def is_conll(text: str, tags: Collection[str], has_conll_suffix: bool) -> bool:
    """Return whether text that is to be tagged by a model with these tags is CoNLL, and not a sentence on each line."""
    blocks, _ = _blocks(text)
    rows = [line.cells for block in blocks for line in block]
    widths = set(map(len, rows))
    if widths == {1}:
        return not any(" " in line.strip() for line in text.split("\n") if not line.startswith(("# ", "-DOCSTART-")))
    if len(widths) == 1:
        lines = [line for line in text.split("\n") if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
        has_spaces = 2 * sum(" " in cell for cells in rows for cell in cells) > len(rows)
        has_tabs = bool(lines) and all("\t" in line.strip(" ") for line in lines) and not has_spaces
        if has_conll_suffix or has_tabs or (widths <= {2, UNIVERSAL_COLUMNS} and _counts_words(blocks)):
            return True
    # A period both ends sentences and is a tag in the Penn Treebank, so only other tags tell the two apart.
    for place in (-1, 0) if widths == {2} else (-1,):
        found = {cells[place] for cells in rows if len(cells) > 1}
        if found <= set(tags) and any(re.search(r"\w", tag) for tag in found):
            return True
    return False


def sentences_in_conll(
    text: str, name: str, with_tags: bool, word_column: int | None, tag_column: int | None, notes: list[str]
) -> Iterator[Sentence]:
    """Yield each sentence. The columns are counted from 1, and are found unless they are given."""
    blocks, headings = _blocks(text)
    if not blocks:
        return
    width = Counter(len(line.cells) for block in blocks for line in block).most_common(1)[0][0]
    width = max(width, 2) if with_tags else width
    for line in (line for block in blocks for line in block if len(line.cells) != width):
        raise InputError(
            f"Line {line.number} of {name} has {len(line.cells)} columns, not {width}. Write a word and its tag on "
            "each line, and an empty line after each sentence."
        )
    for column in (word_column, tag_column):
        if column is not None and not 1 <= column <= width:
            raise InputError(f"{name} has {width} columns, so there is no column {column}. Count them from 1.")

    word_place = _find_words(blocks, headings, width) if word_column is None else word_column - 1
    tag_places = []
    if with_tags:
        tag_places = [tag_column - 1] if tag_column else _find_tags(blocks, headings, width, word_place)
    if _is_universal(blocks, width):  # a range or a fraction is no word of its own
        blocks = [kept for block in blocks if (kept := [line for line in block if line.cells[0].isdecimal()])]
    if with_tags:
        _require_sure_columns(blocks, name, word_place, tag_places, is_given=bool(word_column and tag_column))
        if blocks and width > 2 and not (word_column and tag_column):
            notes.append(
                f"The words of {name} are read from column {word_place + 1} and the tags from column "
                f"{tag_places[0] + 1}. To choose others, give their numbers with {option('text')} and "
                f"{option('label')}."
            )

    for line in (line for block in blocks for line in block if not line.cells[word_place]):
        raise InputError(f"Line {line.number} of {name} has no word. Fill it in or remove the line.")

    words = iter(_without_language(_column(blocks, word_place))) if blocks else iter(())
    for block in blocks:
        tags = _column([block], tag_places[0]) if with_tags else []
        yield Sentence([next(words) for _ in block], tags, f"line {block[0].number} of {name}")


def _require_sure_columns(
    blocks: Sequence[Block], name: str, word_place: int, tag_places: Sequence[int], is_given: bool
) -> None:
    if not blocks:
        return
    first = blocks[0][0]
    shown = f"line {first.number} has {first.cells!r:.200}"
    if not tag_places or word_place in tag_places:
        raise InputError(
            f"{name} seems to have words and no tags: {shown}. Add tags, or name both columns. {_remedy()}"
        )
    tags, words = (len(set(_column(blocks, place))) for place in (tag_places[0], word_place))
    if len(tag_places) > 1 or (not is_given and tags > max(FEW_TAGS, 2 * words)):
        raise InputError(f"It is unclear which columns of {name} hold the words and the tags: {shown}. {_remedy()}")
