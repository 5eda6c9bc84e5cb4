"""The one pass that follows a linear layer's product: bias, activation and dropout."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ..gpu import blocks_to_fill
from .dropout import dropout, dropout_rate
from .launch import Kernel, Pointer, ceil_div, kernel
from .rows import add_up_partials, load, new_partials, parameter, store, tile_rows

_ROWS, _BLOCK = 16, 128  # a tile's rows are whole cache lines, and short enough to waste few lanes
_TANH_LINEAR = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi)
_TANH_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _gate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tuple:
    """SiLU and the GELUs are x times a gate. Returns the gate and its slope."""
    if ACTIVATION == "gelu":
        gate = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif ACTIVATION == "silu":
        gate = tl.sigmoid(x)
        slope = gate * (1 - gate)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh", "unknown activation")
        gate = tl.sigmoid(x * (_TANH_LINEAR + _TANH_CUBIC * x * x))
        slope = gate * (1 - gate) * (_TANH_LINEAR + 3 * _TANH_CUBIC * x * x)
    return gate, slope


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION != "identity":
        x *= _gate(x, ACTIVATION)[0]
    return x


@triton.jit
def activation_gradient(grad: tl.tensor, x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "relu":
        grad = tl.where(x <= 0, 0.0, grad)
    elif ACTIVATION != "identity":
        gate, slope = _gate(x, ACTIVATION)
        grad *= gate + x * slope
    return grad


@triton.jit
def place(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The program's first tile of rows, and its columns."""
    across: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    columns = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]
    return tl.program_id(0) // across, columns


@kernel
def activation_forward_kernel(
    out_ptr: Pointer,
    x_ptr: Pointer,
    bias_ptr: Pointer,
    seed_ptr: Pointer,
    num_rows: tl.int64,
    threshold: tl.int32,
    keep_scale: tl.float32,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tile, columns = place(WIDTH, BLOCK)
    rows, shape = tile_rows(tile, ROWS), (num_rows, WIDTH)
    x = load(x_ptr, rows, columns, shape) + parameter(bias_ptr, columns, WIDTH, 0.0)
    x = activate(x, ACTIVATION)
    store(
        out_ptr, rows, columns, shape, dropout(x, seed_ptr, (threshold, keep_scale), rows, columns)
    )


@kernel
def activation_backward_kernel(
    grad_x_ptr: Pointer,
    partials_ptr: Pointer,
    grad_out_ptr: Pointer,
    saved_ptr: Pointer,
    bias_ptr: Pointer,
    seed_ptr: Pointer,
    num_rows: tl.int64,
    threshold: tl.int32,
    keep_scale: tl.float32,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes every n-th tile of its columns, and sums the bias's gradient."""
    first_tile, columns = place(WIDTH, BLOCK)
    shape, bias = (num_rows, WIDTH), parameter(bias_ptr, columns, WIDTH, 0.0)
    grad_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    for tile in range(
        first_tile, tl.cdiv(num_rows, ROWS), tl.num_programs(0) // tl.cdiv(WIDTH, BLOCK)
    ):
        rows = tile_rows(tile, ROWS)
        grad = dropout(
            load(grad_out_ptr, rows, columns, shape),
            seed_ptr,
            (threshold, keep_scale),
            rows,
            columns,
        )
        if ACTIVATION != "identity":
            x = load(saved_ptr, rows, columns, shape)
            if ACTIVATION != "relu":  # which saved its output
                x += bias
            grad = activation_gradient(grad, x, ACTIVATION)
        store(grad_x_ptr, rows, columns, shape, grad)
        grad_bias += grad
    if partials_ptr is not None:
        sums = tl.sum(grad_bias, 0, keep_dims=True)
        tl.store(partials_ptr + first_tile.to(tl.int64) * WIDTH + columns, sums, columns < WIDTH)


def _prepare(function: object, width: int, activation: str) -> Kernel:
    return Kernel(function, WIDTH=width, ACTIVATION=activation, ROWS=_ROWS, BLOCK=_BLOCK)


_forward = functools.cache(functools.partial(_prepare, activation_forward_kernel))
_backward = functools.cache(functools.partial(_prepare, activation_backward_kernel))


def activation_forward(
    out: Tensor,
    input: Tensor,
    bias: Tensor | None,
    seed: Tensor | None,
    dropout_p: float,
    activation: str,
) -> None:
    rows, width = input.shape
    programs = ceil_div(rows, _ROWS) * ceil_div(width, _BLOCK)
    forward = _forward(width, activation)
    forward.launch(programs, (out, input, bias, seed), None, rows, *dropout_rate(dropout_p))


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
    rows, width = grad_out.shape
    across = ceil_div(width, _BLOCK)
    down = min(ceil_div(rows, _ROWS), ceil_div(2 * blocks_to_fill(grad_out), across))
    partials = None if grad_bias is None else new_partials(grad_out, down, 1)
    tensors = (grad_input, partials, grad_out, saved, bias, seed)
    _backward(width, activation).launch(
        down * across, tensors, None, rows, *dropout_rate(dropout_p)
    )
    if partials is not None:
        add_up_partials(partials, grad_bias)
