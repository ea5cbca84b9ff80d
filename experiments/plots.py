"""The one style of all figures. Lines and bars are means; bands and whiskers span the seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLORS = ("#555555", "#0072B2", "#D55E00", "#009E73", "#CC79A7")
_MARKERS = "os^Dv"


def panels(count: int = 1, share_y: bool = False) -> tuple[Figure, Any]:
    figure = Figure(figsize=(min(2.6 + 3.6 * count, 11), 3.6), layout="constrained")
    row = figure.subplots(1, count, sharey=share_y, squeeze=False)[0]
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.set_axisbelow(True)
    return figure, row


def curves(axes: Any, x: Sequence[float], series: Mapping[str, Any], **settings: Any) -> None:
    """Each series has the shape (seeds, len(x))."""
    for index, (name, values) in enumerate(series.items()):
        values, color = np.asarray(values), COLORS[index]
        marker = _MARKERS[index] if len(x) < 20 else None
        axes.plot(x, values.mean(0), color=color, marker=marker, markersize=4, label=name)
        axes.fill_between(x, values.min(0), values.max(0), color=color, alpha=0.2, linewidth=0)
    axes.set(**settings)
    if len(series) > 1:
        axes.legend(frameon=False)


def bars(axes: Any, series: Mapping[str, Any], digits: int = 1, **settings: Any) -> None:
    """Each series has one value a seed."""
    values = np.array(list(series.values()))
    mean = values.mean(1)
    spread = np.abs([mean - values.min(1), values.max(1) - mean])
    drawn = axes.barh(list(series), mean, xerr=spread, color=COLORS[: len(mean)], capsize=3)
    axes.bar_label(drawn, fmt=f"%.{digits}f", padding=3)
    axes.margins(x=0.15)
    axes.invert_yaxis()
    axes.set(**settings)


def save(figure: Figure, file: Path) -> None:
    figure.savefig(file, dpi=100)
    print(f"Wrote {file}")
