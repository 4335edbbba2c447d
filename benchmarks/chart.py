"""Draws the training benchmark's figures as bars."""

CONTENDERS = {
    "bfloat16": ("Benday, bfloat16", "#0b6fb8"),
    "benday": ("Benday, float32", "#6db1e3"),
    "autocast": ("PyTorch, autocast", "#6d727a"),
    "compile": ("torch.compile", "#8f949b"),
    "eager": ("PyTorch, eager", "#b9bcc1"),
}
SPEED_X, MEMORY_X, LONGEST_BAR, ROW = 150, 480, 250, 14


def bar(x, y, share, colour, label):
    width = round(LONGEST_BAR * share)
    return (
        f'<rect x="{x}" y="{y - 10}" width="{width}" height="11" fill="{colour}"/>'
        f'<text x="{x + width + 5}" y="{y}">{label}</text>'
    )


def heading(x, y, text):
    return f'<text x="{x}" y="{y}" font-weight="bold">{text}</text>'


def draw(figures):
    """`figures` maps each workload's title to each contender's speed and memory. Each workload has its own scales."""
    y = 22
    parts = [heading(SPEED_X, y, "Speed over eager PyTorch"), heading(MEMORY_X, y, "Memory beyond weights and moments")]
    for title, found in figures.items():
        y += ROW + 8
        parts.append(heading(12, y, title))
        fastest, largest = (max(contender[key] for contender in found.values()) for key in ("speed", "memory"))
        for name, (label, colour) in CONTENDERS.items():
            if name in found:
                y += ROW
                speed, memory = found[name]["speed"], found[name]["memory"]
                parts.append(f'<text x="24" y="{y}">{label}</text>')
                parts.append(bar(SPEED_X, y, speed / fastest, colour, f"{speed:.1f}&#215;"))
                parts.append(bar(MEMORY_X, y, memory / largest, colour, f"{memory:,.0f} MiB"))
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="810" height="{y + 14}" style="font: 12px sans-serif">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
