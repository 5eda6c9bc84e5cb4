"""Results as JSON, as a table and as a plot.

    python -m benchmarks.harness.report results/NAME.json [PAGE.md]

prints the table and draws the plot. Given a page, it replaces the table between its markers.
"""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .comparison import COMPILED, EAGER, NUMPY, OURS

Record = dict[str, Any]
OWN_KERNEL = "our kernel, pinned"


def save(path: Path, machine: dict[str, str], record: Record, keeps_others: bool) -> None:
    """A case that was run before keeps its place."""
    records = json.loads(path.read_text())["records"] if keeps_others and path.exists() else []
    by_name = {(r["group"], r["case"]): r for r in (*records, record)}
    lines = ",\n".join(json.dumps(_rounded(r)) for r in by_name.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'{{"machine": {json.dumps(machine, indent=1)},\n"records": [\n{lines}\n]}}\n')


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(part) for key, part in value.items()}
    return float(f"{value:.4g}") if isinstance(value, float) else value


def speedups(record: Record) -> dict[str, float]:
    seconds = record["seconds"]
    return {name: time / seconds[OURS] for name, time in seconds.items() if name != OURS}


def over_best_peer(record: Record) -> float | None:
    return min(
        (x for name, x in speedups(record).items() if name not in (NUMPY, OWN_KERNEL)), default=None
    )


def _time(seconds: float) -> str:
    if seconds < 1e-3:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:.3g} s"


def _row(record: Record) -> str:
    ratios, ours = speedups(record), record["seconds"][OURS]
    common = [
        f"{ratios.pop(name):.2f}" if name in ratios else "" for name in (EAGER, COMPILED, NUMPY)
    ]
    others = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
    floors = record["floor_seconds"]
    limit = max(floors, key=floors.get, default=None)
    share = f"{floors[limit] / ours:.0%} of {limit}" if limit else ""
    memory = " / ".join(f"{size / 1e6:.0f}" for size in record["peak_bytes"].values())
    cells = [record["case"], _time(ours), *common, others, share, memory]
    if on_device := record.get("device_seconds"):
        ratio = over_best_peer({"seconds": on_device})
        cells.append(_time(on_device[OURS]) + (f", {ratio:.2f}" if ratio else ""))
    return "| " + " | ".join(cells) + " |"


def table(records: Sequence[Record]) -> str:
    """A peer's column is its time over ours, so a figure under 1 is a loss."""
    columns = (
        "case",
        "ours",
        EAGER,
        COMPILED,
        NUMPY,
        "others",
        "share of limit",
        "MB, ours / torch",
        *["device time, and best peer's ratio"] * any("device_seconds" in r for r in records),
    )
    lines = ["| " + " | ".join(columns) + " |", "|---" * len(columns) + "|"]
    for group in dict.fromkeys(record["group"] for record in records):
        lines.append(f"| **{group}** |" + " |" * (len(columns) - 1))
        lines += [_row(record) for record in records if record["group"] == group]
    return "\n".join(lines)


def plot(path: Path) -> None:
    """A dot for each case, at its speed-up over the fastest peer."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        print("No plot was drawn, since matplotlib is not installed.")
        return
    results = json.loads(path.read_text())
    groups = list(dict.fromkeys(r["group"] for r in results["records"] if over_best_peer(r)))
    figure = Figure((9, 1.3 + 0.3 * len(groups)), layout="constrained")
    axes = figure.subplots()
    for is_wide, marker, color, label in (
        (True, "o", "C0", "float32"),
        (False, "D", "C1", "16-bit"),
    ):
        chosen = [r for r in results["records"] if r["case"].endswith("float32") == is_wide]
        points = [(x, groups.index(r["group"])) for r in chosen if (x := over_best_peer(r))]
        if points:
            axes.scatter(
                *zip(*points, strict=True), s=28, marker=marker, color=color, alpha=0.7, label=label
            )
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(groups)), groups)
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    machine = results["machine"]
    hardware = (
        machine["cuda:0 name"]
        if machine["device"] == "cuda"
        else f"{machine['processor']}, {machine['threads']} threads"
    )
    axes.set(xlabel="speed-up over the fastest peer; left of the line is a loss", title=hardware)
    figure.savefig(path.with_suffix(".png"), dpi=100)


def main(results: str, page: str | None = None) -> None:
    text = table(json.loads(Path(results).read_text())["records"])
    plot(Path(results))
    if page is None:
        print(text)
        return
    markers = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.S)
    Path(page).write_text(markers.sub(lambda _: text + "\n", Path(page).read_text()))


if __name__ == "__main__":
    main(*sys.argv[1:])
