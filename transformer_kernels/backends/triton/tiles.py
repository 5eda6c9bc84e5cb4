"""Attention's tile sizes, looked up in `tiles.json`. Nothing is tuned while a program runs.

The table is keyed by architecture and then by "kernel/bytes an element/head size/variant". The
"masked" variant, for a dense mask or returned weights, also stages tiles of those in shared memory.
"""

import json
from pathlib import Path
from typing import NamedTuple

from ..gpu import card
from ..interface import Attention
from .launch import power_of_two

TABLE_PATH = Path(__file__).with_name("tiles.json")
TABLE: dict[str, dict[str, list[int]]] = json.loads(TABLE_PATH.read_text())
_LEAST_SHARED_MEMORY = "sm_86"  # fits every card that has no table of its own


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


def table_key(kernel: str, call: Attention, has_weights: bool) -> tuple[str, str]:
    architecture = f"sm_{card(call.query.get_device()).architecture}"
    dim = max(64, power_of_two(max(call.key.size(3), call.value.size(3))))
    variant = "masked" if has_weights or call.mask is not None else "plain"
    entry = f"{kernel}/{call.query.element_size()}/{dim}/{variant}"
    return architecture if architecture in TABLE else _LEAST_SHARED_MEMORY, entry


def longest(call: Attention) -> tuple[int, int]:
    """The most queries and keys in any one sequence."""
    if call.cu_seqlens_q is None:
        return call.query.size(2), call.key.size(2)
    return call.max_queries, call.max_keys


def fits_one_pass(call: Attention, has_weights: bool) -> bool:
    """Whether one tile holds all the keys. An entry is missing where no such tile fits the card."""
    architecture, entry = table_key("one_pass", call, has_weights)
    return entry in TABLE[architecture] and longest(call)[1] <= TABLE[architecture][entry][1]


def tiles_for(kernel: str, call: Attention, has_weights: bool) -> Tiles:
    """Short sequences get tiles of 64, Hopper's least, which adds one compilation."""
    architecture, entry = table_key(kernel, call, has_weights)
    tiles = Tiles(*TABLE[architecture][entry])
    if max(longest(call)) <= 64:
        return Tiles(min(tiles.queries, 64), min(tiles.keys, 64), 4, min(tiles.stages, 2))
    return tiles
