"""What `transformer-kernels tune` does: measure a device, and save its table after each step."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import as_completed
from pathlib import Path

import torch

from ..backends import products, tables
from ..errors import ArgumentError
from ..ops.routing import default_backend
from . import crossovers, processes

logger = logging.getLogger("transformer_kernels")

_SHARE_OF_TILES = 0.6  # of the time; the sizes are measured afterwards, with the tiles that won
_LONGEST = 24 * 60  # minutes


def tune(
    device: torch.device,
    minutes: float = 5.0,
    path: Path | None = None,
    report: Callable[[str], object] = logger.info,
) -> Path:
    """Entries that the time does not reach keep their present values. Returns the table's path."""
    if not 0 < minutes <= _LONGEST:
        raise ArgumentError(f"minutes must be above 0 and at most {_LONGEST}, not {minutes}")
    backend, reason = default_backend("attention", device)
    if backend == "torch":
        raise ArgumentError(f"there are no kernels to tune on {device}: {reason}")
    index = torch.empty(0, device=device).get_device()
    path = path or tables.user_path(index)
    table = copy.deepcopy(tables.table_for(index))
    table.origin = str(path)
    tables.save(table, index, path)  # a folder that cannot be written to fails now, not at the end
    for line in _measure(table, device, index, time.time() + 60 * minutes):
        tables.install(index, table)
        tables.save(table, index, path)
        report(line)
    return path


def _measure(
    table: tables.Table, device: torch.device, index: int, deadline: float
) -> Iterator[str]:
    """Fills `table`, and says what it found after each change."""
    if device.type == "cuda":
        from .split_products import measure_split_products

        yield from _measure_tiles(table, device, index, deadline)
        table.wins[products.GPU_KIND] = measure_split_products(device)
        yield _describe(products.GPU_KIND, table.wins[products.GPU_KIND])
    left = crossovers.kinds(device)
    for kind, sizes in crossovers.measure_wins(device, deadline):
        table.wins[kind] = sizes
        left.remove(kind)
        yield _describe(kind, sizes)
    if left:
        yield f"The time ran out with {len(left)} kinds of call left; allow more minutes for those."


def _measure_tiles(
    table: tables.Table, device: torch.device, index: int, deadline: float
) -> Iterator[str]:
    from .attention_tiles import run_search, searches

    count, until = processes.count(index), time.time() + _SHARE_OF_TILES * (deadline - time.time())
    yield f"Searching for attention's tiles in {count} processes."
    with processes.pool(index, count) as pool:
        left = 0
        for done in as_completed([pool.submit(run_search, s, index, until) for s in searches()]):
            found, trials = done.result()
            table.tiles |= found
            left += not trials
            for trial in trials:
                is_wrong = trial.failure.startswith(ArithmeticError.__name__)
                logger.log(logging.WARNING if is_wrong else logging.DEBUG, "%s", trial)
            for entry, tiles in found.items():
                seconds = min((t.seconds for t in trials if t.entry == entry), default=math.inf)
                yield f"{entry}: {tiles or 'not used'}, {seconds * 1e6:.0f} µs"
        if left:
            yield f"The time ran out with {left} searches left; allow more minutes for those."
        shards = [(n, count) for n in range(count)]
        for compiled in [pool.submit(_compile, table, device, deadline, shard) for shard in shards]:
            compiled.result()


def _compile(
    table: tables.Table, device: torch.device, deadline: float, shard: tuple[int, int]
) -> None:
    """Fills Triton's cache for the calls whose sizes one process then measures alone."""
    tables.install(torch.cuda.current_device(), table)
    list(crossovers.measure_wins(device, deadline, shard, timed=False))


def _describe(kind: str, sizes: list[int | None] | None) -> str:
    if sizes is None:
        return f"{kind}: torch's at every size"
    return f"{kind}: ours from size {sizes[0]:,}" + (f" to {sizes[1]:,}" if sizes[1] else "")
