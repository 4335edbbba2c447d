"""What the commands print. Only results go to standard output."""

import json
import math
from typing import Any

from rich.console import Console

from benday.base.console import notices, printable, say, say_notes

__all__ = ["notices", "print_json", "print_text", "printable", "say", "say_notes"]

results = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_text(result: object) -> None:
    results.print(printable(result))


def print_json(result: Any) -> None:
    def finite(value: Any) -> Any:  # JSON has no NaN
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [finite(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    print(json.dumps(finite(result), indent=2))
