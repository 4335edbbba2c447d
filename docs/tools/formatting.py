"""Small pieces of Markdown."""

import re


def code(names, separator=", "):
    return separator.join(f"`{name}`" for name in names)


def table(header, rows):
    lines = [" | ".join(header), "|".join(["---"] * len(header)), *(" | ".join(row) for row in rows)]
    return "\n".join(f"|{line}|" if number == 1 else f"| {line} |" for number, line in enumerate(lines))


def prose(text):
    """Return help text as one line of a table, with its flags as code and no character taken for markup."""
    parts = re.split(
        r"(`[^`]*`|--[a-z][a-z-]*|'[^' ]*\*[^' ]*'|'\{.*?\}'|hf://[^\s;,]*[^\s;,.])", " ".join(text.split())
    )
    for number in range(1, len(parts), 2):
        parts[number] = f"`{parts[number].strip('`')}`"
    return "".join(parts)
