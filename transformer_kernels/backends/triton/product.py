"""Float32 matrix products on the 16-bit tensor cores, at float32's accuracy.

This follows Ootomo and Yokota (2022). Each row of an operand is scaled by a power of two and split
into a high and a low float16 part, and the three largest products of those are kept. Tensor cores
truncate their sums, so the high parts' sum leaves them after each tile of depth and goes on in
ordinary, rounded additions.

The parts hold a value in full if it is within 2^-28 of its row's largest. A tile of the result
whose rows hold smaller ones, and which is itself small enough to feel their loss, is computed again
without tensor cores. So is one whose rows hold an infinity or a NaN. No step waits for the host.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..gpu import card
from .launch import Kernel, Pointer, ceil_div, kernel

# What a row holds. Underflow matters between two rows if the product of their states exceeds 1.
_ZERO, _EXACT, _LOSSY, _NOT_FINITE = (tl.constexpr(state) for state in range(4))

_BLOCK = tl.constexpr(128)  # rows and columns in a tile of the result
_BLOCK_K = tl.constexpr(64)
_TOP_EXPONENT = tl.constexpr(14)  # a row's largest value is scaled to float16's last safe binade
_LOW_SCALE = tl.constexpr(2048.0)  # lifts the low part to the high part's range
_EXACT_BINADES = tl.constexpr(28)
_MANTISSA_BITS, _BIAS = tl.constexpr(23), tl.constexpr(127)
# Underflow costs a term under 2^-36 * 2^15. These errors add up as a random walk does, and are
# below float32's rounding of a result that is 2^24 times as large.
_SAFE_RESULT = tl.constexpr(16.0)
_SWIZZLE = tl.constexpr(8)  # rows of tiles that run together, so that they share operands in L2
_MOST_SEGMENTS = 32
_FEWEST_STEPS = 8  # tiles of depth in a split; fewer do not repay adding the splits up


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + _BIAS) << _MANTISSA_BITS).to(tl.float32, bitcast=True)


@triton.jit
def _load(
    ptr: Pointer, strides: tl.tuple, rows: tl.tensor, depths: tl.tensor, shape: tl.tuple
) -> tl.tensor:
    offsets = rows.to(tl.int64)[:, None] * strides[0] + depths.to(tl.int64)[None, :] * strides[1]
    return tl.load(ptr + offsets, (rows < shape[0])[:, None] & (depths < shape[1])[None, :], 0.0)


@triton.jit
def _segment(
    num_rows: tl.tensor, depth: tl.tensor, ROWS: tl.constexpr, STEP: tl.constexpr
) -> tl.tuple:
    """The program's rows, and its segment of their depth: which of how many, and its bounds."""
    tiles = tl.cdiv(num_rows, _BLOCK) * (_BLOCK // ROWS)
    segment, segments = tl.program_id(0) // tiles, tl.num_programs(0) // tiles
    share = tl.cdiv(tl.cdiv(depth, STEP), segments) * STEP
    rows = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    return rows, segment, segments, segment * share, tl.minimum(segment * share + share, depth)


@triton.jit
def _scan(
    x_ptr: Pointer,
    strides: tl.tuple,
    shape: tl.tuple,
    rows: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    STEP: tl.constexpr,
) -> tl.tuple:
    """The bits of each row's largest magnitude, and those less one of its smallest but zero."""
    largest = tl.zeros((rows.shape[0], STEP), tl.int32)
    smallest = tl.full((rows.shape[0], STEP), 0x7FFFFFFF, tl.int32)
    for start in range(begin, end, STEP):
        x = _load(x_ptr, strides, rows, start + tl.arange(0, STEP), shape)
        bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        largest, smallest = tl.maximum(largest, bits), tl.minimum(smallest, (bits - 1) & 0x7FFFFFFF)
    return tl.max(largest, 1), tl.min(smallest, 1)


@kernel
def scan_rows(
    x_ptr: Pointer,
    extremes_ptr: Pointer,
    strides: tl.tuple,  # the operand's, and its shape
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Leaves each segment's extremes, where whole rows would be too few programs."""
    x_strides, shape = strides
    num_rows, depth = shape
    rows, segment, _, begin, end = _segment(num_rows, depth, ROWS, STEP)
    largest, smallest = _scan(x_ptr, x_strides, shape, rows, begin, end, STEP)
    extremes_ptr += segment * 2 * num_rows + rows
    tl.store(extremes_ptr, largest, rows < num_rows)
    tl.store(extremes_ptr + num_rows, smallest, rows < num_rows)


@kernel
def split_rows(
    x_ptr: Pointer,
    extremes_ptr: Pointer,
    parts_ptr: Pointer,
    info_ptr: Pointer,
    strides: tl.tuple,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    """Writes the parts as whole, zero-padded tiles, and each row's `4 * exponent + state`."""
    x_strides, shape = strides
    num_rows, depth = shape
    rows, segment, segments, begin, end = _segment(num_rows, depth, ROWS, STEP)
    if extremes_ptr is None:
        largest, smallest = _scan(x_ptr, x_strides, shape, rows, begin, end, STEP)
    else:
        found = tl.arange(0, SEGMENTS)[None, :]
        inside = (rows < num_rows)[:, None] & (found < segments)
        extremes_ptr += found * 2 * num_rows + rows[:, None]
        largest = tl.max(tl.load(extremes_ptr, inside, 0), 1)
        smallest = tl.min(tl.load(extremes_ptr + num_rows, inside, 0x7FFFFFFF), 1)
    top = largest >> _MANTISSA_BITS
    exponent = tl.maximum(top - _BIAS - _TOP_EXPONENT, 1 - _BIAS)
    state = tl.where(top - (smallest >> _MANTISSA_BITS) > _EXACT_BINADES, _LOSSY, _EXACT)
    state = tl.where(largest == 0, _ZERO, tl.where(top == 255, _NOT_FINITE, state))
    tl.store(info_ptr + rows, 4 * exponent + state, segment == 0)

    steps, inverse = tl.cdiv(depth, _BLOCK_K), _power_of_two(-exponent)[:, None]
    TILE: tl.constexpr = _BLOCK * _BLOCK_K
    parts_ptr += ((rows // _BLOCK).to(tl.int64) * steps * 2 * TILE + rows % _BLOCK * _BLOCK_K)[
        :, None
    ]
    for start in range(begin, end, STEP):
        depths = start + tl.arange(0, STEP)
        scaled = _load(x_ptr, x_strides, rows, depths, shape) * inverse
        high = scaled.to(tl.float16)
        low = ((scaled - high.to(tl.float32)) * _LOW_SCALE).to(tl.float16)
        offsets = ((depths // _BLOCK_K).to(tl.int64) * 2 * TILE + depths % _BLOCK_K)[None, :]
        wanted = (depths < steps * _BLOCK_K)[None, :]
        tl.store(parts_ptr + offsets, high, wanted)
        tl.store(parts_ptr + offsets + TILE, low, wanted)


@kernel
def split_product(
    out_ptr: Pointer,
    bias_ptr: Pointer,
    a_ptr: Pointer,
    a_parts_ptr: Pointer,
    a_info_ptr: Pointer,
    b_ptr: Pointer,
    b_parts_ptr: Pointer,
    b_info_ptr: Pointer,
    strides: tl.tuple,  # of A, of B transposed, and the result's width
    num_rows: tl.int32,
    depth: tl.int32,
    ACCUMULATES: tl.constexpr,
) -> None:
    """Programs beyond one for each tile split the depth, and each split has a result of its own."""
    a_strides, b_strides, width = strides
    down, across = tl.cdiv(num_rows, _BLOCK), tl.cdiv(width, _BLOCK)
    split, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    tile_m, tile_n = tl.swizzle2d(tile // across, tile % across, down, across, _SWIZZLE)
    steps = tl.cdiv(depth, _BLOCK_K)
    share = tl.cdiv(steps, tl.num_programs(0) // (down * across))
    begin, end = split * share, tl.minimum(split * share + share, steps)

    TILE: tl.constexpr = _BLOCK * _BLOCK_K
    offsets = tl.arange(0, _BLOCK)[:, None] * _BLOCK_K + tl.arange(0, _BLOCK_K)[None, :]
    a_parts_ptr += (tile_m.to(tl.int64) * steps + begin) * 2 * TILE
    b_parts_ptr += (tile_n.to(tl.int64) * steps + begin) * 2 * TILE
    acc = tl.zeros((_BLOCK, _BLOCK), tl.float32)
    corrections = tl.zeros((_BLOCK, _BLOCK), tl.float32)
    for _ in range(begin, end):
        a_high, a_low = tl.load(a_parts_ptr + offsets), tl.load(a_parts_ptr + TILE + offsets)
        b_high, b_low = tl.load(b_parts_ptr + offsets), tl.load(b_parts_ptr + TILE + offsets)
        term = tl.dot(a_high, tl.trans(b_high))
        corrections = tl.dot(a_high, tl.trans(b_low), corrections)
        corrections = tl.dot(a_low, tl.trans(b_high), corrections)
        acc = tl.fma(term, 1.0, acc)  # the compiler would fold a plain addition into the product
        a_parts_ptr += 2 * TILE
        b_parts_ptr += 2 * TILE

    rows, columns = tile_m * _BLOCK + tl.arange(0, _BLOCK), tile_n * _BLOCK + tl.arange(0, _BLOCK)
    a_info, b_info = tl.load(a_info_ptr + rows), tl.load(b_info_ptr + columns)
    worst = tl.maximum(tl.max(a_info & 3), tl.max(b_info & 3))
    is_unsafe = worst == _NOT_FINITE
    if worst == _LOSSY:
        # Both sums are lower bounds on that of the terms' magnitudes, and rarely cancel together.
        size = tl.maximum(tl.abs(acc), tl.abs(corrections))
        is_small = size < _SAFE_RESULT * tl.sqrt(depth.to(tl.float32))
        may_lose = (a_info & 3)[:, None] * (b_info & 3)[None, :] > 1
        is_unsafe = tl.max((is_small & may_lose).to(tl.int32)) > 0
    acc += corrections * (1 / _LOW_SCALE)
    out_ptr += split.to(tl.int64) * num_rows * width
    bias = tl.zeros((_BLOCK,), tl.float32)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + columns, (columns < width) & (split == 0), 0.0)
    if is_unsafe:
        for first_row in range(tile_m * _BLOCK, tl.minimum(tile_m * _BLOCK + _BLOCK, num_rows), 32):
            few = first_row + tl.arange(0, 32)
            plain = tl.zeros((32, _BLOCK), tl.float32)
            for start in tl.range(begin * _BLOCK_K, end * _BLOCK_K, 16, num_stages=1):
                depths = start + tl.arange(0, 16)
                a = _load(a_ptr, a_strides, few, depths, (num_rows, depth))
                b = _load(b_ptr, b_strides, columns, depths, (width, depth))
                plain = tl.dot(a, tl.trans(b), plain, input_precision="ieee")
            _store(out_ptr, few, columns, (num_rows, width), plain + bias[None, :], ACCUMULATES)
    else:
        # In two halves, since the whole exponent may lie outside float32's range.
        exponent = (a_info >> 2)[:, None] + (b_info >> 2)[None, :]
        acc = acc * _power_of_two(exponent >> 1) * _power_of_two(exponent - (exponent >> 1))
        _store(out_ptr, rows, columns, (num_rows, width), acc + bias[None, :], ACCUMULATES)


@triton.jit
def _store(
    out_ptr: Pointer,
    rows: tl.tensor,
    columns: tl.tensor,
    shape: tl.tuple,
    values: tl.tensor,
    ACCUMULATES: tl.constexpr,
) -> None:
    pointers = out_ptr + rows.to(tl.int64)[:, None] * shape[1] + columns[None, :]
    inside = (rows < shape[0])[:, None] & (columns < shape[1])[None, :]
    if ACCUMULATES:
        values += tl.load(pointers, inside, 0.0)
    tl.store(pointers, values, inside)


@functools.cache
def _splitters(is_transposed: bool) -> tuple[Kernel, Kernel]:
    tiling: Any = {"ROWS": 64, "STEP": 64} if is_transposed else {"ROWS": 8, "STEP": 256}
    return Kernel(scan_rows, **tiling), Kernel(split_rows, SEGMENTS=_MOST_SEGMENTS, **tiling)


@functools.cache
def _product(accumulates: bool, stages: int) -> Kernel:
    return Kernel(split_product, ACCUMULATES=accumulates, num_warps=8, num_stages=stages)


def _split(x: Tensor, multiprocessors: int) -> tuple[Tensor, Tensor]:
    """The parts of (rows, depth), and what `split_product` needs to know of each row."""
    rows, depth = shape = x.shape
    strides = x.stride()
    scan, split = _splitters(strides[1] != 1)
    padded_rows = ceil_div(rows, _BLOCK.value) * _BLOCK.value
    padded_depth = ceil_div(depth, _BLOCK_K.value) * _BLOCK_K.value
    parts = x.new_empty(2 * padded_rows * padded_depth, dtype=torch.float16)
    info = x.new_empty(padded_rows, dtype=torch.int32)
    tiles, step = padded_rows // split.constants["ROWS"], split.constants["STEP"]
    segments = max(1, min(4 * multiprocessors // tiles, depth // (4 * step), _MOST_SEGMENTS))
    layout, extremes = (strides, tuple(shape)), None
    if segments > 1:
        extremes = info.new_empty((segments, 2, rows))
        scan.launch(tiles * segments, (x, extremes), layout)
    split.launch(tiles * segments, (x, extremes, parts, info), layout)
    return parts, info


def product(
    out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, accumulates: bool
) -> None:
    (rows, depth), width = left.shape, right.size(1)
    device, right = card(out.get_device()), right.t()
    a, b = _split(left, device.multiprocessors), _split(right, device.multiprocessors)
    tiles = ceil_div(rows, _BLOCK.value) * ceil_div(width, _BLOCK.value)
    splits = max(1, min(device.multiprocessors // tiles, depth // (_FEWEST_STEPS * _BLOCK_K.value)))
    results = out if splits == 1 else out.new_empty((splits, rows, width))
    stages = max(1, min(3, device.shared_memory // (8 * _BLOCK.value * _BLOCK_K.value)))
    _product(accumulates and splits == 1, stages).launch(
        tiles * splits,
        (results, bias, left, *a, right, *b),
        (left.stride(), right.stride(), width),
        rows,
        depth,
    )
    if splits > 1 and accumulates:
        out += results.sum(0)
    elif splits > 1:
        torch.sum(results, 0, out=out)
