"""The text of a user's file."""

from pathlib import Path

import charset_normalizer

from benday.errors import InputError

#: Guessing among all code pages misreads short files, so any other must be named.
USUAL_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_32", "cp1252"]


def read_text(path: Path, encoding: str | None, notes: list[str]) -> str:
    """With every line ending in a line feed."""
    remedy = "Save it as UTF-8, or name its encoding, as in --encoding cp1251."
    try:
        content = path.read_bytes()
        found = None if encoding else charset_normalizer.from_bytes(content, cp_isolation=USUAL_ENCODINGS).best()
        text = content.decode(encoding or (found.encoding if found else "utf_8"))
    except OSError as error:
        raise InputError(f"{str(path)!r} cannot be read: {error.strerror}. Check the path.") from error
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{str(path)!r} is not text in a known encoding: {error}. {remedy}") from error
    if "\0" in text:
        raise InputError(f"{str(path)!r} holds zero bytes, so it is not plain text. {remedy}")
    if found and found.encoding == "cp1252" and not text.isascii():
        example = next(word for word in text.split(" ") if not word.isascii())[:40]
        notes.append(f"{str(path)!r} is read as Windows-1252, as in {example!r}. If that is wrong, give --encoding.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
