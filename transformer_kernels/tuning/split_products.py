"""Whether float32 products on tensor cores are as accurate as torch's, and from where faster."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from .. import backends

# (rows, depth, columns), as in a linear layer.
_SHAPES = ((512, 256, 512), (1024, 512, 512), (1024, 768, 768), (2048, 768, 768))
_LARGE_SHAPES = ((4096, 768, 768), (4096, 768, 3072), (8192, 4096, 4096))
_REPEATS = 10


def _ours(left: Tensor, right: Tensor) -> Tensor:
    out = left.new_empty((left.size(0), right.size(1)))
    backends.load("triton").product(out, left, right, None, False)
    return out


def _is_as_accurate(left: Tensor, right: Tensor) -> bool:
    """On mixed signs, on one sign, where truncation would add up, and on mixed magnitudes."""
    for a, b in ((left, right), (left.abs(), right.abs()), (left * (6 * left).exp(), right)):
        exact = a.double() @ b.double()
        allowed = (a @ b - exact).norm() + torch.finfo(torch.float32).eps / 2 * exact.norm()
        if not (_ours(a, b) - exact).norm() <= allowed:
            return False
    return True


def _seconds(
    multiply: Callable[[Tensor, Tensor], Tensor], pairs: list[tuple[Tensor, Tensor]]
) -> float:
    """By the wall clock, since small products wait for the host."""
    times = []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for left, right in pairs * _REPEATS:
            multiply(left, right)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def measure_split_products(device: torch.device) -> list[int | None] | None:
    """The table's entry. Each size is a layer's product and those of its gradients."""
    smallest = None
    with torch.cuda.device(device):
        for rows, depth, columns in reversed(_SHAPES + _LARGE_SHAPES):
            x, weight, grad = (
                torch.randn(shape, device=device)
                for shape in ((rows, depth), (columns, depth), (rows, columns))
            )
            pairs = [(x, weight.t()), (grad, weight), (grad.t(), x)]
            if not all(_is_as_accurate(*pair) for pair in pairs):
                return None
            if _seconds(_ours, pairs) >= _seconds(torch.mm, pairs):
                break
            smallest = rows * depth * columns
    return None if smallest is None else [smallest, None]
