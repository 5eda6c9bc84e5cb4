"""A linear layer that reads int8 weights and widens them in registers. Inputs keep their dtype.

A first kernel rotates the input as the weights were. In the second, a program owns a tile of the
output, and computes it transposed: tensor cores take their first operand from registers, where the
widened weights are, and their second may be as narrow as 16 rows. Integers up to 127 are exact in
every 16-bit dtype, so the scales are applied once, at the end.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..interface import INT8_GROUP, INT8_OFFSET, INT8_PANEL, INT8_QUAD
from .activation import activate
from .dot import as_operand, splits_operands
from .launch import Kernel, Pointer, ceil_div, kernel

_PANEL, _QUAD = tl.constexpr(INT8_PANEL), tl.constexpr(INT8_QUAD)
_GROUP, _OFFSET = tl.constexpr(INT8_GROUP), tl.constexpr(INT8_OFFSET)
_BUTTERFLIES = tl.constexpr(INT8_GROUP.bit_length() - 1)
_FEW_ROWS, _ROTATED_GROUPS = 16, 16


@kernel
def int8_rotate_kernel(
    out_ptr: Pointer,
    x_ptr: Pointer,
    num_groups: tl.int64,
    DEPTH: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    """The Walsh-Hadamard transform over the group's size, which cannot overflow float16."""
    across: tl.constexpr = (DEPTH + _GROUP - 1) // _GROUP
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)[:, None]
    within = tl.arange(0, _GROUP)[None, :]
    inner = groups % across * _GROUP + within
    inside = (groups < num_groups) & (inner < DEPTH)
    x = tl.load(x_ptr + groups // across * DEPTH + inner, inside, 0.0).to(tl.float32) / _GROUP
    for _ in tl.static_range(_BUTTERFLIES):
        even, odd = tl.split(tl.reshape(x, (GROUPS, _GROUP // 2, 2)))
        x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (GROUPS, _GROUP))
    tl.store(
        out_ptr + groups * _GROUP + within, x.to(out_ptr.dtype.element_ty), groups < num_groups
    )


@triton.jit
def _load_weights(
    codes_ptr: Pointer,
    first_column: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """(BLOCK_N, BLOCK_K) integers, read in the order in which they lie."""
    panel = (first_column // _PANEL).to(tl.int64) * (_PANEL * DEPTH)
    quads = start // _QUAD + tl.arange(0, BLOCK_K // _QUAD)[:, None]
    within = first_column % _PANEL * _QUAD + tl.arange(0, BLOCK_N * _QUAD)[None, :]
    pointers = codes_ptr + panel + quads * (_PANEL * _QUAD) + within
    if DEPTH % BLOCK_K == 0:
        codes = tl.load(pointers)
    else:
        codes = tl.load(pointers, quads < DEPTH // _QUAD, 0)
    codes = tl.permute(tl.reshape(codes, (BLOCK_K // _QUAD, BLOCK_N, _QUAD)), (1, 0, 2))
    return (tl.reshape(codes, (BLOCK_N, BLOCK_K)) ^ _OFFSET).to(tl.int8, bitcast=True)


@kernel
def int8_linear_kernel(
    out_ptr: Pointer,
    x_ptr: Pointer,
    codes_ptr: Pointer,
    scales_ptr: Pointer,
    bias_ptr: Pointer,
    num_rows: tl.int32,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    across: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    first_column = tl.program_id(0) % across * BLOCK_N
    rows = (tl.program_id(0) // across).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :]
    acc = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, DEPTH, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)[:, None]
        x = tl.load(x_ptr + rows * DEPTH + inner, (rows < num_rows) & (inner < DEPTH), 0.0)
        parts = as_operand(x, x.dtype, SPLITS)
        weights = _load_weights(codes_ptr, first_column, start, DEPTH, BLOCK_N, BLOCK_K)
        weights = weights.to(tl.float32).to(parts[0].dtype)
        if SPLITS:  # tensor cores truncate their sums, so the small terms go first
            small = tl.dot(weights, parts[1], tl.dot(weights, parts[2]))
            acc += tl.dot(weights, parts[0], small)
        else:
            acc = tl.dot(weights, parts[0], acc, input_precision="tf32")
    columns = first_column + tl.arange(0, BLOCK_N)[:, None]
    acc *= tl.load(scales_ptr + columns, columns < WIDTH, 0.0)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + columns, columns < WIDTH, 0.0).to(tl.float32)
    out = activate(acc, ACTIVATION).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + rows * WIDTH + columns, out, (rows < num_rows) & (columns < WIDTH))


@functools.cache
def _rotation(depth: int) -> Kernel:
    return Kernel(int8_rotate_kernel, DEPTH=depth, GROUPS=_ROTATED_GROUPS)


@functools.cache
def _prepare(width: int, depth: int, activation: str, splits: bool, is_few: bool) -> Kernel:
    # Few rows wait for memory, so narrow tiles spread the weights over more multiprocessors.
    rows, columns, inner = (_FEW_ROWS, 32, 128) if is_few else (64 if splits else 128, 64, 64)
    return Kernel(
        int8_linear_kernel,
        WIDTH=width,
        DEPTH=depth,
        ACTIVATION=activation,
        SPLITS=splits,
        BLOCK_M=rows,
        BLOCK_N=columns,
        BLOCK_K=inner,
        num_stages=4 if is_few else 3,
    )


def int8_linear(
    out: Tensor, input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, activation: str
) -> None:
    (rows, width), depth = out.shape, codes.size(1) * INT8_QUAD
    rotated, groups = input.new_empty(rows, depth), rows * depth // INT8_GROUP
    _rotation(input.size(1)).launch(
        ceil_div(groups, _ROTATED_GROUPS), (rotated, input), None, groups
    )
    splits = splits_operands(input.dtype)
    linear = _prepare(width, depth, activation, splits, rows <= 2 * _FEW_ROWS)
    tile = linear.constants
    programs = ceil_div(rows, tile["BLOCK_M"]) * ceil_div(width, tile["BLOCK_N"])
    linear.launch(programs, (out, rotated, codes, scales, bias), None, rows)
