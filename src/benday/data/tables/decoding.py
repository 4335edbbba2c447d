"""The text of a user's file."""

import re
from collections.abc import Iterator
from pathlib import Path

import chardet

from benday.base.errors import InputError
from benday.base.options import option

UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
#: One for each script. Two for the same script are mistaken for each other, so any other must be named.
CODE_PAGES = ("cp1252", "cp1251", "cp1253", "cp932", "cp949", "gb18030")
AROUND_EXAMPLE = 15


def read_text(path: Path, encoding: str | None, notes: list[str]) -> str:
    """Return the file's text, with line feeds for line ends and no byte order mark.

    Joined files have several such marks.
    """
    remedy = f"Save it as UTF-8, or name its encoding, as in {option('encoding', 'cp1250')}."
    try:
        content = path.read_bytes()
        found = encoding or str(
            chardet.detect(content, max_bytes=len(content) + 1, include_encodings=UNICODE + CODE_PAGES)["encoding"]
            or "utf-8"
        )
        text = content.decode(found)
        del content

    except OSError as error:
        raise InputError(f"{str(path)!r} cannot be read: {error.strerror}. Check the path.") from error
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{str(path)!r} is not text in a known encoding: {error}. {remedy}") from error
    if "\0" in text:
        raise InputError(f"{str(path)!r} holds zero bytes, so it is not plain text. {remedy}")
    if not encoding and found.lower() not in UNICODE:
        first = next((place for place, character in enumerate(text) if not character.isascii()), 0)
        example = text[max(first - AROUND_EXAMPLE, 0) : first + AROUND_EXAMPLE]
        notes.append(
            f"{str(path)!r} is not Unicode. As {found} it has {example!r}. If that is wrong, give {option('encoding')}."
        )
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")


def lines_of(text: str) -> Iterator[str]:
    """Yield the lines one at a time. `io.StringIO` would hold a copy, at four bytes a character."""
    return (match[0] for match in re.finditer(r".+\n?|\n", text))
