"""Matrix products, each on the fastest code that the device has. No autograd and no autocast.

That is torch's own product, except that on a CPU the extension's was measured to win:

- with few rows, where a library mostly rearranges the weight;
- in a 16-bit dtype for which the CPU has no dot products, where torch is ten times slower;
- on AMD cores, where MKL leaves AVX-512 unused and oneDNN generates code for each new shape.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from . import kernels, load, why_not_installed

_FEW_ROWS = 192
_FEW_ROWS_BESIDE_16_BIT_HARDWARE = 8
# Below both of these, the saving is less than a call through Python costs.
_SMALLEST_WEIGHT, _FEWEST_MULTIPLICATIONS = 2**17, 2**23
_FEWEST_COLUMNS = 4


@functools.cache
def is_emulated(dtype: torch.dtype) -> bool:
    if dtype not in (torch.bfloat16, torch.float16):
        return False
    if not torch.backends.mkldnn.is_available():
        return True
    if dtype == torch.float16:
        return not torch.ops.mkldnn._is_mkldnn_fp16_supported()
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return not torch.cpu._is_avx512_bf16_supported()
    return not torch.ops.mkldnn._is_mkldnn_bf16_supported()


@functools.cache
def _most_rows(dtype: torch.dtype) -> float:
    if why_not_installed("cpp") or dtype == torch.float64:
        return 0
    if load("cpp").extension.is_amd or is_emulated(dtype):
        return math.inf
    return _FEW_ROWS if dtype == torch.float32 else _FEW_ROWS_BESIDE_16_BIT_HARDWARE


def extension_is_faster(rows: int, depth: int, columns: int, dtype: torch.dtype) -> bool:
    # The libraries have kernels for a column or two, and share a very deep sum among threads.
    is_thin = columns < _FEWEST_COLUMNS or depth > max(rows, columns) ** 2
    return rows <= _most_rows(dtype) and (not is_thin or is_emulated(dtype))


def beats_torch(rows: int, depth: int, columns: int, dtype: torch.dtype) -> bool:
    """Whether a plain linear layer on the CPU gains from this module."""
    fewest = _SMALLEST_WEIGHT if is_emulated(dtype) else _FEWEST_MULTIPLICATIONS
    is_large = depth * columns >= _SMALLEST_WEIGHT or rows * depth * columns >= fewest
    return is_large and extension_is_faster(rows, depth, columns, dtype)


def as_matrix(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.size(-1))


def _suits_extension(backend: str, left: Tensor, right: Tensor) -> bool:
    rows, (depth, columns) = left.size(0), right.shape
    if backend != "cpp" or 0 in (rows, depth, columns):
        return False
    return extension_is_faster(rows, depth, columns, left.dtype)


def _run_extension(
    out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, accumulates: bool
) -> None:
    left = left if 1 in left.stride() else left.contiguous()
    right = right if 1 in right.stride() else right.contiguous()
    cpp: Any = kernels("cpp")
    cpp.product(out, left, right, None if bias is None else bias.contiguous(), accumulates)


def product(
    backend: str, left: Tensor, right: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """`left @ right + bias`, for matrices with any strides. `out` is contiguous."""
    if out is None:
        out = left.new_empty((left.size(0), right.size(1)))
    if _suits_extension(backend, left, right):
        _run_extension(out, left, right, bias, accumulates=False)
        return out
    # Autocast leaves alone a call that names its output.
    return (
        torch.mm(left, right, out=out) if bias is None else torch.addmm(bias, left, right, out=out)
    )


def add_product(backend: str, total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` is contiguous float32."""
    if _suits_extension(backend, left, right):
        _run_extension(total, left, right, None, accumulates=True)
    elif left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif left.dtype == torch.float16:  # a part of the sum may overflow where the whole does not
        total.addmm_(left.float(), right.float())
    else:
        total += product(backend, left, right)
