"""The text of a user's file."""

import re
from pathlib import Path

import chardet

from benday.base.errors import InputError

#: Guessing among code pages misreads too many files, so any other must be named.
USUAL_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
#: What another script, or UTF-8 with a stray byte, looks like when it is read as Western text.
GARBLED = re.compile(r"[^\0-\x7f\xa0]{4}|[\xc2\xc3][\xa0-\xbf]|\xe2\u20ac")


def read_text(path: Path, encoding: str | None, notes: list[str]) -> str:
    """With every line ending in a line feed."""
    remedy = "Save it as UTF-8, or name its encoding, as in --encoding cp1251."
    try:
        content = path.read_bytes()
        found = (
            encoding
            or chardet.detect(content, max_bytes=len(content) + 1, include_encodings=USUAL_ENCODINGS)["encoding"]
        )
        text = content.decode(found or "utf-8")
    except OSError as error:
        raise InputError(f"{str(path)!r} cannot be read: {error.strerror}. Check the path.") from error
    except (UnicodeError, LookupError) as error:
        raise InputError(f"{str(path)!r} is not text in a known encoding: {error}. {remedy}") from error
    if "\0" in text:
        raise InputError(f"{str(path)!r} holds zero bytes, so it is not plain text. {remedy}")
    if not encoding and found == "Windows-1252" and (example := re.search(r"\w{0,9}[^\0-\x7f]\S{0,20}", text)):
        if garbled := GARBLED.search(text):
            raise InputError(f"{str(path)!r} is not Unicode, and as Windows-1252 it holds {garbled[0]!r}. {remedy}")
        notes.append(f"{str(path)!r} is read as Windows-1252, as in {example[0]!r}. If that is wrong, give --encoding.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
