"""Records as JSON and as a table."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .timing import COMPILED, EAGER, NUMPY, OURS, OWN_KERNEL, Record

_OWN_COLUMNS = (EAGER, COMPILED, NUMPY)


def save(path: Path, machine: dict[str, str], record: Record, keeps_others: bool) -> None:
    """A case that was run before keeps its place. A failed write leaves the file as it was."""
    records = load(path)["records"] if keeps_others and path.exists() else []
    by_name = {(r["group"], r["case"]): r for r in (*records, record)}
    lines = ",\n".join(json.dumps(_rounded(r)) for r in by_name.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_text(
            f'{{"machine": {json.dumps(machine, indent=1)},\n"records": [\n{lines}\n]}}\n'
        )
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text())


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


def duration(seconds: float) -> str:
    seconds = float(f"{seconds:.3g}")
    if seconds < 1e-3:
        return f"{seconds * 1e6:.3g} µs"
    return f"{seconds * 1e3:.3g} ms" if seconds < 1 else f"{seconds:g} s"


def _cells(record: Record) -> dict[str, str]:
    """By column."""
    ratios, ours = speedups(record), record["seconds"][OURS]
    cells = {"case": record["case"], OURS: duration(ours)}
    cells |= {name: f"{ratios.pop(name):.2f}" if name in ratios else "" for name in _OWN_COLUMNS}
    cells["others"] = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
    floors = record["floor_seconds"]
    limit = max(floors, key=floors.get, default=None)
    cells["share of limit"] = f"{floors[limit] / ours:.0%} of {limit}" if limit else ""
    cells["MB, ours / torch"] = " / ".join(f"{n / 1e6:.0f}" for n in record["peak_bytes"].values())
    on_device, column = record.get("device_seconds"), "device time, and best peer's ratio"
    ratio = on_device and over_best_peer({"seconds": on_device})
    cells[column] = duration(on_device[OURS]) if on_device else ""
    cells[column] += f", {ratio:.2f}" if ratio else ""
    return cells


def _rows(records: Sequence[Record]) -> list[list[str]]:
    """The columns' names, and then each heading alone and its cases. No column is empty."""
    cases = [(record["group"], _cells(record)) for record in records]
    columns = [name for name in cases[0][1] if any(cells[name] for _, cells in cases)]
    rows = [columns]
    for heading in dict.fromkeys(group for group, _ in cases):
        rows.append([heading])
        rows += [[cells[name] for name in columns] for group, cells in cases if group == heading]
    return rows


def markdown_table(records: Sequence[Record]) -> str:
    """A peer's column is its time over ours, so a figure under 1 is a loss."""
    columns, *rows = _rows(records)
    lines = [
        "| " + " | ".join(row) + " |" if row[1:] else f"| **{row[0]}** |" + " |" * len(columns[1:])
        for row in (columns, *rows)
    ]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]])


def text_table(records: Sequence[Record]) -> str:
    """The same, for a terminal."""
    return aligned([[f"  {row[0]}", *row[1:]] if row[1:] else row for row in _rows(records)])


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """The first column is set to the left, and the others to the right. One cell is a heading."""
    widths = [max(map(len, column)) for column in zip(*(r for r in rows if r[1:]), strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip()
        for row in rows
    )
