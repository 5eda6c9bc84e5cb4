"""`activation(gate) * up`. A program owns one tile, and reads all of it before it writes any."""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .activation import activate, activation_gradient, place
from .dropout import dropout, dropout_rate
from .launch import Kernel, Pointer, ceil_div, kernel
from .rows import tile_rows

_TILE = 1024  # 8 elements a thread, which is one widest load of 16-bit numbers
_NARROWEST_BLOCK = 128


@triton.jit
def _load(ptr: Pointer, stride: tl.tensor, tile: tl.tuple) -> tl.tensor:
    rows, columns, inside = tile
    return tl.load(ptr + rows * stride + columns, inside).to(tl.float32)


@triton.jit
def _store(ptr: Pointer, stride: tl.tensor, tile: tl.tuple, values: tl.tensor) -> None:
    rows, columns, inside = tile
    tl.store(ptr + rows * stride + columns, values, inside)


@triton.jit
def _own_tile(
    num_rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tuple:
    index, columns = place(WIDTH, BLOCK)
    rows = tile_rows(index, ROWS)
    return rows, columns, (rows < num_rows) & (columns < WIDTH)


@kernel
def gated_activation_forward_kernel(
    out_ptr: Pointer,
    gate_ptr: Pointer,
    up_ptr: Pointer,
    seed_ptr: Pointer,
    strides: tl.tuple,
    num_rows: tl.int64,
    threshold: tl.int32,
    keep_scale: tl.float32,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile = _own_tile(num_rows, WIDTH, ROWS, BLOCK)
    gate, up = _load(gate_ptr, strides[1], tile), _load(up_ptr, strides[2], tile)
    out = activate(gate, ACTIVATION) * up
    out = dropout(out, seed_ptr, (threshold, keep_scale), tile[0], tile[1])
    _store(out_ptr, strides[0], tile, out)


@kernel
def gated_activation_backward_kernel(
    grad_gate_ptr: Pointer,
    grad_up_ptr: Pointer,
    out_ptr: Pointer,
    grad_out_ptr: Pointer,
    gate_ptr: Pointer,
    up_ptr: Pointer,
    seed_ptr: Pointer,
    strides: tl.tuple,
    num_rows: tl.int64,
    threshold: tl.int32,
    keep_scale: tl.float32,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, rate = _own_tile(num_rows, WIDTH, ROWS, BLOCK), (threshold, keep_scale)
    gate, up = _load(gate_ptr, strides[4], tile), _load(up_ptr, strides[5], tile)
    grad = dropout(_load(grad_out_ptr, strides[3], tile), seed_ptr, rate, tile[0], tile[1])
    activated = activate(gate, ACTIVATION)
    _store(grad_gate_ptr, strides[0], tile, activation_gradient(grad * up, gate, ACTIVATION))
    _store(grad_up_ptr, strides[1], tile, grad * activated)
    if out_ptr is not None:
        _store(out_ptr, strides[2], tile, dropout(activated * up, seed_ptr, rate, tile[0], tile[1]))


@functools.cache
def _prepare(function: Any, width: int, activation: str) -> Kernel:
    block = min(_TILE, max(_NARROWEST_BLOCK, width & -width))  # divides the width where it can
    return Kernel(function, WIDTH=width, ACTIVATION=activation, ROWS=_TILE // block, BLOCK=block)


def _launch(
    function: Any, matrices: tuple[Any, ...], seed: Tensor | None, dropout_p: float, activation: str
) -> None:
    rows, width = matrices[0].shape
    prepared = _prepare(function, width, activation)
    tiling = prepared.constants
    programs = ceil_div(rows, tiling["ROWS"]) * ceil_div(width, tiling["BLOCK"])
    strides = tuple([0 if matrix is None else matrix.stride(0) for matrix in matrices])
    prepared.launch(programs, (*matrices, seed), strides, rows, *dropout_rate(dropout_p))


def gated_activation_forward(
    out: Tensor, gate: Tensor, up: Tensor, seed: Tensor | None, dropout_p: float, activation: str
) -> None:
    _launch(gated_activation_forward_kernel, (out, gate, up), seed, dropout_p, activation)


def gated_activation_backward(
    grad_gate: Tensor,
    grad_up: Tensor,
    out: Tensor | None,
    grad_out: Tensor,
    gate: Tensor,
    up: Tensor,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
) -> None:
    matrices = (grad_gate, grad_up, out, grad_out, gate, up)
    _launch(gated_activation_backward_kernel, matrices, seed, dropout_p, activation)
