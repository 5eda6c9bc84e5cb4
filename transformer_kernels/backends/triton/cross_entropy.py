"""Cross entropy of rows: one pass for the loss, and a second for the gradient.

With w the class weights, t the target and s the smoothing, class c counts in a row's loss with
mass w[c] * ((1 - s) * (c == t) + s / classes).
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from .launch import Kernel, Pointer, ceil_div, kernel
from .rows import load, online_softmax, parameter, row_tiling, store, sum_of_rows, tanh, tile_rows


@triton.jit
def _capped(logits: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        logits = SOFTCAP * tanh(logits * (1 / SOFTCAP))
    return logits


@kernel
def cross_entropy_kernel(
    losses_ptr: Pointer,
    grad_logits_ptr: Pointer,
    logits_ptr: Pointer,
    target_ptr: Pointer,
    weight_ptr: Pointer,
    grad_losses_ptr: Pointer,
    smoothing: tl.float32,
    ignore_index: tl.int64,
    num_rows: tl.int64,
    CLASSES: tl.constexpr,
    GAP: tl.constexpr,
    SMOOTHS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    FITS: tl.constexpr,
) -> None:
    rows, columns = tile_rows(tl.program_id(0), ROWS), tl.arange(0, BLOCK)[None, :]
    shape = (num_rows, CLASSES)
    if GAP > 0:  # between one row's end and the next one's start
        logits_ptr += rows * GAP
        if grad_logits_ptr is not None:
            grad_logits_ptr += rows * GAP
    target = tl.load(target_ptr + rows, rows < num_rows, 0)
    counted = (rows < num_rows) & (target != ignore_index)
    in_range = (target >= 0) & (target < CLASSES)
    tl.device_assert(in_range | ~counted, "target is out of bounds")
    target = tl.where(in_range, target, 0)
    # Read before the gradient may overwrite it.
    chosen = _capped(load(logits_ptr, rows, target, shape), SOFTCAP)

    row_max, row_sum = (
        tl.full((ROWS, 1), -float("inf"), tl.float32),
        tl.zeros((ROWS, 1), tl.float32),
    )
    # Offsets from the chosen logit sum without the cancellation that a large common value causes.
    offsets, weights = tl.zeros((ROWS, 1), tl.float32), tl.zeros((1, 1), tl.float32)
    for start in range(0, CLASSES, BLOCK):
        at = start + columns
        if SOFTCAP > 0:
            logits = _capped(load(logits_ptr, rows, at, shape), SOFTCAP)
            logits = tl.where(at < CLASSES, logits, -float("inf"))
        else:
            logits = load(logits_ptr, rows, at, shape, -float("inf"))
        row_max, row_sum = online_softmax(row_max, row_sum, logits)
        if SMOOTHS:
            weight = tl.where(at < CLASSES, parameter(weight_ptr, at, CLASSES, 1.0), 0.0)
            offsets += sum_of_rows(tl.where(at < CLASSES, chosen - logits, 0.0) * weight)
            weights += sum_of_rows(weight)
    spread = smoothing / CLASSES
    target_mass = (1 - smoothing) * parameter(weight_ptr, target, CLASSES, 1.0)
    mass = target_mass + spread * weights
    loss = mass * (tl.log(row_sum) + (row_max - chosen)) + spread * offsets
    tl.store(losses_ptr + rows, tl.where(counted, loss, 0.0), rows < num_rows)

    if grad_logits_ptr is not None:
        tl.debug_barrier()
        upstream = tl.load(grad_losses_ptr + rows, rows < num_rows, 0.0)
        for start in range(0, CLASSES, BLOCK):
            at = start + columns
            logits = _capped(load(logits_ptr, rows, at, shape), SOFTCAP)
            grad = tl.exp(logits - row_max) * (mass / row_sum)
            grad -= tl.where(at == target, target_mass, 0.0)
            if SMOOTHS:
                grad -= spread * parameter(weight_ptr, at, CLASSES, 1.0)
            if SOFTCAP > 0:
                grad *= 1 - logits * logits * (1 / (SOFTCAP * SOFTCAP))
            store(grad_logits_ptr, rows, at, shape, tl.where(counted, grad * upstream, 0.0))


@functools.cache
def _prepared(classes: int, gap: int, smooths: bool, softcap: float) -> Kernel:
    tiling = row_tiling(classes, widest=4096)
    return Kernel(
        cross_entropy_kernel,
        asserts=True,
        CLASSES=classes,
        GAP=gap,
        SMOOTHS=smooths,
        SOFTCAP=softcap,
        **tiling,
    )


def cross_entropy(
    losses: Tensor,
    grad_logits: Tensor | None,
    logits: Tensor,
    target: Tensor,
    class_weight: Tensor | None,
    grad_losses: Tensor | None,
    label_smoothing: float,
    ignore_index: int,
    softcap: float,
) -> None:
    rows, classes = logits.shape
    gap = logits.stride(0) - classes if rows > 1 else 0
    prepared = _prepared(classes, gap, label_smoothing > 0, softcap)
    tensors = (losses, grad_logits, logits, target, class_weight, grad_losses)
    programs = ceil_div(rows, prepared.constants["ROWS"])
    prepared.launch(programs, tensors, None, label_smoothing, ignore_index, rows)
