"""The HTML report of a plan."""

from collections import Counter
from typing import Any

import jinja2

from benday.base.sizes import format_bytes

WIDTH, HEIGHT = 1100, 440
ADDRESS_TICKS = 4


def template(name: str) -> jinja2.Template:
    """Return one of the report's templates. Every value is escaped, so a name stays text."""
    loader = jinja2.PackageLoader("benday.report", "templates")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters["bytes"] = format_bytes
    return environment.get_template(name)


def render_page(plan: dict[str, Any]) -> str:
    """Return the HTML page for the result of `Plan.to_json`."""
    blocks = [block for block in plan["tensors"] if not block["is_alias"] or block["last"] > block["first"]]
    top = max((block["address"] + block["extent"] for block in blocks), default=1)
    column, row = WIDTH / max(1, len(plan["kernels"])), HEIGHT / top

    def rectangle(block: dict[str, Any]) -> dict[str, Any]:
        height = max(block["extent"] * row, 0.4)
        box = (
            block["first"] * column,
            HEIGHT - block["address"] * row - height,
            (block["last"] - block["first"] + 1) * column,
        )
        return block | dict(
            zip(("x", "y", "width", "height"), (round(number, 2) for number in (*box, height)), strict=True)
        )

    phases = [step["phase"] for step in plan["kernels"]]
    refused = [request for request in plan["requests"] if request["outcome"] in ("refused", "forbidden")]
    return template("plan.html").render(
        plan=plan,
        width=WIDTH,
        height=HEIGHT,
        rectangles=[rectangle(block) for block in sorted(blocks, key=lambda block: -block["extent"])],
        ticks=[(HEIGHT * (1 - n / ADDRESS_TICKS), top * n // ADDRESS_TICKS) for n in range(ADDRESS_TICKS + 1)],
        peak_x=(plan["peak"] + 0.5) * column,
        backward_x=phases.index("backward") * column if "backward" in phases else None,
        at_peak=sorted((b for b in blocks if b["first"] <= plan["peak"] <= b["last"]), key=lambda b: -b["bytes"]),
        refused=sorted(refused, key=lambda request: request["is_default"]),
        outcomes=Counter(request["outcome"] for request in plan["requests"]).most_common(),
    )
