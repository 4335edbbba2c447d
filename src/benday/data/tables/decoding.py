"""The text of a user's file, which may be compressed, and larger than memory."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import dropwhile, filterfalse, islice
from pathlib import Path
from typing import Any, BinaryIO

import chardet

from benday.base.errors import InputError
from benday.base.options import option

COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
#: One for each script. Two for the same script are mistaken for each other, so any other must be named.
CODE_PAGES = ("cp1252", "cp1251", "cp1253", "cp932", "cp949", "gb18030")
AROUND_EXAMPLE = 15
BLOCK_SIZE, MOST_SAMPLED_BLOCKS = 1 << 16, 64
BYTE_ORDER_MARK = "\ufeff"


def format_suffix(path: Path) -> str:
    """Return the suffix that tells a file's format, in lower case: `.csv` for `reviews.CSV.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """Open a file to read its bytes, decompressed if its name says so."""
    try:
        with COMPRESSIONS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"{str(path)!r} cannot be read: {cause}. Check the path, and that it is whole.") from error


class TextFile:
    """A text file that can be read several times, piece by piece.

    Its text has line feeds for line ends, and no byte order mark. Joined files have several such marks.
    """

    def __init__(self, path: Path, encoding: str | None, notes: list[str]) -> None:
        self.path, self.name = path, repr(str(path))
        self.encoding = encoding or self._detected_encoding(notes)

    def _detected_encoding(self, notes: list[str]) -> str:
        """Detect the encoding from the first block and those that are not plain ASCII, wherever they are."""
        with opened(self.path) as file:
            blocks = iter(partial(file.read, BLOCK_SIZE), b"")
            first = next(blocks, b"")
            sample = b"".join([first, *islice(filterfalse(bytes.isascii, blocks), MOST_SAMPLED_BLOCKS)])
        found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=UNICODE + CODE_PAGES)
        encoding = str(found["encoding"] or "utf-8")
        if encoding.lower() not in UNICODE:
            text = sample.decode(encoding, errors="replace")
            place = next((place for place, character in enumerate(text) if not character.isascii()), 0)
            example = text[max(place - AROUND_EXAMPLE, 0) : place + AROUND_EXAMPLE]
            notes.append(
                f"{self.name} is not Unicode. As {encoding} it has {example!r}. If that is wrong, give "
                f"{option('encoding')}."
            )
        return encoding

    def _pieces(self, size: int, by_line: bool) -> Iterator[str]:
        remedy = f"Save it as UTF-8, or name its encoding, as in {option('encoding', 'cp1250')}."
        try:
            with opened(self.path) as file, io.TextIOWrapper(file, self.encoding) as text:
                starts_line = True
                for piece in iter(partial(text.readline if by_line else text.read, size), ""):
                    if "\0" in piece:
                        raise InputError(f"{self.name} holds zero bytes, so it is not plain text. {remedy}")
                    piece = piece.removeprefix(BYTE_ORDER_MARK) if starts_line else piece
                    starts_line = piece.endswith("\n")
                    yield piece.replace(f"\n{BYTE_ORDER_MARK}", "\n")
        except (UnicodeError, LookupError) as error:
            raise InputError(f"{self.name} is not text in a known encoding: {error}. {remedy}") from error

    def lines(self) -> Iterator[str]:
        """Yield each line with its line feed."""
        return self._pieces(-1, by_line=True)

    def blocks(self) -> Iterator[str]:
        """Yield the text in pieces of bounded size, however long its lines are."""
        return self._pieces(BLOCK_SIZE, by_line=False)

    def start(self) -> str:
        """Return a part of the text that begins at its first character that is not white space."""
        blocks = dropwhile(str.isspace, self.blocks())
        return "".join(islice(blocks, 2)).lstrip()

    def read(self) -> str:
        return "".join(self.blocks())
