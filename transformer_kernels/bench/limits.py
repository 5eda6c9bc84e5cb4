"""Calls that do the most that a device can do. Each comes with the amount of its work."""

import functools
from collections.abc import Callable

import torch

from .. import backends

Limit = tuple[Callable[[], object], float]


def arithmetic(device: torch.device, dtype: torch.dtype) -> Limit | None:
    """Operations at the peak rate: bare FMAs, which need the extension, or a GPU's product."""
    if device.type == "cuda":
        matrix = torch.randn(4096, 4096, device=device, dtype=dtype)
        return lambda: matrix @ matrix, 2 * 4096**3
    if backends.why_not_installed("cpp"):
        return None
    count, extension = torch.zeros((), dtype=torch.int64), backends.load("cpp").extension
    spin = functools.partial(extension.spin_arithmetic, count, 2_000_000, dtype == torch.bfloat16)
    spin()
    return spin, float(count)


def traffic(device: torch.device, size: int) -> Limit:
    """A copy that moves `size` bytes, reads and writes together, and so meets the same caches."""
    source, target = torch.rand(2, max(1, size // 8), device=device)
    return lambda: target.copy_(source), 8 * source.numel()
