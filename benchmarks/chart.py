"""Draws the training benchmark's figures as bars."""

CONTENDERS = {
    "benday": ("Benday", "#0b6fb8"),
    "eager": ("PyTorch eager", "#a9adb3"),
    "compile": ("torch.compile", "#6d727a"),
}
PANELS = {"time": (130, "Time per step, Benday = 1", "{:.2f}"), "memory": (460, "Extra memory, MiB", "{:,.0f}")}
LONGEST_BAR, ROW = 260, 17


def draw(figures):
    """`figures` maps each workload's title to each contender's time and memory."""
    parts, y = [f'<text x="{x}" y="22" font-weight="bold">{title}</text>' for x, title, _ in PANELS.values()], 30
    most = {key: max(each[key] for found in figures.values() for each in found.values()) for key in PANELS}
    for title, found in figures.items():
        y += ROW + 8
        parts.append(f'<text x="12" y="{y}" font-weight="bold">{title}</text>')
        for name, (label, colour) in CONTENDERS.items():
            if name in found:
                y += ROW
                parts.append(f'<text x="24" y="{y}">{label}</text>')
                for key, (x, _, form) in PANELS.items():
                    width = round(LONGEST_BAR * found[name][key] / most[key])
                    parts.append(f'<rect x="{x}" y="{y - 11}" width="{width}" height="13" fill="{colour}"/>')
                    parts.append(f'<text x="{x + width + 5}" y="{y}">{form.format(found[name][key])}</text>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="780" height="{y + 14}" style="font: 12px sans-serif">'
    return "\n".join([head, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
