"""What has been measured on a kind of device: tiles, and the sizes from which our kernels win.

`transformer-kernels tune` writes a table to the user's cache folder, and the ones in `measured/`
come from the same command. The user's own is preferred, for the versions that it was made with.
"""

import functools
import hashlib
import importlib.metadata
import json
import logging
import os
import platform
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

FORMAT = 1
SHIPPED = Path(__file__).with_name("measured")

logger = logging.getLogger("transformer_kernels")
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass
class Table:
    tiles: dict[str, list[int | None] | None] = field(default_factory=dict)
    """As `triton/attention/tile_table.py` names and reads them."""
    wins: dict[str, list[int | None] | None] = field(default_factory=dict)
    """For each kind of call, the sizes [from, to) at which ours beats torch's, or None if at none.

    An end of None is no bound.
    """
    origin: str = "nothing has been measured on this kind of device"


_tables: dict[int, Table] = {}
_dependants: list[Any] = []


def cached(function: Function) -> Function:
    """`functools.cache` for a function of the tables: `install` clears it."""
    _dependants.append(functools.cache(function))
    return _dependants[-1]


def install(device: int, table: Table) -> None:
    _tables[device] = table
    for dependant in _dependants:
        dependant.cache_clear()


def table_for(device: int) -> Table:
    """By `Tensor.get_device()`, so -1 is the CPU."""
    if device not in _tables:
        _tables[device] = _find(device)
    return _tables[device]


@functools.cache
def device_name(device: int) -> str:
    if device >= 0:
        return torch.cuda.get_device_name(device)
    cpuinfo = Path("/proc/cpuinfo")
    text = cpuinfo.read_text().split("\n\n")[0] if cpuinfo.exists() else ""
    fields = re.findall(
        r"^(vendor_id|cpu family|model|CPU implementer|CPU part)\s*: (.*)", text, re.M
    )
    return ", ".join([platform.machine(), *(f"{name} {value}" for name, value in fields)])


def versions(device: int) -> dict[str, str]:
    from .. import __version__

    found = {"transformer_kernels": __version__, "torch": str(torch.__version__)}
    if device >= 0:
        return found | {"triton": importlib.metadata.version("triton")}
    return found | {"threads": str(torch.get_num_threads())}


def user_path(device: int) -> Path:
    key = json.dumps([device_name(device), versions(device)])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    name = f"{_slug(device_name(device))}-{hashlib.sha256(key.encode()).hexdigest()[:8]}.json"
    return cache / "transformer_kernels" / name


def shipped_path(device: int) -> Path:
    return SHIPPED / f"{_slug(device_name(device))}.json"


def _slug(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", name.lower()).strip("-")


def save(table: Table, device: int, path: Path) -> None:
    """Through a temporary file, so that a running program never reads half of one."""
    header = {"format": FORMAT, "device": device_name(device), "versions": versions(device)}
    text = json.dumps(header | {"wins": table.wins, "tiles": table.tiles}, indent=1)
    text = re.sub(r"\[\n[^]]*\]", lambda numbers: json.dumps(json.loads(numbers[0])), text)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{os.getpid()}.tmp")
    temporary.write_text(text + "\n")
    temporary.replace(path)


def _find(device: int) -> Table:
    problems = []
    for path, is_users in ((user_path(device), True), (shipped_path(device), False)):
        if not os.path.exists(path):
            continue
        try:
            table = _read(path, device, is_users)
        except (OSError, ValueError) as error:
            problems.append(f"ignored {path}: {error}")
            logger.warning("%s; run `transformer-kernels tune` again", problems[-1])
        else:
            table.origin = "; ".join([table.origin, *problems])
            return table
    return Table(origin="; ".join([Table.origin, *problems]))


def _read(path: Path, device: int, is_users: bool) -> Table:
    found = json.loads(path.read_bytes())
    if not isinstance(found, dict) or found.get("format") != FORMAT:
        raise ValueError(f"it is not a table of format {FORMAT}")
    if found.get("device") != device_name(device):
        raise ValueError(f"it was measured on {found.get('device')}")
    if is_users and found.get("versions") != versions(device):
        raise ValueError(f"it was measured with {found.get('versions')}")
    for section, is_valid in (("tiles", _are_tiles), ("wins", _are_sizes)):
        entries = found.get(section)
        if not isinstance(entries, dict) or not all(map(is_valid, entries.items())):
            raise ValueError(f'its "{section}" are damaged')
    origin = str(path) if is_users else f"shipped with the package ({path.name})"
    return Table(found["tiles"], found["wins"], origin)


def _are_sizes(entry: tuple[str, Any]) -> bool:
    match entry[1]:
        case None | [int(), int() | None]:
            return True
    return False


def _are_tiles(entry: tuple[str, Any]) -> bool:
    name, tiles = entry
    if tiles is None:
        return name.startswith(("short/", "one_pass/"))
    sides, caps = (16, 32, 64, 128, 256), (None, *range(64, 256))
    allowed = (sides, sides, (2, 4, 8, 16), range(1, 9), caps)
    if not isinstance(tiles, list) or len(tiles) != len(allowed):
        return False
    if name.startswith("short/") and not name.endswith(f"/{tiles[1]} keys"):
        return False  # that kernel's one tile must hold all the keys
    pairs = zip(tiles, allowed, strict=True)
    return all(not isinstance(n, (float, bool)) and n in choices for n, choices in pairs)
