"""The one pass that follows a linear layer's product: bias, activation and dropout."""

import triton
import triton.language as tl
from torch import Tensor

from ..gpu import blocks_to_fill
from .dropout import dropout, dropout_rate
from .launch import ceil_div, launch
from .rows import Tile, add_up_partials, load, new_partials, parameter, store, tile_rows

_ROWS, _BLOCK = 16, 128  # a tile's rows are whole cache lines, and short enough to waste few lanes
_TANH_LINEAR = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi)
_TANH_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _gate(x: Tile, ACTIVATION: tl.constexpr) -> tl.tuple:
    """A GELU is x times a gate. Returns the gate and its slope."""
    if ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = tl.exp(-0.5 * x * x) * 0.3989422804014327
    else:
        gate = tl.sigmoid(x * (_TANH_LINEAR + _TANH_CUBIC * x * x))
        slope = gate * (1 - gate) * (_TANH_LINEAR + 3 * _TANH_CUBIC * x * x)
    return gate, slope


@triton.jit
def _place(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The program's first tile of rows, and its columns."""
    across: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    columns = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    return tl.program_id(0) // across, columns


@triton.jit(do_not_specialize=["count"])
def _forward(
    Out: Tile,
    Input: Tile,
    Bias: Tile,
    Seed: Tile,
    rate: tl.tuple,
    count: Tile,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, columns = _place(WIDTH, BLOCK)
    rows, shape = tile_rows(tile, ROWS), (count, WIDTH)
    x = load(Input, rows, columns, shape) + parameter(Bias, columns, WIDTH, 0.0)
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION != "identity":
        x *= _gate(x, ACTIVATION)[0]
    store(Out, rows, columns, shape, dropout(x, Seed, rate, rows, columns))


@triton.jit(do_not_specialize=["count", "step"])
def _backward(
    GradInput: Tile,
    Partials: Tile,
    GradOut: Tile,
    Saved: Tile,
    Bias: Tile,
    Seed: Tile,
    rate: tl.tuple,
    count: Tile,
    step: Tile,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes every `step`-th tile of its columns, and sums the bias's gradient."""
    first_tile, columns = _place(WIDTH, BLOCK)
    shape, bias = (count, WIDTH), parameter(Bias, columns, WIDTH, 0.0)
    grad_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(first_tile, tl.cdiv(count, ROWS), step):
        rows = tile_rows(tile, ROWS)
        grad = dropout(load(GradOut, rows, columns, shape), Seed, rate, rows, columns)
        if ACTIVATION == "relu":
            grad = tl.where(load(Saved, rows, columns, shape) <= 0, 0.0, grad)
        elif ACTIVATION != "identity":
            x = load(Saved, rows, columns, shape) + bias
            gate, slope = _gate(x, ACTIVATION)
            grad *= gate + x * slope
        store(GradInput, rows, columns, shape, grad)
        grad_bias += grad
    if Partials is not None:
        sums = tl.sum(grad_bias, 0, keep_dims=True)
        tl.store(Partials + first_tile.to(tl.int64) * WIDTH + columns, sums, columns < WIDTH)


def activation_forward(
    out: Tensor,
    input: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
) -> None:
    count, width = input.shape
    programs = ceil_div(count, _ROWS) * ceil_div(width, _BLOCK)
    args = (input, bias, seed, dropout_rate(dropout_p), count)
    launch(_forward, programs, out, *args, width, activation, _ROWS, _BLOCK)


def activation_backward(
    grad_input: Tensor,
    grad_bias: Tensor | None,
    grad_out: Tensor,
    saved: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
) -> None:
    count, width = grad_out.shape
    across = ceil_div(width, _BLOCK)
    down = min(ceil_div(count, _ROWS), ceil_div(2 * blocks_to_fill(grad_out), across))
    partials = None if grad_bias is None else new_partials(grad_out, down, 1)
    args = (partials, grad_out, saved, bias, seed, dropout_rate(dropout_p), count, down)
    launch(_backward, down * across, grad_input, *args, width, activation, _ROWS, _BLOCK)
    if partials is not None:
        add_up_partials(partials, grad_bias)
