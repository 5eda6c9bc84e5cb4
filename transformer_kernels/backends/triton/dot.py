"""Products of tiles. Those of float32 keep its accuracy on tensor cores, unless TF32 is allowed.

An operand is a tuple of parts. A 16-bit tile is its own only part. A float32 one is the exact sum
of three bfloat16 parts, whose six largest products are kept. That takes the tensor cores as long as
three TF32 products do, and has half their error.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import Kernel, Pointer, ceil_div, kernel, power_of_two

_BFLOAT16_BITS, _HALF_A_STEP = tl.constexpr(-0x10000), tl.constexpr(0x8000)
_SPLIT_TILE = 2048
# Triton's interpreter multiplies the bits of bfloat16 as integers, so it gets float32 whole.
MULTIPLIES_BFLOAT16 = not triton.knobs.runtime.interpret


def splits_operands(dtype: torch.dtype) -> bool:
    if not MULTIPLIES_BFLOAT16:
        return False
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32"


@triton.jit
def as_operand(tile: tl.tensor, DTYPE: tl.constexpr, SPLITS: tl.constexpr) -> tl.tuple:
    if SPLITS:
        # By bits, since converting one value at a time is slow. Rounding keeps the rest unbiased.
        bits = (tile.to(tl.int32, bitcast=True) + _HALF_A_STEP) & _BFLOAT16_BITS
        high = bits.to(tl.float32, bitcast=True)
        rest = tile - high
        middle = (rest.to(tl.int32, bitcast=True) & _BFLOAT16_BITS).to(tl.float32, bitcast=True)
        parts = (high.to(tl.bfloat16), middle.to(tl.bfloat16), (rest - middle).to(tl.bfloat16))
    else:
        parts = (tile.to(DTYPE),)  # type: ignore[assignment]
    return parts


@triton.jit
def as_float32(parts: tl.tuple) -> tl.tensor:
    tile = parts[0].to(tl.float32)
    if len(parts) == 3:
        tile += parts[1].to(tl.float32) + parts[2].to(tl.float32)
    return tile


@triton.jit
def transposed(parts: tl.tuple) -> tl.tuple:
    return [tl.trans(part) for part in parts]  # type: ignore[return-value]


@triton.jit
def dot(a: tl.tuple, b: tl.tuple, acc: tl.tensor = None) -> tl.tensor:
    if len(a) == 1:
        result = tl.dot(a[0], b[0], acc, input_precision="tf32")
    else:
        # Tensor cores truncate their sums, so the small terms go first, and `acc` stays outside.
        result = tl.dot(a[2], b[0])
        result = tl.dot(a[1], b[1], result)
        result = tl.dot(a[0], b[2], result)
        result = tl.dot(a[1], b[0], result)
        result = tl.dot(a[0], b[1], result)
        result = tl.dot(a[0], b[0], result)
        if acc is not None:
            result += acc
    return result


@kernel
def split_heads_kernel(
    parts_ptr: Pointer,
    x_ptr: Pointer,
    strides: tl.tuple,
    num_rows: tl.int64,
    heads: tl.int32,
    length: tl.int32,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    dims, head = tl.arange(0, BLOCK)[None, :], rows // length
    offsets = head // heads * strides[0] + head % heads * strides[1] + rows % length * strides[2]
    inside = (rows < num_rows) & (dims < DIM)
    parts = as_operand(tl.load(x_ptr + offsets + dims, inside), tl.float32, True)
    for index in tl.static_range(3):
        tl.store(parts_ptr + (rows * 3 + index) * DIM + dims, parts[index], inside)


@functools.cache
def _splitter(dim: int) -> Kernel:
    block = power_of_two(dim)
    return Kernel(split_heads_kernel, DIM=dim, ROWS=_SPLIT_TILE // max(16, block), BLOCK=block)


def split_heads(x: Tensor) -> Tensor:
    """The parts of (batch, heads, length, dim), side by side in each row.

    A tile that many programs read is split once here, and then goes straight to shared memory.
    """
    batch, heads, length, dim = x.shape
    parts = x.new_empty((batch, heads, length, 3 * dim), dtype=torch.bfloat16)
    rows, splitter = batch * heads * length, _splitter(dim)
    programs = ceil_div(rows, splitter.constants["ROWS"])
    splitter.launch(programs, (parts, x), x.stride(), rows, heads, length)
    return parts
