"""Matrix products, each on the fastest code that the device has. No autograd and no autocast.

That is torch's own product, except on a CPU in three cases:

- With few rows, a library mostly rearranges the weight, and the extension reads it in place.
- A CPU without 16-bit dot products multiplies in float32 ten times as fast, conversion included.
- On AMD cores with AVX-512, torch's float32 library (MKL) reaches half of what oneDNN does.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from . import kernels, load, why_not_installed

_FEW_ROWS = 192
_FEW_ROWS_BESIDE_16_BIT_HARDWARE = 8
_SMALLEST_WEIGHT = 2**17  # below it, the saving is less than a call through Python costs
_SMALLEST_FOR_ONEDNN = 2**25  # multiplications; it generates code for each new shape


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
def _has_faster_onednn() -> bool:
    if why_not_installed("cpp") or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    return load("cpp").extension.is_amd and torch.backends.mkldnn.is_available()


def _suits_onednn(multiplications: int) -> bool:
    is_large = multiplications >= _SMALLEST_FOR_ONEDNN
    return is_large and _has_faster_onednn() and bool(torch.backends.mkldnn.enabled)


def _has_few_rows(rows: int, dtype: torch.dtype) -> bool:
    if rows <= _FEW_ROWS_BESIDE_16_BIT_HARDWARE:
        return True
    return rows <= _FEW_ROWS and (dtype == torch.float32 or is_emulated(dtype))


def beats_torch(rows: int, weight_size: int, dtype: torch.dtype) -> bool:
    """Whether a plain linear layer on the CPU gains from this module."""
    if weight_size >= _SMALLEST_WEIGHT and _has_few_rows(rows, dtype):
        return True
    if dtype == torch.float32:
        return _suits_onednn(rows * weight_size)
    return rows * weight_size >= _SMALLEST_WEIGHT and is_emulated(dtype)


def as_matrix(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.size(-1))


def project(backend: str, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias` for a matrix `input`."""
    rows = input.size(0)
    is_dense = input.stride(1) == weight.stride(1) == 1
    if backend == "cpp" and is_dense and _has_few_rows(rows, input.dtype):
        out = input.new_empty((rows, weight.size(0)))
        cpp: Any = kernels(backend)
        cpp.project(out, input, weight, None if bias is None else bias.contiguous())
        return out
    return product(input, weight.t(), bias)


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right + bias`, contiguous. The operands are matrices with any strides."""
    with torch._C._DisableAutocast():
        if left.is_cpu and is_emulated(left.dtype):
            wide_bias = None if bias is None else bias.float()
            return product(left.float(), right.float(), wide_bias).to(left.dtype)
        if (
            left.is_cpu
            and left.dtype == torch.float32
            and _suits_onednn(left.numel() * right.size(1))
        ):
            weight = right.t() if right.is_contiguous() else right.t().contiguous()
            bias = None if bias is None else bias.contiguous()
            return torch.ops.mkldnn._linear_pointwise(left, weight, bias, "none", [], "")
        return torch.mm(left, right) if bias is None else torch.addmm(bias, left, right)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` is float32."""
    if left.is_cpu and is_emulated(left.dtype):
        left, right = left.float(), right.float()
    if left.dtype == total.dtype and not (left.is_cpu and _has_faster_onednn()):
        total.addmm_(left, right)
    else:
        total += product(left, right)
