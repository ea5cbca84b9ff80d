"""Draws the whole-network figures from the tables of docs/performance.md."""

import re
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs/performance.md"
# Each panel's title, the start of its table's heading, and the column to draw.
PANELS = (
    ("H100, timed at commit ef127ba:\nspeed-up over Flax", "H100: timings", "speed-up"),
    ("CPU, timed:\nspeed-up of swap over Flax", "CPU: whole networks", "speed-up"),
    ("H100, from the compiler's plan:\nbytes over Flax's; less is better", "H100: the", "bytes"),
)


def column(heading: str, name: str) -> dict[str, float]:
    """From the first table under the heading: the first number of each row that has one."""
    section = PAGE.read_text("utf-8").split(f"\n## {heading}")[1]
    table = re.findall(r"(?:^\|.*\n)+", section, re.M)[0]
    header, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:]] for line in table.splitlines()
    )
    index = next(index for index, cell in enumerate(header) if cell.startswith(name))
    numbers = {re.sub("[`*]", "", row[0]): re.match(r"[\d.]+", row[index]) for row in rows}
    return {label: float(number[0]) for label, number in numbers.items() if number}


def draw(file: str = str(PAGE.parent / "figures/networks.png")) -> None:
    """The figure of whole networks, from the tables of docs/performance.md."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(14, 3.8), layout="constrained")
    row: Any = figure.subplots(1, len(PANELS))
    for axes, (title, heading, name) in zip(row, PANELS, strict=True):
        values = column(heading, name)
        colors = [
            "#999999" if re.search("Flax|PyTorch|no batch", key) else "#0072B2" for key in values
        ]
        bars = axes.barh(list(values), list(values.values()), color=colors)
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=10, loc="right")
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=100)
