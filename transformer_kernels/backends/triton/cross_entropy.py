"""Cross entropy of rows: one walk for the loss, and a second for the gradient.

With w the class weights, t the target and s the smoothing, class c counts in a row's loss with
mass w[c] * ((1 - s) * (c == t) + s / classes).
"""

import triton
import triton.language as tl
from torch import Tensor

from .launch import WITH_ASSERTIONS, ceil_div, launch
from .rows import Tile, load, online_total, parameter, row_sum, row_tiling, store, tile_rows


@triton.jit(do_not_specialize=["count", "ignore_index"])
def _cross_entropy(
    Losses: Tile,
    GradLogits: Tile,
    Logits: Tile,
    Target: Tile,
    Weight: Tile,
    GradLosses: Tile,
    smoothing: Tile,
    ignore_index: Tile,
    count: Tile,
    CLASSES: tl.constexpr,
    SMOOTHS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    rows, columns = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    shape = (count, CLASSES)
    target = tl.load(Target + rows, rows < count, 0)
    counted = (rows < count) & (target != ignore_index)
    in_range = (target >= 0) & (target < CLASSES)
    tl.device_assert(in_range | ~counted, "target is out of bounds")
    target = tl.where(in_range, target, 0)
    # Read before the gradient may overwrite it.
    chosen = load(Logits, rows, target, shape)

    top, total = tl.full((ROWS, 1), -float("inf"), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    # Offsets from the chosen logit sum without the cancellation that a large common value causes.
    offsets, weights = tl.zeros((ROWS, 1), tl.float32), tl.zeros((1, 1), tl.float32)
    for start in range(0, CLASSES, BLOCK):
        at = start + columns
        logits = load(Logits, rows, at, shape, -float("inf"))
        top, total = online_total(top, total, logits)
        if SMOOTHS:
            weight = tl.where(at < CLASSES, parameter(Weight, at, CLASSES, 1.0), 0.0)
            offsets += row_sum(tl.where(at < CLASSES, chosen - logits, 0.0) * weight)
            weights += row_sum(weight)
    spread = smoothing / CLASSES
    target_mass = (1 - smoothing) * parameter(Weight, target, CLASSES, 1.0)
    mass = target_mass + spread * weights
    loss = mass * (tl.log(total) + (top - chosen)) + spread * offsets
    tl.store(Losses + rows, tl.where(counted, loss, 0.0), rows < count)

    if GradLogits is not None:
        tl.debug_barrier()
        upstream = tl.load(GradLosses + rows, rows < count, 0.0)
        for start in range(0, CLASSES, BLOCK):
            at = start + columns
            grad = tl.exp(load(Logits, rows, at, shape) - top) * (mass / total)
            grad -= tl.where(at == target, target_mass, 0.0)
            if SMOOTHS:
                grad -= spread * parameter(Weight, at, CLASSES, 1.0)
            store(GradLogits, rows, at, shape, tl.where(counted, grad * upstream, 0.0))


def cross_entropy(
    losses: Tensor,
    grad_logits: Tensor | None,
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    grad_losses: Tensor | None,
    label_smoothing: float,
    ignore_index: int,
) -> None:
    count, classes = logits.shape
    tiling = row_tiling(classes, widest=4096)
    args = (grad_logits, logits, target, class_weight, grad_losses, label_smoothing, ignore_index)
    sizes = (count, classes, label_smoothing > 0)
    programs = ceil_div(count, tiling["ROWS"])
    launch(_cross_entropy, programs, losses, *args, *sizes, **tiling, **WITH_ASSERTIONS)
