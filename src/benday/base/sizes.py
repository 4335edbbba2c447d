"""Counts in blocks, and byte counts as text."""

import re

from benday.base.errors import InputError

UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def format_bytes(count: int) -> str:
    power = min(max(0, (count.bit_length() - 1) // 10), len(UNITS) - 1)
    return f"{count / 1024**power:.1f} {UNITS[power]}" if power else f"{count} B"


def parse_bytes(name: str, size: object) -> int:
    """Parse a number of bytes, or text such as "1.5GiB" or "800 MB". A bare K, M, G or T counts in 1024s."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*(?:([kmgt])(i?))?(b?)", str(size).strip().lower())
    if not match or not float(match[1]):
        raise InputError(f"{name} is {size!r}. Give a number of bytes above 0, or text such as '1.5GiB'.")
    base = 1000 if match[4] and not match[3] else 1024
    return int(float(match[1]) * base ** " kmgt".index(match[2] or " "))


def ceil_divide(amount: int, divisor: int) -> int:
    return -(-amount // divisor)


def round_up(amount: int, multiple: int) -> int:
    return ceil_divide(amount, multiple) * multiple


def even_block(extent: int, limit: int, multiple: int = 1) -> int:
    """Return the length of each of the fewest near-equal blocks, none much above `limit`, that cover `extent`."""
    return round_up(ceil_divide(extent, ceil_divide(extent, limit)), multiple)
