"""Matrix products, each on the fastest code that the device has. No autograd and no autocast.

That is torch's own product, unless the device's table says that ours wins. On a GPU ours is a
float32 product on tensor cores. On a CPU without a table, the extension's is taken:

- with few rows, where a library mostly rearranges the weight;
- in a 16-bit dtype for which the CPU has no dot products, where torch is ten times slower;
- on AMD cores, where MKL leaves AVX-512 unused and oneDNN generates code for each new shape.
"""

import functools
import math

import torch
from torch import Tensor

from . import load, tables, thread, why_not_installed
from .torch_internals import cpu_multiplies

GPU_KIND = "product/32-bit"
"""Its name in a GPU's table, where the size is rows * depth * columns."""

_FEW_ROWS = 192
_FEW_ROWS_BESIDE_16_BIT_HARDWARE = 8
# With a smaller weight and fewer multiplications, Python costs more than the extension saves.
SMALLEST, _FEWEST_MULTIPLICATIONS = 2**17, 2**23
_FEWEST_COLUMNS = 4
# Below either of these, splitting the operands costs more than it saves.
_SHALLOWEST_ON_A_GPU = _NARROWEST_ON_A_GPU = 256


@functools.cache
def is_emulated(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and not cpu_multiplies(dtype)


def cpu_kind(dtype: torch.dtype) -> str:
    """The extension's name in a CPU's table, where the size is the number of rows."""
    return f"product by rows/{str(dtype).removeprefix('torch.')}"


@tables.cached
def _winning_sizes(device: int, dtype: torch.dtype) -> tuple[float, float]:
    wins, kind = tables.table_for(device).wins, cpu_kind(dtype) if device < 0 else GPU_KIND
    if device >= 0 and (dtype != torch.float32 or kind not in wins):
        return 0, 0
    if device < 0 and (why_not_installed("cpp") or dtype == torch.float64):
        return 0, 0
    if kind in wins:
        start, stop = wins[kind] or (0, 0)
        return start or 0, math.inf if stop is None else stop
    if load("cpp").extension.is_amd or is_emulated(dtype):
        return 0, math.inf
    return 0, 1 + (_FEW_ROWS if dtype == torch.float32 else _FEW_ROWS_BESIDE_16_BIT_HARDWARE)


def ever_wins(device: int, dtype: torch.dtype) -> bool:
    """Whether ours is the faster at some size. `device` is as `Tensor.get_device()` gives it."""
    return _winning_sizes(device, dtype)[1] > 0


def extension_is_faster(rows: int, depth: int, columns: int, dtype: torch.dtype) -> bool:
    # The libraries have kernels for a column or two, and share a very deep sum among threads.
    is_thin = columns < _FEWEST_COLUMNS or depth > max(rows, columns) ** 2
    start, stop = _winning_sizes(-1, dtype)
    return start <= rows < stop and (not is_thin or is_emulated(dtype))


def _is_ours(backend: str, left: Tensor, rows: int, depth: int, columns: int) -> bool:
    if not (rows and depth and columns):
        return False
    if backend == "cpp":
        return extension_is_faster(rows, depth, columns, left.dtype)
    if backend != "triton" or left.dtype != torch.float32 or depth < _SHALLOWEST_ON_A_GPU:
        return False
    if thread.pin == "triton":
        return True
    start, stop = _winning_sizes(left.get_device(), torch.float32)
    is_large = start <= rows * depth * columns < stop and min(rows, columns) >= _NARROWEST_ON_A_GPU
    return is_large and torch.backends.cuda.matmul.fp32_precision != "tf32"


def beats_torch(backend: str, left: Tensor, rows: int, depth: int, columns: int) -> bool:
    """Whether a plain linear layer gains from this module, the call through Python included."""
    if backend == "cpp" and depth * columns < SMALLEST:
        fewest = SMALLEST if is_emulated(left.dtype) else _FEWEST_MULTIPLICATIONS
        if rows * depth * columns < fewest:
            return False
    return _is_ours(backend, left, rows, depth, columns)


def as_matrix(tensor: Tensor) -> Tensor:
    if tensor.dim() == 2:
        return tensor
    return tensor.flatten(0, -2) if tensor.dim() > 2 else tensor[None]


def product(
    backend: str,
    left: Tensor,
    right: Tensor,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    accumulates: bool = False,
) -> Tensor:
    """`left @ right + bias`, for matrices with any strides. `out` is contiguous.

    With `accumulates`, it is added to `out`, which is float32, and there is no bias.
    """
    rows, (depth, columns) = left.shape[0], right.shape
    if out is None:
        out = left.new_empty(rows, columns)
    if _is_ours(backend, left, rows, depth, columns):
        left = left if 1 in left.stride() else left.contiguous()
        right = right if 1 in right.stride() else right.contiguous()
        bias = None if bias is None else bias.contiguous()
        load(backend).product(out, left, right, bias, accumulates)
    elif accumulates:
        _add_torchs_product(out, left, right)
    elif bias is None:
        torch.mm(left, right, out=out)  # autocast leaves alone a call that names its output
    else:
        torch.addmm(bias, left, right, out=out)
    return out


def activated_product(
    out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None, activation: str
) -> None:
    """As the extension's kernel of this name, for sizes at which torch's product is faster."""
    product("cpp", left, right, bias, out)
    if activation != "identity":
        load("cpp").activation_forward(out, out, None, None, 0.0, activation)


def add_product(backend: str, total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where `total` is contiguous float32."""
    product(backend, left, right, None, total, accumulates=True)


def _add_torchs_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif left.dtype == torch.float16:  # a part of the sum may overflow where the whole does not
        total.addmm_(left.float(), right.float())
    else:
        total += product("torch", left, right)


def wide_product(backend: str, out: Tensor, left: Tensor, right: Tensor) -> None:
    """`out = left @ right`, where `out` is contiguous, and float32 or of the factors' dtype."""
    if out.dtype == left.dtype or _is_ours(backend, left, left.shape[0], *right.shape):
        product(backend, left, right, None, out)
    elif out.is_cuda:
        torch.mm(left, right, out_dtype=out.dtype, out=out)
    elif left.dtype == torch.float16:  # the result may be past its range
        torch.mm(left.float(), right.float(), out=out)
    else:
        out.copy_(product(backend, left, right))
