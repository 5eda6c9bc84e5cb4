"""Speed-ups as pictures. This module needs matplotlib."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .report import over_best_peer
from .timing import Record

Bar = tuple[float, str]  # a speed-up, and a remark to go after it


def dots(records: Sequence[Record], title: str, path: Path) -> None:
    """A line for each heading, with a dot at each case's speed-up over the fastest peer."""
    groups = list(dict.fromkeys(r["group"] for r in records if over_best_peer(r)))
    figure = Figure((9, 1.3 + 0.3 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for is_wide, marker, color, label in (
        (True, "o", "C0", "float32"),
        (False, "D", "C1", "16-bit"),
    ):
        chosen = [r for r in records if r["case"].endswith("float32") == is_wide]
        points = [(x, groups.index(r["group"])) for r in chosen if (x := over_best_peer(r))]
        if points:
            ratios, lines = zip(*points, strict=True)
            axes.scatter(ratios, lines, s=28, marker=marker, color=color, alpha=0.7, label=label)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(groups)), groups)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    if groups:
        axes.legend(loc="lower right")
    axes.set(xlabel="speed-up over the fastest peer; left of the line is a loss", title=title)
    figure.savefig(path, dpi=100)


@matplotlib.rc_context({"text.parse_math": False})  # a label may hold a file's name
def bars(rows: Mapping[str, Mapping[str, Bar]], title: str, path: Path) -> None:
    """For each row's label, a bar for each of its series."""
    series = list(dict.fromkeys(name for row in rows.values() for name in row))
    figure = Figure((9, 1.2 + 0.52 * len(rows)), layout="constrained")
    axes, height = figure.subplots(), 0.76 / len(series)
    for name, color in zip(series, ("#1f5fa8", "#f0a03c"), strict=False):
        having = [(line, row) for line, row in enumerate(rows.values()) if name in row]
        places = [
            line + height * (list(row).index(name) - (len(row) - 1) / 2) for line, row in having
        ]
        found = [row[name] for _, row in having]
        drawn = axes.barh(places, [x for x, _ in found], height, color=color, label=name)
        labels = [f"{x:.1f}x {remark}".rstrip() for x, remark in found]
        box = {"facecolor": "white", "edgecolor": "none", "pad": 0.3}
        axes.bar_label(drawn, labels, padding=3, fontsize=9, bbox=box)
    axes.axvline(1, color="black", linewidth=0.8, linestyle=":", zorder=0)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlim(0, 1.12 * max(1, axes.get_xlim()[1]))
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, fontweight="bold")
    figure.legend(loc="outside lower center", ncols=len(series), frameon=False)
    figure.savefig(path, dpi=110)
