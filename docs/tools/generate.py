"""Fills in the parts of the manual that come from the source. With --check, it only reports those that are stale.

Such a part lies between the lines `<!-- generated: NAME -->` and `<!-- end -->`, where NAME is a key of `PARTS`.
"""

import re
import sys
from pathlib import Path

import registries
from commands import commands
from operators import operator_limits, operators
from python_api import nn_names, python_api

DOCS = Path(__file__).parents[1]
PARTS = {
    part.__name__: part
    for part in (
        commands,
        python_api,
        nn_names,
        operator_limits,
        operators,
        registries.architectures,
        registries.chat_keys,
        registries.column_names,
        registries.data_suffixes,
        registries.output_dtypes,
        registries.stored_versions,
    )
}
REGION = re.compile(r"^<!-- generated: (\w+) -->\n.*?^<!-- end -->$", re.MULTILINE | re.DOTALL)


def filled(text):
    return REGION.sub(lambda found: f"<!-- generated: {found[1]} -->\n\n{PARTS[found[1]]()}\n\n<!-- end -->", text)


def main():
    texts = {page: page.read_text(encoding="utf-8") for page in sorted(DOCS.rglob("*.md"))}
    stale = {page: new for page, text in texts.items() if (new := filled(text)) != text}
    if "--check" in sys.argv and stale:
        names = ", ".join(str(page.relative_to(DOCS)) for page in stale)
        sys.exit(f"The source has changed. Run `python docs/tools/generate.py` to update {names}.")
    for page, text in stale.items():
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
