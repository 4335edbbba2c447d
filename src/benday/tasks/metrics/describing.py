"""Metrics as text."""

from collections.abc import Iterator

from benday.tasks.metrics.standard import Metrics

MOST_CLASSES_LISTED, MOST_CLASSES_CROSSED, WIDEST_NAME = 30, 10, 24


def describe_metrics(metrics: Metrics) -> str:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, float)}
    return ", ".join(f"{name} {format_metric(name, value)}" for name, value in numbers.items())


def format_metric(name: str, value: float) -> str:
    return f"{value:.2%}" if name in ("accuracy", "exact_match", "wer", "cer") else f"{value:.4f}"


def detail_lines(metrics: Metrics) -> Iterator[str]:
    """Yield lines with the baseline and a table of the classes.

    For a few classes, the table has the confusion matrix too.
    """
    if "baseline" in metrics:
        yield f"The baseline is {describe_metrics(metrics['baseline'])}."
    classes = metrics.get("classes", {})
    names = [
        "".join(character if character.isprintable() else " " for character in name[:WIDEST_NAME]) for name in classes
    ]
    confusion = metrics.get("confusion") if len(classes) <= MOST_CLASSES_CROSSED else None
    rows = [["", "precision", "recall", "f1", "rows", *(f"as {name}" for name in names if confusion)]]
    for number, of_class in enumerate(list(classes.values())[:MOST_CLASSES_LISTED]):
        shares = (f"{of_class[key]:.3f}" for key in rows[0][1:4])
        rows.append([names[number], *shares, *map(str, [of_class["rows"], *(confusion[number] if confusion else ())])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *cells in rows if classes else ():
        yield "  ".join(["", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
    if len(classes) > MOST_CLASSES_LISTED:
        yield f"  and {len(classes) - MOST_CLASSES_LISTED:,} more classes, which --json has."
