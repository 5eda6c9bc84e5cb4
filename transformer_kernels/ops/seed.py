"""The seeds of dropout: of one call, or of all the sites of a stack."""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from . import routing

_LIMIT = 2**63 - 1


class _Replay(threading.local):
    def __init__(self) -> None:
        self.seeds: list[Tensor] | None = None


_replay = _Replay()


def draw_seed(dropout_p: float, like: Tensor) -> Tensor | None:
    """Drawn on the device, so it needs no sync and changes with each replay of a CUDA graph.

    A device without our kernels gets none, and uses torch's dropout. That depends on the device
    alone, so that a recomputation on another back end still draws the same mask.
    """
    if dropout_p == 0.0 or not routing.has_kernels(like.device):
        return None
    if not torch.compiler.is_compiling() and _replay.seeds is not None:
        return _replay.seeds.pop(0)
    return torch.randint(_LIMIT, (), dtype=torch.int64, device=like.device)


class Seeds:
    """Two seeds for each of `count` blocks on one device, drawn in one launch when first needed."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.left: list[Tensor] = []

    def take(self, like: Tensor) -> tuple[Tensor, Tensor]:
        if not self.left:
            # Every other one, since Triton would compile again for an address that is not aligned.
            drawn = torch.randint(_LIMIT, (4 * self.count,), dtype=torch.int64, device=like.device)
            self.left = list(drawn[::2].unbind())
        return self.left.pop(), self.left.pop()


@contextlib.contextmanager
def replaying(*seeds: Tensor | None) -> Iterator[None]:
    """In the block, this thread's calls take these seeds in order, and draw none."""
    outer, _replay.seeds = _replay.seeds, [seed for seed in seeds if seed is not None]
    try:
        yield
    finally:
        _replay.seeds = outer
