"""Attention's tile sizes: those measured on the card if there are any, and otherwise safe ones."""

from typing import Any, NamedTuple

from ...gpu import card, is_small
from ...tables import table_for

SHORT = 128
"""Up to this many keys, a sequence is a tile or two, and its kernels have tiles of their own."""
STYLES = ("plain", "padded", "dropout", "masked")
"""Each needs more registers or shared memory than the one before, and has tiles of its own."""


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int
    registers: int | None = None  # a cap for each thread, so that more blocks fit a multiprocessor


# These fit the 99 KB of shared memory of the smallest cards. They are keyed by the bytes of a row.
_SAFE = {
    "forward": {
        128: (64, 64, 4, 3),
        256: (64, 32, 4, 2),
        512: (32, 32, 4, 1),
        1024: (16, 16, 4, 1),
    },
    "queries": {
        128: (64, 64, 4, 2),
        256: (64, 32, 4, 1),
        512: (32, 32, 4, 1),
        1024: (16, 16, 4, 1),
    },
    "keys": {128: (32, 64, 4, 2), 256: (32, 64, 4, 1), 512: (16, 32, 4, 1), 1024: (16, 16, 4, 1)},
    "bias": {128: (64, 64, 4, 2), 256: (32, 64, 4, 1), 512: (32, 32, 4, 1), 1024: (16, 16, 4, 1)},
    "delta": dict.fromkeys((128, 256, 512, 1024), (32, 32, 4, 1)),
}
_SAFE_SHORT = {(128, 64): (32, 64, 4, 2), (128, 128): (32, 128, 8, 1), (256, 64): (16, 64, 4, 1)}
# Split float32 operands take more room than these allow for: shared memory on the smallest cards,
# and tensor memory on those that have it. The exceptions are keyed by kernel and head size.
_TENSOR_MEMORY_CARDS = range(100, 120)
_FLOAT32_ON_SMALL_CARDS = {("queries", 64): (32, 32, 4, 1), ("queries", 128): (16, 32, 4, 1)}
_FLOAT32_IN_TENSOR_MEMORY = {("keys", 64): (32, 32, 4, 1), ("short", 64): None}


def entry_name(kernel: str, itemsize: int, dim: int, style: str, length_class: int) -> str:
    return f"{kernel}/{8 * itemsize}-bit/head {dim}/{style}/{length_class or 'any'} keys"


def tiles_for(
    device: int, kernel: str, itemsize: int, dim: int, style: str, length_class: int
) -> Tiles | None:
    """None for an optional form of the backward pass that is not to be used."""
    measured = table_for(device).tiles
    for keys in (length_class, 0):
        name = entry_name(kernel, itemsize, dim, style, keys)
        if name in measured:
            found: Any = measured[name]
            return found and Tiles(*found)
    if kernel == "short":
        safe = _SAFE_SHORT.get((itemsize * dim, length_class))
    else:
        safe = _SAFE.get(kernel, {}).get(itemsize * dim)
    if itemsize == 4 and is_small(device):
        safe = _FLOAT32_ON_SMALL_CARDS.get((kernel, dim), safe)
    elif itemsize == 4 and card(device).architecture in _TENSOR_MEMORY_CARDS:
        safe = _FLOAT32_IN_TENSOR_MEMORY.get((kernel, dim), safe)
    return safe and Tiles(*safe)
