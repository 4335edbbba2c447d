"""Names that do not clash."""


def fresh_name(stem: str, taken: set[str]) -> str:
    """Return a name that is not in `taken`, and add it to that set."""
    name, number = stem, len(taken)
    while name in taken:
        name, number = f"{stem}_{number}", number + 1
    taken.add(name)
    return name
