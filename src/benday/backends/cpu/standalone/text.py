"""Names, strings and bytes as C. Whatever a model holds stays data."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from benday.backends.cpu.toolchain import NATIVE
from benday.base.errors import InputError
from benday.base.names import fresh_name
from benday.ir.types import Array

#: The keywords of C and C++, and the lower-case macros of compilers and of common headers.
RESERVED = """
alignas alignof and and_eq asm assert auto bitand bitor bool break case catch char char16_t char32_t char8_t class
co_await co_return co_yield compl complex concept const const_cast consteval constexpr constinit continue decltype
default delete do double dynamic_cast else enum errno explicit export extern false far float for friend goto I i386 if
imaginary inline int interface linux long math_errhandling mips mutable namespace near new noexcept noreturn not not_eq
nullptr operator or or_eq private protected public register reinterpret_cast requires restrict return short signed
sizeof small static static_assert static_cast stderr stdin stdout struct sun switch template this thread_local throw
true try typedef typeid typename typeof typeof_unqual union unix unsigned using virtual void volatile wchar_t while xor
xor_eq yield_core
"""
#: A header of the same name would hide these from every file of the program.
HEADERS = """
alloca assert complex ctype endian errno features fenv float inttypes iso646 limits locale math omp pthread sched setjmp
signal stdalign stdarg stdatomic stdbool stddef stdint stdio stdlib stdnoreturn string strings tgmath threads time uchar
unistd wchar wctype
"""
LONGEST_NAME = 48
LONGEST_TEXT = 1000  # in bytes. The standard promises string literals of 4,095
ROW_BYTES = 1024
ESCAPES = np.array([list(b"\\%03o" % byte) for byte in range(256)], np.uint8)


def check_prefix(name: object) -> str:
    if not isinstance(name, str) or not re.fullmatch(rf"[A-Za-z][A-Za-z0-9_]{{0,{LONGEST_NAME - 1}}}", name):
        raise InputError(
            f"name is {name!r}, which cannot begin a C identifier. Use up to {LONGEST_NAME} letters, digits and "
            "underscores, with a letter first."
        )
    if name.lower() in HEADERS.split():
        raise InputError(f"name is {name!r}, so its header would hide the system's own. Choose another.")
    return name


def _identifier(name: str) -> str:
    words = "_".join(re.findall("[A-Za-z0-9]+", name))[:LONGEST_NAME]
    words = words if words[:1].isalpha() else f"tensor_{words}".rstrip("_")
    could_be_taken = (words.isupper() and len(words) > 2) or words.endswith("_t")  # by a macro or a type
    return f"{words}_" if words in RESERVED.split() or could_be_taken else words


def identifiers(names: Sequence[str]) -> dict[str, str]:
    """Return a distinct C identifier for each name. A name that already is one is kept."""
    taken = {name for name in names if _identifier(name) == name}
    return {name: name if _identifier(name) == name else fresh_name(_identifier(name), taken) for name in names}


def string_literal(text: str | bytes) -> str:
    """Return `text` as a C string literal. It has no asterisk and no trigraph, so it is safe in a comment too."""
    content = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")[:LONGEST_TEXT]
    return '"' + re.sub(rb'[^ -~]|["*?\\]', lambda found: b"\\%03o" % found[0][0], content).decode() + '"'


def byte_rows(content: Array) -> Iterator[bytes]:
    """Yield the initializers of an array of rows. Compilers read strings many times as fast as lists of numbers."""
    for start in range(0, content.size, ROW_BYTES):
        yield b'"' + ESCAPES[content[start : start + ROW_BYTES]].tobytes() + b'",\n'


def pasted(*names: str, given: Sequence[str] = ()) -> str:
    """Return the text of files in native/, with their includes expanded.

    `given` names the files that the text before this one already has.
    """
    seen = set(given)

    def paste(name: str) -> str:
        text = (NATIVE / name).read_text(encoding="utf-8")
        if name in seen and "#ifndef BENDAY_" in text:
            return ""
        seen.add(name)
        return re.sub(r'^#include "(.*)"\n', lambda found: paste(found[1]), text, flags=re.MULTILINE)

    return "\n".join(map(paste, names))
